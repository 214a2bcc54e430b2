"""Handlers that fan out, fork and stream, and callers that leave."""

import asyncio
import sqlite3
from contextlib import closing, suppress

import pytest
from pydantic import BaseModel, SecretStr, computed_field

from reach_mq import Agent, Client, Context, Fail, ReachError, Retry, SyncClient, TaskError, Worker
from reach_mq.agents.agent import BuiltinAgent
from reach_mq.store.records import Query
from reach_mq.testing import Fabric
from tests.support import eventually

POOL = """
import multiprocessing
from reach_mq import Agent

agent = Agent("pool")

@agent.capability("sizes")
def sizes() -> list[int]:
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return pool.map(abs, [-1, -2])
"""


@pytest.fixture
def agent():
    return Agent("test", calls=["*"])


def test_the_signals_of_a_handlers_own_processes_do_not_stop_the_worker(reach, tmp_path):
    (tmp_path / "pool.py").write_text(POOL)
    worker = reach.spawn("worker", "pool.py").wait_for("worker ready")
    assert [reach.run("call", "sizes", "--timeout", "30").returncode for _ in range(3)] == [0, 0, 0]
    assert not worker.logs("worker stopping")
    worker.terminate()
    assert worker.wait() == 0


async def test_a_step_names_one_child_and_never_gives_the_result_of_other_params(agent):
    @agent.capability("squares")
    async def squares(ctx: Context):
        replies = [await ctx.call("square", {"x": x}, step="square") for x in (2, 3, 2)]
        return [reply.result or reply.error.code for reply in replies]

    async with Fabric(agent) as fabric:
        fabric.stub("square", lambda x: x * x)
        assert (await fabric.client.call("squares")).result == [4, "idempotency_conflict", 4]
        assert fabric.calls("square") == [{"x": 2}]


@pytest.mark.parametrize("step", [None, "pay"])
async def test_a_handlers_own_retry_loop_pays_once_though_the_handler_runs_again(agent, step):
    answers = []

    @agent.capability("pay", repeatable=False)
    async def pay(card: int):
        answers.append("paid" if answers else "declined")
        if answers[-1] == "declined":
            raise Fail("DECLINED")

    @agent.capability("order")
    async def order(ctx: Context):
        while not (await ctx.call("pay", {"card": len(answers) if step else 1}, step=step)).ok:
            pass
        if ctx.attempt == 1:
            raise Retry(after=0)

    async with Fabric(agent) as fabric:
        assert (await fabric.client.call("order")).attempts == 2
    assert answers == ["declined", "paid"]


async def by_pattern(ctx, step):
    return await ctx.call("pay.*", step=step)


async def by_submit(ctx, step):
    try:
        return await (await ctx.submit("pay.card", step=step, require_agent=True)).result()
    except TaskError as error:
        return error.reply


@pytest.mark.parametrize("step", [None, "pay"])
@pytest.mark.parametrize("pay", [by_pattern, by_submit])
@pytest.mark.in_memory
async def test_it_also_pays_once_after_a_refusal_and_through_submit(where, pay, step):
    shop, bank, answers, refused = Agent("shop", calls=["pay.*"]), Agent("bank"), [], asyncio.Event()

    @bank.capability("pay.card", repeatable=False)
    async def card():
        answers.append("paid" if answers else "declined")
        if answers[-1] == "declined":
            raise Fail("DECLINED")

    @shop.capability("order")
    async def order(ctx: Context):
        while not (await pay(ctx, step)).ok:
            refused.set()
            await asyncio.sleep(0.05)
        if ctx.attempt == 1:
            raise Retry(after=0)

    async with Worker(shop, **where), Client(**where) as client:
        task = await client.submit("order")
        await refused.wait()
        async with Worker(bank, **where):
            reply = await task.result()
    assert (reply.ok, reply.attempts, answers) == (True, 2, ["declined", "paid"])


