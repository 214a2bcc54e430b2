"""A stop that comes when only the hooks' clean-up is left."""

import asyncio

import pytest

from reach_mq import Agent, Budget, Status
from reach_mq.testing import Fabric
from tests.everyday.test_hooks import KINDS, agent_with
from tests.support import eventually


class SlowToLeave:
    """An agent whose hook cleans up until it is let go."""

    def __init__(self, kind, work, **options):
        self.agent = agent_with(kind, work, **options)
        self.leaving, self.may_leave, self.story = asyncio.Event(), asyncio.Event(), []
        self.agent.around(self.hook)

    async def hook(self, ctx):
        try:
            yield
        finally:
            self.ctx = ctx
            self.leaving.set()
            try:
                await self.may_leave.wait()
            except asyncio.CancelledError:
                self.story.append("cut short")
                raise
            self.story.append("cleaned up")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("work", [lambda: 1, lambda: 1 / 0], ids=["returned", "raised"])
@pytest.mark.parametrize("stop", [Status.CANCELLED, Status.TIMEOUT])
async def test_a_stop_that_comes_during_a_hooks_clean_up_lets_it_finish(kind, work, stop):
    slow = SlowToLeave(kind, work, retries=0, timeout=0.3 if stop is Status.TIMEOUT else 60)
    async with Fabric(slow.agent) as fabric:
        task = await fabric.client.submit("it")
        await slow.leaving.wait()
        if stop is Status.CANCELLED:
            await task.cancel()
        assert (await task.result()).status is stop
        await eventually(lambda: slow.ctx.cancelled)
        slow.may_leave.set()
        assert await eventually(lambda: slow.story) == ["cleaned up"]


async def test_a_clean_up_that_hangs_is_cancelled_and_frees_its_slot(fleet):
    slow = SlowToLeave("async def", lambda: 1, concurrency=1)
    await fleet.start(slow.agent)
    task = await fleet.client.submit("it")
    await slow.leaving.wait()
    await task.cancel()
    assert await eventually(lambda: slow.story) == ["cut short"]
    slow.may_leave.set()
    assert (await fleet.client.call("it")).unwrap() == 1


async def test_a_worker_whose_time_is_up_does_not_wait_for_such_a_clean_up(fleet):
    slow = SlowToLeave("async def", lambda: 1)
    await fleet.start(slow.agent)
    worker = fleet.workers[slow.agent]
    worker._shutdown.grace = 3600
    task = await fleet.client.submit("it")
    await slow.leaving.wait()
    await task.cancel()
    await eventually(lambda: slow.ctx.cancelled)
    worker.stopping._skips_grace = True
    await fleet.stop(slow.agent)
    assert slow.story == ["cut short"]


ONCE = Budget("once", requests="1/h")


async def spend_twice(ctx):
    for _ in range(2):
        async with ctx.spend(ONCE):
            pass


BRANCHES = {
    "wait": lambda ctx: ctx.wait("approval"),
    "step": lambda ctx: ctx.step("check", asyncio.Event().wait),
    "budget": spend_twice,
}


def publishing_after(branch, story, may_begin):
    agent = Agent("a")

    @agent.capability("it", durable=True)
    async def draft():
        return 1

    @agent.around
    async def publish(ctx):
        yield
        try:
            story.append(ctx)
            await may_begin.wait()
            await asyncio.gather(BRANCHES[branch](ctx), return_exceptions=True)
            story.append("published")
        except asyncio.CancelledError:
            story.append("stopped")
            raise

    return agent


@pytest.mark.parametrize("branch", BRANCHES)
@pytest.mark.parametrize("begins_first", [True, False], ids=["begun before the cancel", "begun after it"])
async def test_a_hook_does_not_go_on_without_a_branch_that_a_cancel_has_stopped(branch, begins_first):
    story, may_begin = [], asyncio.Event()
    async with Fabric(publishing_after(branch, story, may_begin)) as fabric:
        task = await fabric.client.submit("it")
        [ctx] = await eventually(lambda: story)
        if begins_first:
            may_begin.set()
            attempt = ctx._scope
            await eventually(
                lambda: attempt.idling.blockers or attempt._gate.running_steps or attempt._waiters
            )
        await task.cancel()
        await eventually(lambda: ctx.cancelled)
        may_begin.set()
        assert await eventually(lambda: story[1:]) == ["stopped"]


async def test_a_hook_does_not_go_on_without_a_branch_that_suspends_the_task():
    story, may_begin = [], asyncio.Event()
    may_begin.set()
    async with Fabric(publishing_after("wait", story, may_begin)) as fabric:
        task = await fabric.client.submit("it")
        assert await eventually(lambda: story[1:]) == ["stopped"]
        await task.signal("approval", True)
        assert (await task.result()).unwrap() == 1
        assert story[3:] == ["published"]
