"""A store that a release wrote opens whole, and its work goes on."""

import json

import pytest

from reach_mq import Worker
from reach_mq.admin import controls, dead
from reach_mq.manifest.model import Manifest
from reach_mq.protocol.control import Description
from reach_mq.store.base import SCHEMA_VERSION
from reach_mq.transport.base import Message
from tests.release import pins
from tests.release.contents import contents
from tests.release.old_store import expected, opened, recorded_in
from tests.release.shop import shop
from tests.support import eventually

DUMPS = recorded_in("stores")


@pytest.fixture(params=DUMPS, ids=pins.label)
async def old(request):
    async with opened(request.param, request) as old:
        yield old


@pytest.fixture
async def ran(old):
    """The runs of a worker on that store."""
    agent = shop()
    async with Worker(agent, **old.where):
        yield agent.ran


async def redeliver(old, task_id):
    request = old.queues["requests"][task_id]
    message = Message(old.fabric.topology.tasks, request["capability"], json.dumps(request).encode())
    assert await old.fabric.publisher.publish(message)
    return old.client.task(task_id)


@pytest.mark.parametrize("kind", ["sqlite", "redis", "postgres"])
def test_the_current_schema_has_a_recorded_store(kind):
    schemas = [expected(dump)["contents"]["entries"]["meta"]["schema"] for dump in DUMPS if dump.stem == kind]
    assert SCHEMA_VERSION in schemas, f"Raise the version in pyproject.toml, then run `{pins.RECORD}`."


@pytest.mark.parametrize("upgraded", [False, True], ids=["as it is", "upgraded"])
async def test_everything_is_read_whole(old, upgraded):
    store = await old.fabric.store()
    if upgraded:
        await store.upgrade()
    await store.prune()
    old.contents["entries"]["meta"].pop("schema")  # a migration raises it
    found = await contents(store)
    pins.assert_whole(old.contents, found)
    for description in found["entries"]["capabilities"].values():
        pins.assert_whole(description, Description.model_validate(description).model_dump(mode="json"))
    (manifest,) = [entry for entry in found["entries"]["http_agents"].values() if isinstance(entry, dict)]
    assert Manifest.model_validate(manifest).route_key == ["stock.count"]


async def test_a_client_follows_every_task(old):
    for task_id, record in old.contents["records"].items():
        task = old.client.task(task_id)
        assert await task.status() == record["status"], pins.BREAKS
        if record["reply"]:
            pins.assert_whole(record["reply"], (await task.result(10)).model_dump(mode="json"))
    resumed = [update.model_dump() async for update in old.client.task("streamed").updates(after=1)]
    pins.assert_whole(old.contents["updates"]["streamed"][1:], resumed)


async def test_keys_still_protect(old, ran):
    async def call(capability, item, key):
        return await old.client.call(capability, {"item": item}, idempotency_key=key, timeout=20)

    for item, key, first in (("tea", "quote-1", "succeeded"), ("cup", "keyless", "keyless")):
        reply = await call("shop.quote", item, key)
        assert (reply.replayed, reply.result) == (True, old.contents["records"][first]["reply"]["result"])
    assert (await call("shop.quote", "cup", "quote-1")).error.code == "idempotency_conflict"
    assert (await call("shop.charge", "lost", "charge-1")).error.code == "outcome_unknown"
    assert ran == []
    assert (await call("shop.quote", "gone", "quote-2")).ok  # a failure bars nothing
    assert ran == [("quote", "gone")]


async def test_open_tasks_go_on(old, ran):
    tasks = {name: await redeliver(old, name) for name in ("delayed", "retrying", "running", "charging")}
    replies = {name: await task.result(20) for name, task in tasks.items()}
    assert {name: (r.error.code if r.error else r.status, r.attempts) for name, r in replies.items()} == {
        "delayed": ("succeeded", 1),
        "retrying": ("succeeded", 2),
        "running": ("succeeded", 2),
        "charging": ("outcome_unknown", 1),
    }
    # Neither the unrepeatable charge runs again, nor the two children that the order had finished.
    assert sorted(ran) == [("order", "slow"), ("quote", "busy"), ("quote", "later")]


async def test_settings_hold_and_a_queued_task_runs(old, ran):
    assert (await old.client.call("shop.cost", {"item": "tea"}, timeout=20)).capability == "shop.quote"
    task = await redeliver(old, "queued")
    (ship,) = await eventually(lambda: old.client.discover("shop.ship"))
    assert ([instance.state for instance in ship.instances], await task.status()) == (["paused"], "queued")
    await controls.set_paused(old.fabric, "shop.ship", False)
    assert (await task.result(20)).result["item"] == "tea"


async def test_dead_letters_replay(old, ran):
    for task_id in ("buggy", "unknown"):
        letter = old.queues["dead_letters"][task_id]
        queue = old.fabric.topology.dead_queue(letter["capability"])
        await old.fabric.transport.declare(old.fabric.topology.dead(letter["capability"]))
        await old.fabric.publisher.publish(Message("", queue, json.dumps(letter).encode()))
    first = {each.task_id: each for each in await dead.replay(old.fabric, None)}
    assert (first["buggy"].outcome, first["unknown"].outcome) == ("replayed", "kept")
    (forced,) = await dead.replay(old.fabric, ["unknown"], force=True)
    for handled in (first["buggy"], forced):
        assert (await old.client.task(handled.new_task_id).result(20)).ok
    assert sorted(ran) == [("charge", "lost"), ("quote", "bug")]
