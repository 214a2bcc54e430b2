"""Stuck groups, skipped ticks and paused budgets, in the metrics and in the doctor's findings."""

import asyncio
from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families

from reach_mq import Agent, Context
from reach_mq.admin import controls, doctor_sharing, holdups
from reach_mq.server import metrics
from reach_mq.store import budgets
from tests.support import eventually
from tests.support.helpdesk import NEW_YEAR


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(holdups, "STUCK_AFTER", 0)


async def samples(desk, name):
    """The values of one metric, by those of its labels."""
    await desk.app.state.watch.look()
    families = text_string_to_metric_families((await desk.http.get("/metrics")).text)
    found = [sample for family in families for sample in family.samples if sample.name == name]
    return {tuple(value for _, value in sorted(each.labels.items())): each.value for each in found}


async def findings(desk):
    fabric = desk.app.state.fabric
    await fabric.directory.warmed()
    return [f"{each.check}: {each.message} {each.fix}" async for each in doctor_sharing.examine(fabric)]


async def says(desk, text):
    async def found():
        return [each for each in await findings(desk) if text in each]

    return await eventually(found)


async def test_a_group_is_stuck_once_its_line_has_stood_for_long(desk, monkeypatch):
    head, *rest = [await desk.submit("chat", {"room": room}) for room in ("a", "a", "a", "alone")]
    await eventually(lambda: len(desk.agent.began) == 2)
    assert await findings(desk) == [] and await samples(desk, "reach_stuck_groups") == {("chat",): 0}
    assert (await samples(desk, "reach_group_still_seconds"))["chat",] > 0
    assert (await samples(desk, "reach_parked_tasks_by_reason"))["chat", "group"] == 2

    monkeypatch.setattr(holdups, "STUCK_AFTER", 0)
    assert await samples(desk, "reach_stuck_groups") == {("chat",): 1}
    (finding,) = await says(desk, "It is running on helpdesk")
    assert "The group `a` of `chat`" in finding and "2 task(s) are in line" in finding
    assert f"`reach task {head.id} --cancel`" in finding

    desk.agent.gate.set()
    await asyncio.gather(*(task.result(30) for task in rest))
    assert await findings(desk) == [] and await samples(desk, "reach_stuck_groups") == {("chat",): 0}
    assert await samples(desk, "reach_group_still_seconds") == {("chat",): 0}


async def test_the_doctor_says_why_the_head_of_a_group_does_not_run(desk, impatient):
    await desk.start()
    await controls.set_paused(desk.app.state.fabric, "chat", True)
    directory = desk.app.state.fabric.directory
    await eventually(lambda: [each.state for each in directory.instances("chat")] == ["paused"])
    for _ in range(2):
        await desk.submit("chat", {"room": "a"})
    await says(desk, "Its capability is paused. `reach resume chat`")
    await desk.stop()
    await says(desk, "No live instance offers its capability. Start a worker for `chat`.")


async def test_the_doctor_says_what_a_durable_head_waits_for(desk, impatient):
    @desk.durable("nap", group_by="room")
    async def nap(ctx: Context, room: str):
        await ctx.sleep("rest", 3600)

    head, _ = [await desk.submit("nap", {"room": "a"}) for _ in range(2)]
    await desk.suspended(head)
    (finding,) = await findings(desk)
    assert f"At its head is {head.id}. Waiting for" in finding and "rest" in finding


async def test_many_stuck_groups_add_no_reads_labels_or_findings(desk, impatient, monkeypatch):
    monkeypatch.setattr(holdups, "COUNTED", 10)
    await desk.start()
    store, read = await desk.app.state.fabric.store(), Counter()

    def counting(name, size):
        method = getattr(store, name)

        async def counted(*arguments):
            result = await method(*arguments)
            read[name] += size(result) if asyncio.current_task() is test else 0
            return result

        monkeypatch.setattr(store, name, counted)

    async def cost_after_adding(rooms, tasks_in_each):
        for _ in range(tasks_in_each):
            await asyncio.gather(*(desk.submit("chat", {"room": f"room-{n}"}) for n in rooms))
        read.clear()
        stuck, found = await samples(desk, "reach_stuck_groups"), await findings(desk)
        assert stuck == {("chat",): 10} and "At least 7 more group(s) of `chat`" in found[-1]
        return dict(read), len(found)

    test = asyncio.current_task()
    counting("rows", lambda tables: sum(map(len, tables)))
    for name in ("line", "records", "find"):
        counting(name, len)
    few = await cost_after_adding(range(12), 2)
    assert few[0]["line"] and few == await cost_after_adding(range(60), 4)
    assert "room-" not in (await desk.http.get("/metrics")).text


