"""Budgets: who is admitted when, and what is accounted."""

import asyncio
import math
import threading
from contextlib import asynccontextmanager
from decimal import Decimal
from functools import partial

import pytest
from pydantic_core import from_json

from reach_mq import Agent, Budget, ConfigError, Context, Fail, Retry, Status, SyncContext
from reach_mq.store import budgets
from reach_mq.testing import Fabric, fake_context
from tests.support import eventually
from tests.support.waiting import has_status

MODEL = Budget("model", requests="3/min", tokens="1000/min")


@asynccontextmanager
async def spenders(**options):
    """Two capabilities on one budget, on the manual clock. `fabric.admitted` has the names of their tasks."""
    agent, admitted = Agent("a"), []

    async def ask(ctx: Context, name: str = "", estimate: int = 0, used: int | None = None, pause: int = 0):
        async with ctx.spend(MODEL, tokens=estimate) as spent:
            admitted.append(name)
            spent["tokens"] = estimate if used is None else used
            if pause:
                await spent.pause(str(pause))

    for capability in ("ask", "other"):
        agent.capability(capability, **options)(ask)
    async with Fabric(agent, clock="manual") as fabric:

        async def submit(name, capability="ask", priority=4, expires=None, **params):
            task = await fabric.client.submit(
                capability, {"name": name, **params}, priority=priority, expires=expires
            )
            await fabric.advance(0)
            return task

        fabric.admitted, fabric.submit = admitted, submit
        yield fabric


async def test_capabilities_share_a_sliding_window():
    async with spenders() as fabric:
        await fabric.submit("a")
        await fabric.advance(30)
        for name, capability in zip("bcde", ["other", "ask"] * 2, strict=True):
            await fabric.submit(name, capability)
        for seconds, admitted in ((29, "abc"), (2, "abcd"), (28, "abcd"), (2, "abcde")):
            await fabric.advance(seconds)
            assert "".join(fabric.admitted) == admitted


async def test_what_is_not_used_is_given_back_and_an_excess_is_owed():
    async with spenders() as fabric:
        await fabric.submit("a", estimate=1000, used=100)
        await fabric.submit("b", estimate=900, used=1500)
        await fabric.submit("c", estimate=1)
        assert fabric.admitted == ["a", "b"]
        await fabric.advance(61)
        assert fabric.admitted == ["a", "b", "c"]


async def test_waiters_go_by_priority_and_then_by_age_and_their_records_say_so():
    async with spenders() as fabric:
        await fabric.submit("full", estimate=1000)
        tasks = [
            await fabric.submit(name, estimate=600, priority=priority)
            for name, priority in (("old", 4), ("young", 4), ("urgent", 9))
        ]
        store = fabric._workers[0].store
        assert [(await store.record(task.id)).on_budget for task in tasks] == ["model"] * 3
        await fabric.advance(200)
        assert fabric.admitted == ["full", "urgent", "old", "young"]
        assert [(await store.record(task.id)).on_budget for task in tasks] == [None] * 3


async def test_a_pause_holds_everyone():
    async with spenders() as fabric:
        await fabric.submit("a", pause=20)
        await fabric.submit("b", "other")
        await fabric.advance(19)
        assert fabric.admitted == ["a"]
        await fabric.advance(1)
        assert fabric.admitted == ["a", "b"]


async def test_an_estimate_above_the_limit_fails_at_once():
    async with spenders() as fabric:
        reply = await (await fabric.submit("a", estimate=1001)).result()
    assert (reply.error.code, reply.attempts, reply.usage) == ("too_large", 1, {})
    assert "1000/min" in reply.error.message


def blocking(ctx: SyncContext):
    with ctx.spend(SLOW) as spent:
        spent["cost"] = 0.1


async def awaiting(ctx: Context):
    async with ctx.spend(SLOW) as spent:
        spent["cost"] = 0.1


SLOW = Budget("slow", requests="1/s")


@pytest.mark.parametrize(
    ("handler", "isolate"),
    [(awaiting, False), (blocking, False), pytest.param(blocking, True, marks=pytest.mark.slow)],
)
async def test_waiting_spends_no_timeout(site, handler, isolate):
    site.agent.capability("job", timeout=0.6, retries=0, isolate=isolate)(handler)
    replies = [await site.run() for _ in range(2)]
    assert [reply.usage for reply in replies] == [{"slow": {"requests": 1, "cost": 0.1}}] * 2
    assert all(reply.ok for reply in replies)