@pytest.mark.parametrize(
    ("method", "option", "advice"),
    [
        ("call", "idempotancy_key", "Did you mean `idempotency_key`?"),
        ("call", "delay", "It takes: step, timeout"),
        ("submit", "timeout", "It takes: step, expires"),
    ],
)
async def test_a_context_refuses_an_option_that_the_client_does_not_have(agent, method, option, advice):
    @agent.capability("parent")
    async def parent(ctx: Context):
        await getattr(ctx, method)("child", **{option: 1})

    async with Fabric(agent) as fabric:
        fabric.stub("child", 1)
        message = (await fabric.client.call("parent")).error.message
        assert f"`ctx.{method}` has no option `{option}`. {advice}" in message
        assert not fabric.calls("child")


async def test_under_one_step_each_part_of_a_text_is_a_child_of_its_own(agent):
    router = BuiltinAgent("router")
    router.capability("reach.route")(
        lambda text, split: [{"capability": "shout", "text": part, "score": 1} for part in text.split()]
    )

    @agent.capability("shout")
    async def shout(text: str):
        return text.upper()

    @agent.capability("desk")
    async def desk(ctx: Context):
        return [reply.unwrap() for reply in await ctx.ask("one two", split=True, step="answer")]

    async with Fabric(agent, router) as fabric:
        assert (await fabric.client.call("desk")).unwrap() == ["ONE", "TWO"]


@pytest.mark.parametrize(
    ("errors", "code", "attempts"),
    [
        ([Fail("NO"), Fail("NO")], "NO", 1),
        ([ConnectionError(), TimeoutError()], "handler_error", 2),
        ([ConnectionError(), KeyError()], "handler_error", 1),
    ],
)
async def test_the_errors_of_a_task_group_keep_their_meaning(agent, errors, code, attempts):
    @agent.capability("fan", retries=1)
    async def fan():
        raise ExceptionGroup("from a task group", errors)

    async with Fabric(agent) as fabric:
        reply = await fabric.client.call("fan")
    assert (reply.error.code, reply.attempts) == (code, attempts)


async def test_the_queued_children_of_a_failed_parent_never_start(agent):
    paid, gate = [], asyncio.Event()

    @agent.capability("pay", concurrency=1)
    async def pay(n: int):
        paid.append(n)
        await gate.wait()

    @agent.capability("pay_all")
    async def pay_all(ctx: Context):
        calls = [asyncio.create_task(ctx.call("pay", {"n": n})) for n in range(5)]
        await eventually(lambda: paid)
        for call in calls:
            call.cancel()
        raise Fail("ENOUGH")

    async with Fabric(agent) as fabric:
        await fabric.client.call("pay_all")
        gate.set()
        await fabric.client.call("pay", {"n": 99})
    assert paid == [0, 99]


async def test_a_stopping_worker_still_runs_its_handlers_children_and_nothing_else(agent, where):
    ran, gate = [], asyncio.Event()

    @agent.capability("child")
    async def child(who: str):
        ran.append(who)

    @agent.capability("parent", repeatable=False)
    async def parent(ctx: Context):
        ran.append("parent")
        await gate.wait()
        (await ctx.call("child", {"who": "own"})).unwrap()

    async with Client(**where) as client:
        worker = await Worker(agent, **where, grace=60).__aenter__()
        task = await client.submit("parent")
        await eventually(lambda: ran)
        stopped = asyncio.create_task(worker.__aexit__())
        await eventually(lambda: not worker.ready)
        stranger = await client.submit("child", {"who": "stranger"})
        gate.set()
        await stopped
        assert ((await task.result(30)).ok, await stranger.status()) == (True, "queued")
    assert ran == ["parent", "own"]


@pytest.mark.in_memory
async def test_a_store_outage_during_a_submit_does_not_fail_the_parent(agent, where, monkeypatch):
    monkeypatch.setattr("reach_mq.store.sqlite.BUSY_TIMEOUT", 0.05)
    agent.capability("child")(lambda: None)

    @agent.capability("parent", repeatable=False)
    async def parent(ctx: Context):
        with closing(sqlite3.connect(where["store"].removeprefix("sqlite:///"))) as other:
            other.execute("BEGIN IMMEDIATE")
            submitting = asyncio.create_task(ctx.submit("child"))
            await asyncio.wait([submitting], timeout=0.5)
        return (await (await submitting).result()).status

    async with Worker(agent, **where), Client(**where) as client:
        assert (await client.call("parent")).result == "succeeded"


