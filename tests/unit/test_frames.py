"""The fast path writes what pamqp would, and reads what pamqp has written, however the bytes are cut up."""

import asyncio
from types import SimpleNamespace

import aiormq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pamqp.body import ContentBody
from pamqp.commands import Basic
from pamqp.frame import marshal
from pamqp.header import ContentHeader
from pamqp.heartbeat import Heartbeat

from reach_mq.transport.amqp import fast_path, frames
from reach_mq.transport.amqp.lenient import Verbatim
from reach_mq.transport.base import Message

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
# Another client's short strings are any bytes.
short = st.binary(min_size=1, max_size=255).map(lambda data: Verbatim(data.decode(errors="surrogateescape")))
exchanges = st.from_regex(r"[a-z0-9._-]{0,40}", fullmatch=True)
tables = st.dictionaries(
    st.text(max_size=20), st.text(max_size=20) | st.integers(-(2**62), 2**62), max_size=3
)
octets, channels, tags = st.integers(0, 255), st.integers(1, 65535), st.integers(1, 2**63 - 1)
bodies, part_sizes = st.binary(max_size=200), st.integers(1, 100)
usual = {
    "content_type": short,
    "delivery_mode": st.sampled_from([1, 2]),
    "priority": octets,
    "correlation_id": short,
    "reply_to": short,
    "message_id": short,
}
rare = {"headers": tables, "content_encoding": short, "expiration": short, "user_id": short, "app_id": short}
properties = st.fixed_dictionaries({}, optional=usual) | st.fixed_dictionaries({}, optional=usual | rare)
messages = st.builds(
    Message,
    exchanges,
    short,
    bodies,
    st.none() | octets,
    st.none() | short,
    st.none() | short,
    st.none() | tables,
    st.booleans(),
)


def with_content(method, channel, fields, body, part_size):
    parts = [ContentBody(body[at : at + part_size]) for at in range(0, len(body), part_size)]
    header = ContentHeader(0, len(body), Basic.Properties(**fields))
    return [marshal(frame, channel) for frame in (method, header, *parts)]


def a_channel(number):
    loop = asyncio.get_running_loop()
    state = {"is_closed": False, "closing": loop.create_future(), "_Channel__close_event": asyncio.Event()}
    return SimpleNamespace(
        number=number, loop=loop, max_content_size=100, write_queue=asyncio.Queue(), **state
    )


async def read(channel, data, cut=10**6):
    """Gives the frames that are left to aiormq."""
    pieces = iter([*(data[at : at + cut] for at in range(0, len(data), cut)), b""])

    async def next_piece(_):
        return next(pieces)

    connection = SimpleNamespace(channels={channel.number: channel}, loop=channel.loop)
    left = []
    with pytest.raises(aiormq.AMQPConnectionError, match="closed"):
        async for _, _, frame in fast_path._AiormqConnection._other_frames(
            connection, SimpleNamespace(read=next_piece)
        ):
            left.append(frame)
    return left


@seeded
@given(channels, messages, part_sizes)
def test_a_publish_has_the_bytes_that_pamqp_gives(channel, message, part_size):
    method = Basic.Publish(exchange=message.exchange, routing_key=message.routing_key, mandatory=True)
    fields = {name: getattr(message, name) for name in ("priority", "reply_to", "correlation_id", "headers")}
    fields |= {
        "content_type": "application/json",
        "delivery_mode": 1 + message.persistent,
        "message_id": "id",
    }
    expected = with_content(method, channel, fields, message.body, part_size)
    assert b"".join(frames.publish(channel, message, "id", part_size)) == b"".join(expected)


@seeded
@given(channels, tags, short, exchanges, short, properties, bodies, part_sizes, st.integers(1, 500))
def test_a_delivery_is_read_as_it_was_written(
    number, tag, consumer, exchange, key, fields, body, part_size, cut
):
    written = with_content(
        Basic.Deliver(consumer, tag, tag % 2 == 0, exchange, key), number, fields, body, part_size
    )
    # A frame of another channel may come between any two of a message.
    stream = marshal(Heartbeat(), 0).join(written * 2)
    arrived = []

    async def receive():
        channel = a_channel(number)
        fast_path.Receiving(channel, arrived.append)
        return await read(channel, stream, cut)

    assert [type(frame) for frame in asyncio.run(receive())] == [Heartbeat] * (2 * len(written) - 1)
    shown = [fields.get(name) for name in ("priority", "reply_to", "correlation_id", "headers")]
    expected = tag, Message(exchange, key, body, *shown), Basic.Properties(**fields)
    assert [(each.tag, each.message, each.properties()) for each in arrived] == [expected] * 2


async def test_each_publish_gets_its_own_confirm_and_the_rest_get_the_reason_for_a_close():
    channel = a_channel(1)
    publishing = fast_path.Publishing(channel)
    confirms = [publishing.publish(Message("", "queue", b"{}")) for _ in range(8)]
    assert channel.write_queue.qsize() == 1
    confirms[0].cancel()
    returned = Basic.Return(312, "NO_ROUTE", "", "queue")
    answers = [
        marshal(Basic.Nack(3), 1),
        *with_content(returned, 1, {"message_id": f"{publishing._id_prefix}-4"}, b"{}", 1),
        marshal(Basic.Ack(4, multiple=True), 1),
        marshal(Basic.Ack(7), 1),
        marshal(Basic.Nack(6, multiple=True), 1),
    ]
    assert await read(channel, b"".join(answers)) == []
    channel.closing.set_exception(reason := aiormq.ChannelAccessRefused())

    outcomes = await asyncio.gather(*confirms[1:], return_exceptions=True)
    assert outcomes == ["taken", "refused", "unroutable", "refused", "refused", "taken", reason]


async def test_a_message_that_cannot_be_written_takes_no_tag():
    channel = a_channel(1)
    publishing = fast_path.Publishing(channel)
    with pytest.raises(ValueError, match="255 bytes"):
        publishing.publish(Message("", "queue", b"{}", reply_to="é" * 128))
    confirm = publishing.publish(Message("", "queue", b"{}"))
    await read(channel, marshal(Basic.Ack(1), 1))
    assert confirm.result() == "taken"


async def test_a_consumer_that_raises_does_not_stop_the_reading():
    channel, seen = a_channel(1), []

    def deliver(delivered):
        seen.append(delivered.tag)
        raise KeyError

    fast_path.Receiving(channel, deliver)
    written = (with_content(Basic.Deliver("c", tag, False, "", "q"), 1, {}, b"{}", 9) for tag in (1, 2))
    await read(channel, b"".join(frame for message in written for frame in message))
    assert seen == [1, 2]
