"""What the rest of the package counts on from a transport."""

import asyncio
import time
from contextlib import aclosing

import pytest

from reach_mq.fabric.publisher import Publisher
from reach_mq.protocol.errors import ConfigError, Unavailable
from reach_mq.topology import Binding, Queue, Topology
from reach_mq.transport import transport_for
from reach_mq.transport.base import Consumer, Message
from tests.support import eventually


class Wire:
    def __init__(self, url, namespace):
        self.url, self.topology, self.opened = url, Topology(namespace), []
        self.queue = self.topology.shared_queue("work")
        self.layout = self.topology.base() + self.topology.capability("work")

    async def open(self):
        self.opened.append(transport := transport_for([self.url], "test"))
        await transport.open()
        await transport.declare(self.layout)
        return transport

    def message(self, body, **properties):
        return Message(self.topology.tasks, "work", body, **properties)

    async def send(self, *bodies):
        for body in bodies:
            assert await self.transport.publish(self.message(body))

    async def consume(self, prefetch, transport=None, **options):
        got = asyncio.Queue()
        consumer = Consumer(lambda: self.layout, got.put_nowait, prefetch, **options)
        return got, await (transport or self.transport).subscribe(consumer)

    async def ready(self, count, queue=None):
        async def reached():
            return (await self.transport.depth(queue or self.queue)).ready == count

        await eventually(reached)


@pytest.fixture(params=["memory", "amqp"])
async def wire(request, namespace):
    url = f"memory://{namespace}" if request.param == "memory" else request.getfixturevalue("where")["url"]
    wire = Wire(url, namespace)
    wire.transport = await wire.open()
    yield wire
    for transport in wire.opened:
        await transport.close()


async def test_a_message_arrives_with_its_properties(wire):
    await wire.transport.publish(wire.message(b"\xff", priority=7, reply_to="r", correlation_id="c"))
    message = (await wire.transport.pull(wire.queue)).message
    assert (message.body, message.priority, message.reply_to, message.correlation_id) == (
        b"\xff",
        7,
        "r",
        "c",
    )


async def test_each_of_many_publishes_learns_whether_it_was_routed(wire):
    keys = ["work", "nobody"] * 20
    routed = await asyncio.gather(
        *(wire.transport.publish(Message(wire.topology.tasks, k, b"x")) for k in keys)
    )
    assert routed == [True, False] * 20


async def test_priority_orders_a_queue_and_arrival_orders_equals(wire):
    for body, priority in [(b"a", 0), (b"b", 9), (b"c", 4), (b"d", 9)]:
        await wire.transport.publish(wire.message(body, priority=priority))
    assert [(await wire.transport.pull(wire.queue)).message.body for _ in range(4)] == [
        b"b",
        b"d",
        b"c",
        b"a",
    ]
    assert await wire.transport.pull(wire.queue) is None


async def test_prefetch_bounds_what_is_in_hand(wire):
    await wire.send(b"1", b"2", b"3")
    got, _ = await wire.consume(2)
    first = await got.get()
    await got.get()
    await wire.ready(1)
    first.ack()
    assert (await got.get()).message.body == b"3"


async def test_only_what_was_not_acked_comes_back_after_a_close(wire):
    await wire.send(*(b"%d" % n for n in range(6)))
    other = await wire.open()
    got, _ = await wire.consume(6, other)
    deliveries = [await got.get() for _ in range(6)]
    for index in (4, 0, 1):
        deliveries[index].ack()
    await other.close()
    assert not any(delivery.held for delivery in deliveries)
    await wire.ready(3)
    assert [(await wire.transport.pull(wire.queue)).message.body for _ in range(3)] == [b"2", b"3", b"5"]


async def test_a_requeued_message_keeps_its_place_and_is_settled_once(wire):
    await wire.send(b"1", b"2")
    delivery = await wire.transport.pull(wire.queue)
    delivery.requeue()
    delivery.ack()
    await wire.transport.flush()
    await wire.ready(2)
    assert (await wire.transport.pull(wire.queue)).message.body == b"1"


