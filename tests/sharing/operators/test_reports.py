"""What the gateway says of groups, budgets and schedules, on each store."""

import time
from datetime import UTC, datetime

import pytest

from reach_mq.store import budgets
from tests.support import eventually
from tests.support.gateway import gateway, problem
from tests.support.helpdesk import NEW_YEAR, helpdesk


async def spend(desk):
    await desk.run("research", meta={"tenant": "acme"})
    await desk.run("ask", {"tokens": 5}, meta={"tenant": "bolt"})
    await desk.run("ask", {"tokens": 7})


async def accounts(desk, **query):
    return [tuple(each.values()) for each in (await desk.get("/v1/usage", **query))["accounts"]]


async def shared_queue(desk, capability):
    queues = await desk.get("/v1/queues")
    return next(each for each in queues if (each["kind"], each["capability"]) == ("shared", capability))


async def test_usage_is_added_up_by_budget_tenant_or_capability(desk):
    await spend(desk)
    search = {"requests": 1, "dollars": 0.1}
    assert await accounts(desk) == [
        ("llm", "llm", {"requests": 4, "tokens": 1246}),
        ("search", "search", search),
    ]
    assert await accounts(desk, by="tenant", since="10m") == [
        ("acme", "llm", {"requests": 2, "tokens": 1234}),
        ("acme", "search", search),
        ("bolt", "llm", {"requests": 1, "tokens": 5}),
        (None, "llm", {"requests": 1, "tokens": 7}),
    ]
    assert await accounts(desk, by="capability", budget="search") == [("research", "search", search)]


async def test_usage_counts_each_spend_of_the_period_once(desk):
    task = await desk.submit("ask", {"tokens": 1})
    await task.result(30)

    def spend_earlier(ledger, hours, tokens):
        if record := ledger.record(task.id):
            budgets._account(ledger, record, "llm", {"tokens": tokens}, ledger.now - hours * 3600)

    for hours, tokens in ((0.5, 10), (3, 100), (30, 1000), (24 * 20, 10_000)):
        await desk.store.change(spend_earlier, hours, tokens)
    for since, tokens in (("600", 1), ("1h", 11), ("1d", 111), ("3d", 1111), ("4w", 11_111)):
        report = await desk.get("/v1/usage", since=since)
        assert (report["accounts"][0]["amounts"]["tokens"], report["note"]) == (tokens, None)
    for_ever = await desk.get("/v1/usage", since="9" * 400)
    assert for_ever["accounts"] == report["accounts"] and "older use is missing" in for_ever["note"]


async def test_a_wrong_question_about_usage_is_not_answered_with_nothing(desk):
    assert await accounts(desk) == []
    await spend(desk)
    for query, refusal, text in (
        ({"budget": "serch"}, (404, "budget_not_found"), "Did you mean `search`?"),
        ({"since": "yesterday"}, (422, "invalid_config"), "such as 10m"),
        ({"since": "-1d"}, (422, "invalid_config"), "such as 10m"),
        ({"by": "user"}, (422, "invalid_config"), "'tenant', 'capability' or 'budget'"),
    ):
        response = await desk.http.get("/v1/usage", params=query)
        assert problem(response) == refusal and text in response.text


@pytest.mark.parametrize("history", ["true", "false"])
async def test_a_trace_adds_up_usage_also_of_tasks_that_it_does_not_list(site, history, monkeypatch):
    monkeypatch.setenv("REACH_HISTORY", history)
    site.agent = helpdesk()
    reply = await site.run("research")
    everything = {"llm": {"requests": 2, "tokens": 1234}, "search": {"requests": 1, "dollars": 0.1}}
    async with gateway(site.where) as served:

        async def whole_trace():
            trace = (await served.http.get(f"/v1/traces/{reply.task_id}")).json()
            return [task["status"] for task in trace.get("tasks", ())] == ["succeeded"] * 3 and trace

        trace = await eventually(whole_trace)
        assert trace["usage"] == everything
        assert [list(task["usage"]) for task in trace["tasks"]] == [["search"], ["llm"], ["llm"]]
        short = await served.app.state.history.trace(reply.task_id, limit=1)
        assert (len(short.tasks), short.usage) == (1, everything)
        assert (await served.http.get(f"/v1/tasks/{reply.task_id}")).json()["usage"] == reply.usage


