"""Nothing that a release offered is gone or changed, and all that is offered now is recorded."""

import asyncio
import re

import pytest

from reach_mq import Agent, Context, SyncClient, SyncContext, Worker
from tests.release import commands, pins
from tests.release.surface import SURFACES
from tests.release.surface.python import forwarded
from tests.support.gateway import gateway
from tests.support.processes import ROOT


@pytest.mark.parametrize("name", SURFACES)
def test_the_surface_is_as_recorded(name):
    assert_recorded(name, SURFACES[name]())


def test_commands_give_scripts_what_they_did(reach):
    assert_recorded("commands", commands.facts(reach))


def test_every_documented_error_code_is_pinned():
    table = (ROOT / "docs/reference/protocol.md").read_text().split("## Error codes")[1].split("## ")[0]
    cells = [row.split("|")[2] for row in table.splitlines() if row.startswith("|")]
    documented = {f"error code: {code}" for cell in cells for code in re.findall(r"`(\w+)`", cell)}
    assert documented and documented <= pins.pinned("errors")


def assert_recorded(name, facts):
    breaks, additions = pins.compare(pins.pinned(name), list(facts))
    if breaks:
        pytest.fail("\n".join([pins.BREAKS, *breaks]), pytrace=False)
    if additions:
        advice = f"This is new. If it is to be public for good, record it with `{pins.RECORD}`."
        pytest.fail("\n".join([advice, *additions]), pytrace=False)


async def test_the_routes_outside_openapi_answer(namespace):
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}
    async with gateway({"url": f"memory://{namespace}"}) as server:
        paths = ("/", "/metrics", "/healthz", "/openapi.json")
        answers = {path: await server.http.get(path) for path in paths}
        answers["/mcp"] = await server.http.post(
            "/mcp",
            json={"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello},
            headers={"Accept": "application/json, text/event-stream"},
        )
    assert [path for path, answer in answers.items() if answer.status_code != 200] == [], pins.BREAKS


def options(method):
    """A harmless value for each keyword that the method takes through `**options`."""
    harmless = {"timeout": 30, "priority": 5, "require_agent": False, "updates": False, "reply": True}
    return {name: harmless.get(name) for name in forwarded(method)}


async def test_forwarded_options_are_taken(namespace):
    """No signature shows that `**options` arrive where the pins say."""
    agent, url = Agent("relay", calls=["echo"]), f"memory://{namespace}"

    @agent.capability("echo")
    async def echo() -> int:
        return 1

    @agent.capability("relay")
    async def relay(ctx: Context) -> None:
        (await ctx.call("echo", **options("call"))).unwrap()
        await ctx.submit("echo", **options("submit"))
        await ctx.ask("no router runs", **options("ask"))

    def use(caller):
        caller.call("echo", **options("call")).unwrap()
        caller.submit("echo", **options("submit"))
        caller.ask("no router runs", **options("ask"))

    @agent.capability("relay.sync")
    def relay_sync(ctx: SyncContext) -> None:
        use(ctx)

    def program():
        with SyncClient(url) as client:
            use(client)
            assert list(client.stream("echo", **options("stream"))) == [1]
            assert [reply.result for reply in client.map("echo", [{}], **options("map"))] == [1]
            assert [client.call(name).error for name in ("relay", "relay.sync")] == [None, None], pins.BREAKS

    async with Worker(agent, url=url):
        await asyncio.to_thread(program)
