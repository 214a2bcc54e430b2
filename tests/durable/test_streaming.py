"""Chunks of durable handlers, through retries, suspensions and replays."""

import asyncio

import pytest

from reach_mq import Context, Fail, Retry, StepError, TaskError


async def read(site, name="job", **options):
    """The text that a reader ends with, and the rewinds that it has had."""
    if not site.workers:
        await site.start()
    chunks, rewinds = [], []

    def rewind(standing):
        rewinds.append(standing)
        del chunks[standing:]

    async for chunk in site.client.stream(name, on_rewind=rewind, timeout=30, **options):
        chunks.append(chunk)
    return " ".join(chunks), rewinds


def speaker(site, ctx, name, *outcomes):
    """It rewords what it says each time, as a model does."""

    async def speak():
        for part in "ab":
            await ctx.emit(f"{name}{part}{site.did.count(name)}")
        await site.effect(name, *outcomes)()

    return speak


def two_turns(site, *outcomes):
    @site.durable()
    async def job(ctx: Context):
        await ctx.emit("hello")
        await ctx.step("one", speaker(site, ctx, "1"))
        await ctx.emit("and")
        await ctx.step("two", speaker(site, ctx, "2", *outcomes))


async def test_only_the_chunks_of_the_unfinished_step_are_taken_back(site):
    two_turns(site, ConnectionError(), None)
    assert await read(site) == ("hello 1a0 1b0 and 2a1 2b1", [4])


async def test_without_a_callback_a_rewind_raises(site):
    two_turns(site, ConnectionError(), None)
    await site.start()
    with pytest.raises(TaskError, match=r"restarted.*on_rewind"):
        async for _ in site.client.stream("job"):
            pass


async def test_a_reader_gets_the_task_s_own_error_and_a_replay_s_gets_everything(site):
    two_turns(site, Fail("NO"), None)
    await site.start()
    with pytest.raises(TaskError, match="NO"):
        async for _ in site.client.stream("job", idempotency_key="k"):
            pass
    assert await read(site, idempotency_key="k") == ("hello 1a0 1b0 and 2a1 2b1", [])


async def test_a_suspension_repeats_and_takes_back_nothing(site):
    @site.durable()
    async def job(ctx: Context):
        for n in range(3):
            yield f"turn{n}"
            await ctx.step(f"say-{n}", speaker(site, ctx, str(n)))
            await ctx.sleep(f"nap-{n}", 0.1)

    assert await read(site) == ("turn0 0a0 0b0 turn1 1a0 1b0 turn2 2a0 2b0", [])
    assert [event["kind"] for event in site.events].count("suspended") > 0


async def test_a_failed_step_s_chunks_go_when_the_handler_goes_on(site):
    @site.durable()
    async def job(ctx: Context):
        try:
            await ctx.step("main", speaker(site, ctx, "main", KeyError()))
        except StepError:
            await ctx.step("spare", speaker(site, ctx, "spare"))
        if ctx.attempt == 1:
            raise Retry

    assert await read(site) == ("sparea0 spareb0", [0])


@pytest.mark.parametrize("within_the_run", [False, True])
async def test_a_finished_step_sends_again_those_of_its_own_that_were_taken_back(site, within_the_run):
    @site.durable()
    async def job(ctx: Context):
        began, other_is_done = asyncio.Event(), asyncio.Event()

        async def slow():
            await ctx.emit(f"slow{site.did.count('slow')}")
            began.set()
            await other_is_done.wait()
            await site.effect("slow", ConnectionError(), None)()

        async def quick():
            await began.wait()
            await ctx.step("quick", speaker(site, ctx, "q"))
            other_is_done.set()

        try:
            await asyncio.gather(ctx.step("slow", slow), quick())
        except StepError:
            if not within_the_run:
                raise
            await ctx.step("slow", slow)

    text = "qa0 qb0 slow1" if within_the_run else "slow1 qa0 qb0"
    assert await read(site) == (text, [0])
    assert site.did.count("q") == 1


async def test_a_replay_has_the_chunks_of_steps_within_a_finished_step(site):
    @site.durable()
    async def job(ctx: Context):
        async def outer():
            await ctx.emit("before")
            await ctx.step("inner", speaker(site, ctx, "i"))
            await ctx.emit("after")

        await ctx.step("outer", outer)
        await ctx.step("last", site.effect("last", Fail("NO"), None))

    assert not (await site.run(idempotency_key="k")).ok
    assert await read(site, idempotency_key="k") == ("before ia0 ib0 after", [])


def relays(site, fails_at=None):
    @site.durable()
    async def job(ctx: Context):
        async for chunk in ctx.stream("model", step="answer"):
            await ctx.emit(chunk.upper())
            if chunk == fails_at and ctx.attempt == 1:
                raise Retry


async def test_a_parent_that_runs_again_goes_on_with_the_same_child(site):
    relays(site, fails_at="b")

    @site.agent.capability("model")
    async def model():
        site.did.append("model")
        for word in "abcd":
            yield word
            await asyncio.sleep(0.05)

    assert await read(site) == ("A B C D", [])
    assert site.did == ["model"]


@pytest.mark.parametrize("durable", [False, True])
async def test_what_a_parent_made_of_a_child_s_void_chunks_is_taken_back(site, durable):
    relays(site)
    passed_on = asyncio.Event()

    @site.agent.capability("model", durable=durable, backoff=0)
    async def model(ctx: Context):
        async def speak():
            await ctx.emit(f"a{ctx.attempt}")
            if ctx.attempt == 1:
                await passed_on.wait()
                raise Retry
            await ctx.emit("b")

        await (ctx.step("speak", speak) if durable else speak())

    await site.start()
    chunks = []
    async for chunk in site.client.stream("job", on_rewind=lambda n: chunks.__delitem__(slice(n, None))):
        chunks.append(chunk)
        passed_on.set()
    assert chunks == ["A2", "B"]


async def test_a_parent_is_woken_when_the_child_that_it_streams_goes_on(site):
    relays(site)
    has_it = asyncio.Event()

    @site.durable("model")
    async def model(ctx: Context):
        yield "a"
        yield await ctx.wait("word")
        await has_it.wait()

    task = await site.submit()
    await site.suspended(task)
    (wait,) = await task.waits()
    await site.client.task(wait.task_id).signal("word", "b")
    chunks = []
    async for update in task.updates():
        chunks.append(update.data)
        if len(chunks) == 2:
            has_it.set()
    assert chunks == ["A", "B"]
