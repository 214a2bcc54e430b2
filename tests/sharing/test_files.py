"""Groups, budgets and schedules in manifests and workflow files, at work."""

import asyncio
import sys

import pytest
from jsonschema import Draft202012Validator

from reach_mq import Agent, ConfigError, Status
from reach_mq.agents.agent import schedules
from reach_mq.manifest.document import Document
from reach_mq.server.registry import manifest_schema
from reach_mq.testing import Fabric
from reach_mq.worker.checks import check_store_version
from reach_mq.workflows.files import load_agent
from tests.support import eventually
from tests.support.stand_in import Answer, StandIn

FUNCTIONS = """
import httpx
from pydantic import BaseModel
from reach_mq import Context

class Usage(BaseModel):
    tokens: int

def plain(used=None): return {"tokens": used}
async def coroutine(used): return {"tokens": used}
def typed(used: int) -> Usage: return Usage(tokens=used)
def stream(used): yield from ["Hello", {"tokens": 1}, {"tokens": used}, {"tokens": None}]
def broken(): raise ValueError("It broke.")
def posts(url): return httpx.post(url, json={}, trust_env=False).raise_for_status().json()
async def sleeps(ctx: Context): await ctx.sleep("nap", 3600)
def sleeps_in_thread(ctx: Context): ctx.sleep("nap", 3600)
"""
BUDGET = "budgets: {model: {tokens: 1000/min}}\n"
ESTIMATED = BUDGET + "spend: {budget: model, estimate: {tokens: 600}}\n"
SETTLED = BUDGET + "spend: {budget: model, estimate: {tokens: 600}, settle: {tokens: tokens}}\n"
FLOW = "workflow: flow\nnodes: [{node_id: one, route_key: work}]\n"


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "metered.py").write_text(FUNCTIONS)

    def write(text):
        (path := tmp_path / "agent.yaml").write_text(text)
        return path

    yield write
    sys.modules.pop("metered", None)


@pytest.fixture
def service():
    with StandIn() as service:
        yield service


def manifest(function):
    return f"name: a\nroute_key: ask\nhandler: metered:{function}\n"


def endpoint(service):
    return f"name: a\nroute_key: ask\nendpoint: {service.url}\n"


@pytest.mark.parametrize(
    "function",
    ["plain", "coroutine", "typed", "stream", "plain\nisolate: true", "plain\ninput_schema: {used: {}}"],
)
async def test_any_function_is_settled_from_its_result(write, function):
    async with Fabric(write(manifest(function) + SETTLED)) as fabric:
        reply = await fabric.client.call("ask", {"used": 12})
    assert (reply.status, reply.usage) == (Status.SUCCEEDED, {"model": {"requests": 1, "tokens": 12}})


@pytest.mark.parametrize(
    ("used", "counted"), [(0, 0), ("12", 12), (None, 600), ("many", 600), (-1, 600), (True, 600), ([1], 600)]
)
async def test_the_estimate_counts_if_the_result_has_no_amount(write, used, counted):
    async with Fabric(write(manifest("plain") + SETTLED)) as fabric:
        reply = await fabric.client.call("ask", {"used": used})
    assert (reply.unwrap(), reply.usage["model"]["tokens"]) == ({"tokens": used}, counted)


async def test_the_estimate_counts_after_an_error(write):
    async with Fabric(write(manifest("broken") + SETTLED)) as fabric:
        reply = await fabric.client.call("ask")
    assert (reply.error.message, reply.usage["model"]["tokens"]) == ("ValueError: It broke.", 600)


async def test_a_service_is_not_called_until_the_estimate_fits(write, service):
    service.answers = [Answer(body={"tokens": tokens}) for tokens in (100, 500, 1)]
    async with Fabric(write(endpoint(service) + SETTLED), clock="manual") as fabric:
        for _ in range(3):
            await fabric.client.submit("ask")
            await fabric.advance(10)
        assert len(service.requests) == 2
        await fabric.advance(39)
        assert len(service.requests) == 2
        await fabric.advance(2)  # the 500 have left the window
        assert len(service.requests) == 3


async def test_a_def_that_is_cancelled_while_it_waits_never_runs(write, service):
    service.answers = [Answer(body={"tokens": 1000})]
    async with Fabric(write(manifest("posts") + SETTLED), clock="manual") as fabric:
        (await fabric.client.call("ask", {"url": service.url})).unwrap()
        task = await fabric.client.submit("ask", {"url": service.url})
        await fabric.advance(1)
        await task.cancel()
        assert (await task.result(30)).status is Status.CANCELLED
        await fabric.advance(120)
    assert len(service.requests) == 1