async def test_the_timeout_goes_on_after_the_wait(site):
    @site.agent.capability("job", timeout=0.2, retries=0)
    async def job(ctx: Context):
        async with ctx.spend(MODEL, tokens=7):
            await asyncio.Event().wait()

    reply = await site.run()
    assert (reply.status, reply.usage) == (Status.TIMEOUT, {"model": {"requests": 1, "tokens": 7}})


@pytest.mark.parametrize("handler", [awaiting, blocking])
async def test_a_waiter_ends_at_its_deadline_or_a_cancel_and_frees_its_slot(site, handler):
    site.agent.capability("job")(handler)
    await site.start()
    await site.store.change(budgets.pause, "slow", 600)
    overdue, cancelled = await site.submit(expires=0.5), await site.submit()
    await eventually(lambda: site.workers[0].budgets.waiting("job").get("slow"))
    await cancelled.cancel()
    assert (await overdue.result(30)).status is Status.TIMEOUT
    await eventually(lambda: not site.workers[0].attempts and not site.workers[0].budgets.rooms)


async def test_the_reply_of_a_cancelled_task_says_what_its_handler_spent_in_the_end(site):
    began, may_end = threading.Event(), threading.Event()

    @site.agent.capability("job")
    def job(ctx: SyncContext):
        with ctx.spend(MODEL, tokens=900) as spent:
            began.set()
            may_end.wait(30)
            spent["tokens"] = 7

    task = await site.submit()
    await eventually(began.is_set)
    await task.cancel()
    may_end.set()
    await eventually(lambda: not site.workers[0].attempts)
    assert (await site.store.record(task.id)).reply.usage == {"model": {"requests": 1, "tokens": 7}}


async def test_a_step_waits_for_its_budget_and_spends_once_over_suspensions():
    agent = Agent("a")

    @agent.capability("job", durable=True)
    async def job(ctx: Context):
        async def ask():
            async with ctx.spend(MODEL, tokens=600):
                pass

        for n in range(3):
            await ctx.step(f"ask {n}", ask)
            await ctx.sleep(f"nap {n}", 5)

    async with Fabric(agent, clock="manual") as fabric:
        task = await fabric.client.submit("job")
        await fabric.advance(120)
        assert not (await task.status()).ended
        await fabric.advance(10)
        assert (await task.result(30)).usage == {"model": {"requests": 3, "tokens": 1800}}


async def test_a_waiter_that_a_shutdown_hands_back_has_spent_nothing(site):
    site.agent.capability("job")(awaiting)
    await site.start()
    await site.store.change(budgets.pause, "slow", 600)
    task = await site.submit()
    await eventually(lambda: site.workers[0].budgets.waiting("job"))
    await site.stop()
    record = await site.store.record(task.id)
    assert (record.status, record.retries, record.usage, record.on_budget) == (Status.RETRYING, 0, None, None)


@pytest.mark.parametrize("note_comes", ["in_time", "late", "during_the_next_run"])
async def test_only_a_run_that_goes_on_is_said_to_wait_for_a_budget(site, note_comes):
    began, may_end = asyncio.Queue(), asyncio.Event()

    @site.agent.capability("job")
    async def job(ctx: Context):
        began.put_nowait(None)
        await may_end.wait()
        may_end.clear()
        raise Retry(after=0 if note_comes == "during_the_next_run" else 600)

    task = await site.submit()
    await began.get()
    first_run = await site.store.record(task.id)
    note = partial(site.store.change, budgets.note_waiting, task.id, first_run.token, "slow")
    if note_comes == "in_time":
        await note()
        assert (await site.store.record(task.id)).on_budget == "slow"
    may_end.set()
    if note_comes == "during_the_next_run":
        await began.get()
    else:
        await eventually(lambda: has_status(task, Status.RETRYING))
    if note_comes != "in_time":
        await note()
    assert (await site.store.record(task.id)).on_budget is None
    await task.cancel()


async def test_a_lower_limit_counts_what_was_spent_under_the_higher(site):
    await site.start(_anyone())

    async def admitted(limit, tokens):
        quota, ask = Budget("model", tokens=limit)._quota, budgets.Ask("", "", {"tokens": tokens})
        return (await site.store.change(budgets.admit, quota, [ask]))[0]

    asks = [("1000/min", 400), ("500/min", 200), ("500/60s", 100), ("1000/min", 501)]
    assert [await admitted(*ask) for ask in asks] == [1, 0, 1, 0]


