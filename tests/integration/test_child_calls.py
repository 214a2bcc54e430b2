"""`ctx.call` and `ctx.submit` on a real broker: what a child inherits, its key, and the guards."""

import asyncio
from collections import Counter

import pika
import pytest

from reach_mq import Agent, Client, Context, Fail, Retry, SyncContext, Worker
from tests.support import eventually

pytestmark = pytest.mark.in_memory


@pytest.fixture
def agent():
    return Agent("family", calls=["child", "kin.*"])


@pytest.fixture
async def client(where):
    async with Client(**where) as client:
        yield client


async def test_a_child_inherits_trace_and_deadline(agent, client, where):
    seen = {}

    @agent.capability("child")
    async def child(name: str, ctx: Context):
        seen[name] = ctx.trace_id, ctx.deadline

    @agent.capability("parent")
    def parent(ctx: SyncContext):
        seen["parent"] = ctx.trace_id, ctx.deadline
        ctx.call("child", {"name": "called"}).unwrap()
        ctx.call("child", {"name": "greedy"}, timeout=9999).unwrap()
        ctx.call("child", {"name": "modest"}, timeout=30).unwrap()
        ctx.submit("child", {"name": "submitted"})

    async with Worker(agent, **where):
        assert (await client.call("parent", trace_id="order-7", timeout=1000)).ok
        await eventually(lambda: "submitted" in seen)
    assert {trace for trace, _ in seen.values()} == {"order-7"}
    deadline = seen["parent"][1]
    assert seen["called"][1] == seen["greedy"][1] == deadline
    assert seen["modest"][1] < deadline
    assert seen["submitted"][1] is None


@pytest.mark.on_broker
async def test_a_child_inherits_priority_and_overtakes_a_backlog(agent, client, where):
    order, gate, sent = [], asyncio.Event(), asyncio.Event()

    @agent.capability("child", concurrency=1)
    async def child(name: str):
        order.append(name)
        await gate.wait()

    @agent.capability("parent")
    async def parent(ctx: Context):
        await ctx.submit("child", {"name": "humble"}, priority=0)
        await ctx.submit("child", {"name": "urgent"})
        sent.set()

    async with Worker(agent, **where):
        for _ in range(10):
            await client.submit("child", {"name": "backlog"})
        await client.submit("parent", priority=9)
        await sent.wait()
        gate.set()
        await eventually(lambda: len(order) == 12)
    assert order.index("urgent") <= 2
    assert order[-1] == "humble"


async def test_cancelling_a_parent_cancels_its_calls_and_spares_its_submits(agent, client, where):
    started, cancelled, gate, submitted = set(), set(), asyncio.Event(), []

    @agent.capability("kin.leaf")
    async def leaf(name: str):
        started.add(name)
        try:
            await gate.wait()
        except asyncio.CancelledError:
            cancelled.add(name)
            raise

    @agent.capability("child")
    async def child(ctx: Context):
        await ctx.call("kin.leaf", {"name": "grandchild"})

    @agent.capability("parent")
    async def parent(ctx: Context):
        submitted.append((await ctx.submit("kin.leaf", {"name": "submitted"})).id)
        await ctx.call("child")

    async with Worker(agent, **where):
        task = await client.submit("parent")
        await eventually(lambda: len(started) == 2)
        await task.cancel()
        await eventually(lambda: cancelled)
        gate.set()
        assert (await client.task(submitted[0]).result(30)).ok
    assert cancelled == {"grandchild"}


async def test_a_parent_that_runs_again_skips_the_children_that_succeeded(agent, client, where):
    runs = Counter()

    @agent.capability("child")
    async def child(name: str, attempt: int = 0):
        runs[name] += 1
        if name == "shaky" and runs[name] == 1:
            raise Fail("NOT_YET")
        return [runs[name], attempt]

    @agent.capability("parent")
    async def parent(ctx: Context):
        replies = [
            await ctx.call("child", {"name": "twice"}),
            await ctx.call("child", {"name": "twice"}),
            await ctx.call("child", {"name": "step", "attempt": ctx.attempt}, step="draft"),
            await ctx.call("child", {"name": "changed", "attempt": ctx.attempt}),
            await ctx.call("child", {"name": "shaky"}),
        ]
        if ctx.attempt == 1:
            raise Retry(after=0)
        return [[reply.unwrap(), reply.replayed] for reply in replies]

    async with Worker(agent, **where):
        assert (await client.call("parent")).unwrap() == [
            [[1, 0], True],
            [[2, 0], True],
            [[1, 1], True],
            [[2, 2], False],
            [[2, 0], False],
        ]
        assert (await client.call("parent")).ok
    assert (runs["twice"], runs["step"]) == (4, 2), "another parent has children of its own"