@pytest.mark.parametrize("kind", ["endpoint", "function"])
@pytest.mark.parametrize(("status", "tokens", "meanwhile"), [(429, 0, 1), (503, 5, 2)])
async def test_only_a_429_pauses_the_budget(write, service, kind, status, tokens, meanwhile):
    service.answers = [Answer(status, headers={"Retry-After": "20"}), Answer(body={})]
    text = (endpoint(service) if kind == "endpoint" else manifest("posts")) + "retries: 0\n"
    async with Fabric(write(text + ESTIMATED.replace("600", "5")), clock="manual") as fabric:
        refused = await fabric.client.call("ask", {"url": service.url})
        assert refused.usage == {"model": {"requests": 1, "tokens": tokens}}
        await fabric.client.submit("ask", {"url": service.url})
        await fabric.advance(19)
        assert len(service.requests) == meanwhile
        await fabric.advance(1)
        assert len(service.requests) == 2


@pytest.mark.parametrize(
    "text",
    [
        manifest("sleeps") + "durable: true\n",
        manifest("sleeps_in_thread") + "durable: true\n",
        "workflow: ask\nnodes: [{node_id: nap, sleep_ms: 3600000}]\n",
    ],
    ids=["async def", "def", "workflow"],
)
async def test_what_is_durable_spends_once_however_often_it_resumes(write, text):
    async with Fabric(write(text + ESTIMATED), clock="manual") as fabric:
        tasks = [await fabric.client.submit("ask") for _ in range(2)]
        await fabric.advance(3601)
        assert [await task.status() for task in tasks].count(Status.SUCCEEDED) == 1
        await fabric.advance(70)
        for task in tasks:
            assert (await task.result(30)).usage == {"model": {"requests": 1, "tokens": 600}}


async def test_a_budget_needs_an_upgraded_store(write):
    class OldStore:
        async def upgraded(self):
            return False

    with pytest.raises(ConfigError, match="`ask` has a budget"):
        await check_store_version([load_agent(write(manifest("plain") + SETTLED))], OldStore())


@pytest.mark.parametrize("group_by", ["chat.id", "payload.chat.id"])
async def test_the_runs_of_a_workflow_keep_their_order_in_a_group(write, group_by):
    agent, started, may_end = Agent("worker"), [], asyncio.Event()

    @agent.capability("work")
    async def work(chat: dict, number: int):
        started.append(number)
        if number == 0:
            await may_end.wait()

    async with Fabric(agent, write(f"{FLOW}group_by: {group_by}\n")) as fabric:
        tasks = [await fabric.client.submit("flow", {"chat": {"id": "a"}, "number": n}) for n in range(3)]
        await eventually(lambda: started)
        (await fabric.client.call("flow", {"chat": {"id": "b"}, "number": 9})).unwrap()
        assert started == [0, 9]
        may_end.set()
        await tasks[-1].result(30)
    assert started == [0, 9, 1, 2]


async def test_a_schedule_posts_its_params_as_they_were_written(write, service):
    text = """
input_schema: {version: {type: string}, zip: {type: string}}
schedules:
  every: 5
  params: {day: 2026-01-02, at: 12:30, country: no, version: 1.10, zip: 42, share: 1.10, dry: false}
"""
    async with Fabric(write(endpoint(service) + text), clock="manual") as fabric:
        await fabric.advance(10)
    words = {"day": "2026-01-02", "at": "12:30", "country": "no", "version": "1.10", "zip": "42"}
    assert [request.body for request in service.requests] == [words | {"share": 1.1, "dry": False}] * 2


def test_no_is_false_where_a_flag_is_expected(write):
    (schedule,) = schedules(load_agent(write(FLOW + "schedules: {cron: 0 9 * * 1#2, overlap: no} # monthly")))
    assert (schedule.timing.cron, schedule.overlap) == ("0 9 * * 1#2", False)


@pytest.mark.parametrize(
    "keys",
    [
        SETTLED + "schedules: [{every: 5min}, {name: b, every: 5, catch_up: 0}]\ngroup_by: a\nper_group: 2",
        "budgets: {model: {requests: null}}\nspend: model\nschedules: {cron: '@daily'}",
    ],
)
def test_the_gateways_schema_knows_the_keys(write, service, keys):
    validator = Draft202012Validator(manifest_schema())
    data = Document.read(write(endpoint(service) + keys)).data
    assert validator.is_valid(data)
    assert not validator.is_valid(data | {"schedules": [{"crone": "@daily"}]})
    assert "$ref" not in str(manifest_schema())
