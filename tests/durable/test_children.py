"""The children of durable handlers, and their undos."""

import asyncio

import pytest

from reach_mq import Context, Fail, Retry, Status, TaskError
from tests.support import eventually


def again_once(ctx):
    if ctx.attempt == 1:
        raise Retry


def asks(site, name="ask"):
    @site.durable(name)
    async def ask(ctx: Context, n: int = 0):
        return await ctx.wait("answer", question=n)


async def test_a_child_keeps_its_id_and_a_failure_that_was_gone_on_from_stands(site):
    site.capability("card", Fail("DECLINED"), "paid by card")
    site.capability("wallet")
    seen = []

    @site.durable()
    async def job(ctx: Context):
        card = await ctx.call("card")
        wallet = await ctx.call("wallet", {"n": ctx.attempt}, step="pay")
        seen.append((card.task_id, card.error.code, wallet.task_id, wallet.result))
        again_once(ctx)

    assert (await site.run()).ok
    assert seen[0] == seen[1]
    assert site.did == ["card", "wallet"]


async def test_a_child_s_failure_that_does_not_stand_is_tried_again_under_a_new_id(site):
    site.capability("flaky", Fail("NO"), "yes")
    ids = set()

    @site.durable()
    async def job(ctx: Context):
        reply = await ctx.call("flaky")
        ids.add(reply.task_id)
        if not reply.ok:
            raise Retry
        return reply.result

    assert ((await site.run()).result, len(ids)) == ("yes", 2)


async def test_a_refusal_stands_too(site):
    @site.durable()
    async def job(ctx: Context):
        try:
            await ctx.submit("nobody")
        except TaskError as error:
            site.did.append((error.code, error.task_id))
        await ctx.step("other way", lambda: None)
        again_once(ctx)

    assert (await site.run()).ok
    assert site.did[0][0] == "capability_not_found" and site.did[0] == site.did[1]


async def test_equal_calls_within_and_outside_a_step_stay_apart(site):
    site.capability("count", 1, 2, 3)

    @site.durable()
    async def job(ctx: Context):
        async def count():
            return (await ctx.call("count")).result

        counts = [await ctx.step("within", count), await count(), await count()]
        again_once(ctx)
        return counts

    assert (await site.run()).result == [1, 2, 3]


async def test_a_step_of_a_child_is_a_name_too(site):
    site.capability("count")

    @site.durable()
    async def job(ctx: Context):
        for _ in range(2):
            await ctx.call("count", step="count")

    assert "put the index in the name" in (await site.run()).error.message


async def test_a_parent_gives_up_its_slot_to_children_that_wait_and_lists_their_waits(site):
    asks(site)

    @site.durable("middle")
    async def middle(ctx: Context):
        return [reply.result async for reply in ctx.map("ask", [{"n": n} for n in range(3)], window=2)]

    @site.durable()
    async def job(ctx: Context):
        return (await ctx.call("middle")).result

    task = await site.submit()
    await site.suspended(task, "child middle")
    for n in range(3):

        async def open_wait(n=n):
            return next((wait for wait in await task.waits() if wait.question == n), None)

        wait = await eventually(open_wait)
        await site.client.task(wait.task_id).signal(wait.name, n * 10)
    assert (await task.result(30)).result == [0, 10, 20]


async def test_a_recursion_needs_only_one_slot(site):
    @site.durable(concurrency=1)
    async def job(ctx: Context, n: int):
        if n < 2:
            return n
        tasks = [await ctx.submit("job", {"n": n - step}) for step in (1, 2)]
        return sum(reply.unwrap() for reply in await ctx.join(tasks))

    assert (await site.run("job", {"n": 4})).result == 3


async def test_a_cancel_reaches_called_and_joined_children_and_no_other(site):
    asks(site)
    ids = {}

    @site.durable()
    async def job(ctx: Context):
        loose, joined = [await ctx.submit("ask", {"n": n}) for n in range(2)]
        ids.update(loose=loose.id, joined=joined.id)
        await asyncio.gather(ctx.join([joined]), ctx.call("ask", {"n": 2}))

    task = await site.submit()
    await site.suspended(task)

    async def all_wait():
        return len(waits := await task.waits()) == 3 and waits

    waits = await eventually(all_wait)
    await task.cancel()
    for wait in waits:
        if wait.task_id != ids["loose"]:
            assert (await site.client.task(wait.task_id).result(30)).status is Status.CANCELLED
    assert not (await site.client.task(ids["loose"]).status()).ended


async def test_a_call_with_a_timeout_ends_although_its_parent_is_parked(site):
    asks(site)

    @site.durable()
    async def job(ctx: Context):
        return (await ctx.call("ask", timeout=1)).status

    assert (await site.run()).result == "timeout"