async def test_usage_adds_up_over_attempts_and_by_tenant(site):
    counted = Budget("counted")

    @site.agent.capability("job", backoff=0)
    async def job(ctx: Context):
        async with ctx.spend(counted, tokens=100) as spent:
            spent["tokens"] = 10
        if ctx.attempt == 1:
            raise Retry

    replies = [
        await site.run(meta={"tenant": tenant}, idempotency_key=key)
        for tenant, key in ("a1", "a1", "a2", "b3")
    ]
    used = {"counted": {"requests": 2, "tokens": 20}}
    assert [reply.usage for reply in replies] == [used, {}, used, used]
    now = await site.store.now()
    for since in (now - 120, now - 30 * 86400):
        totals = {}
        for rows in await site.store.rows(*(table for _, table in budgets.accounts_between(since, now))):
            for name, amounts in rows.items():
                tenant = from_json(name)[2]
                totals[tenant] = totals.get(tenant, 0) + from_json(amounts)["tokens"]
        assert totals == {"a": 40, "b": 20}


async def test_a_rule_whose_answer_was_lost_counts_once(site):
    site.capability("job")
    task_id, quota = (await site.run()).task_id, MODEL._quota
    first, second = (budgets.Ask(task_id, ticket, {"tokens": 600}) for ticket in "12")
    assert [(await site.store.change(budgets.admit, quota, [first]))[0] for _ in range(2)] == [1, 1]
    for _ in range(2):
        await site.store.change(budgets.settle, quota, first, {"tokens": 450})
    assert (await site.store.change(budgets.admit, quota, [second]))[0] == 0
    assert (await site.store.record(task_id)).usage == {"model": {"tokens": 450}}


async def test_small_asks_of_other_workers_do_not_starve_a_large_one(site):
    await site.start(_anyone())

    async def admitted(ticket, tokens, waited=0):
        ask = budgets.Ask("", ticket, {"tokens": tokens}, waited)
        return (await site.store.change(budgets.admit, MODEL._quota, [ask]))[0]

    assert [await admitted("a", 200), await admitted("large", 900, waited=5), await admitted("b", 10)] == [
        1,
        0,
        1,
    ]
    assert [await admitted("large", 900, waited=300), await admitted("c", 10)] == [0, 0]


async def test_room_is_kept_for_a_starved_ask_even_when_the_window_has_just_emptied():
    async with spenders() as fabric:

        async def admitted(ticket, tokens, waited=0):
            ask = budgets.Ask("", ticket, {"tokens": tokens}, waited)
            return (await fabric._workers[0].store.change(budgets.admit, MODEL._quota, [ask]))[0]

        assert await admitted("small", 10)
        await fabric.advance(62.5)
        assert not await admitted("all", 1000, waited=300)
        await fabric.advance(1)
        assert [await admitted("next", 10), await admitted("all", 1000, waited=301)] == [0, 1]


def _anyone():
    agent = Agent("anyone")
    agent.capability("job")(awaiting)
    return agent


async def test_a_fake_context_counts():
    ctx = fake_context()
    await awaiting(ctx)
    await awaiting(ctx)
    assert ctx.usage == {"slow": {"requests": 2, "cost": 0.2}}


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda: Budget("a", tokens=1000), '"600/min"'),
        (lambda: Budget("a", tokens="0/min"), '"600/min"'),
        (lambda: Budget("open ai"), "letters, digits"),
        (lambda: fake_context().spend("model"), "takes a budget first"),
    ],
)
def test_a_mistake_names_the_fix(mistake, fix):
    with pytest.raises(ConfigError, match=fix):
        mistake()


@pytest.mark.parametrize(
    "amount",
    [-1, None, "5", True, math.nan, math.inf, 1e308, 10**400, 1j, Decimal("sNaN")],
    ids=lambda amount: f"{amount!r:.12}",
)
def test_what_is_no_amount_is_refused(amount):
    with pytest.raises(ConfigError, match="from 0 up"):
        fake_context().spend(MODEL, cost=amount)
    with pytest.raises(ConfigError, match="from 0 up"):
        fake_context().spend(MODEL)["cost"] = amount


async def test_an_estimate_that_grows_too_large_before_its_block_is_refused():
    spent = fake_context().spend(MODEL, cost=Decimal("0.25"))
    spent["tokens"] = 1001
    with pytest.raises(Fail, match="can never fit"):
        await spent.__aenter__()


async def test_a_worker_with_a_budget_refuses_a_store_that_0_1_0_may_share(site):
    await (await site.client._backend.fabric.store()).put("meta", "schema", 1)
    with pytest.raises(ConfigError, match=r"has a budget.*reach store upgrade"):
        await site.start(_anyone())
