"""What a producer can count on, whichever way it reaches the fabric."""

import asyncio
import itertools
import time
from contextlib import aclosing
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

from reach_mq import Agent, Context, Fail, ReachError, Retry, Status, SyncClient, SyncContext, TaskError
from tests.support import eventually


class Sum(BaseModel):
    total: int


@pytest.fixture
async def shop(fabric):
    agent = Agent("shop", "1.2")
    seen = SimpleNamespace(runs=[], gate=asyncio.Event(), stopped=[], fabric=fabric)

    @agent.capability("math.add", aliases=["plus"])
    async def add(a: int, b: int = 1) -> Sum:
        """Adds two numbers."""
        seen.runs.append(a)
        if a < 0:
            raise Fail("NEGATIVE", "Not below zero.", {"a": a})
        return Sum(total=a + b)

    @agent.capability("hold", concurrency=1)
    async def hold(ctx: Context, label: str = ""):
        seen.runs.append(label)
        try:
            await ctx.progress(0.5, "waiting")
            await ctx.emit("first")
            await seen.gate.wait()
        except asyncio.CancelledError:
            seen.stopped.append(label)
            raise
        await ctx.emit("second")
        return label

    @agent.capability("count")
    def count(n: int, ctx: SyncContext, then: str = ""):
        yield from range(n)
        if then == "fail":
            raise Fail("ENOUGH")
        if then == "retry" and ctx.attempt == 1:
            raise Retry(after=0)

    seen.client = await fabric.start(agent)
    yield seen
    seen.gate.set()


async def test_a_call_gives_the_result_and_who_made_it(shop):
    reply = await shop.client.call("math.add", {"a": 2, "b": 3}, trace_id="a" * 32)
    assert reply.unwrap(Sum) == Sum(total=5)
    assert (reply.status, reply.error, reply.attempts, reply.replayed) == ("succeeded", None, 1, False)
    assert (reply.capability, reply.agent, reply.trace_id) == ("math.add", "shop@1.2", "a" * 32)


@pytest.mark.parametrize("name", ["plus", "math.*"])
async def test_an_alias_or_a_pattern_reaches_the_capability(shop, name):
    reply = await shop.client.call(name, {"a": 2})
    assert (reply.capability, reply.result) == ("math.add", {"total": 3})


async def test_a_business_failure_is_a_reply_and_unwrap_raises_it(shop):
    reply = await shop.client.call("math.add", {"a": -1})
    assert (reply.status, reply.error.code, reply.error.details) == ("failed", "NEGATIVE", {"a": -1})
    with pytest.raises(TaskError) as raised:
        reply.unwrap()
    assert (raised.value.code, raised.value.reply, shop.runs) == ("NEGATIVE", reply, [-1])


def nested(depth):
    value = 1
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("capability", "params", "code", "hint"),
    [
        ("math.ad", {}, "capability_not_found", "Did you mean `math.add`?"),
        ("Math.Add", {}, "capability_not_found", "Did you mean `math.add`?"),
        ("math.add", {"aa": 1}, "invalid_params", "Did you mean `a`?"),
        ("math.add", {"a": "x"}, "invalid_params", "a: Input should be a valid integer"),
        ("math.add", {}, "invalid_params", "a: Field required"),
        ("math.add", [1], "invalid_params", "mapping"),
        ("math.add", {"a": float("nan")}, "invalid_params", "NaN"),
        ("math.add", {"a": object()}, "invalid_params", "JSON"),
        ("math.add", {"a": nested(100)}, "invalid_params", "100 levels"),
        ("math.add", {"a": "x" * 2**23}, "too_large", "REACH_MAX_MESSAGE_BYTES"),
        ("reach.callback", {}, "forbidden", "callback_url"),
    ],
    ids=itertools.count(),
)
async def test_bad_input_is_rejected_with_the_cause_and_harms_no_other_call(
    shop, capability, params, code, hint
):
    reply = await shop.client.call(capability, params, timeout=30)
    assert (reply.status, reply.error.code) == ("rejected", code)
    assert hint in reply.error.message
    assert (await shop.client.call("math.add", {"a": 1})).ok
    assert shop.runs == [1]


@pytest.mark.parametrize("options", [{}, {"delay": 60}])
async def test_submit_raises_for_an_unknown_capability(shop, options):
    with pytest.raises(ReachError, match=r"math\.add") as raised:
        await shop.client.submit("math.ad", **options)
    assert raised.value.code == "capability_not_found"


