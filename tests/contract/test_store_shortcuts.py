"""The shortcuts that a store takes give the same answers as the long way."""

import pytest
from pydantic_core import to_json

from reach_mq.protocol.messages import Status
from reach_mq.store import runs, sqlite
from reach_mq.store.journal import Writing
from reach_mq.store.optimistic import OptimisticStore
from reach_mq.store.records import Query, Record
from tests.contract.test_store import by, connect, die, store, success, task  # noqa: F401
from tests.support import eventually

# ruff: noqa: F811


async def ids(store, **query):
    return [record.task_id for record in await store.find(Query(**query))]


async def test_a_search_finds_the_few_among_many_slices(store, monkeypatch):
    monkeypatch.setattr(sqlite, "SLICE", 7)

    def fill(ledger):
        for number in range(1200):
            rare = number % 400 == 0
            request = task(f"t{number}", capability="rare" if rare else "pay", meta={"kind": str(rare)})
            record = Record.of(request, ledger.now)
            record.created_at = number
            ledger.save(record)

    await store.change(fill)
    few = ["t800", "t400", "t0"]
    assert await ids(store, capability="rare") == await ids(store, meta={"kind": "True"}) == few
    assert await ids(store, capability="rare", limit=2) == few[:2]
    assert len(set(await ids(store, capability="pay", limit=2000))) == 1197
    assert await ids(store, capability="other") == []


async def test_a_task_that_came_by_an_alias_is_listed_under_its_capability(store):
    await store.enqueue(task("t", capability="alias"))
    assert await ids(store, capability="alias") == ["t"]
    await store.release(await store.claim(task("t"), by()), success())
    assert await ids(store, capability="alias") == await ids(store, status=Status.QUEUED) == []
    assert await ids(store, capability="pay", status=Status.SUCCEEDED) == ["t"]


@pytest.mark.parametrize("connect", ["redis"], indirect=True)
async def test_what_the_first_release_has_listed_is_found_by_capability(store):
    await store.put("meta", "schema", 1)
    await store.put("meta", "listed_by_capability", None)
    record = to_json({"task_id": "old", "capability": "pay", "status": "succeeded"})
    await store._redis.set(f"{store.namespace}:task:old", record)
    await store._redis.zadd(f"{store.namespace}:status:succeeded", {"old": await store.now()})
    store.is_upgraded, store._listed_since = False, None
    assert await ids(store, capability="pay") == ["old"]

    await store.upgrade()
    await store.release(await store.claim(task("new"), by()), success())
    assert await ids(store, capability="pay") == ["new", "old"]


@pytest.mark.parametrize("connect", ["redis"], indirect=True)
async def test_pruning_empties_the_lists_by_capability(connect):
    store = await connect(ttl=0.001)
    await store.put("names", "pay", "pay")
    await store.release(await store.claim(task("t"), by()), success())
    assert await store._redis.keys(f"{store.namespace}:status:*:pay")

    async def is_empty():
        await store.prune()
        return not await store._redis.keys(f"{store.namespace}:status:*")

    await eventually(is_empty)


def step(store, claimed, name):
    writing = Writing({("outputs", name): b"{}"})
    return store.change(runs.write, runs.Claim(claimed.task_id, claimed.token), writing)


@pytest.mark.parametrize("connect", ["redis", "postgres"], indirect=True)
async def test_a_step_needs_no_fetch_and_is_still_fenced(connect, monkeypatch):
    ours, theirs, fetches = await connect(), await connect(), []
    claimed = await ours.claim(task("t"), by("a", durable=True))
    assert await step(ours, claimed, "first")

    def counted(store, ledger, fetch=OptimisticStore._fetch_for):
        fetches.append(store)
        return fetch(store, ledger)

    monkeypatch.setattr(OptimisticStore, "_fetch_for", counted)
    assert await step(ours, claimed, "second") and await step(ours, claimed, "third")
    assert fetches == []

    await die(theirs, "a")
    await theirs.claim(task("t"), by("b", durable=True))
    assert await step(ours, claimed, "late") is None
    assert sorted(await theirs.journal("t", "outputs")) == ["first", "second", "third"]
