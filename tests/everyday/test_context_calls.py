"""`ctx.map`, `ctx.discover` and `new_path`, in handlers that are not durable."""

import asyncio

import pytest

from reach_mq import Agent, Context, Fail, Retry, SyncContext
from reach_mq.testing import Fabric
from tests.support import eventually

both_kinds = pytest.mark.parametrize("kind", ["async", "def"])


@pytest.fixture
def agent():
    return Agent("parent", calls=["math.*", "relay.*"])


@pytest.fixture
def maths():
    maths = Agent("maths")
    maths.now = maths.most = 0
    second_has_begun = asyncio.Event()

    @maths.capability("math.square")
    async def square(n: int, note: str = "") -> int:
        """Multiply a number by itself."""
        maths.now += 1
        maths.most = max(maths.most, maths.now)
        if maths.now > 1:
            second_has_begun.set()
        await second_has_begun.wait()
        maths.now -= 1
        if n < 0:
            raise Fail("NEGATIVE")
        return n * n

    return maths


@both_kinds
async def test_map_keeps_its_order_and_window_and_a_retry_repeats_only_failures(agent, maths, kind):
    def items(ctx):
        return ({"n": n, "note": f"attempt {ctx.attempt}"} for n in (1, 2, -3, 4, 5))

    def conclude(ctx, replies):
        if ctx.attempt == 1:
            raise Retry
        return [reply.result if reply.ok else reply.error.code for reply in replies]

    @agent.capability("all.async")
    async def on_loop(ctx: Context):
        return conclude(ctx, [each async for each in ctx.map("math.square", items(ctx), window=2, step="sq")])

    @agent.capability("all.def")
    def in_thread(ctx: SyncContext):
        return conclude(ctx, list(ctx.map("math.square", items(ctx), window=2, step="sq")))

    async with Fabric(agent, maths) as fabric:
        assert (await fabric.client.call(f"all.{kind}")).unwrap() == [1, 4, "NEGATIVE", 16, 25]
        assert sorted(call["n"] for call in fabric.calls("math.square")) == [-3, -3, 1, 2, 4, 5]
    assert maths.most == 2


@both_kinds
async def test_discover_gives_the_capabilities_with_a_prefix(agent, maths, kind):
    @agent.capability("tools.async")
    async def on_loop(ctx: Context):
        return {each.name: each.description for each in await ctx.discover("math.")}

    @agent.capability("tools.def")
    def in_thread(ctx: SyncContext):
        return {each.name: each.description for each in ctx.discover("math.")}

    async with Fabric(agent, maths) as fabric:
        reply = await fabric.client.call(f"tools.{kind}")
    assert reply.unwrap() == {"math.square": "Multiply a number by itself."}


@both_kinds
@pytest.mark.parametrize(("new_path", "ending"), [(True, "done"), (False, "too_deep")])
async def test_only_a_new_path_hands_on_past_the_depth_limit(agent, monkeypatch, kind, new_path, ending):
    monkeypatch.setenv("REACH_MAX_DEPTH", "3")
    endings = []

    @agent.around
    def note_refusal(ctx):
        try:
            yield
        except Exception as error:
            endings.append(error.code)

    @agent.capability("relay.async")
    async def on_loop(left: int, ctx: Context):
        if left:
            await ctx.submit(ctx.capability, {"left": left - 1}, new_path=new_path)
        else:
            endings.append("done")

    @agent.capability("relay.def")
    def in_thread(left: int, ctx: SyncContext):
        if left:
            ctx.submit(ctx.capability, {"left": left - 1}, new_path=new_path)
        else:
            endings.append("done")

    async with Fabric(agent) as fabric:
        await fabric.client.submit(f"relay.{kind}", {"left": 8})
        await eventually(lambda: endings)
        assert (endings, len(fabric.calls(f"relay.{kind}"))) == ([ending], 9 if new_path else 4)
