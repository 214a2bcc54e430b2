"""Steps: what is recorded, what comes back, and what runs again."""

import asyncio
import threading
from datetime import date

import pytest
from pydantic import BaseModel

from reach_mq import Agent, ConfigError, Context, Fail, ReachError, Retry, Status, StepError, SyncContext
from reach_mq.store import journal
from tests.support import eventually


class Claim(BaseModel):
    amount: int
    day: date


class Declined(Fail):
    pass


CLAIM = Claim(amount=5, day=date(2026, 1, 2))


def again_once(ctx):
    if ctx.attempt == 1:
        raise Retry


async def test_a_finished_step_is_not_done_again_and_gives_the_same_on_every_run(site):
    seen = []

    def typed() -> Claim:
        site.did.append(threading.current_thread() is not threading.main_thread())
        return CLAIM

    @site.durable()
    async def job(ctx: Context):
        seen.append(
            [
                await ctx.step("annotated", typed),
                await ctx.step("given", site.effect("given", CLAIM), type=Claim),
                await ctx.step("json", site.effect("json", (1, date(2026, 1, 2)))),
                await ctx.step("none", site.effect("none", None)),
                ctx.key("pay"),
            ]
        )
        again_once(ctx)

    assert (await site.run()).attempts == 2
    assert site.did == [True, "given", "json", "none"]
    assert seen[0] == seen[1]
    assert seen[0][:4] == [CLAIM, CLAIM, [1, "2026-01-02"], None]


async def test_a_def_handler_has_the_same(site):
    @site.durable()
    def job(ctx: SyncContext):
        first = ctx.step("async", site.effect("async"))
        second = ctx.step("def", lambda: site.did.append("def") or 2)
        again_once(ctx)
        return [first, second]

    assert (await site.run()).result == ["async", 2]
    assert site.did == ["async", "def"]


async def test_a_declined_card_is_not_tried_again_once_the_wallet_has_paid(site):
    caught = []

    @site.durable()
    async def job(ctx: Context):
        try:
            paid = await ctx.step("card", site.effect("card", Declined("NO", "Empty."), "card"))
        except Declined as error:
            caught.append((error.code, error.message))
            paid = await ctx.step("wallet", site.effect("wallet"), repeatable=False)
        again_once(ctx)
        return paid

    assert (await site.run()).result == "wallet"
    assert site.did == ["card", "wallet"]
    assert caught == [("NO", "Empty.")] * 2


async def test_each_use_of_a_name_comes_back_in_order(site):
    seen = []

    @site.durable()
    async def job(ctx: Context):
        for _ in range(3):
            try:
                seen.append(await ctx.step("try", site.effect("try", KeyError("a"), OSError("b"), 3)))
            except StepError as error:
                seen.append((error.step, error.type, error.message))
        again_once(ctx)

    await site.run()
    assert seen == [("try", "KeyError", "'a'"), ("try", "OSError", "b"), 3] * 2
    assert len(site.did) == 3


@pytest.mark.parametrize("gone_on", [False, True])
async def test_a_failure_that_the_handler_ends_with_is_tried_again(site, gone_on):
    @site.durable()
    async def job(ctx: Context):
        try:
            return await ctx.step("fetch", site.effect("fetch", ConnectionError(), "got"))
        finally:
            if gone_on:
                await ctx.step("tidy", site.effect("tidy"))

    reply = await site.run()
    assert (reply.result, reply.attempts) == ("got", 2)
    assert site.did.count("tidy") == gone_on


async def test_an_uncaught_step_error_counts_as_its_cause(site):
    @site.durable()
    async def job(ctx: Context):
        await ctx.step("bug", site.effect("bug", KeyError("x")))

    reply = await site.run()
    assert (reply.error.code, reply.error.message, reply.attempts) == ("handler_error", "KeyError: 'x'", 1)


async def test_retries_count_from_the_last_finished_step(site):
    @site.durable(retries=1)
    async def job(ctx: Context):
        for n in range(4):
            await ctx.step(f"s{n}", site.effect(f"s{n}", ConnectionError(), n))
        await ctx.step("down", site.effect("down", ConnectionError()))

    reply = await site.run()
    assert (reply.status, site.did.count("s3"), site.did.count("down")) == (Status.FAILED, 2, 2)


