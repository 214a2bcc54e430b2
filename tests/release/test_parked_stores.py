"""The tasks that a release left waiting, parked, undone or scheduled are read whole, and go on."""

import pytest

from reach_mq import Worker
from reach_mq.admin import schedules, settling
from tests.release import pins
from tests.release.contents import parked_contents
from tests.release.desk import desk
from tests.release.old_store import opened, recorded_in
from tests.release.parked_scene import META
from tests.release.shop import CENTURY
from tests.support import eventually
from tests.support.gateway import gateway

DUMPS = recorded_in("parked")


@pytest.fixture(params=DUMPS, ids=pins.label)
async def old(request, monkeypatch):
    monkeypatch.setattr("reach_mq.store.schedules.KEPT", CENTURY)
    async with opened(request.param, request) as old:
        yield old


@pytest.fixture
async def effects(old):
    """Gives what a worker on that store has done, of the kinds that begin with these words."""
    agent = desk()
    async with Worker(agent, **old.where):
        yield lambda *kinds: [effect for effect in agent.ran if effect[0].startswith(kinds)]


async def result_of(old, task_id):
    return (await old.client.task(task_id).result(20)).unwrap()


def test_every_kind_of_store_is_recorded():
    assert {dump.stem for dump in DUMPS} == {"sqlite", "redis", "postgres"}


async def test_everything_is_read_whole(old):
    await (await old.fabric.store()).prune()
    old.contents["entries"]["meta"].pop("schema")  # A migration raises it.
    pins.assert_whole(old.contents, await parked_contents(old.fabric))


async def test_waiting_tasks_go_on_from_their_journals(old, effects):
    for task_id, order in (("duplicate", "A1"), ("parent", "A2")):
        (wait,) = await old.client.task(task_id).waits()
        assert wait.question == f"Refund {order}?"
        await old.client.task(wait.task_id).signal("approval", True)
    refund = {"said": "read A1", "approval": True, "paid": "pay A1", "receipt": "250", "meta": META}
    results = [await result_of(old, task_id) for task_id in ("waiting", "duplicate", "parent")]
    assert results == [refund, refund, "pay A2"]
    assert sorted(effects("read", "card", "wallet", "pay")) == [("pay", "A1"), ("pay", "A2")]
    waiting = old.client.task("waiting")
    assert [update.data async for update in waiting.updates() if update.kind == "chunk"] == ["茶"]
    assert (await waiting.result()).usage == {"model": {"requests": 1, "tokens": 12}}


async def test_an_unknown_outcome_can_be_settled(old, effects):
    settled = await settling.settle(old.fabric, "unknown", happened=True, result="paid after all")
    assert (await result_of(old, settled.new_task_id))["paid"] == "paid after all"
    assert effects("read", "card", "wallet", "pay") == []


async def test_a_sleeper_wakes_and_its_group_follows_in_order(old, effects):
    assert await result_of(old, "third") == "chat third"
    assert [text for _, text in effects("chat") if text != "committed"] == ["first", "second", "third"]
    if old.where["store"].startswith("postgresql"):
        await eventually(lambda: ("chat", "committed") in effects("chat"))


async def test_undos_go_on_and_an_undone_key_stays_spent(old, effects):
    again = await old.client.call("desk.book", {"order": "quick"}, idempotency_key="trip-1", timeout=20)
    assert again.error.code == "undone"
    await eventually(lambda: len(effects("unbook")) == 2)
    assert effects("book", "unbook") == [("unbook hotel", "slow"), ("unbook flight", "slow")]


async def test_a_schedule_keeps_its_pause_and_its_last_run(old, effects):
    (schedule,) = await schedules.listed(old.fabric)
    assert (schedule.paused, schedule.last_task) == (True, old.contents["schedules"][0]["last_task"])
    last_report = await result_of(old, schedule.last_task)
    await schedules.set_paused(old.fabric, "often", False)
    (_, tick), *_ = await eventually(lambda: effects("report"))
    assert f"report {tick}" > last_report


async def test_a_token_still_opens_what_it_did(old, effects):
    body = {"capability": "desk.chat", "params": {"room": "r1", "text": "hi"}, "task_id": "t1"}
    async with gateway(old.where, api_token="all") as server:
        headers = {"Authorization": f"Bearer {old.token}"}
        reply = (await server.http.post("/v1/tasks?wait=20", json=body, headers=headers)).json()
        assert (reply["task_id"], reply["result"]) == ("billing~t1", "chat hi")
        assert (await server.http.get("/v1/tasks/waiting", headers=headers)).status_code == 404
