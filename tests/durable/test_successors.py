"""The time between a durable task and the one that goes on from its journal: a replay, a retry, or a second task."""

import asyncio

import pytest

from reach_mq import Context, Fail, ReachError, Status, WaitTimeout
from reach_mq.admin import dead
from tests.support import eventually


def books(site, name="job"):
    """Its first payment has an unknown outcome."""
    site.capability("refund")

    @site.durable(name)
    async def book(ctx: Context):
        await ctx.on_failure("pay", "refund", {})
        return await ctx.step("pay", site.effect("pay", OSError("reset")), repeatable=False)


async def ends_in_doubt(site):
    task = await site.submit()
    assert (await task.result(30)).error.code == "outcome_unknown"
    return task


async def refusal(task, name, data):
    with pytest.raises(ReachError) as raised:
        await task.signal(name, data)
    return raised.value.code


@pytest.mark.parametrize("how", ["settled", "forced"])
async def test_a_replay_that_is_cancelled_before_it_starts_has_the_undos_called(site, how):
    books(site)
    task = await ends_in_doubt(site)
    await site.stop()
    if how == "settled":
        replay_id = (await site.settle(task.id, "paid")).new_task_id
    else:
        (handled,) = await dead.replay(site.client._backend.fabric, [task.id], force=True)
        replay_id = handled.new_task_id
    assert await site.client.task(replay_id).cancel() is Status.CANCELLED
    await site.start()
    await site.undone(task)
    assert site.did == ["pay", "refund"]


@pytest.mark.parametrize("replay_starts", [False, True])
async def test_a_settled_child_is_undone_if_its_parent_s_replay_never_comes_to_it(site, replay_starts):
    books(site, "book")

    @site.durable()
    async def job(ctx: Context):
        if site.did:
            raise Fail("CHANGED_MY_MIND")
        await ctx.call("book")

    task = await ends_in_doubt(site)
    await site.stop()
    replay = site.client.task((await site.settle(task.id, "paid")).new_task_id)
    if not replay_starts:
        await replay.cancel()
    await site.start()
    assert not (await replay.result(30)).ok
    await eventually(lambda: "refund" in site.did)
    assert site.did == ["pay", "refund"]


@pytest.mark.parametrize("asked_again", [False, True])
async def test_undos_wait_for_the_replay_of_a_child(site, asked_again):
    site.capability("tidy")
    children = []

    @site.durable("book")
    async def book(ctx: Context):
        await ctx.step("pay", site.effect("pay", OSError("reset")), repeatable=False)
        await ctx.wait("confirmed")

    @site.durable()
    async def job(ctx: Context):
        await ctx.on_failure("tidy", "tidy", {})
        children.append(child := await ctx.submit("book"))
        await ctx.wait("join")
        await ctx.join([child])

    task = await site.submit()
    await site.suspended(task)
    assert (await site.client.task(children[0].id).result(30)).error.code == "outcome_unknown"
    replay = site.client.task((await site.settle(children[0].id, "paid")).new_task_id)
    await site.suspended(replay)
    if asked_again:  # by a task that is parked behind the replay
        await task.signal("join")
        await site.suspended(task, "child book")
    await task.cancel()
    await site.undone(task)
    assert await replay.status() is Status.CANCELLED


async def two_tasks(site, params=None, **options):
    """The first is suspended, and no worker has seen the second."""

    @site.durable()
    async def job(ctx: Context, n: int = 0):
        with pytest.raises(WaitTimeout):
            await ctx.wait("quick", timeout=0)
        return [await ctx.wait("first"), await ctx.wait("second")]

    first = await site.submit(idempotency_key="k")
    await site.suspended(first, "signal first")
    await site.stop()
    return first, await site.client.submit("job", params, idempotency_key="k", **options)


async def test_a_task_that_no_worker_has_seen_answers_signals_as_the_holder_of_its_key(site):
    first, second = await two_tasks(site)
    await first.signal("first", 1)
    assert await refusal(second, "quick", 0) == "wait_timeout"
    assert await refusal(second, "first", 2) == "already_answered"
    await second.signal("second", 3)
    assert await refusal(first, "second", 4) == "already_answered"
    await site.start()
    assert [(await each.result(30)).result for each in (first, second)] == [[1, 3], [1, 3]]


@pytest.mark.parametrize("other", [{"params": {"n": 1}}, {"meta": {"tenant": "other"}}])
async def test_a_signal_to_a_task_that_only_shares_the_key_does_not_reach_its_holder(site, other):
    first, second = await two_tasks(site, **other)
    await second.signal("first", "not for you")
    await site.start()
    assert (await second.result(30)).error.code == "idempotency_conflict"
    assert [each.name for each in await first.waits()] == ["first"]


async def test_a_wait_that_was_left_still_times_out_for_good(site):
    @site.durable()
    async def job(ctx: Context):
        waiting = asyncio.create_task(ctx.wait("left", timeout=0.2))
        await eventually(lambda: site.store.journal(ctx.task_id, "waits"))
        waiting.cancel()
        await asyncio.wait([waiting])
        await ctx.wait("other")

    task = await site.submit()
    await site.suspended(task, "signal other")
    suspended_at = await site.store.now()

    async def is_over():
        return await site.store.now() > suspended_at + 0.2

    await eventually(is_over)
    assert await refusal(task, "left", 1) == "wait_timeout"


async def test_a_step_that_is_used_again_gets_the_chunks_of_the_child_that_it_has_streamed(site):
    @site.agent.capability("talk")
    async def talk(ctx: Context):
        site.did.append("talk")
        await ctx.emit("a")
        await ctx.emit("b")
        return "ab"

    @site.durable()
    async def job(ctx: Context):
        heard = []

        async def listen():
            heard.append([chunk async for chunk in ctx.stream("talk", {}, step="talk")])
            raise Fail("MISHEARD")

        for _ in range(2):
            with pytest.raises(Fail):
                await ctx.step("listen", listen)
        return heard

    assert ((await site.run()).result, site.did) == ([["a", "b"], ["a", "b"]], ["talk"])
