"""What real hosts need of MCP: names, arguments as text, results that pass their checks, and questions."""

import asyncio
import itertools
import json
import os
import re
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
import mcp
import pytest
from mcp import types
from mcp.client.streamable_http import streamable_http_client

from reach_mq import Status, Worker
from reach_mq.client.signals import wait_key
from reach_mq.server.mcp.call import QUESTION_ID
from tests.agents.conftest import Place
from tests.support import eventually
from tests.support.gateway import gateway, spawn_gateway
from tests.support.node import installed_copy
from tests.support.processes import ROOT
from tests.support.recipes import PAGES

ERAS = pytest.mark.parametrize("mode", ["auto", "legacy"])


class User:
    """Gives its answers in order. A mapping is the content of a form, and text is another action."""

    def __init__(self, *answers):
        self.answers, self.asked = list(answers), []

    async def __call__(self, _, params):
        self.asked.append(params)
        if callable(answer := self.answers.pop(0)):
            answer = await answer()
        if isinstance(answer, str):
            return types.ElicitResult(action=answer)
        return types.ElicitResult(action="accept", content=answer)


@asynccontextmanager
async def host_of(fleet, mode, user=None, headers=None):
    """Its requests go to the two gateways in turn."""
    ports = itertools.cycle(httpx2.URL(each.url).port for each in (fleet.one, fleet.other))

    async def balance(request):
        request.url = request.url.copy_with(port=next(ports))

    async with (
        httpx2.AsyncClient(
            headers=headers or fleet.master, event_hooks={"request": [balance]}, timeout=60
        ) as http,
        mcp.Client(
            streamable_http_client(f"{fleet.one.url}/mcp", http_client=http),
            mode=mode,
            cache=None,
            elicitation_callback=user,
        ) as host,
    ):
        yield host


async def open_wait(fleet):
    async def listed():
        return (await fleet.one.http.get("/v1/waits")).json()

    return (await eventually(listed))[0]


async def test_a_model_s_text_is_read_and_every_name_is_answered(fleet, travel):
    async with host_of(fleet, "auto") as host:
        tools = {tool.name: tool for tool in (await host.list_tools()).tools}
        assert tools["trip_book"].input_schema["properties"]["to"]["properties"]["city"]["type"] == "string"
        arguments = {"to": '{"city": "Oslo"}', "stops": ['{"city": "Kiel"}'], "note": "[1]"}
        for name in ("trip_book", "trip.book"):
            assert not (await host.call_tool(name, arguments)).is_error
    assert travel.did == [(Place(city="Oslo"), [Place(city="Kiel")], "[1]")] * 2


@ERAS
async def test_a_wait_is_a_question_that_any_gateway_takes_the_answer_to(fleet, travel, mode):
    user = User({"ok": True, "rank": "2", "via": '{"city": "Kiel"}'}, {"ok": False})
    async with host_of(fleet, mode, user) as host:
        result = await host.call_tool("trip_refund", {"rounds": 2})
    first, second = result.structured_content["result"]
    assert (first["ok"], first["rank"], first["via"], second["ok"]) == (True, 2, {"city": "Kiel"}, False)
    assert [each.message for each in user.asked] == ["Refund 0?", "Refund 1?"]
    form = user.asked[0].requested_schema
    assert (form["required"], form["properties"]["seat"]["enum"]) == (["ok"], ["window", "aisle"])
    assert travel.did == ["read"]


@ERAS
async def test_a_question_costs_a_plain_tool_none_of_its_chunks(fleet, mode):
    async with host_of(fleet, mode, User({"ok": True})) as host:
        assert (await host.call_tool("trip_narrate")).content[0].text == '["before","after"]'


async def test_a_state_does_not_reach_what_is_not_exposed(fleet):
    state = json.dumps({"task_id": (await fleet.client.submit("trip.hold")).id, "wrapped": False})
    async with gateway(fleet.where, expose=["trip.greet"]) as served, mcp.Client(f"{served.url}/mcp") as host:
        assert (
            (await host.call_tool("trip.greet", request_state=state))
            .content[0]
            .text.startswith("task_not_found")
        )


