"""Reading dead letters and handing messages back, also where a policy limits deliveries."""

import asyncio
import json
from datetime import timedelta

import aiormq
import pytest

from reach_mq import Agent, Status, Worker
from reach_mq.admin import dead
from reach_mq.fabric.connection import FabricConnection
from reach_mq.protocol.codec import dead_letter, encode
from reach_mq.protocol.messages import Request, error_reply, utc_now
from reach_mq.settings import Settings
from reach_mq.transport.base import Consumer, Message, Refused
from tests.support import eventually

ROUNDS = 4  # well over the delivery limit
quorum_only = pytest.mark.parametrize("queue_type", ["quorum"])


@pytest.fixture(params=["classic", "quorum"])
def queue_type(request):
    return request.param


@pytest.fixture
def policy(broker, namespace):
    """Set before the queues are declared, so that it holds for them from the start."""

    def apply(pattern, definition, priority):
        rule = {
            "pattern": pattern,
            "definition": definition,
            "apply-to": "quorum_queues",
            "priority": priority,
        }
        broker.api(f"policies/%2F/{namespace}-{priority}", "PUT", rule)

    apply(rf"^{namespace}\.(cap|dead)", {"delivery-limit": 1}, 1)
    apply(
        rf"^{namespace}\.dead\.full", {"delivery-limit": 1, "max-length": 20, "overflow": "reject-publish"}, 2
    )
    yield
    for priority in (1, 2):
        broker.api(f"policies/%2F/{namespace}-{priority}", "DELETE")


@pytest.fixture
def settings(where, policy, queue_type, monkeypatch):
    monkeypatch.setenv("REACH_QUEUE_TYPE", queue_type)
    return Settings.load(url=where["url"], store_url=where["store"], namespace=where["namespace"])


@pytest.fixture
async def fabric(settings):
    async with FabricConnection(settings) as fabric:
        await offer(fabric, "work")
        yield fabric


async def offer(fabric, capability):
    await fabric.transport.declare(fabric.topology.capability(capability) + fabric.topology.dead(capability))
    await (await fabric.store()).put("names", capability, capability)


async def bury(fabric, task_id, capability="work", *, parked=False, **fields):
    request = Request(task_id=task_id, capability=capability, **fields)
    letter = dead_letter(error_reply(request, Status.FAILED, "broken", "It broke."), None, encode(request))
    route = (
        (fabric.topology.dead_fallback, capability)
        if parked
        else ("", fabric.topology.dead_queue(capability))
    )
    assert await fabric.transport.publish(Message(*route, encode(letter)))
    return task_id


async def listed(fabric, **options):
    return [letter.task_id for letter in await dead.letters(fabric, **options)]


async def holds(fabric, queue, count):
    async def reached():
        return (await fabric.transport.depth(queue)).ready == count

    await eventually(reached, 10)


async def test_reading_loses_no_letter_and_lists_the_oldest_first(fabric):
    ids = [await bury(fabric, f"t{n}") for n in range(12)]
    for turn in range(ROUNDS):
        assert await listed(fabric, ids=[ids[turn]]) == [ids[turn]]
        assert await listed(fabric, limit=3) == ids[:3]
        assert await listed(fabric) == ids
    await holds(fabric, fabric.topology.dead_queue("work"), 12)


async def test_reading_stops_when_the_letter_is_found(fabric, monkeypatch):
    ids = [await bury(fabric, f"t{n}") for n in range(12)]
    read, original = [], dead._read
    monkeypatch.setattr(dead, "_read", lambda *args: read.append(args) or original(*args))
    assert await listed(fabric, ids=[ids[2]]) == [ids[2]]
    assert len(read) == 3


async def test_what_was_read_goes_back_to_a_classic_queue_in_one_frame(fabric, queue_type, monkeypatch):
    ids = [await bury(fabric, f"t{n}") for n in range(12)]
    nacks, original = [], aiormq.Channel.basic_nack
    monkeypatch.setattr(aiormq.Channel, "basic_nack", lambda *a, **k: nacks.append(a) or original(*a, **k))
    assert await listed(fabric) == ids
    assert len(nacks) == (queue_type == "classic")


@quorum_only
async def test_reading_a_full_queue_loses_no_letter(fabric):
    await offer(fabric, "full")
    ids = []
    with pytest.raises(Refused):
        for n in range(100):
            ids.append(await bury(fabric, f"t{n}", "full"))
    for _ in range(ROUNDS):
        assert await listed(fabric, ids=ids[:1]) == ids[:1]
    for _ in range(ROUNDS):
        assert await listed(fabric) == ids
    await holds(fabric, fabric.topology.dead_queue("full"), len(ids))


