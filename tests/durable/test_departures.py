"""A worker leaves in good order while its durable handlers are at work, also with an agent in another language."""

import asyncio
import json

import pytest

from reach_mq import Context, Status
from reach_mq.execution.durable import idling
from reach_mq.store.records import Alert
from reach_mq.topology import Binding, Queue, Topology
from reach_mq.transport import transport_for
from reach_mq.transport.base import Consumer, Message
from tests.support import eventually


def stuck_once(site, name, ctx=None):
    async def function():
        site.did.append(name)
        if ctx:
            await ctx.emit(f"{name} {site.did.count(name)}")
        if site.did.count(name) == 1:
            await asyncio.Event().wait()
        return name

    return function


async def replace_the_worker(site, once):
    await eventually(lambda: once in site.did)
    await site.stop()
    await site.start()


async def test_only_the_step_in_flight_is_done_again_and_its_chunks_are_taken_back(site):
    @site.durable()
    async def job(ctx: Context):
        await ctx.step("one", site.effect("one"))
        await ctx.emit("between")
        return await ctx.step("two", stuck_once(site, "two", ctx))

    task = await site.submit(updates=True)
    await replace_the_worker(site, once="two")
    assert (await task.result(30)).result == "two"
    assert site.did == ["one", "two", "two"]
    updates = [(each.kind, each.data) async for each in task.updates()]
    assert updates == [("chunk", "between"), ("chunk", "two 1"), ("rewind", 1), ("chunk", "two 2")]


async def test_an_unrepeatable_step_that_is_cut_short_is_neither_repeated_nor_undone(site):
    site.capability("refund")

    @site.durable()
    async def job(ctx: Context):
        await ctx.on_failure("pay", "refund", {})
        return await ctx.step("pay", stuck_once(site, "pay"), repeatable=False)

    task = await site.submit()
    await replace_the_worker(site, once="pay")
    assert (await task.result(30)).error.code == "outcome_unknown"
    replay = site.client.task((await site.settle(task.id, "paid")).new_task_id)
    assert ((await replay.result(30)).result, site.did) == ("paid", ["pay"])


async def test_a_run_that_waits_is_parked_and_not_handed_back(site, monkeypatch):
    monkeypatch.setattr(idling, "LINGER", 600)

    @site.durable()
    async def job(ctx: Context):
        return await ctx.wait("answer")

    task = await site.submit()
    await eventually(task.waits)
    assert await task.status() is Status.RUNNING
    await site.stop()
    assert await task.status() is Status.WAITING
    await task.signal("answer", 42)
    await site.start()
    reply = await task.result(30)
    assert (reply.result, reply.attempts) == (42, 1)


async def test_a_call_goes_on_with_the_same_child(site):
    ids, work = set(), stuck_once(site, "child")

    @site.agent.capability("child")
    async def child(ctx: Context):
        ids.add(ctx.task_id)
        return await work()

    @site.durable()
    async def job(ctx: Context):
        return (await ctx.call("child")).unwrap()

    task = await site.submit()
    await replace_the_worker(site, once="child")
    assert ((await task.result(30)).result, len(ids)) == ("child", 1)


async def test_a_process_that_is_closing_starts_no_relay(site):
    site.capability("job")
    await site.start()
    relay = site.workers[0].fabric.parked
    await site.stop()
    relay.on_alert(Alert("committed-at-the-last-moment"))
    assert not relay.busy


class Foreigner:
    """An agent that has only docs/reference/protocol.md, and no store. It answers when the test says so."""

    def __init__(self, where):
        self.transport, self.namespace = transport_for([where["url"]], "foreign"), where["namespace"]
        self.deliveries = []

    async def start(self):
        topology, probes = Topology(self.namespace, "classic"), Queue("probes", exclusive=True)
        await self.transport.open()
        await self.transport.declare(topology.base())
        await self.transport.subscribe(
            Consumer(lambda: topology.capability("slug"), self.deliveries.append, 9)
        )
        layout = (probes, Binding(queue="probes", exchange=topology.control, key="workers"))
        await self.transport.subscribe(Consumer(lambda: layout, self._beat, None))

    def _beat(self, delivery):
        if (order := json.loads(delivery.message.body))["type"] == "probe":
            offers = {"slug": {"digest": "slug-1", "running": 0, "concurrency": 9}}
            beat = {"type": "heartbeat", "instance": "slugs-1", "agent": "slugs@1", "capabilities": offers}
            self._send(f"{self.namespace}.control", f"to.{order['sender']}", beat)

    def _send(self, exchange, key, body, **fields):
        self.transport.broker.publish(
            Message(exchange, key, json.dumps({"version": 1, **body}).encode(), **fields)
        )

    async def request(self, number):
        await eventually(lambda: len(self.deliveries) > number)
        return json.loads(self.deliveries[number].message.body)

    async def answer(self, number, **reply):
        request, delivery = await self.request(number), self.deliveries[number]
        body = {"task_id": request["task_id"], "status": "succeeded", **reply}
        self._send("", delivery.message.reply_to, body, correlation_id=delivery.message.correlation_id)
        delivery.ack()


@pytest.fixture
async def foreigner(site):
    await (agent := Foreigner(site.where)).start()
    yield agent
    await agent.transport.close()


@pytest.mark.parametrize("how", ["call", "join"])
async def test_a_foreign_agent_s_answer_is_journaled(site, foreigner, how):
    @site.durable()
    async def job(ctx: Context):
        reply = await ctx.call("slug") if how == "call" else (await ctx.join([await ctx.submit("slug")]))[0]
        return reply.unwrap(), await ctx.wait("go")

    task = await site.submit()
    await foreigner.answer(0, result="a-slug")
    await site.suspended(task, "signal go")
    await task.signal("go", 1)
    assert ((await task.result(30)).result, len(foreigner.deliveries)) == (["a-slug", 1], 1)


async def test_a_foreign_agent_that_has_answered_a_submit_is_not_asked_again(site, foreigner):
    answered = asyncio.Event()

    @site.durable()
    async def job(ctx: Context):
        child = await ctx.submit("slug")
        await ctx.step("meanwhile", answered.wait)
        await ctx.wait("go")
        return (await ctx.join([child]))[0].unwrap()

    task = await site.submit()
    await foreigner.answer(0, result="a-slug")
    answered.set()
    await site.suspended(task, "signal go")
    await task.signal("go", 1)
    assert ((await task.result(30)).result, len(foreigner.deliveries)) == ("a-slug", 1)


async def test_a_foreign_agent_is_asked_again_under_the_same_key_if_its_caller_has_left(site, foreigner):
    @site.durable()
    async def job(ctx: Context):
        return (await ctx.call("slug")).unwrap()

    task = await site.submit()
    first = await foreigner.request(0)
    await site.stop()
    await foreigner.answer(0, result="lost")
    await site.start()
    await foreigner.answer(1, result="a-slug")
    assert (await task.result(30)).result == "a-slug"
    assert (await foreigner.request(1))["idempotency_key"] == first["idempotency_key"]


async def test_a_foreign_agent_cannot_be_an_undo(site, foreigner):
    @site.durable()
    async def job(ctx: Context):
        await ctx.discover()
        await ctx.on_failure("book", "slug", {})
        await ctx.step("book", site.effect("book"))

    reply = await site.run()
    assert "Register a Python capability that calls it" in reply.error.message
    assert site.did == []
