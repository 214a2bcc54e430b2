"""REACH_HISTORY=false, for a broker that allows no streams."""

import asyncio
import json

import pytest

from reach_mq import Agent, Client, Context, Fail, Worker
from reach_mq.admin import recorded
from reach_mq.admin.traces import History
from reach_mq.history.search import Search
from reach_mq.protocol.errors import ConfigError, ReachError
from tests.integration.rights import all_but, connection_to
from tests.support.gateway import gateway

NO_STREAM = all_but("reach.events")


@pytest.fixture
def no_streams(restricted):
    return restricted(configure=NO_STREAM, write=NO_STREAM, read=NO_STREAM)


def shop():
    agent = Agent("shop", calls=["stock"])

    @agent.capability("order")
    async def order(ctx: Context) -> str:
        return (await ctx.call("stock")).error.code

    @agent.capability("stock")
    async def stock() -> int:
        raise Fail("SOLD_OUT", "None left.")

    return agent


async def test_a_refused_stream_names_the_setting(no_streams, reach):
    with pytest.raises(ConfigError, match="REACH_HISTORY=false"):
        await Worker(shop(), **no_streams).__aenter__()
    done = await asyncio.to_thread(reach.run, "agents", "--url", no_streams["url"])
    assert done.returncode == 2 and "REACH_HISTORY=false" in done.stderr


async def test_a_stream_that_cannot_be_read_names_the_setting(restricted):
    async with connection_to(restricted(read=NO_STREAM)) as fabric:
        with pytest.raises(ConfigError, match="REACH_HISTORY=false"):
            await History(fabric).follower.catch_up()


async def test_another_refusal_does_not_blame_the_stream(restricted):
    with pytest.raises(ConfigError) as refusal:
        await Worker(shop(), **restricted(configure=all_but("reach.tasks"))).__aenter__()
    assert "REACH_HISTORY" not in refusal.value.message


async def test_tasks_run_and_are_traced_from_the_store(no_streams, reach, broker, monkeypatch):
    monkeypatch.setenv("REACH_HISTORY", "false")
    worker, heard = Worker(shop(), **no_streams), []
    worker._runtime.event_listeners.append(heard.append)
    async with worker, Client(**no_streams) as client:
        reply = await client.call("order")
        await client.call("stock")
    assert [event["kind"] for event in heard].count("finished") == 3
    assert f"{no_streams['namespace']}.events" not in broker.names("queues", no_streams["namespace"])

    done = await asyncio.to_thread(reach.run, "trace", reply.trace_id, "--url", no_streams["url"])
    assert done.returncode == 0 and "History is off" in done.stderr
    assert "└─ stock" in done.stdout and "SOLD_OUT: None left." in done.stdout


async def test_a_stream_that_others_keep_is_neither_written_nor_read(where, monkeypatch):
    async with Worker(shop(), **where), Client(**where) as client:
        await client.call("stock")
    async with connection_to(where) as keeping:
        kept = History(keeping)
        with monkeypatch.context() as patch:
            patch.setenv("REACH_HISTORY", "false")
            async with Worker(shop(), **where), Client(**where) as client:
                await client.call("order")
            without = connection_to(where)
        await kept.follower.catch_up()
        [earlier], _ = await kept.page(Search())
        assert earlier.capability == "stock"
    async with without:
        history = History(without)
        await history.follower.catch_up()
        _, moments, _ = await history.task(earlier.task_id)
        assert moments == []


async def test_an_old_task_has_its_ancestors_and_a_search_has_pages(where, monkeypatch):
    monkeypatch.setenv("REACH_HISTORY", "false")
    monkeypatch.setattr(recorded, "SCANNED", 1)
    async with Worker(shop(), **where), Client(**where) as client, connection_to(where) as fabric:
        order = await client.call("order")
        await client.call("stock", idempotency_key="later")
        history = History(fabric)
        [later], before = await history.page(Search(capability="stock", limit=1))
        [child], _ = await history.page(Search(capability="stock", before=before))
        assert later.idempotency_key == "later"

        trace = await history.trace(child.task_id)
        assert [(task.task_id, task.depth) for task in trace.tasks] == [
            (order.task_id, 0),
            (child.task_id, 1),
        ]
        with pytest.raises(ReachError, match="History is off"):
            await history.trace(order.trace_id)


async def test_the_gateway_and_the_console(no_streams, monkeypatch):
    async with gateway(no_streams, history=False) as served:
        monkeypatch.setenv("REACH_HISTORY", "false")
        async with Worker(shop(), **no_streams), Client(**no_streams) as client:
            reply = await client.call("order", idempotency_key="order-7")
            trace = json.loads((await served.http.get(f"/v1/traces/{reply.task_id}")).text)
            assert [task["capability"] for task in trace["tasks"]] == ["order", "stock"]
            assert "History is off" in trace["note"]

            for path, expected in {
                "/": "SOLD_OUT",
                "/console/tasks": reply.task_id,
                "/console/tasks?q=order-7": reply.task_id,
                f"/console/tasks?q={reply.trace_id}": "SOLD_OUT",
                "/console/tasks?q=nothing": "give a whole key",
                f"/console/task?id={reply.task_id}": "SOLD_OUT",
                f"/console/trace?id={reply.task_id}": "stock",
                "/console/capabilities": "stock",
                "/console/capability?name=order": "Try it",
                "/console/calls": "stock",
            }.items():
                page = await served.http.get(path)
                assert (path, page.status_code) == (path, 200)
                assert expected in page.text and "History is off" in page.text, path
                assert "p95" not in page.text and "catching up" not in page.text, path
        assert "reach_history_current 0.0" in (await served.http.get("/metrics")).text