async def test_a_step_within_a_failed_step_is_not_done_again(site):
    @site.durable()
    async def job(ctx: Context):
        async def outer():
            await ctx.step("inner", site.effect("inner"))
            return await site.effect("outer", Fail("NO"), "done")()

        try:
            await ctx.step("outer", outer)
        except Fail:
            return await ctx.step("outer", outer)

    assert (await site.run()).result == "done"
    assert site.did == ["inner", "outer", "outer"]


async def test_a_branch_s_failure_does_not_lose_the_step_in_flight_beside_it(site):
    began, failed = asyncio.Event(), asyncio.Event()

    async def fail_first():
        await began.wait()
        try:
            await site.effect("quick", ConnectionError(), "quick")()
        finally:
            failed.set()

    async def slow():
        began.set()
        await failed.wait()
        await asyncio.sleep(0.05)
        return await site.effect("slow")()

    @site.durable()
    async def job(ctx: Context):
        await asyncio.gather(ctx.step("quick", fail_first), ctx.step("slow", slow, repeatable=False))

    assert (await site.run()).ok
    assert site.did == ["quick", "slow", "quick"]


async def test_a_new_task_with_the_key_goes_on_from_the_journal(site):
    @site.durable()
    async def job(ctx: Context, n: int):
        await ctx.step("first", site.effect("first"))
        return await ctx.step("second", site.effect("second", Fail("NO"), "yes"))

    assert (await site.run("job", {"n": 1}, idempotency_key="k")).error.code == "NO"
    assert (await site.run("job", {"n": 2}, idempotency_key="k")).error.code == "idempotency_conflict"
    assert (await site.run("job", {"n": 1}, idempotency_key="k")).result == "yes"
    assert site.did == ["first", "second", "second"]


@pytest.mark.parametrize("first", [Fail("NO"), Retry()], ids=["fail", "retry"])
async def test_an_unrepeatable_step_starts_again_after_a_refusal(site, first):
    @site.durable()
    async def job(ctx: Context):
        return await ctx.step("pay", site.effect("pay", first, "paid"), repeatable=False)

    await site.run(idempotency_key="k")
    assert (await site.run(idempotency_key="k")).result == "paid"
    assert site.did == ["pay", "pay"]


def pays(site, outcome):
    @site.durable()
    async def job(ctx: Context):
        try:
            paid = await ctx.step("pay", site.effect("pay", outcome), repeatable=False)
        except Fail as error:
            return error.code
        except BaseException:
            return await ctx.step("other way", site.effect("other way"))
        return paid


@pytest.mark.parametrize("outcome", [ConnectionError("reset"), object()], ids=["raised", "unrecordable"])
async def test_any_other_end_of_an_unrepeatable_step_stops_the_handler(site, outcome):
    pays(site, outcome)
    reply = await site.run(idempotency_key="k")
    assert reply.error.code == "outcome_unknown"
    assert f"reach settle {reply.task_id}" in reply.error.message and "`pay`" in reply.error.message
    assert (await site.run(idempotency_key="k")).error.code == "outcome_unknown"
    assert site.did == ["pay"]


@pytest.mark.parametrize(("happened", "result"), [(True, "receipt"), (False, "settled_failed")])
async def test_a_settled_task_goes_on_as_a_replay(site, happened, result):
    pays(site, ConnectionError())
    reply = await site.run()
    settled = await site.settle(reply.task_id, "receipt", happened=happened)
    assert (await site.client.task(settled.new_task_id).result(30)).result == result
    assert await site.client.task(reply.task_id).result() == reply
    assert (await site.settle(reply.task_id)).refusal.code == "nothing_to_settle"
    assert site.did == ["pay"]


async def test_an_unrepeatable_step_that_returns_after_the_timeout_settles_itself(site):
    may_return = threading.Event()

    def pay():
        site.did.append("pay")
        may_return.wait(30)
        return "paid"

    @site.durable(timeout=0.2)
    async def job(ctx: Context):
        return await ctx.step("pay", pay, repeatable=False)

    reply = await site.run(idempotency_key="k")
    assert reply.error.code == "outcome_unknown"
    may_return.set()

    async def replay():
        return (await site.store.record(reply.task_id)).continued_as

    assert (await site.client.task(await eventually(replay)).result(30)).result == "paid"
    assert site.did == ["pay"]


async def test_a_model_without_a_type_is_an_error_that_names_the_fix(site):
    @site.durable()
    async def job(ctx: Context, repeatable: bool):
        await ctx.step("read", site.effect("read", CLAIM), repeatable=repeatable)

    for repeatable in (True, False):
        assert "`type=`" in (await site.run("job", {"repeatable": repeatable})).error.message
    assert len(site.did) == 2


