"""`client.tools` and `ctx.tools`."""

import asyncio

import pytest

from reach_mq import Agent, ConfigError, Context, SyncContext, TaskError, Unavailable, Worker
from reach_mq.testing import Fabric, SyncFabric
from tests.support.durable_shop import suspended


async def test_a_tool_has_a_name_a_description_a_schema_and_a_function(travel):
    async with Fabric(travel.agent) as fabric:
        book, greet = await fabric.client.tools("trip.book", "trip.greet")
        assert (book.name, book.capability, book.description) == ("trip_book", "trip.book", "Books a trip.")
        assert book.schema["properties"]["to"]["required"] == ["city"]
        assert (await book.function(to='{"city": "Oslo"}'))["code"] == "SK1"
        assert (await greet.call('{"text": "you"}', meta={"tenant": "acme"})).unwrap() == "Hello, you!"
        assert await book.function(to={"city": "Atlantis"}) == {
            "error": {"code": "NO_SUCH_CITY", "message": "Nothing goes there."}
        }
        assert "Did you mean `to`?" in (await book.function(too=1))["error"]["message"]
        assert (await book.call("{broken")).error.code == "invalid_params"
        assert len(await fabric.client.tools()) == len(await fabric.client.tools("trip.*")) > 2


async def test_a_model_is_not_invited_to_repeat_what_may_have_happened():
    agent = Agent("bank")

    @agent.capability("pay", repeatable=False)
    async def pay():
        raise ConnectionError("cut off")

    async with Fabric(agent) as fabric:
        [tool] = await fabric.client.tools("pay")
        with pytest.raises(TaskError, match="outcome_unknown"):
            await tool.function()


async def test_a_pattern_that_gives_no_tool_is_an_error(travel):
    async with Fabric(travel.agent) as fabric:
        with pytest.raises(Unavailable, match=r"matches `trip.bok`.*Did you mean `trip.book`"):
            await fabric.client.tools("trip.greet", "trip.bok")
        with pytest.raises(ConfigError, match="takes capabilities and patterns"):
            await fabric.client.tools(["trip.*"])


def names_and_greeting(ctx: SyncContext):
    tools = ctx.tools()
    return [tool.name for tool in tools], tools[-1].function(text="child")


@pytest.mark.parametrize("options", [{}, {"durable": True}, {"isolate": True}])
async def test_a_handler_gets_what_it_may_call_and_not_itself(fleet, options):
    agent = Agent("planner", calls=["plan", "trip.book", "trip.greet"])
    agent.capability("plan", **options)(names_and_greeting)
    async with Worker(agent, **fleet.where, grace=0):
        reply = await fleet.client.call("plan")
    assert reply.unwrap() == [["trip_book", "trip_greet"], "Hello, child!"]


def test_a_sync_client_has_tools(travel):
    with SyncFabric(travel.agent) as fabric:
        [greet] = fabric.client.tools("trip.greet")
        assert greet.function(text="you", times="2") == "Hello, you!Hello, you!"


async def test_a_durable_handler_keeps_its_tools_when_their_worker_has_gone(fleet):
    planner, helper, runs = Agent("planner", calls=["*"]), Agent("helper"), []
    helper.capability("help.now")(lambda: runs.append("help") or "helped")

    @planner.capability("plan", durable=True)
    async def plan(ctx: Context):
        [tool], [again] = await asyncio.gather(ctx.tools("help.*"), ctx.tools("help.*"))
        result = (await tool.call(step="call-1")).unwrap()
        await ctx.wait("go")
        return result, again.name

    async with Worker(planner, **fleet.where, grace=0):
        async with Worker(helper, **fleet.where, grace=0):
            task = await suspended(await fleet.client.submit("plan"))
        await task.signal("go")
        assert ((await task.result()).unwrap(), runs) == (["helped", "help_now"], ["help"])


async def test_stubs_are_tools_at_once():
    agent = Agent("planner", calls=["*"])

    @agent.capability("plan", retries=0)
    async def plan(ctx: Context):
        return [tool.name for tool in await ctx.tools("order.*")]

    async with Fabric(agent) as fabric:
        for count in range(1, 6):
            fabric.stub(f"order.{count}", None)
            assert len((await fabric.client.call("plan")).unwrap()) == count
