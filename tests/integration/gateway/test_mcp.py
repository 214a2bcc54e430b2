"""Capabilities as MCP tools, used with the SDK's own client in both eras of the protocol."""

import asyncio
import os
import sys

import pytest
from mcp import Client, MCPError, StdioServerParameters, types

from reach_mq import Agent, Worker
from tests.support import eventually
from tests.support.gateway import gateway, server_sent

ERAS = pytest.mark.parametrize("mode", ["auto", "legacy"])


async def names(host):
    return [tool.name for tool in (await host.list_tools()).tools]


async def uses_the_tools(host, shop):
    await eventually(lambda: names(host))
    tools = {tool.name: tool for tool in (await host.list_tools()).tools}
    add = tools["math.add"]
    assert (add.description, add.input_schema["required"]) == ("Adds two numbers.", ["a"])
    assert add.output_schema["properties"]["total"]["type"] == "integer"
    assert "reach.callback" not in tools

    # The client checks each structured result against the tool's output schema.
    assert (await host.call_tool("math.add", {"a": 2})).structured_content == {"total": 3}
    assert (await host.call_tool("math.terms", {"n": 1})).structured_content == {"result": [{"total": 0}]}
    for arguments, text in [({"aa": 1}, "Did you mean `a`?"), ({"a": -1}, "NEGATIVE: Not below zero.")]:
        result = await host.call_tool("math.add", arguments)
        assert (result.is_error, text in result.content[0].text) == (True, True)
    assert shop.runs == [2, -1]

    progress = []

    async def note(done, total, message):
        progress.append((done, total, message))

    held = asyncio.create_task(host.call_tool("hold", progress_callback=note))
    await eventually(lambda: len(progress) == 2)
    assert progress[0] == (0.5, 1, "waiting")
    assert (progress[1][0] > 0.5, progress[1][2]) == (True, "still waiting")
    held.cancel()
    await eventually(lambda: shop.stopped)
    shop.gate.set()
    assert (await host.call_tool("hold")).content[0].text == "done"


def newcomer():
    agent = Agent("newcomer")
    agent.capability("math.negate")(lambda a: -a)
    return agent


@ERAS
async def test_over_http(served, shop, mode):
    async with Client(f"{served.url}/mcp", mode=mode, cache=None) as host:
        await uses_the_tools(host, shop)
        assert (await host.call_tool("echo", {"chunks": ["a", "b"]})).content[0].text == '["a","b"]'


@ERAS
async def test_on_stdio(where, where_env, shop, mode):
    arguments = ["-m", "reach_mq", "mcp", "--expose", "math.*", "--expose", "hold"]
    command = StdioServerParameters(command=sys.executable, args=arguments, env=os.environ | where_env)
    heard = []

    async def hear(message):
        heard.append(type(message))

    async with (
        Worker(shop.agent, **where, grace=0),
        Client(command, mode=mode, cache=None, message_handler=hear) as host,
    ):
        await uses_the_tools(host, shop)
        assert await names(host) == ["hold", "math.add", "math.terms"]
        if mode == "legacy":
            heard.clear()
            async with Worker(newcomer(), **where):
                await eventually(lambda: types.ToolListChangedNotification in heard)


async def test_a_host_that_listens_hears_of_new_tools(served, working):
    async with Client(f"{served.url}/mcp") as host:
        assert "math.negate" not in await names(host)
        async with host.listen(tools_list_changed=True) as changes, Worker(newcomer(), **working):
            await asyncio.wait_for(anext(aiter(changes)), 30)
            assert (await host.call_tool("math.negate", {"a": 2})).content[0].text == "-2"


async def test_what_is_not_exposed_cannot_be_called(working, shop):
    async with gateway(working, expose=["math.terms"]) as served, Client(f"{served.url}/mcp") as host:
        assert await names(host) == ["math.terms"]
        for name in ("math.add", "math.*", "reach.callback"):
            with pytest.raises(MCPError, match="No tool"):
                await host.call_tool(name, {"a": 1})
    assert shop.runs == []


async def test_an_older_host_cancels_by_a_second_request_and_only_its_own_call(served, shop):
    headers = {"Accept": "application/json, text/event-stream", "MCP-Protocol-Version": "2025-06-18"}
    ping = {"jsonrpc": "2.0", "id": 0, "method": "ping"}
    mine, theirs = [
        headers
        | {
            "Mcp-Session-Id": (await served.http.post("/mcp", json=ping, headers=headers)).headers[
                "Mcp-Session-Id"
            ]
        }
        for _ in range(2)
    ]
    call = {
        "jsonrpc": "2.0",
        "id": 1,
        "method": "tools/call",
        "params": {"name": "hold", "_meta": {"progressToken": 1}},
    }
    cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}
    async with served.http.stream("POST", "/mcp", json=call, headers=mine) as stream:
        events = server_sent(stream)
        await anext(events)
        await served.http.post("/mcp", json=cancel, headers=theirs)
        assert (await served.http.get("/v1/tasks")).json()[0]["status"] == "running"
        await served.http.post("/mcp", json=cancel, headers=mine)
        await eventually(lambda: shop.stopped)