@pytest.mark.parametrize(("happened", "result"), [(True, "receipt"), (False, "wallet")])
async def test_a_child_s_unknown_outcome_stops_its_parent_until_it_is_settled(site, happened, result):
    site.capability("card", ConnectionError(), repeatable=False)
    site.capability("wallet")

    @site.durable()
    async def job(ctx: Context):
        reply = await ctx.call("card")
        return reply.result if reply.ok else (await ctx.call("wallet")).result

    reply = await site.run()
    assert (reply.error.code, site.did) == ("outcome_unknown", ["card"])
    settled = await site.settle(reply.task_id, "receipt", happened=happened)
    assert (await site.client.task(settled.new_task_id).result(30)).result == result
    assert site.did.count("card") == 1


async def test_work_hands_on_to_itself_past_the_depth_limit(site):
    @site.durable()
    async def job(ctx: Context, left: int):
        await ctx.step("work", site.did.append, left)
        if left:
            await ctx.submit(ctx.capability, {"left": left - 1}, new_path=True)

    await site.run("job", {"left": 20})
    await eventually(lambda: 0 in site.did)


def books(site, ending, hotel_undo="unbooked"):
    site.capability("flight.cancel")
    site.capability("hotel.cancel", hotel_undo, retries=0)

    @site.durable()
    async def job(ctx: Context):
        for part in ("flight", "hotel"):
            await ctx.on_failure(part, f"{part}.cancel")
            await ctx.step(part, site.effect(part))
        await ending(ctx)
        return "booked"


UNDONE = ["flight", "hotel", "hotel.cancel", "flight.cancel"]


async def _fail(ctx):
    again_once(ctx)
    raise Fail("NO_CAR")


@pytest.mark.parametrize("hotel_undo", ["unbooked", KeyError()], ids=["undone", "an undo fails"])
async def test_an_undone_booking_is_not_said_to_be_booked(site, hotel_undo):
    books(site, _fail, hotel_undo)
    task = await site.submit(idempotency_key="trip")
    assert (await task.result(30)).error.code == "NO_CAR"
    assert (await site.run(idempotency_key="trip")).error.code == "undone"
    await site.undone(task)
    assert site.did == UNDONE


@pytest.mark.parametrize("how", ["cancel", "deadline"])
async def test_a_task_that_ends_while_it_waits_is_undone(site, how):
    books(site, lambda ctx: ctx.wait("approval"))
    task = await site.submit(expires=1.5 if how == "deadline" else None)
    await site.suspended(task)
    if how == "cancel":
        await task.cancel()
    await site.undone(task)
    assert site.did == UNDONE


async def test_a_success_is_not_undone(site):
    books(site, lambda ctx: asyncio.sleep(0))
    reply = await site.run()
    assert (await site.store.record(reply.task_id)).journal.undoing is None
    assert (site.did, await site.store.marks(1)) == (UNDONE[:2], [])


async def test_undos_wait_for_running_children_and_cancel_the_others(site):
    asks(site)
    began, may_end, ids = asyncio.Event(), asyncio.Event(), []

    @site.agent.capability("slow")
    async def slow():
        began.set()
        await may_end.wait()
        site.did.append("slow")

    async def ending(ctx):
        ids.extend([(await ctx.submit("ask")).id, (await ctx.submit("slow", delay=600)).id])
        await ctx.submit("slow")
        await began.wait()
        raise Fail("NO_CAR")

    books(site, ending)
    task = await site.submit()
    await task.result(30)
    for task_id in ids:
        assert (await site.client.task(task_id).result(30)).status is Status.CANCELLED
    assert site.did == UNDONE[:2]
    may_end.set()
    await site.undone(task)
    assert site.did == [*UNDONE[:2], "slow", *UNDONE[2:]]


async def test_an_unknown_outcome_is_not_undone_until_it_is_settled(site):
    books(site, lambda ctx: ctx.step("pay", site.effect("pay", OSError()), repeatable=False))
    reply = await site.run()
    assert (await site.store.record(reply.task_id)).journal.undoing is None
    replay = site.client.task((await site.settle(reply.task_id, happened=False)).new_task_id)
    assert (await replay.result(30)).error.code == "settled_failed"
    await site.undone(replay)
    assert site.did == [*UNDONE[:2], "pay", *UNDONE[2:]]


async def test_an_undo_that_nobody_offers_is_refused_before_its_effect(site):
    @site.durable()
    async def job(ctx: Context):
        await ctx.on_failure("flight", "flight.cancle")
        await ctx.step("flight", site.effect("flight"))

    assert ((await site.run()).error.code, site.did) == ("capability_not_found", [])


async def test_an_undo_makes_the_failure_before_it_stand(site):
    site.capability("refund")

    @site.durable(timeout=0.3)
    async def job(ctx: Context):
        try:
            return await ctx.step("card", site.effect("card", Fail("NO"), "paid by card"))
        except Fail:
            await ctx.on_failure("pay", "refund")
            if ctx.attempt == 1:
                await asyncio.Event().wait()
            return "paid by wallet"

    assert (await site.run()).result == "paid by wallet"