async def test_an_unknown_outcome_outlasts_the_result_ttl(agent, monkeypatch):
    monkeypatch.setenv("REACH_RESULT_TTL", "0.2")
    agent.capability("charge", repeatable=False)(lambda: 1 / 0)
    agent.capability("other")(lambda: None)
    async with Fabric(agent) as fabric:
        await fabric.client.call("charge", idempotency_key="k")
        await fabric.client.call("other", idempotency_key="k")

        async def forgotten():
            return not (await fabric.client.call("other", idempotency_key="k")).replayed

        await eventually(forgotten)
        assert (await fabric.client.call("charge", idempotency_key="k")).error.code == "outcome_unknown"
        assert len(fabric.calls("charge")) == 1


class Room(BaseModel):
    side: float
    password: SecretStr | None = None

    @computed_field
    def area(self) -> float:
        return self.side**2


async def test_a_model_as_params_arrives_whole_or_is_refused(agent):
    @agent.capability("measure")
    async def measure(room: Room) -> float:
        return room.area

    async with Fabric(agent) as fabric:
        rooms = [Room(side=3), Room(side=float("nan")), Room(side=3, password="x")]
        whole, nan, secret = [await fabric.client.call("measure", room) for room in rooms]
    assert (whole.result, "is nan" in nan.error.message, "stars" in secret.error.message) == (
        9,
        True,
        True,
    )


async def test_an_endless_generator_stops_at_the_limit_of_a_result(agent, monkeypatch):
    monkeypatch.setenv("REACH_MAX_MESSAGE_BYTES", "1024")

    @agent.capability("talk")
    async def talk():
        while True:
            yield "x" * 100

    async with Fabric(agent) as fabric:
        reply = await fabric.client.call("talk")
    assert (reply.error.code, reply.chunks) == ("too_large", 9)


@pytest.mark.in_memory
async def test_closing_a_client_cancels_a_stream_that_was_left_and_ends_its_calls(agent, where):
    running, stopped = [], []

    @agent.capability("talk")
    async def talk(ctx: Context, who: str):
        running.append(who)
        await ctx.emit("hello")
        try:
            await asyncio.Event().wait()
        finally:
            stopped.append(who)

    async with Worker(agent, **where, grace=0):
        async with Client(**where) as client:
            call = asyncio.create_task(client.call("talk", {"who": "call"}))
            await eventually(lambda: running)
            stream = client.stream("talk", {"who": "stream"})
            await anext(stream)
        assert (await asyncio.wait_for(call, 30)).error.code == "unavailable"
        await eventually(lambda: stopped == ["stream"])


async def test_a_stream_ends_by_its_timeout_even_if_the_worker_is_frozen(reach, where, tmp_path):
    source = "import time, reach_mq\nagent = reach_mq.Agent('a')\n@agent.capability('x')\nasync def x(): time.sleep(99)"
    (tmp_path / "frozen.py").write_text(source)
    await asyncio.to_thread(reach.spawn("worker", "frozen.py").wait_for, "worker ready")
    async with Client(**where) as client:
        with pytest.raises(TaskError, match="timeout"):
            await anext(client.stream("x", timeout=1))


async def test_a_submit_that_is_abandoned_before_it_is_sent_leaves_no_waiting_record(agent):
    agent.capability("work")(lambda: None)
    async with Fabric(agent) as fabric:
        await fabric.client.submit("work")
        store = await fabric.client._backend.fabric.store()
        submitting = asyncio.create_task(fabric.client.submit("work", idempotency_key="left"))
        await asyncio.sleep(0)
        submitting.cancel()
        with suppress(asyncio.CancelledError):
            await submitting
        assert [record.status for record in await store.find(Query(key="left"))] == ["cancelled"]


def test_a_client_serves_one_loop_after_another_and_a_closed_ones_task_says_so(reach, where):
    reach.spawn("worker", "workers.text").wait_for("worker ready")
    client = Client(**where)
    assert all(asyncio.run(client.call("text.keywords", {"text": "x"}, timeout=30)).ok for _ in range(2))
    with SyncClient(**where) as blocking:
        task = blocking.submit("text.keywords", {"text": "x"})
    with pytest.raises(ReachError, match="closed"):
        task.result()