async def test_a_directed_call_needs_that_agent(shop):
    assert (await shop.client.call("math.add", {"a": 1}, agent="shop@1.2")).ok
    assert (await shop.client.call("math.add", {"a": 1}, agent="shop@2")).error.code == "no_agent"


async def test_a_call_times_out_and_the_record_has_the_last_word(shop):
    reply = await shop.client.call("hold", timeout=1.5)
    assert (reply.status, reply.error.code) == ("timeout", "timeout")
    assert (await shop.client.task(reply.task_id).result(30)).status == "timeout"
    await eventually(lambda: shop.stopped == shop.runs)


async def test_a_submitted_task_can_be_followed_from_another_client(shop):
    task = await shop.client.submit("hold", {"label": "x"}, reply=False)
    other = (await shop.fabric.client()).task(task.id)
    await eventually(lambda: shop.runs)
    assert await other.status() is Status.RUNNING
    with pytest.raises(TimeoutError):
        await other.result(timeout=0.1)
    shop.gate.set()
    assert (await other.result(30)).result == (await task.result(30)).result == "x"
    assert await other.cancel() is Status.SUCCEEDED


@pytest.mark.parametrize("method", ["status", "result", "cancel"])
async def test_an_unknown_id_is_task_not_found(shop, method):
    with pytest.raises(ReachError) as raised:
        await getattr(shop.client.task("nope"), method)()
    assert raised.value.code == "task_not_found"


async def test_cancel_stops_a_running_task_and_keeps_a_queued_or_delayed_one_from_starting(shop):
    running = await shop.client.submit("hold", {"label": "running"})
    await eventually(lambda: shop.runs)
    queued = await shop.client.submit("hold", {"label": "queued"})
    delayed = await shop.client.submit("hold", {"label": "delayed"}, delay=0.5)
    for task in (delayed, queued, running):
        assert await task.cancel() is Status.CANCELLED
        assert (await task.result(30)).error.code == "cancelled"
    await eventually(lambda: shop.stopped == ["running"])
    shop.gate.set()
    assert (await (await shop.client.submit("hold", {"label": "last"}, delay=1)).result(30)).ok
    assert shop.runs == ["running", "last"]


async def test_a_delayed_task_waits_and_holds_up_no_shorter_one(shop):
    began = time.time()
    late = await shop.client.submit("plus", {"a": 1}, delay=600)
    soon = await shop.client.submit("plus", {"a": 2}, delay=0.6, expires=30)
    assert (await soon.result(30)).result == {"total": 3}
    assert time.time() - began >= 0.59
    assert (await late.status(), shop.runs) == (Status.QUEUED, [2])


async def test_a_task_that_expires_in_the_queue_never_runs(shop):
    await shop.client.submit("hold", {"label": "blocker"})
    await eventually(lambda: shop.runs)
    reply = await (await shop.client.submit("hold", {"label": "late"}, expires=0.2)).result(30)
    assert reply.status == "timeout"
    assert "never started" in reply.error.message
    shop.gate.set()
    assert (await shop.client.call("hold", {"label": "next"})).ok
    assert shop.runs == ["blocker", "next"]


async def test_an_urgent_task_overtakes_the_backlog(shop):
    await shop.client.submit("hold", {"label": "blocker"})
    await eventually(lambda: shop.runs)
    backlog = [await shop.client.submit("hold", {"label": "low"}, priority=0) for _ in range(5)]
    await shop.client.submit("hold", {"label": "urgent"}, priority=9)
    shop.gate.set()
    await backlog[-1].result(30)
    assert shop.runs == ["blocker", "urgent"] + ["low"] * 5


async def test_a_key_replays_a_success_refuses_other_params_and_reruns_a_failure(shop):
    first, second = [await shop.client.call("math.add", {"a": 1}, idempotency_key="k") for _ in range(2)]
    assert (first.replayed, second.replayed, second.result) == (False, True, {"total": 2})
    assert second.task_id != first.task_id
    conflict = await shop.client.call("math.add", {"a": 2}, idempotency_key="k")
    assert conflict.error.code == "idempotency_conflict"
    for _ in range(2):
        await shop.client.call("math.add", {"a": -1}, idempotency_key="fails")
    assert shop.runs == [1, -1, -1]


async def test_many_tasks_with_one_key_at_once_run_once(shop):
    calls = (shop.client.call("math.add", {"a": 7}, idempotency_key="once") for _ in range(20))
    replies = await asyncio.gather(*calls)
    assert [reply.result for reply in replies] == [{"total": 8}] * 20
    assert (shop.runs, sum(not reply.replayed for reply in replies)) == ([7], 1)


