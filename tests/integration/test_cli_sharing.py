"""The `reach` command on groups, budgets and schedules."""

import json
import re

import pytest

from reach_mq import Status
from tests.support import eventually
from tests.support.gateway import gateway
from tests.support.helpdesk import NEW_YEAR, helpdesk


@pytest.fixture
def agent(fleet):
    agent = helpdesk()
    yield agent
    agent.gate.set()


def cells(table):
    return [re.split(r" {2,}", line.strip()) for line in table.splitlines()]


async def test_usage_in_the_accounts_of_a_task_and_of_a_trace(fleet, agent):
    await fleet.start(agent)
    assert "Nothing was spent" in (await fleet.reach("usage")).stderr
    reply = await fleet.client.call("research", meta={"tenant": "acme"})
    await fleet.client.call("ask", {"tokens": 7})
    assert cells((await fleet.reach("usage")).stdout)[1:] == [
        ["BUDGET", "USED"],
        ["llm", "3 requests, 1,241 tokens"],
        ["search", "0.1 dollars, 1 requests"],
    ]
    by_tenant = await fleet.reach("usage", "--by", "tenant", "--since", "2h", "--budget", "llm")
    assert cells(by_tenant.stdout)[1:] == [
        ["TENANT", "BUDGET", "USED"],
        ["acme", "llm", "2 requests, 1,234 tokens"],
        ["-", "llm", "1 requests, 7 tokens"],
    ]
    report = json.loads((await fleet.reach("usage", "--by", "capability", "--json")).stdout)
    assert report["accounts"][0] == {
        "name": "ask",
        "budget": "llm",
        "amounts": {"requests": 3, "tokens": 1241},
    }
    assert "Did you mean `llm`?" in (await fleet.reach("usage", "--budget", "lllm", exit_code=1)).stderr
    assert "such as 10m" in (await fleet.reach("usage", "--since", "soon", exit_code=2)).stderr

    assert ["usage", "search: 0.1 dollars, 1 requests"] in cells(
        (await fleet.reach("task", reply.task_id)).stdout
    )
    trace = (await fleet.reach("trace", reply.task_id)).stdout
    assert "Used in all: llm: 2 requests, 1,234 tokens; search: 0.1 dollars, 1 requests" in trace


async def test_queues_task_and_doctor_say_what_holds_tasks_up(fleet, agent, where):
    await fleet.start(agent)
    head, _, third = [await fleet.client.submit("chat", {"room": "a"}) for _ in range(3)]
    await fleet.client.call("ask", {"tokens": 1, "pause": 3600})
    waiter = await fleet.client.submit("ask", {"tokens": 1})
    await eventually(lambda: fleet.workers[agent].budgets.waiting("ask"))

    queues = (await fleet.reach("queues")).stdout
    assert re.search(r"cap\.chat +shared +0 +1 +2 +2 behind a group *\n", queues)
    assert re.search(r"cap\.ask +shared +0 +1 +0 +1 running, waiting for the budget llm *\n", queues)
    in_line = f"Waiting for a place in the group `a`, behind {head.id}. It is number 2 in line."
    async with gateway(where) as served:
        for url in (where["url"], served.url):
            assert ["parked", in_line] in cells((await fleet.reach("task", third.id, "--url", url)).stdout)
    assert "Waiting for the budget `llm`." in (await fleet.reach("task", waiter.id)).stdout
    assert re.search(r"warning budgets: .*`llm` is paused.* 1 task", (await fleet.reach("doctor")).stdout)
    await waiter.cancel()


async def test_a_schedule_is_listed_paused_run_and_resumed(fleet, agent):
    assert "No schedules" in (await fleet.reach("schedules")).stderr
    agent.schedule("report", cron=NEW_YEAR, timezone="Asia/Tokyo")
    await fleet.start(agent)

    async def listed():
        return dict(zip(*cells((await fleet.reach("schedules")).stdout), strict=True))

    row = await listed()
    assert (row["TIMING"], row["STATE"], row["LAST RUN"]) == ("0 0 1 1 * (Asia/Tokyo)", "live", "-")
    assert row["NEXT RUN"].endswith("-12-31 15:00:00 UTC")
    assert "is paused" in (await fleet.reach("schedules", "pause", "report")).stderr
    task_id = (await fleet.reach("schedules", "run", "report")).stdout.strip()
    shown = dict(cells((await fleet.reach("task", task_id, "--wait")).stdout))
    assert shown["scheduled_at"] == shown["result"]
    row = await listed()
    assert (row["STATE"], row["NEXT RUN"], row["LAST TASK"]) == ("paused", "-", task_id)
    assert "Its next run is at" in (await fleet.reach("schedules", "resume", "report")).stderr
    assert "Did you mean `report`?" in (await fleet.reach("schedules", "run", "reprot", exit_code=1)).stderr
    assert "No schedule" in (await fleet.reach("schedules", "pause", "\udcff", exit_code=1)).stderr


async def test_a_run_waits_in_its_queue_while_no_worker_is_live(fleet, agent):
    agent.schedule("report", cron=NEW_YEAR)
    await fleet.start(agent)
    await fleet.stop(agent)
    started = json.loads((await fleet.reach("schedules", "run", "report", "--json")).stdout)
    assert await fleet.depth("cap.report") == 1
    assert started["task_id"] in (await fleet.reach("schedules", "run", "report", exit_code=1)).stderr
    assert "until a live worker declares it" in (await fleet.reach("schedules", "resume", "report")).stderr
    await fleet.start(agent)
    assert (await fleet.client.task(started["task_id"]).result(30)).status is Status.SUCCEEDED


async def test_options_before_the_subcommand_count(fleet, agent, closed_url):
    agent.schedule("report", cron=NEW_YEAR)
    await fleet.start(agent)
    assert json.loads((await fleet.reach("schedules", "--json", "pause", "report")).stdout)["paused"]
    await fleet.reach("schedules", "--url", closed_url, "run", "report", exit_code=3)
    assert json.loads((await fleet.reach("schedules", "--json")).stdout)[0]["last_task"] is None


async def test_a_store_that_is_not_upgraded_says_so(fleet):
    await (await fleet.fabric.store()).put("meta", "schema", 1)
    for command in (
        "usage",
        "schedules",
        "schedules run a",
        "schedules pause a",
        "schedules resume a",
        "token create a",
    ):
        refused = await fleet.reach(*command.split(), exit_code=1)
        assert "run `reach store upgrade`" in refused.stderr and not refused.stdout
    assert "budgets and schedules are refused" in (await fleet.reach("doctor")).stdout
    await fleet.reach("queues")
