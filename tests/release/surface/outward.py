"""What other programs read from a gateway: its metrics, its callbacks' headers and its MCP names."""

import asyncio
import base64

from mcp import Client as Host

from reach_mq import Agent, Worker
from tests.support import eventually
from tests.support.gateway import Receiver, gateway

WHERE = {"url": "memory://outward"}
SECRET = "whsec_" + base64.b64encode(bytes(32)).decode()
# One for each rule by which a capability's name becomes a tool's.
NAMES = ["order.lookup", "a.b_c", "a_b.c", "3d.print", "long." + "x" * 80]
# HTTP itself needs these.
PLUMBING = {"host", "accept", "accept-encoding", "connection", "content-length", "user-agent"}


def facts():
    return asyncio.run(_facts())


async def _facts():
    async def one() -> int:
        return 1

    agent = Agent("tools")
    for name in NAMES:
        agent.capability(name)(one)
    async with Worker(agent, **WHERE):
        async with gateway(WHERE, webhook_secret=SECRET) as server:
            found = [*_metrics(server), *await _callback(server), *await _mcp(server, "mcp")]
        async with gateway(WHERE, underscores=True) as server:
            return [*found, *await _mcp(server, "mcp --underscores")]


def _metrics(server):
    """A page shows labels only where there are samples, so they are read from the library's objects."""
    for collector in server.app.state.metrics._tasks.registry._collector_to_names:
        for family in collector.collect():
            yield f"metric {family.name}: {family.type}"
            for label in getattr(collector, "_labelnames", None) or getattr(family, "_labelnames", ()):
                yield f"metric {family.name}: label {label}"


async def _callback(server):
    async with Receiver() as receiver:
        body = {"capability": NAMES[0], "callback_url": receiver.url, "task_id": "task"}
        (await server.http.post("/v1/tasks", json=body)).raise_for_status()
        (request,) = await eventually(lambda: receiver.requests)
    return [
        *(f"callback: header {name}" for name in sorted(request.headers.keys() - PLUMBING)),
        *(f"callback: {name} is {request.headers[name]}" for name in ("content-type", "webhook-id")),
        f"callback: signature begins with {request.headers['webhook-signature'][:3]}",
        *(f"callback: field {name}" for name in request.json),
    ]


async def _mcp(server, owner):
    async def all_tools():
        tools = (await host.list_tools()).tools
        return len(tools) == len(NAMES) and sorted(tool.name for tool in tools)

    async with Host(server.url + "/mcp", mode="legacy") as host:
        names = await eventually(all_tools)
        result = await host.call_tool(names[0])
    return [
        *(f"{owner}: tool {name}" for name in names),
        *(f"{owner}: _meta has {key}" for key in result.meta),
        *(f"{owner}: a plain result is wrapped in {key}" for key in result.structured_content),
    ]
