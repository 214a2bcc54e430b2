"""Manifests and workflows written for a release load, and mean what they meant."""

import sys
from datetime import UTC, datetime

import pytest

from reach_mq import Fail
from reach_mq.agents.agent import handlers, schedules
from reach_mq.manifest.document import Document
from reach_mq.manifest.model import Manifest
from reach_mq.manifest.schemas import KEYWORDS
from reach_mq.testing import Fabric
from reach_mq.workflows.files import load_agent
from reach_mq.workflows.model import Workflow
from tests.release import pins
from tests.release.surface.wire import models_in
from tests.support.a2a import sdk_server
from tests.support.gateway import Receiver

FILES = pins.HERE / "files"
ORDER = {"id": 7, "country": "no", "pin": "1234", "lines": [{"sku": "tea"}, {"sku": "cup"}]}


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # a manifest adds its folder


def keys_in(data):
    if isinstance(data, dict):
        return set(data) | keys_in(list(data.values()))
    return set().union(*map(keys_in, data)) if isinstance(data, list) else set()


def keys_of(model, above=()):
    fields = model.model_fields
    inner = {each for field in fields.values() for each in models_in(field.annotation)} - {model, *above}
    return {field.alias or name for name, field in fields.items()}.union(
        *(keys_of(each, (model, *above)) for each in inner)
    )


@pytest.mark.parametrize(
    ("model", "more"), [(Manifest, KEYWORDS), (Workflow, ())], ids=["manifest", "workflow"]
)
def test_every_key_is_in_a_file(model, more):
    used = keys_in([Document.read(path).data for path in FILES.glob(f"{model.__name__.lower()}*")])
    assert not {*keys_of(model), *more} - used, "These keys are new. Use them in a new file in files/."


async def test_a_manifest_of_an_outside_agent_keeps_its_meaning(monkeypatch):
    async def greet(context, updater):
        await updater.begin()
        await updater.complete(updater.new_agent_message(list(context.message.parts)))

    async with sdk_server(greet) as outside:
        monkeypatch.setenv("PARTNER_URL", outside.url)
        async with Fabric(load_agent(FILES / "manifest-a2a-0.2.yaml")) as fabric:
            assert (await fabric.client.call("partner.ask", {"text": "Hi"})).unwrap() == "Hi"
    assert outside.messages[0]["metadata"] == {"skill": "help"}


async def test_a_manifest_keeps_its_meaning(monkeypatch):
    async with Receiver() as service:
        monkeypatch.setenv("STOCK_URL", service.url)
        monkeypatch.setenv("STOCK_TOKEN", "t")
        agent = load_agent(FILES / "manifest.yaml")
        async with Fabric(agent) as fabric:
            counted = await fabric.client.call("stock.level", {"sku": "tea", "country": "no"})
            reserved = await fabric.client.call("stock.reserve", {"sku": "tea"}, idempotency_key="r-1")
    assert (counted.result, reserved.result) == ({"left": 3}, {"sku": "tea"})
    (request,) = service.requests
    headers = {"authorization": "Bearer t", "idempotency-key": "r-1", "reach-task-id": reserved.task_id}
    pins.assert_whole(headers | {"reach-capability": "stock.reserve", "reach-attempt": "1"}, request.headers)
    assert request.path == "/reserve"
    pins.assert_whole(
        {"name": "stock", "version": "2.10", "weight": 30, "standby": True, "calls": ["orders.*"]},
        vars(agent),
    )
    count, reserve = ({**dict(h.policy), **dict(h.description)} for h in handlers(agent).values())
    sku = {
        "type": "string",
        "description": "The article.",
        "minLength": 2,
        "maxLength": 8,
        "pattern": "^[a-z]+$",
    }
    shelf = {"type": "integer", "default": 3, "minimum": 1, "maximum": 9}
    fields = {"sku": sku, "shelf": shelf, "country": {"enum": ["no", "se"]}}
    meant = {
        "description": "Counts what is on the shelf.",
        "examples": ["how many are left"],
        "text_param": "sku",
        "input_schema": {"properties": fields, "required": ["sku"]},
        "output_schema": {"properties": {"left": {"type": "integer"}}},
        "timeout": 5,
        "retries": 2,
        "backoff": [0.1, 2],
        "concurrency": 4,
        "rate": "600/min",
        "preferred": True,
        "repeatable": True,
    }
    pins.assert_whole(meant, count)
    pins.assert_whole({"timeout": 5, "retries": 0, "backoff": 0.25, "repeatable": False}, reserve)


async def test_the_smallest_manifest_runs():
    async with Fabric(load_agent(FILES / "manifest.json")) as fabric:
        reply = await fabric.client.call("stock.count", {"sku": "tea"})
    assert (reply.agent, reply.result) == ("counter@0", {"left": 1})


