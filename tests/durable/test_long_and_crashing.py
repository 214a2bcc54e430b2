"""Durable handlers that take long or keep crashing, on the manual clock."""

import pytest

from reach_mq import Agent, Context, Retry
from reach_mq.testing import Fabric
from tests.support import eventually


@pytest.fixture
def agent():
    return Agent("long", calls=["*"])


async def test_a_child_call_has_no_default_timeout(agent):
    @agent.capability("slow", durable=True)
    async def slow(ctx: Context):
        await ctx.sleep("nap", 86400)
        return "awake"

    @agent.capability("job", durable=True)
    async def job(ctx: Context):
        return (await ctx.call("slow")).unwrap()

    async with Fabric(agent, clock="manual") as fabric:
        task = await fabric.client.submit("job")
        await fabric.advance(86401)
        assert (await task.result(30)).result == "awake"


async def test_crashes_count_from_the_last_finished_step(agent):
    @agent.capability("job", durable=True)
    async def job(ctx: Context):
        return await ctx.step(f"attempt {ctx.attempt}", lambda: ctx.attempt)

    async with Fabric(agent) as fabric:
        fabric.fault("job", "crash", 5)
        assert (await fabric.client.call("job", timeout=30)).result == 6


async def test_after_crashes_an_undo_runs_with_its_own_retries_and_no_deadline(agent):
    deadlines = []

    @agent.capability("release")
    async def release(ctx: Context):
        deadlines.append(ctx.deadline)
        if ctx.attempt == 1:
            raise Retry

    @agent.capability("job", durable=True)
    async def job(ctx: Context):
        await ctx.on_failure("hold", "release", {})

    async with Fabric(agent) as fabric:
        fabric.fault("job", "crash", 9)
        task = await fabric.client.submit("job", expires=3600)
        assert (await task.result(30)).error.code == "crashed"
        await eventually(lambda: deadlines == [None, None])
