"""Workers move tasks out of abandoned lanes and due queues. A full queue must not make that harmful.

What an alarm does to it is in `tests/faults/test_outages.py`, which has a broker of its own.
"""

import asyncio
import json

import pytest

from reach_mq.fabric.publisher import Publisher
from reach_mq.transport.base import Message
from reach_mq.worker import janitor, relay
from tests.edges.test_full_queues import fill, limit
from tests.edges.test_lane_deletion import quorum  # noqa: F401
from tests.support import eventually
from tests.support.fleet import echo_agent


async def strand(fleet, numbers):
    """In the lane of `echo@1`. They have no ids, so each copy of one would run."""
    lane = fleet.fabric.topology.lane_queue("echo", "echo@1")
    for n in numbers:
        assert await fleet.fabric.transport.publish(
            Message("", lane, json.dumps({"params": {"n": n}}).encode())
        )


def hold_up_moves(monkeypatch):
    """No task is handed on until the event that this returns is set."""
    go, forward = asyncio.Event(), Publisher.forward

    async def forward_later(*args, **options):
        await go.wait()
        return await forward(*args, **options)

    monkeypatch.setattr(Publisher, "forward", forward_later)
    return go


def relay_of(fleet, agent):
    return fleet.workers[agent].relay


async def relaying(fleet):
    depth = await fleet.fabric.transport.depth(fleet.fabric.topology.due_queue("echo"))
    return bool(depth and depth.consumers)


async def start_relaying(fleet, agent):
    await fleet.start(agent)
    assert (await (await fleet.client.submit("echo", {"n": -1}, delay=0.1)).result(30)).ok
    await eventually(lambda: relaying(fleet))
    agent.ran.clear()
    return agent


@pytest.mark.usefixtures("quorum")
async def test_a_full_queue_and_a_delivery_limit_lose_nothing_of_a_lane(
    fleet, policy, publishes, monkeypatch
):
    monkeypatch.setattr(janitor, "ROUND", 0.05)
    # With a few batches left in it, the lane also refuses the copy that would start a new count.
    finish, stranded = asyncio.Event(), range(-400, 0)
    await fleet.stop(await fleet.start(echo_agent(version="1")))
    await strand(fleet, stranded)
    policy("cap.", limit(5) | {"delivery-limit": 2})
    await fill(fleet)

    agent = await fleet.start(echo_agent(version="2", work=lambda _: finish.wait(), concurrency=1))
    await eventually(lambda: publishes["refused"] > 5 * len(stranded), 60)
    policy("cap.", {"delivery-limit": 2})
    finish.set()
    await eventually(lambda: set(agent.ran) >= set(stranded), 60)


async def test_many_tasks_that_fall_due_at_a_full_queue_do_not_stall(fleet, policy, publishes):
    agent = await start_relaying(fleet, echo_agent())
    await fleet.pause()
    policy("cap.echo$", limit(5))
    await fill(fleet)
    numbers = range(-600, 0)
    await asyncio.gather(*(fleet.client.submit("echo", {"n": n}, delay=2, reply=False) for n in numbers))
    await eventually(lambda: publishes["refused"] > 2 * len(numbers), 60)

    policy("cap.echo$", limit(10_000))
    await fleet.resume()
    # What the broker had tried to move would take three minutes.
    await eventually(lambda: set(agent.ran) >= set(numbers), 60)


async def test_a_worker_that_holds_too_many_bytes_leaves_due_tasks_to_the_broker(fleet, monkeypatch):
    agent = await start_relaying(fleet, echo_agent())
    go = hold_up_moves(monkeypatch)
    monkeypatch.setattr(relay, "HELD_BYTES", 1)
    held = await fleet.client.submit("echo", {"n": 1}, delay=0.1)
    await eventually(lambda: not relay_of(fleet, agent)._subscriptions)
    assert (await (await fleet.client.submit("echo", {"n": 2}, delay=0.1)).result(30)).ok

    go.set()
    assert (await held.result(30)).ok
    await eventually(lambda: relay_of(fleet, agent)._subscriptions)
    assert agent.ran == [2, 1]


@pytest.mark.usefixtures("quorum")
async def test_a_due_task_passes_by_a_lane_whose_pool_is_gone(fleet, monkeypatch):
    async def never(_):
        pass

    monkeypatch.setattr(janitor.Janitor, "sweep", never)
    await fleet.stop(await fleet.start(echo_agent(version="1")))
    staying = await start_relaying(fleet, echo_agent(version="2"))
    await fleet.workers[staying].fabric.directory.warmed()

    message = Message(fleet.fabric.topology.tasks, "echo", b'{"params": {"n": 7}}')
    assert await fleet.fabric.publisher.send(message, pool="echo@1", delay=0.1)
    await eventually(lambda: staying.ran == [7])