async def test_a_task_in_line_says_which_it_is_behind(desk):
    head, second, third = [await desk.submit("chat", {"room": "<b>1"}) for _ in range(3)]
    later = await desk.submit("chat", {"room": "<b>1"}, delay=3600)
    await eventually(lambda: desk.agent.began)
    infos = [await desk.get(f"/v1/tasks/{task.id}") for task in (head, second, third, later)]
    assert [info["group"] for info in infos] == ["<b>1"] * 4 and infos[0]["parked"] is None
    assert [(i["parked"]["reason"], i["parked"]["behind"], i["parked"]["ahead"]) for i in infos[1:]] == [
        ("group", [head.id], 0),
        ("group", [head.id], 1),
        ("task", None, None),
    ]
    queue = await shared_queue(desk, "chat")
    assert (queue["parked"], queue["parked_for"]) == (3, {"group": 2, "key": 0, "suspended": 0, "delayed": 1})
    (traced,) = (await desk.get(f"/v1/traces/{third.id}"))["tasks"]
    assert traced["waiting"] == f"Waiting for a place in the group `<b>1`, behind {head.id}."
    page = (await desk.http.get("/console/task", params={"id": third.id})).text
    assert f"behind {head.id}" in page and "<b>1" not in page

    await second.cancel()
    assert (await desk.get(f"/v1/tasks/{second.id}"))["parked"] is None
    assert (await desk.get(f"/v1/tasks/{third.id}"))["parked"]["ahead"] == 0


async def test_a_task_says_for_which_budget_it_waits(desk):
    await desk.run("ask", {"tokens": 1, "pause": 3600})
    task = await desk.submit("ask", {"tokens": 1})

    async def is_counted():
        desk.workers[0]._presence.news.set()
        return (await shared_queue(desk, "ask"))["on_budget"] == {"llm": 1}

    await eventually(is_counted)
    info = await desk.get(f"/v1/tasks/{task.id}")
    assert (info["status"], info["on_budget"], info["parked"], info["usage"]) == ("running", "llm", None, {})
    (traced,) = (await desk.get(f"/v1/traces/{task.id}"))["tasks"]
    assert traced["waiting"].startswith("Waiting for the budget `llm`")
    await task.cancel()
    assert (await desk.get(f"/v1/tasks/{task.id}"))["on_budget"] is None


async def test_a_schedule_is_listed_run_paused_and_resumed(desk):
    desk.agent.schedule("report", {"password": "s3cret"}, cron=NEW_YEAR, name="year/end")
    await desk.start()
    (listed,) = await desk.get("/v1/schedules")
    new_year = f"{datetime.now(UTC).year + 1}-01-01T00:00:00Z"
    assert (listed["name"], listed["live"], listed["last_run"]) == ("year/end", True, None)
    assert listed["next_run"] == new_year and "s3cret" not in str(listed)

    paused = (await desk.http.put("/v1/schedules/year/end/paused", json={"paused": True})).json()
    assert (paused["paused"], paused["next_run"]) == (True, None)
    started = await desk.http.post("/v1/schedules/year%2Fend/run")
    assert started.status_code == 202
    reply = await desk.client.task(started.json()["task_id"]).result(30)
    (listed,) = await desk.get("/v1/schedules")
    assert (listed["paused"], listed["last_task"], listed["last_status"]) == (
        True,
        reply.task_id,
        "succeeded",
    )
    info = await desk.get(f"/v1/tasks/{reply.task_id}")
    assert info["scheduled_at"] == reply.result == listed["last_run"]

    resumed = (await desk.http.put("/v1/schedules/year/end/paused", json={"paused": False})).json()
    assert (resumed["paused"], resumed["next_run"]) == (False, new_year)
    await desk.stop()
    (listed,) = await desk.get("/v1/schedules")
    assert (listed["live"], listed["next_run"]) == (False, None)


