"""A lease that has lapsed although its worker lives."""

import asyncio

import pytest

from reach_mq import Agent, Context, Status, Worker
from reach_mq.protocol.messages import Request
from reach_mq.store.records import ClaimRequest, End
from reach_mq.worker import supervisor
from tests.support import eventually
from tests.support.fleet import echo_agent

pytestmark = [pytest.mark.in_memory, pytest.mark.usefixtures("each_store")]


async def test_a_run_that_was_taken_over_adds_nothing_to_the_stored_stream(where, client, monkeypatch):
    monkeypatch.setattr(supervisor, "AUDIT_INTERVAL", 600)  # so that only the fence can stop the old run
    agent, taken_over, old_has_stopped = Agent("teller"), asyncio.Event(), asyncio.Event()

    @agent.capability("tell")
    async def tell(ctx: Context) -> None:
        if ctx.attempt == 1:
            await ctx.emit("old-1")
            await taken_over.wait()
            try:
                await ctx.emit("old-2")
                await asyncio.Event().wait()
            finally:
                old_has_stopped.set()
        taken_over.set()
        await old_has_stopped.wait()
        await ctx.emit("new-1")
        await ctx.emit("new-2")

    def lapse(ledger, task_id):
        if record := ledger.record(task_id):
            record.owner = "a lease that has lapsed"
            ledger.save(record)

    fabric = client._backend.fabric
    async with Worker(agent, **where):
        task, store = await client.submit("tell", updates=True), await fabric.store()
        await eventually(lambda: store.updates(task.id))
        await store.change(lapse, task.id)
        await fabric.publisher.send(
            fabric.publisher.message_for(Request(task_id=task.id, capability="tell", updates=True))
        )
        assert (await task.result(30)).attempts == 2
    assert [update.data for update in await store.updates(task.id)] == ["old-1", "new-1", "new-2"]


async def test_a_worker_that_has_just_started_gives_lapsed_leases_time_to_be_renewed(fleet, monkeypatch):
    monkeypatch.setenv("REACH_LEASE", "300")
    store, request = await fleet.fabric.store(), Request(task_id="t", capability="echo")
    # As after an outage: the claim's worker lives, but has not yet renewed its lease.
    claimed = await store.claim(request, ClaimRequest("old", "token", "echo@1", "old", repeatable=False))
    agent = await fleet.start(echo_agent(repeatable=False, concurrency=1))

    await fleet.fabric.publisher.send(fleet.fabric.publisher.message_for(request))
    assert (await fleet.client.call("echo", {"n": 1}, priority=0)).ok  # new tasks do not wait

    assert (await store.record("t")).status is Status.RUNNING
    store.renew("old", 60)
    await store.release(claimed, End(await fleet.client.call("echo", {"n": 2})))
    assert ((await store.record("t")).status, agent.ran) == (Status.SUCCEEDED, [1, 2])