@pytest.mark.parametrize(("exposed", "open_waits"), [("trip.greet", 1), ("trip.refund", 0)])
async def test_an_answer_does_not_reach_what_is_not_exposed(fleet, exposed, open_waits):
    task = await fleet.client.submit("trip.refund")
    (wait,) = await eventually(task.waits)
    answer = {
        "jsonrpc": "2.0",
        "id": f"{QUESTION_ID}{wait_key(wait)}:{task.id}",
        "result": {"action": "accept", "content": {"ok": True}},
    }
    async with gateway(fleet.where, expose=[exposed]) as served:
        await served.http.post("/mcp", json=answer, headers={"Mcp-Session-Id": "any"})
    assert len(await task.waits()) == open_waits


async def test_an_answer_that_does_not_fit_is_asked_for_again(fleet):
    user = User({"ok": True, "days": 3}, {"ok": True, "days": 4})
    async with host_of(fleet, "auto", user) as host:
        result = await host.call_tool("trip_refund")
    assert result.structured_content["result"][0]["days"] == 4
    assert "an even number is needed" in user.asked[1].message


@ERAS
@pytest.mark.parametrize("action", ["decline", "cancel"])
async def test_a_user_who_will_not_answer_a_child_s_question_cancels_the_task(fleet, travel, mode, action):
    async with host_of(fleet, mode, User(action)) as host:
        result = await host.call_tool("trip_cancel")
    assert (result.is_error, result.content[0].text.partition(":")[0]) == (True, "cancelled")
    await eventually(lambda: travel.did[-1][0] == "undone")


@ERAS
async def test_a_late_refusal_does_not_cancel_what_another_has_approved(fleet, mode):
    async def hesitate():
        wait = await open_wait(fleet)
        await fleet.client.task(wait["task_id"]).signal(wait["name"], {"ok": True})
        return "decline"

    async with host_of(fleet, mode, User(hesitate, {"ok": False})) as host:
        result = await host.call_tool("trip_refund", {"rounds": 2})
    assert [each["ok"] for each in result.structured_content["result"]] == [True, False]


@ERAS
async def test_a_token_is_asked_only_what_it_may_answer(fleet, mode):
    headers = await fleet.token("shop", allow=["trip.*"], signal=["trip.refund:approval-1"])
    async with host_of(fleet, mode, user := User({"ok": False}), headers) as host:
        calling = asyncio.create_task(host.call_tool("trip_refund", {"rounds": 2}))
        task = fleet.client.task((await open_wait(fleet))["task_id"])

        async def is_suspended():
            return await task.status() is Status.WAITING

        await eventually(is_suspended)
        await task.signal("approval-0", {"ok": True})
        assert [each["ok"] for each in (await calling).structured_content["result"]] == [True, False]
    assert [each.message for each in user.asked] == ["Refund 1?"]


async def test_a_state_gives_a_token_no_right_that_it_lacks(fleet):
    owner = await fleet.token("owner", allow=["trip.*"], signal=["trip.refund:*"])
    stranger = await fleet.token("stranger", allow=["trip.*"], signal=["trip.refund:*"])
    async with host_of(fleet, "auto", User(), owner) as host:
        asked = await host.session.call_tool("trip_refund", {}, allow_input_required=True)
    answers = {key: types.ElicitResult(action="accept", content={"ok": True}) for key in asked.input_requests}
    async with host_of(fleet, "auto", User(), stranger) as host:
        result = await host.call_tool(
            "trip_refund", input_responses=answers, request_state=asked.request_state
        )
        assert result.content[0].text.startswith("task_not_found")
        with pytest.raises(mcp.MCPError, match="requestState"):
            await host.call_tool("trip_refund", request_state="{}")
    assert (await open_wait(fleet))["name"] == "approval-0"