async def test_a_paused_schedule_makes_no_tasks_until_it_is_resumed(desk):
    for name in ("paused", "pacer"):
        desk.agent.schedule("report", every=0.1, name=name, overlap=True)
    await desk.start()

    async def last_run(name):
        (found,) = (each["last_run"] for each in await desk.get("/v1/schedules") if each["name"] == name)
        return datetime.fromisoformat(found).timestamp() if found else 0

    async def has_run_after(name, moment):
        return await last_run(name) > moment

    await desk.http.put("/v1/schedules/paused/paused", json={"paused": True})
    paused_at = time.time()
    await eventually(lambda: has_run_after("pacer", paused_at + 0.3))
    assert await last_run("paused") <= paused_at
    await desk.http.put("/v1/schedules/paused/paused", json={"paused": False})
    await eventually(lambda: has_run_after("paused", paused_at))


async def test_a_run_is_refused_if_it_would_overlap_or_could_never_start(desk):
    desk.agent.schedule("report", {"hold": True}, cron=NEW_YEAR)
    desk.agent.schedule("reprot", cron=NEW_YEAR, name="misspelt")
    await desk.start()
    first = (await desk.http.post("/v1/schedules/report/run")).json()["task_id"]
    again = await desk.http.post("/v1/schedules/report/run")
    assert problem(again) == (409, "overlap") and again.json()["task_id"] == first
    misspelt = await desk.http.post("/v1/schedules/misspelt/run")
    assert problem(misspelt) == (404, "capability_not_found") and "Did you mean `report`?" in misspelt.text
    assert [task["task_id"] for task in await desk.get("/v1/tasks")] == [first]


async def test_an_unknown_schedule_suggests_the_nearest(desk):
    desk.agent.schedule("report", cron=NEW_YEAR)
    await desk.start()
    for name, hint in (("reprot", "Did you mean `report`?"), ("x%00y", "`reach schedules` lists")):
        for response in (
            await desk.http.post(f"/v1/schedules/{name}/run"),
            await desk.http.put(f"/v1/schedules/{name}/paused", json={"paused": True}),
        ):
            assert problem(response) == (404, "schedule_not_found") and hint in response.text
    assert [(each["name"], each["paused"]) for each in await desk.get("/v1/schedules")] == [("report", False)]


async def test_a_store_that_is_not_upgraded_says_so(desk):
    store = await desk.app.state.fabric.store()
    await store.put("meta", "schema", 1)
    await store.open()
    for response in (
        await desk.http.get("/v1/usage"),
        await desk.http.get("/v1/schedules"),
        await desk.http.post("/v1/schedules/report/run"),
        await desk.http.put("/v1/schedules/report/paused", json={"paused": True}),
    ):
        assert problem(response) == (409, "upgrade_needed") and "reach store upgrade" in response.text
    await desk.app.state.watch.look()
    assert (await desk.http.get("/metrics")).status_code == 200


async def test_a_schedule_that_names_an_alias_can_be_run(desk):
    @desk.agent.capability("digest", aliases=["summary"], group_by="room")
    async def digest(room: str):
        return room

    desk.agent.schedule("summary", {"room": "a"}, cron=NEW_YEAR)
    await desk.start()
    started = (await desk.http.post("/v1/schedules/summary/run")).json()
    assert (await desk.client.task(started["task_id"]).result(30)).result == "a"
    assert (
        started["capability"] == (await desk.get(f"/v1/tasks/{started['task_id']}"))["capability"] == "digest"
    )