async def test_an_explicit_key_is_used_verbatim(agent, client, where):
    @agent.capability("child")
    async def child(ctx: Context):
        return ctx.idempotency_key

    @agent.capability("parent")
    async def parent(ctx: Context):
        return (await ctx.call("child", idempotency_key="order-7", step="pay")).unwrap()

    async with Worker(agent, **where):
        assert (await client.call("parent")).unwrap() == "order-7"
        assert (await client.call("child", idempotency_key="order-7")).replayed


async def test_a_childs_failure_becomes_its_parents(agent, client, where):
    @agent.capability("child")
    async def child():
        raise Fail("ORDER_NOT_FOUND", "No such order.")

    @agent.capability("parent")
    async def parent(ctx: Context):
        return (await ctx.call("child")).unwrap()

    async with Worker(agent, **where):
        reply = await client.call("parent")
    assert (reply.status, reply.error.code, reply.attempts) == ("failed", "ORDER_NOT_FOUND", 1)


@pytest.mark.parametrize("method", ["call", "submit"])
async def test_an_agent_may_call_only_what_it_lists(agent, client, where, method):
    runs = []

    @agent.capability("kinsman")
    async def kinsman():
        runs.append(1)

    @agent.capability("parent")
    async def parent(ctx: Context):
        (await getattr(ctx, method)("kinsman")).unwrap()

    async with Worker(agent, **where):
        error = (await client.call("parent")).error
    assert (error.code, runs) == ("forbidden", [])
    assert "parent → kinsman" in error.message
    assert "calls" in error.message


@pytest.mark.on_broker
async def test_a_loop_is_refused_at_once_and_no_queue_grows(client, where, broker):
    runs, agents = [], []
    for name, following in ("ab", "bc", "ca"):

        def relay(name=name, following=following):
            async def handler(ctx: Context):
                runs.append(name)
                return (await ctx.call(following)).unwrap()

            return handler

        agents.append(Agent(name, calls=[following]))
        agents[-1].capability(name)(relay())

    with pika.BlockingConnection(pika.URLParameters(where["url"] + "%2F")) as connection:
        channel, namespace = connection.channel(), where["namespace"]
        async with Worker(*agents, **where):
            tap = channel.queue_declare("", exclusive=True).method.queue
            channel.queue_bind(tap, f"{namespace}.tasks", "#")
            reply = await client.call("a")
        queues = [tap, *(f"{namespace}.cap.{name}" for name in "abc")]
        depths = [channel.queue_declare(queue, passive=True).method.message_count for queue in queues]
    assert (reply.error.code, reply.attempts, runs) == ("call_loop", 1, ["a", "b", "c"])
    assert "a → b → c → a" in reply.error.message
    assert depths == [3, 0, 0, 0], "three tasks were ever published, and none is left"
    assert [name for name in broker.names("queues", namespace) if ".dead." in name or ".delay." in name] == []


async def test_a_submit_may_recur_until_it_is_too_deep(agent, client, where, monkeypatch):
    monkeypatch.setenv("REACH_MAX_DEPTH", "3")
    tasks = []

    @agent.capability("child")
    async def child(ctx: Context):
        tasks.append(ctx.task_id)
        await ctx.submit("child")

    async with Worker(agent, **where):
        await client.submit("child")
        await eventually(lambda: len(tasks) >= 4)
        error = (await client.task(tasks[3]).result(30)).error
    assert (error.code, len(tasks)) == ("too_deep", 4), "the root and three levels below it"
    assert "child → child" in error.message
    assert "REACH_MAX_DEPTH" in error.message