async def test_a_rejected_message_goes_to_the_dead_letter_exchange(wire):
    source = Queue(f"{wire.queue}.source", {"x-dead-letter-exchange": wire.topology.dead_fallback})
    await wire.transport.declare([source])
    for body in (b"1", b"2"):
        assert await wire.transport.publish(Message("", source.name, body))
    kept, rejected = await wire.transport.pull(source.name), await wire.transport.pull(source.name)
    rejected.reject()
    rejected.requeue()
    assert (await eventually(lambda: wire.transport.pull(wire.topology.dead_fallback))).message.body == b"2"
    assert kept.held and not await wire.transport.pull(source.name)


async def test_a_cancelled_consumer_gets_no_more_but_can_still_ack(wire):
    got, subscription = await wire.consume(5)
    await wire.send(b"1")
    delivery = await got.get()
    await subscription.cancel()
    await wire.send(b"2")
    assert delivery.held
    delivery.ack()
    await wire.transport.close()
    wire.transport = await wire.open()
    assert (await wire.transport.depth(wire.queue), got.qsize()) == ((1, 0), 0)


async def test_a_consumer_outlasts_the_deletion_of_its_queue(wire):
    got, _ = await wire.consume(1)
    await wire.transport.delete(wire.queue)
    await eventually(lambda: wire.transport.publish(wire.message(b"again")))
    assert (await got.get()).message.body == b"again"


async def test_a_preferred_consumer_is_served_until_it_is_full(wire):
    plain, _ = await wire.consume(5)
    preferred, _ = await wire.consume(2, arguments={"x-priority": 10})
    await wire.send(b"1", b"2", b"3")
    assert [(await q.get()).message.body for q in (preferred, preferred, plain)] == [b"1", b"2", b"3"]


async def test_the_ladder_delays_once_and_keeps_the_properties(wire):
    publisher, began = Publisher(wire.transport, wire.topology), time.monotonic()
    await publisher.send(wire.message(b"late"), delay=3600)
    await publisher.send(wire.message(b"soon", priority=8, reply_to="r"), delay=0.6)
    message = (await eventually(lambda: wire.transport.pull(wire.queue))).message
    assert time.monotonic() - began >= 0.6
    assert (message.body, message.priority, message.reply_to) == (b"soon", 8, "r")
    assert await wire.transport.pull(wire.queue) is None


async def test_what_leaves_the_ladder_tries_its_lane_then_the_shared_queue_and_is_else_parked(wire):
    publisher, topology = Publisher(wire.transport, wire.topology), wire.topology
    await wire.transport.declare(topology.lane("work", "a@1"))
    await publisher.send(wire.message(b"lane"), pool="a@1", delay=0.1)
    await publisher.send(wire.message(b"shared"), pool="gone@1", delay=0.1)
    await publisher.send(Message(topology.tasks, "gone", b"parked"), delay=0.1)
    places = {
        topology.lane_queue("work", "a@1"): b"lane",
        wire.queue: b"shared",
        topology.dead_fallback: b"parked",
    }
    for queue, body in places.items():
        assert (await eventually(lambda queue=queue: wire.transport.pull(queue))).message.body == body


async def test_topic_bindings_match_and_can_be_removed(wire):
    binding = Binding(wire.topology.results, wire.queue, "orders.*.#")
    await wire.transport.declare([binding])

    async def routed(key):
        return await wire.transport.publish(Message(wire.topology.results, key, b""))

    assert [await routed(key) for key in ("orders.eu", "orders.eu.7", "orders", "x.eu")] == [1, 1, 0, 0]
    await wire.transport.unbind(binding)
    assert not await routed("orders.eu")