async def test_stream_gives_every_chunk_in_order_also_when_replayed(shop):
    for _ in range(2):
        chunks = [chunk async for chunk in shop.client.stream("count", {"n": 300}, idempotency_key="s")]
        assert chunks == list(range(300))


async def test_stream_of_a_plain_handler_gives_its_result(shop):
    assert [chunk async for chunk in shop.client.stream("math.add", {"a": 1})] == [{"total": 2}]


@pytest.mark.parametrize(("then", "code"), [("fail", "ENOUGH"), ("retry", "restarted")])
async def test_stream_raises_when_the_task_fails_or_starts_over(shop, then, code):
    chunks = []
    with pytest.raises(TaskError) as raised:
        async for chunk in shop.client.stream("count", {"n": 2, "then": then}):
            chunks.append(chunk)
    assert (chunks, raised.value.code) == ([0, 1], code)


async def test_chunks_arrive_while_the_task_runs_and_leaving_early_cancels_it(shop):
    async with aclosing(shop.client.stream("hold", {"label": "s"})) as stream:
        assert await anext(stream) == "first"
    await eventually(lambda: shop.stopped == ["s"])


async def test_stored_updates_resume_in_another_client(shop):
    task = await shop.client.submit("hold", updates=True)
    async with aclosing(task.updates()) as updates:
        first = await anext(updates)
    assert (first.seq, first.attempt, first.kind) == (1, 1, "progress")
    assert first.data == {"fraction": 0.5, "message": "waiting"}
    shop.gate.set()
    rest = [u async for u in (await shop.fabric.client()).task(task.id).updates(after=1)]
    assert [(u.seq, u.kind, u.data) for u in rest] == [(2, "chunk", "first"), (3, "chunk", "second")]


async def test_map_keeps_the_order_reads_lazily_and_resumes_by_key(shop):
    taken = []

    def items():
        for a in range(40):
            taken.append(a)
            yield {"a": a}

    def run():
        return shop.client.map("math.add", items(), window=4, key=lambda item: f"row-{item['a']}")

    async with aclosing(run()) as replies:
        assert [(await anext(replies)).result["total"] for _ in range(10)] == list(range(1, 11))
    assert len(taken) <= 10 + 4 + 1
    assert [reply.result["total"] async for reply in run()] == list(range(1, 41))
    assert sorted(shop.runs) == list(range(40))


async def test_unordered_map_takes_an_async_source_and_reports_failures_as_replies(shop):
    async def items():
        for a in (1, -1, 2):
            yield {"a": a}

    statuses = [reply.status async for reply in shop.client.map("math.add", items(), ordered=False)]
    assert sorted(statuses) == ["failed", "succeeded", "succeeded"]


async def test_discover_gives_descriptions_schemas_and_instances(shop):
    (found,) = await eventually(lambda: shop.client.discover("math."))
    assert (found.name, found.description, found.aliases) == ("math.add", "Adds two numbers.", ["plus"])
    assert found.input_schema["required"] == ["a"]
    assert found.output_schema["properties"]["total"]["type"] == "integer"
    assert [(i.agent, i.version, i.healthy) for i in found.instances] == [("shop", "1.2", True)]


async def test_the_sync_client_does_the_same(shop):
    def use():
        with SyncClient(**shop.fabric.client_where) as client:
            assert client.call("plus", {"a": 1}).unwrap(Sum).total == 2
            task = client.submit("count", {"n": 2}, updates=True)
            assert task.result(30).result == [0, 1]
            assert [update.data for update in client.task(task.id).updates()] == [0, 1]
            assert list(client.stream("count", {"n": 3})) == [0, 1, 2]
            replies = client.map("math.add", ({"a": a} for a in range(9)), window=2)
            assert [reply.result["total"] for reply in replies] == list(range(1, 10))
            for _ in client.stream("hold", {"label": "left"}):
                break

    await asyncio.to_thread(use)
    await eventually(lambda: shop.stopped == ["left"])


async def test_an_id_may_come_again_for_the_same_task_only(shop):
    for name in ("math.add", "plus"):
        assert (await (await shop.client.submit(name, {"a": 1}, task_id="order-7")).result(30)).ok
    for name, params in [("math.add", {"a": 2}), ("count", {"a": 1})]:
        with pytest.raises(ReachError) as raised:
            await shop.client.submit(name, params, task_id="order-7")
        assert raised.value.code == "idempotency_conflict"
    with pytest.raises(ReachError, match="does not end in"):
        await shop.client.submit("math.add", {"a": 1}, task_id="order-7/reply")
    assert (shop.runs, await shop.client.task("order-7").status()) == ([1], "succeeded")