@quorum_only
async def test_a_reading_that_is_cancelled_loses_no_letter(fabric):
    ids = [await bury(fabric, f"t{n}") for n in range(12)]
    for turn in range(3 * ROUNDS):
        reading = asyncio.create_task(listed(fabric))
        await asyncio.wait([reading], timeout=0.004 * turn)
        reading.cancel()
        await asyncio.wait([reading])
    assert await listed(fabric) == ids


async def test_parked_requests_keep_their_capability_and_order_whatever_their_priority(fabric):
    began = utc_now()
    for n in range(12):
        request = Request(task_id=f"t{n}", created_at=began + timedelta(seconds=n))
        await fabric.transport.publish(
            Message(fabric.topology.dead_fallback, f"gone{n}", encode(request), 9 * (n % 2))
        )
    for _ in range(ROUNDS):
        found = [(letter.task_id, letter.capability) for letter in await dead.letters(fabric)]
        assert found == [(f"t{n}", f"gone{n}") for n in range(12)]
    await holds(fabric, fabric.topology.dead_fallback, 12)


@pytest.mark.parametrize("action", [dead.replay, dead.purge])
async def test_every_copy_of_a_letter_is_removed_with_it(fabric, action):
    for task_id in ("twice", "other", "twice"):
        await bury(fabric, task_id)
    await bury(fabric, "twice", parked=True)
    (handled,) = await action(fabric, ["twice"])
    assert handled.outcome in ("replayed", "purged")
    assert await listed(fabric) == ["other"]
    await holds(fabric, fabric.topology.shared_queue("work"), int(action is dead.replay))


async def test_a_parked_letter_is_listed_shown_and_replayed_with_all_that_it_must_keep(fabric):
    kept = {"params": {"n": 1}, "requires": ["later"], "variant": [2], "from_a_later_release": {"a": [1]}}
    dropped = {"refused_by": ["a@1"], "attached": True, "parent_recorded": True, "deadline": utc_now()}
    await bury(fabric, "parked", parked=True, **kept, **dropped)

    assert await listed(fabric) == await listed(fabric, capability="work") == ["parked"]
    (letter,) = await dead.letters(fabric, ids=["parked"], bodies=True)
    assert (letter.capability, letter.error.code, dead.params_of(letter)) == ("work", "broken", {"n": 1})
    (handled,) = await dead.replay(fabric, ["parked"])

    sent = json.loads((await fabric.transport.pull(fabric.topology.shared_queue("work"))).message.body)
    assert (sent["task_id"], sent["replay_of"]) == (handled.new_task_id, "parked")
    assert kept.items() <= sent.items()
    assert not any(sent.get(name) for name in dropped)
    assert await listed(fabric) == []


@quorum_only
@pytest.mark.parametrize("way", ["pulled", "pushed", "left at close", "pulled and left at close"])
async def test_a_message_that_is_handed_back_again_and_again_stays_as_it_was(fabric, settings, way):
    queue = fabric.topology.shared_queue("work")
    message = Message(fabric.topology.tasks, "work", b"task", 7, "replies", "c1", {"traceparent": "00-1"})
    await fabric.transport.publish(message)
    for _ in range(ROUNDS):
        async with FabricConnection(settings) as reader:
            if way.startswith("pulled"):
                delivery = await reader.transport.pull(queue)
            else:
                got = asyncio.Queue()
                consumer = Consumer(lambda: fabric.topology.capability("work"), got.put_nowait, 5)
                subscription = await reader.transport.subscribe(consumer)
                delivery = await got.get()
            delivery.message.headers.pop("x-delivery-count", None)  # RabbitMQ 3.13 adds it from the first
            assert delivery.message == message
            if way == "pushed":
                await subscription.cancel()
            if not way.endswith("close"):
                delivery.requeue()
                delivery.ack()
                assert not delivery.held
        await holds(fabric, queue, 1)


@quorum_only
async def test_a_message_whose_copy_is_refused_is_nacked(fabric):
    await offer(fabric, "full")
    ids = []
    with pytest.raises(Refused):
        for n in range(100):
            ids.append(await bury(fabric, f"t{n}", "full"))
    queue = fabric.topology.dead_queue("full")
    (await fabric.transport.pull(queue)).requeue()
    await fabric.transport.flush()
    await holds(fabric, queue, len(ids))
    assert await listed(fabric) == ids


@quorum_only
async def test_a_task_outlasts_many_workers_that_stop_while_they_run_it(fabric, where):
    agent, runs = Agent("stopping"), asyncio.Queue()

    @agent.capability("work")
    async def work() -> None:
        runs.put_nowait(None)
        await asyncio.Event().wait()

    await fabric.publisher.send(fabric.publisher.message_for(Request(task_id="t1", capability="work")))
    for _ in range(ROUNDS):
        async with Worker(agent, **where, grace=0):
            await eventually(lambda: runs.qsize())
            runs.get_nowait()
    await holds(fabric, fabric.topology.shared_queue("work"), 1)
