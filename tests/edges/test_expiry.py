"""A record that expires must never let a task run that had ended, or a child run twice."""

import asyncio

import pytest

from reach_mq import Agent, Context, Reply, Retry, Status
from reach_mq.execution.executor import Executor
from reach_mq.protocol.messages import Request, new_task_id
from reach_mq.store.records import ClaimRequest, End, Query
from tests.support import eventually
from tests.support.fleet import echo_agent

pytestmark = pytest.mark.usefixtures("short_ttl", "each_store")


@pytest.fixture
def short_ttl(monkeypatch):
    monkeypatch.setenv("REACH_RESULT_TTL", "0.5")


async def gone(store, *task_ids):
    async def all_gone():
        await store.prune()
        return not await store.records(task_ids)

    await eventually(all_gone)


async def outlive_the_ttl(store):
    """Until a task that ends now has expired."""
    request = Request(task_id=new_task_id(), capability="clock")
    claimed = await store.claim(request, ClaimRequest("clock", "token", "clock@1", "clock"))
    await store.release(claimed, End(Reply(status=Status.SUCCEEDED)))
    await gone(store, request.task_id)


@pytest.mark.parametrize("waits_in", ["the ladder", "its queue"])
async def test_a_cancelled_payment_stays_cancelled_until_its_message_has_come(fleet, waits_in):
    agent, store = await fleet.start(echo_agent()), await fleet.fabric.store()
    await fleet.pause("echo")
    task = await fleet.client.submit("echo", delay=2 if waits_in == "the ladder" else None)
    assert await task.cancel() is Status.CANCELLED

    await outlive_the_ttl(store)
    assert await fleet.client.task(task.id).status() is Status.CANCELLED
    await fleet.resume("echo")

    await gone(store, task.id)  # which it can only be once a worker has answered its message
    assert agent.ran == []


async def test_a_cancel_outlasts_the_last_message_of_an_id_that_was_submitted_twice(fleet):
    agent, store = await fleet.start(echo_agent()), await fleet.fabric.store()
    for delay in (1, 4):
        task = await fleet.client.submit("echo", task_id="twice", delay=delay)
    assert await task.cancel() is Status.CANCELLED
    behind_it = await fleet.client.submit("echo", {"n": 7}, delay=4.5)
    await gone(store, task.id)
    assert ((await behind_it.result(30)).ok, agent.ran) == (True, [7])


@pytest.mark.in_memory
async def test_the_child_of_a_cancelled_parent_does_not_start_once_that_is_forgotten(fleet):
    parent = Agent("parent", calls=["echo"])

    @parent.capability("order")
    async def order(ctx: Context):
        await ctx.call("echo", timeout=None)

    child, store = await fleet.start(echo_agent(), parent), await fleet.fabric.store()
    await fleet.pause("echo")
    task = await fleet.client.submit("order")
    await eventually(lambda: fleet.depth("cap.echo"))
    await task.cancel()
    await gone(store, task.id)

    await fleet.resume("echo")
    assert (await fleet.client.call("echo", {"n": 7}, priority=0)).ok
    assert child.ran == [7]


@pytest.mark.parametrize("waits", ["for its retry", "in its first attempt"])
@pytest.mark.in_memory
async def test_a_paid_child_is_remembered_for_as_long_as_its_parent_may_ask_again(fleet, waits):
    parent, go_on = Agent("parent", calls=["echo"]), asyncio.Event()

    @parent.capability("order")
    async def order(ctx: Context) -> bool:
        paid = await ctx.call("echo")
        if ctx.attempt > 1:
            return paid.replayed
        await go_on.wait()
        raise Retry(0.1)

    child, store = await fleet.start(echo_agent(), parent), await fleet.fabric.store()
    task = await fleet.client.submit("order")
    (payment,) = await eventually(lambda: store.find(Query(status=Status.SUCCEEDED, capability="echo")))
    if waits == "for its retry":
        await fleet.pause("order")
        go_on.set()
    await outlive_the_ttl(store)
    await outlive_the_ttl(store)
    go_on.set()
    await fleet.resume("order")

    assert ((await task.result(30)).result, child.ran) == (True, [0])
    await gone(store, task.id, payment.task_id)


async def test_a_copy_that_waits_for_its_key_carries_the_deadline_of_its_record(fleet, monkeypatch):
    """It may outlive its record, and `timeout_ms` would then count from the start again."""
    send_again, copies, may_end = Executor.send_again, [], asyncio.Event()

    async def note(executor, delivery, request, again):
        copies.append(request)
        await send_again(executor, delivery, request, again)

    monkeypatch.setattr(Executor, "send_again", note)
    agent = await fleet.start(echo_agent(work=lambda _: may_end.wait()))
    await fleet.publish(task_id="first", idempotency_key="k")
    await eventually(lambda: agent.ran)
    await fleet.publish(task_id="second", idempotency_key="k", timeout_ms=60_000)
    await eventually(lambda: copies)
    may_end.set()

    record = await (await fleet.fabric.store()).record("second")
    assert copies[0].deadline.timestamp() == pytest.approx(record.deadline, abs=0.001)
