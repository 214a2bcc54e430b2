"""What only a real broker does to the transport: deletions in mid-step, its size limit, rights and odd messages."""

import asyncio
import re
from datetime import datetime

import aiormq
import pika
import pytest

from reach_mq.fabric.publisher import Publisher
from reach_mq.protocol.errors import ConfigError, Unavailable
from reach_mq.topology import Queue, Topology
from reach_mq.transport import transport_for
from reach_mq.transport.amqp import declaring
from reach_mq.transport.base import Consumer, Message, TooLarge
from tests.contract.test_transport import Wire
from tests.support import eventually

BROKER_LIMIT = 16 * 2**20


@pytest.fixture
async def wire(where):
    wire = Wire(where["url"], where["namespace"])
    wire.transport = await wire.open()
    yield wire
    for transport in wire.opened:
        await transport.close()


async def delete_before(step, times, wire, monkeypatch):
    """Another connection deletes the queue just before the transport takes this step."""
    other, original, left = await wire.open(), getattr(aiormq.Channel, step), iter(range(times))

    async def preceded(channel, queue, *args, **options):
        if queue == wire.queue and next(left, None) is not None:
            await other.delete(queue)
        return await original(channel, queue, *args, **options)

    monkeypatch.setattr(aiormq.Channel, step, preceded)


@pytest.mark.parametrize("step", ["queue_bind", "basic_consume"])
async def test_a_queue_that_is_deleted_before_its_first_use_is_declared_again(wire, monkeypatch, step):
    await delete_before(step, 2, wire, monkeypatch)
    got, subscription = await wire.consume(1)
    assert subscription.active
    await wire.send(b"1")
    assert (await got.get()).message.body == b"1"


@pytest.mark.parametrize("step", ["queue_bind", "basic_consume"])
async def test_a_queue_that_is_always_deleted_is_given_up(wire, monkeypatch, step):
    await delete_before(step, 1000, wire, monkeypatch)
    with pytest.raises(Unavailable, match=f"NOT_FOUND.*{wire.queue}"):
        await wire.consume(1)


async def test_a_delivery_leaves_the_prefetch_when_the_broker_cancels_its_consumer(wire):
    got, _ = await wire.consume(1)
    await wire.send(b"1")
    delivery = await got.get()
    assert delivery.in_prefetch

    await wire.transport.delete(wire.queue)
    await eventually(lambda: not delivery.in_prefetch)
    assert delivery.held
    await eventually(lambda: wire.transport.publish(wire.message(b"2")))
    assert (await got.get()).in_prefetch


async def test_a_message_over_the_brokers_limit_fails_alone_and_names_the_limit(wire):
    large = asyncio.create_task(wire.transport.publish(wire.message(bytes(BROKER_LIMIT + 1))))
    sent = 0
    while not large.done():
        assert all(await asyncio.gather(*(wire.transport.publish(wire.message(b"x")) for _ in range(5))))
        sent += 5

    with pytest.raises(TooLarge, match="16,777,217 bytes and the broker's limit is 16,777,216") as refusal:
        await large
    assert refusal.value.code == "too_large"
    await wire.ready(sent)


async def test_a_size_is_checked_without_leaving_a_message(wire):
    await wire.transport.check_size(10 * 2**20)
    await wire.transport.check_size(BROKER_LIMIT)
    with pytest.raises(TooLarge):
        await wire.transport.check_size(BROKER_LIMIT + 1)
    assert await wire.transport.publish(wire.message(bytes(BROKER_LIMIT)))
    await wire.ready(1)
    await wire.ready(0, wire.topology.dead_fallback)


async def test_the_rights_that_a_refusal_names_are_enough(wire, broker, namespace):
    async def publish_with(names, write):
        rights = {"configure": names, "read": names, "write": write}
        broker.api(f"permissions/%2F/{namespace}", "PUT", rights)
        transport = transport_for([f"amqp://{namespace}:secret@127.0.0.1:{broker.port}/"], "test")
        await transport.open()
        try:
            await transport.declare(wire.layout)
            return await transport.publish(Message("", wire.queue, b"x"))
        finally:
            await transport.close()

    broker.api(f"users/{namespace}", "PUT", {"password": "secret", "tags": ""})
    try:
        with pytest.raises(ConfigError, match="ACCESS_REFUSED") as refusal:
            await publish_with(f"^{namespace}", f"^{namespace}")
        advised = re.findall(r"`(\^.*?)`", refusal.value.message)
        assert await publish_with(*(pattern.replace("reach", namespace) for pattern in advised))
    finally:
        broker.api(f"users/{namespace}", "DELETE")