async def test_a_stream_can_be_read_again_from_an_offset(wire):
    for body in (b"a", b"b", b"c"):
        await wire.transport.publish(Message("", wire.topology.events, body))

    async def read(offset, count):
        got = asyncio.Queue()
        await wire.transport.subscribe(
            Consumer(wire.topology.base, got.put_nowait, 10, {"x-stream-offset": offset})
        )
        return [(await got.get()).message for _ in range(count)]

    everything = await read("first", 3)
    assert [m.body for m in await read(everything[1].headers["x-stream-offset"], 2)] == [b"b", b"c"]


async def test_a_missing_queue_is_none_and_other_arguments_are_refused_without_harm(wire):
    await wire.send(b"kept")
    assert await wire.transport.depth(f"{wire.queue}.missing") is None
    assert await wire.transport.pull(f"{wire.queue}.missing") is None
    with pytest.raises(ConfigError, match="other arguments"):
        await wire.transport.declare([Queue(wire.queue, {"x-max-priority": 3})])
    assert (await wire.transport.depth(wire.queue)).ready == 1


async def test_binding_a_missing_queue_fails_and_does_not_create_it(wire):
    missing = f"{wire.queue}.missing"
    with pytest.raises(Unavailable, match="missing"):
        await wire.transport.declare([Binding(wire.topology.tasks, missing, "other")])
    assert await wire.transport.depth(missing) is None


async def test_only_a_queue_without_messages_and_consumers_is_deleted_as_idle(wire):
    await wire.send(b"kept")
    assert not await wire.transport.delete_if_idle(wire.queue)

    got, subscription = await wire.consume(1)
    delivery = await got.get()
    delivery.ack()
    await wire.transport.flush()
    assert delivery.message.body == b"kept"
    assert not await wire.transport.delete_if_idle(wire.queue)
    assert subscription.active

    await subscription.cancel()
    assert await wire.transport.delete_if_idle(wire.queue)
    assert await wire.transport.depth(wire.queue) is None
    assert await wire.transport.delete_if_idle(wire.queue)


async def test_browsing_shows_each_waiting_message_once_and_leaves_what_is_not_acked(wire):
    bodies = [b"%d" % n for n in range(20)]
    await wire.send(*bodies)
    seen = []
    async for delivery in wire.transport.browse(wire.queue):
        seen.append(delivery.message.body)
        if len(seen) % 2:
            delivery.ack()
        if len(seen) == 1:
            await wire.send(b"later")
    assert seen == bodies
    assert [d.message.body async for d in wire.transport.browse(wire.queue)] == [*bodies[1::2], b"later"]
    assert [d async for d in wire.transport.browse(f"{wire.queue}.missing")] == []


async def test_browsing_that_stops_early_has_left_the_rest_alone_and_puts_all_back(wire):
    await wire.send(*(b"%d" % n for n in range(20)))
    async with aclosing(wire.transport.browse(wire.queue)) as deliveries:
        await anext(deliveries)
        await anext(deliveries)
        assert (await wire.transport.depth(wire.queue)).ready > 10
    await wire.ready(20)
    assert (await wire.transport.pull(wire.queue)).message.body == b"0"


async def test_browsing_ends_when_another_reader_has_taken_the_rest(wire):
    await wire.send(b"1", b"2", b"3")
    seen = []
    async for delivery in wire.transport.browse(wire.queue):
        seen.append(delivery.message.body)
        if len(seen) == 1:
            (await wire.transport.pull(wire.queue)).ack()
    assert seen == [b"1", b"3"]


async def test_acks_and_requeues_that_end_together_each_keep_their_meaning(wire):
    await wire.send(*(b"%d" % n for n in range(8)))
    deliveries = [await wire.transport.pull(wire.queue) for _ in range(8)]
    for index in (7, 0, 1, 4):
        deliveries[index].requeue()
    for index in (2, 3, 6):
        deliveries[index].ack()
    await wire.transport.flush()
    await wire.ready(4)
    assert [d.message.body async for d in wire.transport.browse(wire.queue)] == [b"0", b"1", b"4", b"7"]
    assert deliveries[5].held