async def test_the_keys_of_0_2_keep_their_meaning():
    manifest, workflow = (load_agent(FILES / f"{kind}-0.2.yaml") for kind in ("manifest", "workflow"))
    policies = [handler.policy for agent in (manifest, workflow) for handler in handlers(agent).values()]
    assert [(each.isolate, each.keep_params) for each in policies] == [(True, True), (False, True)]
    async with Fabric(manifest, workflow) as fabric:
        assert (await fabric.client.call("stock.audit", {"sku": "tea"})).unwrap() == {"count": {"left": 1}}


async def test_the_durable_keys_keep_their_meaning():
    agents = [load_agent(FILES / f"{kind}-durable-0.2.yaml") for kind in ("manifest", "workflow")]
    assert [handler.policy.durable for agent in agents for handler in handlers(agent).values()] == [True] * 2
    async with Fabric(*agents, clock="manual") as fabric:
        fabric.stub("stock.release", None)
        task = await fabric.client.submit("stock.order", {"sku": "tea"})

        async def open_after(seconds):
            await fabric.advance(seconds)
            return [(wait.name, wait.question, wait.schema["type"]) for wait in await task.waits()]

        assert await open_after(86399) == [("approval", {"text": "Order more?", "sku": "tea"}, "object")]
        await task.signal("approval", {"ok": True})
        assert await open_after(3599) == []
        assert await open_after(1) == [("delivery", "Has it come?", "integer")]
        assert await open_after(7200) == []
        error = (await task.result(30)).error
        pins.assert_whole({"code": "wait_timeout", "details": {"node": "supplier"}}, error.model_dump())
        assert fabric.calls("stock.release") == [{"article": "tea"}]


def sharing_agents():
    return [load_agent(FILES / f"{kind}-sharing-0.2.yaml") for kind in ("manifest", "workflow")]


async def test_the_keys_of_groups_and_budgets_keep_their_meaning():
    agents = sharing_agents()
    policies = [handler.policy for agent in agents for handler in handlers(agent).values()]
    assert [(each.group_by, each.per_group) for each in policies] == [("sku", 2), (None, 1), ("sku", 3)]
    async with Fabric(*agents, clock="manual", start=datetime(2031, 5, 5, 6, tzinfo=UTC)) as fabric:
        report = await fabric.client.call("stock.report", {"sku": "tea"})
        assert report.usage == {"reports": {"requests": 1, "items": 5}}
        tasks = [await fabric.client.submit("stock.count", {"sku": sku, "shelf": 7}) for sku in "abc"]
        await fabric.advance(59)
        assert sorted([await task.status() for task in tasks]) == ["running", "succeeded", "succeeded"]
        await fabric.advance(2)
        for task in tasks:
            assert (await task.result(30)).usage == {"scanner": {"requests": 1, "items": 7}}


async def test_the_keys_of_schedules_keep_their_meaning():
    agents = sharing_agents()
    assert [(each.name, each.overlap, each.catch_up) for agent in agents for each in schedules(agent)] == [
        ("nightly", True, 600),
        ("stock.recount", False, 3600),
        ("stock.report", True, 7200),
        ("spot-check", False, 3600),
    ]
    async with Fabric(*agents, clock="manual", start=datetime(2031, 5, 5, 11, tzinfo=UTC)) as fabric:

        async def skus_after(hours):
            before = len(fabric.calls("stock.recount"))
            await fabric.advance(hours * 3600)
            return sorted(params["sku"] for params in fabric.calls("stock.recount")[before:])

        assert await skus_after(1) == ["cup"]
        assert await skus_after(4) == ["tea", "tea"]  # it is midnight in Shanghai
        assert await skus_after(8) == ["cup", "pot"]
        assert await skus_after(0.5) == ["tea"]
        assert fabric.calls("stock.recount")[-1] == {"sku": "tea", "country": "no"}


async def fulfil(fraud):
    async with Fabric(load_agent(FILES / "workflow.yaml")) as fabric:
        fabric.stub("orders.check", {"fraud": fraud, "total": 10, "cards": [{"number": "4242", "bank": "b"}]})
        fabric.stub("orders.pack", lambda sku: sku.upper())
        fabric.stub("orders.notify", Fail("NO_MAIL", "The mail is down."))
        reply = await fabric.client.call("orders.fulfil", {"order": ORDER})
        return reply, fabric.calls("orders.check") + fabric.calls("orders.notify")


async def test_a_workflow_keeps_its_meaning():
    reply, calls = await fulfil(fraud=False)
    assert calls == [
        {"id": 7, "first": "tea", "country": "Norway", "coupon": "none", "channel": "web"},
        {"id": 7},
    ]
    result = {
        "packed": ["TEA", "CUP"],
        "cards": [{"number": "***", "bank": "b"}],
        "gift": "none",
        "_errors": {"notify": {"code": "NO_MAIL"}},
    }
    pins.assert_whole({"agent": "orders.fulfil@1.10", "result": result}, reply.model_dump())


async def test_a_workflow_still_stops():
    reply, _ = await fulfil(fraud=True)
    pins.assert_whole({"code": "FRAUD", "details": {"node": "check"}}, reply.error.model_dump())
    assert "The order looks false." in reply.error.message