async def test_skipped_ticks_are_counted_and_explained(desk):
    desk.agent.schedule("report", {"hold": True}, every=0.1, name="slow")
    desk.agent.schedule("reprot", every=0.1, name="misspelt")
    desk.agent.schedule("report", cron=NEW_YEAR, name="sound")
    await desk.start()
    (slow,) = await says(desk, "set `overlap=True`")
    await eventually(lambda: desk.agent.began)
    assert "`slow` has skipped ticks" in slow and f"Its task {desk.agent.began[0]} has not ended" in slow
    await says(desk, "Start a worker for `reprot`")

    for name in ("slow", "misspelt"):
        await desk.http.put(f"/v1/schedules/{name}/paused", json={"paused": True})
    assert await findings(desk) == []
    counted = await samples(desk, "reach_skipped_ticks_total")
    listed = await desk.get("/v1/schedules")
    skipped = {(why, each["name"]): count for each in listed for why, count in each["skipped"].items()}
    assert {key: count for key, count in counted.items() if count} == skipped
    assert skipped["overlap", "slow"] and skipped["capability_not_found", "misspelt"]
    assert counted["missed", "sound"] == 0


async def test_the_counter_of_skipped_ticks_never_falls(desk, monkeypatch):
    seen = []
    for in_the_store in (2, 1, 3):

        async def look(store, count=in_the_store):
            return holdups.Holdups(skipped={("report", "missed"): count})

        monkeypatch.setattr(holdups, "look", look)
        seen += (await samples(desk, "reach_skipped_ticks_total")).values()
    assert seen == [2, 2, 4]


async def test_a_paused_budget_is_shown_with_those_that_wait(desk):
    await desk.run("research")
    assert await findings(desk) == [] and await samples(desk, "reach_budget_paused_seconds") == {}
    await desk.run("ask", {"tokens": 1, "pause": 3600})
    await desk.submit("ask", {"tokens": 1})

    async def is_counted():
        desk.workers[0]._presence.news.set()
        return await samples(desk, "reach_budget_waiting_tasks") == {("llm", "ask"): 1}

    await eventually(is_counted)
    assert 3000 < (await samples(desk, "reach_budget_paused_seconds"))["llm",] <= 3600
    (finding,) = await findings(desk)
    assert "The budget `llm` is paused for another" in finding and "1 task(s) wait" in finding


async def test_only_so_many_budgets_get_a_label(desk, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_NAMES", 2)
    await desk.start()
    for name in "abcd":
        await desk.store.change(budgets.pause, name, 3600)
    assert set(await samples(desk, "reach_budget_paused_seconds")) == {("a",), ("b",), ("(other)",)}


async def test_the_doctor_names_a_schedule_of_an_unknown_capability_before_its_tick(desk):
    desk.agent.schedule("reprot", cron=NEW_YEAR)
    await desk.start()
    await says(desk, "Did you mean `report`?")


async def test_schedules_that_share_a_name_but_not_their_task_are_warned_of(desk, caplog):
    def scheduling(name, **params):
        (agent := Agent(name)).schedule("report", params, cron=NEW_YEAR)
        return agent

    await desk.start(desk.agent, scheduling("one"))
    await desk.start(scheduling("alike"))
    assert await findings(desk) == []
    await desk.start(scheduling("other", hold=True))
    await says(desk, "declared with different capabilities or params")
    assert caplog.text.count("its own `name`") == 1
    await desk.workers.pop().__aexit__()
    assert await findings(desk) == []


async def test_the_tasks_of_a_group_are_listed(desk):
    first, _, second = [await desk.submit("chat", {"room": room}) for room in ("ä 1", "b", "ä 1")]
    await desk.submit("report", meta={"group": "ä 1"})
    assert {task["task_id"] for task in await desk.get("/v1/tasks", group="ä 1")} == {first.id, second.id}