@pytest.fixture
def stranger(where):
    with pika.BlockingConnection(pika.URLParameters(where["url"])) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        yield channel


async def test_binary_strings_are_sent_on_as_they_came(wire, stranger, namespace):
    exchange = f"{namespace}.any"
    stranger.exchange_declare(exchange, "fanout")
    stranger.queue_bind(wire.queue, exchange)
    sent = pika.BasicProperties(reply_to=b"\xfe", correlation_id=b"\xff\x00")
    stranger.basic_publish(exchange, b"\xfd", b"body", sent)

    delivery = await wire.transport.pull(wire.queue)
    assert await wire.transport.publish(delivery.message)

    method, received, body = stranger.basic_get(wire.queue)
    assert (method.routing_key, body) == (b"\xfd", b"body")
    assert (received.reply_to, received.correlation_id) == (b"\xfe", b"\xff\x00")
    # The broker returns this one, with the binary strings in it.
    assert not await wire.transport.publish(Message("", delivery.message.reply_to, b""))


async def test_a_copy_in_a_quorum_queue_keeps_its_binary_properties(wire, stranger, namespace):
    topology = Topology(namespace, "quorum")
    queue, got = topology.shared_queue("copied"), asyncio.Queue()
    subscription = await wire.transport.subscribe(
        Consumer(lambda: topology.capability("copied"), got.put_nowait, 1)
    )
    stranger.basic_publish("", queue, b"", pika.BasicProperties(correlation_id=b"\xff", app_id=b"\xfe"))
    delivery = await got.get()
    await subscription.cancel()

    delivery.requeue()
    await wire.ready(1, queue)

    _, copy, _ = stranger.basic_get(queue)
    assert "reach-copied-by" in copy.headers
    assert (copy.correlation_id, copy.app_id) == (b"\xff", b"\xfe")


async def test_headers_with_an_unreadable_value_are_dropped_and_the_rest_is_kept(wire, stranger, monkeypatch):
    microseconds = 1_700_000_000_000_000
    monkeypatch.setattr(pika.data.calendar, "timegm", lambda _: microseconds)
    sent = pika.BasicProperties(headers={"at": datetime(2020, 1, 1)}, correlation_id="after")
    stranger.basic_publish("", wire.queue, b"body", sent)
    message = (await wire.transport.pull(wire.queue)).message
    assert (message.headers, message.damage, message.correlation_id) == (None, None, "after")


async def test_a_publish_finds_room_behind_any_number_of_frames(wire):
    await wire.send(b"first")
    queue = wire.transport._out.raw.write_queue
    for _ in range(5000):
        queue.put_nowait(aiormq.abc.ChannelFrame(payload=b"", should_close=False))
    await wire.send(b"second")
    assert [(await wire.transport.pull(wire.queue)).message.body for _ in range(2)] == [b"first", b"second"]


async def test_a_senders_declaration_does_not_wait_behind_those_of_consumers(wire, monkeypatch):
    declare, may_go_on, held_up = declaring._declare, asyncio.Event(), []

    async def slow_for_queues(channel, part):
        if isinstance(part, Queue):
            held_up.append(part)
            await may_go_on.wait()
        await declare(channel, part)

    publisher = Publisher(wire.transport, wire.topology)
    monkeypatch.setattr(declaring, "_declare", slow_for_queues)
    consumers = [asyncio.create_task(wire.consume(1)) for _ in range(30)]
    await eventually(lambda: len(held_up) == declaring.CHANNELS)
    async with asyncio.timeout(5):
        assert await publisher.ensure_declared("one", lambda: wire.layout[:1])
    assert not any(consumer.done() for consumer in consumers)
    may_go_on.set()
    await asyncio.gather(*consumers)
