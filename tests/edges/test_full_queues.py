"""A queue at its length limit drains, and holds up no other."""

import asyncio
from contextlib import contextmanager

import pytest

from reach_mq import ReachError
from reach_mq.admin import dead
from reach_mq.execution.executor import Executor
from reach_mq.transport.base import Refused
from tests.support import eventually
from tests.support.fleet import echo_agent


def limit(length):
    return {"max-length": length, "overflow": "reject-publish"}


async def fill(fleet, capability="echo"):
    """With requests that have no id, until the broker refuses. Gives how many it took."""
    for n in range(10_000):
        try:
            await fleet.publish(capability, params={"n": n})
        except Refused:
            return n
    raise AssertionError("The policy never applied.")


@pytest.mark.parametrize("limited", ["cap.echo$", "cap."], ids=["the shared queue", "its lane too"])
async def test_a_full_queue_of_requests_without_ids_drains(fleet, policy, monkeypatch, limited):
    forward, refilled, held = Executor.send_again, asyncio.Event(), []

    async def once_the_queue_is_full_again(*args, **options):
        held.append(args)
        await refilled.wait()
        await forward(*args, **options)

    monkeypatch.setattr(Executor, "send_again", once_the_queue_is_full_again)
    policy(limited, limit(3))
    agent = await fleet.start(echo_agent(concurrency=8))
    accepted = 0
    while len(held) < 8:
        accepted += await fill(fleet)
    accepted += await fill(fleet)
    refilled.set()

    await eventually(lambda: len(agent.ran) >= accepted, 60)
    await fleet.stop(agent)
    assert (len(agent.ran), await fleet.depth("cap.echo")) == (accepted, 0)


async def test_a_caller_is_told_which_queue_is_full_and_can_submit_again(fleet, policy, monkeypatch):
    await fleet.start(echo_agent())
    await fleet.pause()
    policy("cap.echo$", limit(1))
    await fill(fleet)
    with monkeypatch.context() as patch, pytest.raises(ReachError) as refusal:
        patch.setattr("reach_mq.client.broker.CONFIRM_TIMEOUT", 2)
        await fleet.client.submit("echo")
    reply = await fleet.client.call("echo", timeout=2)

    assert refusal.value.code == "unconfirmed"
    for message in (refusal.value.message, reply.error.message):
        assert (
            f"`{fleet.fabric.topology.shared_queue('echo')}` refused it" in message
            and "add workers" in message
        )
    await fleet.resume()
    assert (await (await fleet.client.submit("echo", task_id=refusal.value.task_id)).result(30)).ok


@contextmanager
def trying_again_soon(broker):
    """Quorum queues that are declared within this try a full target again after 2 s, and not after 180."""
    setting = "application:set_env(rabbit, dead_letter_worker_publisher_confirm_timeout, {})"
    broker.eval(setting.format(2000))
    try:
        yield
    finally:
        broker.eval(setting.format(180_000))


@pytest.mark.parametrize("its_worker", ["paused", "gone"])
async def test_delayed_tasks_at_a_full_queue_hold_up_no_other_capability(fleet, broker, policy, its_worker):
    crowded = await fleet.start(echo_agent(), echo_agent("other", capability="other"))
    await fleet.pause()
    if its_worker == "gone":
        await fleet.stop(crowded)
        with trying_again_soon(broker):
            await fleet.fabric.transport.declare(fleet.fabric.topology.due("echo"))
    policy("cap.echo$", limit(5))
    await fill(fleet)
    delayed = [await fleet.client.submit("echo", delay=1) for _ in range(40)]

    # Behind a stalled rung these would take three minutes.
    for _ in range(2):
        assert (await (await fleet.client.submit("other", delay=1)).result(60)).ok

    await fleet.resume()
    if its_worker == "gone":
        await fleet.start(crowded)
    assert all([(await task.result(60)).ok for task in delayed])


async def test_a_full_dead_queue_or_callback_queue_stops_no_task(fleet, policy):
    async def fail(n):
        raise ValueError

    await fleet.start(echo_agent(work=fail, concurrency=1, breaker=None))
    policy("(dead.echo|cap.reach.callback)", limit(1))
    tasks = [await fleet.client.submit("echo", callback_url="https://example.com/hook") for _ in range(4)]

    async def settled():
        return {letter.task_id for letter in await dead.letters(fleet.fabric)} == {task.id for task in tasks}

    for task in tasks:
        await task.result(30)
    await eventually(settled)
    assert await fleet.depth("dead") > 0