@ERAS
async def test_a_secret_is_never_asked_for_in_a_form(fleet, mode):
    told = asyncio.Event()

    async def note(*_):
        told.set()

    async with host_of(fleet, mode, user := User()) as host:
        calling = asyncio.create_task(host.call_tool("trip_sign_in", progress_callback=note))
        await told.wait()
        await fleet.client.task((await open_wait(fleet))["task_id"]).signal("password", "hush")
        assert ((await calling).content[0].text, user.asked) == ("4", [])


def on_stdio(env, mode, user):
    arguments = ["-m", "reach_mq", "mcp", "--underscores"]
    command = mcp.StdioServerParameters(command=sys.executable, args=arguments, env=os.environ | env)
    return mcp.Client(command, mode=mode, cache=None, elicitation_callback=user)


@ERAS
async def test_questions_on_stdio(where, where_env, travel, mode):
    user = User({"ok": True, "days": 3}, {"ok": True, "days": 4})
    async with Worker(travel.agent, **where, grace=0), on_stdio(where_env, mode, user) as host:
        assert json.loads((await host.call_tool("trip_cancel")).content[0].text)[0]["days"] == 4


async def test_on_stdio_through_a_gateway_the_token_s_grants_hold(fleet):
    headers = await fleet.token("shop", allow=["trip.*"], signal=["trip.refund:approval-1"])
    env = {"REACH_URL": fleet.one.url, "REACH_API_TOKEN": headers["Authorization"].split()[1]}
    async with on_stdio(env, "auto", user := User({"ok": False})) as host:
        calling = asyncio.create_task(host.call_tool("trip_refund", {"rounds": 2}))
        await fleet.client.task((await open_wait(fleet))["task_id"]).signal("approval-0", {"ok": True})
        assert not (await calling).is_error
    assert [each.message for each in user.asked] == ["Refund 1?"]


@pytest.fixture(scope="module")
def typescript_host(tmp_path_factory):
    return installed_copy(Path(__file__).parent / "typescript_host", tmp_path_factory.mktemp("node") / "host")


@pytest.mark.slow
@pytest.mark.parametrize("version", ["1", "2"])
async def test_the_typescript_sdk(fleet, typescript_host, version):
    command = ["node", "host.js", version, f"{fleet.one.url}/mcp", fleet.master["Authorization"]]
    ran = await asyncio.to_thread(
        subprocess.run, command, cwd=typescript_host, capture_output=True, timeout=60
    )
    assert ran.returncode == 0, ran.stderr.decode()
    got = json.loads(ran.stdout)
    assert "$ref" not in json.dumps(got["tools"])
    assert got["ticket"]["structuredContent"]["leaves"] == "2030-01-02T09:00:00"
    assert (got["asked"], got["refund"]["structuredContent"]["result"][0]["seat"]) == (
        ["Refund 0?"],
        "window",
    )


async def test_the_first_log_line_leads_to_underscores(reach):
    for arguments, is_told in [((), True), (("--underscores",), False)]:
        process = await spawn_gateway(reach, *arguments)
        assert ("--underscores" in process.logs()[0]["event"]) == is_told
    command, env = [sys.executable, "-m", "reach_mq", "mcp"], os.environ | {"REACH_URL": "memory://x"}
    ran = subprocess.run(command, env=env, input="", capture_output=True, text=True, timeout=60)
    assert (ran.stdout, "--underscores" in ran.stderr.splitlines()[0]) == ("", True)


def test_every_documented_set_up_has_underscores():
    pages = [*PAGES, ROOT / "docker-compose.yml"]
    starts = r'(?m)^(?:\$ )?reach (?:serve|mcp)\b.*|"args": \["mcp".*|\[reach, serve.*'
    set_ups = [line for page in pages for line in re.findall(starts, page.read_text())]
    assert len(set_ups) >= 3
    assert [line for line in set_ups if "--underscores" not in line] == []