async def test_bad_use_names_the_fix(site):
    @site.durable("twice")
    async def twice(ctx: Context):
        for _ in range(2):
            await ctx.step("turn", site.effect("turn"))

    @site.durable("nested")
    async def nested(ctx: Context):
        await ctx.step("outer", ctx.wait, "approval")

    @site.durable("joining")
    async def joining(ctx: Context):
        await ctx.step("outer", ctx.join, [], type=list)

    @site.agent.capability("plain")
    async def plain(ctx: Context):
        await ctx.step("turn", site.effect("never"))

    assert "put the index in the name" in (await site.run("twice")).error.message
    assert "before or after the step" in (await site.run("nested")).error.message
    assert "before or after the step" in (await site.run("joining")).error.message
    assert "`durable=True`" in (await site.run("plain")).error.message
    assert site.did == ["turn"]
    with pytest.raises(ConfigError, match="Give that to the step"):
        Agent("a").capability("b", durable=True, repeatable=False)(plain)


@pytest.mark.parametrize(("limit", "most"), [("MAX_ENTRIES", 3), ("MAX_BYTES", 450)])
async def test_a_full_journal_ends_the_task(site, monkeypatch, limit, most):
    monkeypatch.setattr(journal, limit, most)
    recorded = []

    @site.durable()
    async def job(ctx: Context):
        for n in range(9):
            try:
                recorded.append(await ctx.step(f"s{n}", lambda: "x" * 100))
            except Exception:
                site.did.append("went on")

    error = (await site.run()).error
    assert (error.code, len(recorded), site.did) == ("too_large", 3, [])
    assert "`File`" in error.message


async def test_children_do_not_count_against_the_journals_limit(site, monkeypatch):
    monkeypatch.setattr(journal, "MAX_ENTRIES", 3)
    site.capability("child")

    @site.durable()
    async def job(ctx: Context):
        for n in range(5):
            (await ctx.call("child", {"n": n})).unwrap()
        return await ctx.step("last", lambda: "done")

    assert (await site.run()).result == "done"


async def test_a_steps_key_follows_from_its_name_and_the_tasks_key(site):
    @site.durable(retries=0)
    async def job(ctx: Context):
        site.did.append((ctx.key("pay"), ctx.key("refund")))
        raise Fail("DECLINED")

    for key in ("one", "one", "other"):
        await site.run(idempotency_key=key)
    first, again, other = site.did
    assert first == again and len({*first, *other}) == 4


async def test_each_step_that_is_done_has_an_event_without_its_value(site):
    @site.durable()
    async def job(ctx: Context):
        await ctx.step("read", site.effect("read", "a secret"))
        await ctx.step("send", site.effect("send", Retry(), None))

    await site.run()
    steps = [(event["name"], event["status"]) for event in site.events if event["kind"] == "step_finished"]
    assert steps == [("read", "succeeded"), ("send", "failed"), ("send", "succeeded")]
    assert "a secret" not in str(site.events)


async def test_a_settled_value_that_does_not_fit_can_be_settled_again(site):
    @site.durable("order")
    async def order(ctx: Context):
        return {
            "receipt": await ctx.step("charge", site.effect("charge", OSError()), type=str, repeatable=False)
        }

    @site.durable()
    async def job(ctx: Context):
        return (await ctx.call("order", step="place")).unwrap()

    first = await site.run()
    assert "`--result` is the value of the step `charge` of `order`" in first.error.message
    second = await site.client.task((await site.settle(first.task_id, 5)).new_task_id).result(30)
    (child_id,) = (await site.store.record(second.task_id)).journal.unsure.values()
    assert "Give a value that fits" in (await site.client.task(child_id).result()).error.message
    with pytest.raises(ReachError, match=f"went on as {second.task_id}"):
        await site.client.task(first.task_id).signal("go")
    third = site.client.task((await site.settle(second.task_id, "r1")).new_task_id)
    assert ((await third.result(30)).result, site.did) == ({"receipt": "r1"}, ["charge"])


async def test_wrong_arguments_are_no_unknown_outcome(site):
    @site.durable()
    async def job(ctx: Context):
        await ctx.step("pay", site.effect("pay"), "one too many", repeatable=False)

    error = (await site.run()).error
    assert error.code == "handler_error" and "cannot take its arguments" in error.message
