"""Agents that register over HTTP, and for which the gateway consumes."""

import asyncio

import pytest

from reach_mq import Client
from reach_mq.server import registry
from tests.support import eventually
from tests.support.gateway import Receiver, gateway, problem


@pytest.fixture
async def service():
    async with Receiver() as service:
        yield service


def manifest(service, **keys):
    return {"name": "stock", "version": "1", "route_key": "stock.check", "endpoint": service.url} | keys


async def register(served, manifest):
    response = await served.http.post("/v1/agents", json=manifest)
    assert response.status_code == 201, response.text
    return response.json()["id"]


async def instances(served, count):
    async def listed():
        return sum(a["agent"] == "stock" for a in (await served.http.get("/v1/agents")).json()) == count

    await eventually(listed)


async def test_an_agent_registers_serves_with_retries_and_deduplication_and_leaves(memory, service):
    service.statuses = [503, 200]
    schema = {"sku": {"type": "string", "required": True}}
    async with gateway(memory, agent_silence=600) as served, Client(**memory) as client:
        stock = manifest(service, input_schema=schema, backoff_ms=0)
        agent_id = await register(served, stock)
        assert await register(served, stock) == agent_id
        await instances(served, 1)

        first, again = [await client.call("stock.check", {"sku": "A"}, idempotency_key="k") for _ in range(2)]
        assert (first.result, first.attempts, first.agent) == ({"sku": "A"}, 2, "stock@1")
        assert (again.replayed, len(service.requests)) == (True, 2)
        assert (await client.call("stock.check", {})).error.code == "invalid_params"

        beat = await served.http.post(f"/v1/agents/{agent_id}/heartbeat")
        assert beat.json() == {"id": agent_id, "heartbeat_interval": 200, "expires_after": 600}
        assert (await served.http.delete(f"/v1/agents/{agent_id}")).status_code == 204
        await instances(served, 0)
        assert problem(await served.http.post(f"/v1/agents/{agent_id}/heartbeat")) == (404, "agent_not_found")


async def test_weights_and_the_breaker_apply(memory, service, monkeypatch):
    monkeypatch.setattr("reach_mq.execution.health.FIRST_PAUSE", 600)  # so that the breaker stays open
    async with gateway(memory, agent_silence=600) as served, Client(served.url) as client:
        await register(served, manifest(service, weight=0))
        await register(served, manifest(service, version="2", retries=0))
        await instances(served, 2)
        assert {(await client.call("stock.check")).agent for _ in range(10)} == {"stock@2"}
        assert (await client.call("stock.check", agent="stock@1")).agent == "stock@1"

        service.statuses = [500]
        for _ in range(10):
            assert (await client.call("stock.check")).error.code == "handler_error"

        async def opened():
            return "open" in [agent["state"] for agent in (await served.http.get("/v1/agents")).json()]

        await eventually(opened)


async def test_heartbeats_keep_an_agent_and_silence_ends_it(memory, service):
    async with gateway(memory, agent_silence=3) as served:
        beating = await register(served, manifest(service))

        async def beat():
            while True:
                (await served.http.post(f"/v1/agents/{beating}/heartbeat")).raise_for_status()
                await asyncio.sleep(0.2)

        heart = asyncio.create_task(beat())
        silent = await register(served, manifest(service, version="2"))
        await instances(served, 2)
        await instances(served, 1)
        assert problem(await served.http.post(f"/v1/agents/{silent}/heartbeat")) == (404, "agent_not_found")
        assert heart.cancel()


async def test_every_gateway_serves_a_registration_and_a_restart_keeps_it(where, service):
    async with gateway(where, agent_silence=600) as first:
        agent_id = await register(first, manifest(service))
    async with (
        gateway(where, agent_silence=600) as second,
        gateway(where, agent_silence=600) as third,
        Client(**where) as client,
    ):
        assert (await client.call("stock.check", {"n": 1}, timeout=60)).result == {"n": 1}
        await instances(second, 2)
        await third.http.delete(f"/v1/agents/{agent_id}")
        await instances(second, 0)


async def test_an_agent_that_no_gateway_could_hear_rests_until_its_next_heartbeat(working, service):
    async with gateway(working) as served:
        agent_id = await register(served, manifest(service))
    async with Client(**working) as client:
        store = await client._backend.fabric.store()
        await store.put("http_agents", agent_id + registry.HEARD, await store.now() - 3600)
    async with gateway(working, agent_silence=600) as served:
        await instances(served, 0)
        assert (await served.http.post(f"/v1/agents/{agent_id}/heartbeat")).status_code == 200
        await instances(served, 1)


async def test_a_manifest_imports_nothing_and_reads_no_variable(served, service, monkeypatch):
    monkeypatch.setenv("PRIVATE", "the gateway's own")
    code = {"name": "stock", "route_key": "stock.check", "handler": "os:getcwd"}
    for refused in (
        code,
        manifest(service, capabilities=[{"route_key": "b", "handler": "os:getcwd"}], route_key=[]),
    ):
        response = await served.http.post("/v1/agents", json=refused)
        assert problem(response) == (422, "invalid_config")
        assert "cannot have a `handler`" in response.text

    await register(served, manifest(service, headers={"X-Key": "${PRIVATE}"}))
    await served.http.post("/v1/tasks?wait=30", json={"capability": "stock.check"})
    assert service.requests[0].headers["x-key"] == "${PRIVATE}"
    for path in ("/v1/agents", "/v1/capabilities"):
        shown = (await served.http.get(path)).text
        assert ("stock.check" in shown, "PRIVATE" in shown, service.url in shown) == (True, False, False)


async def test_a_wrong_manifest_is_refused_with_the_cause_and_leaves_nothing(served, service, monkeypatch):
    await served.http.put("/v1/aliases/plus", json={"capability": "math.add"})
    for keys, status, hint in [
        ({"retrys": 1}, 422, "Did you mean `retries`?"),
        ({"retries": "3"}, 422, "retries"),
        ({"route_key": "reach.callback"}, 422, "reserved"),
        ({"route_key": "plus"}, 422, "already an alias"),
        ({"endpoint": "stock:9001"}, 422, "must be a URL"),
        (
            {"input_schema": {"type": "object", "properties": {"a": {"$ref": service.url}}}},
            422,
            "this schema",
        ),
        ({"description": "x" * 300_000}, 413, "at most"),
    ]:
        response = await served.http.post("/v1/agents", json=manifest(service, **keys))
        assert (response.status_code, hint in response.text) == (status, True), response.text
    assert (await (await served.app.state.fabric.store()).entries("http_agents"), service.connections) == (
        {},
        0,
    )

    monkeypatch.setattr(registry, "MAX_AGENTS", 1)
    await register(served, manifest(service))
    one_more = await served.http.post("/v1/agents", json=manifest(service, version="2"))
    assert problem(one_more) == (429, "too_many_agents")
