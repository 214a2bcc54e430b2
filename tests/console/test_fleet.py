"""Versions, pauses, weights, alerts, calls, schedules, groups and budgets, and the pages during an outage."""

import asyncio
import json
import re

import pytest
from playwright.async_api import expect

from reach_mq import Agent, Client, Context, Fail, Worker
from reach_mq.admin import controls
from tests.support import Proxy, eventually
from tests.support.browser import TOKEN, browsing, press, row, shows, updated
from tests.support.gateway import gateway
from tests.support.helpdesk import NEW_YEAR, helpdesk

pytestmark = [pytest.mark.browser, pytest.mark.in_memory]


def writer(version):
    """Version 2 fails on a quarter of its tasks, and version 3 takes no params that the others do."""
    agent = Agent("writer", version)

    async def write(number: int):
        if version == "2" and number % 4 == 0:
            raise Fail("BLOCKED")

    async def write_anew(prompt: str): ...

    agent.capability("write")(write_anew if version == "3" else write)
    return agent


def cells(page, pool):
    return page.locator(f".versions [data-key='write {pool}'] td.n")


@pytest.mark.on_broker
async def test_versions_stand_side_by_side_with_their_outcomes(console, page, reach):
    for version in "123":
        await console.serve(writer(version))
    for version in "123":
        for number in range(8):
            await console.client.call("write", {"number": number}, agent=f"writer@{version}")
    await controls.set_weight(console.fabric, "writer@2", 0)
    await controls.set_weight(console.fabric, "writer@3", 100)
    await page.goto("/console/agents")
    time = re.compile(r"\d ms")
    await expect(cells(page, "writer@1")).to_have_text(["50%", "8", "8", "0", "0", "0", "0", "0", time, time])
    await expect(cells(page, "writer@2")).to_have_text(["0%", "8", "6", "2", "0", "0", "0", "0", time, time])
    await expect(cells(page, "writer@3")).to_have_text(["50%", "8", "0", "0", "8", "0", "0", "0", "–", "–"])
    await shows(page, "writer@2 25% unsuccessful", "writer@3 100% unsuccessful")

    # Undirected tasks succeed, because the canary leaves them to the old version. It must show all the same.
    replies = [await console.client.call("write", {"number": 1}) for _ in range(30)]
    assert {reply.agent for reply in replies if reply.ok} == {"writer@1"}
    await expect(cells(page, "writer@1").nth(2)).to_have_text("38")
    await expect(cells(page, "writer@3").nth(4)).not_to_have_text("8")

    table = (await asyncio.to_thread(reach.run, "agents")).stdout
    assert re.search(r"write +writer@1 +38 +38 +0 +0", table), table
    listed = json.loads((await asyncio.to_thread(reach.run, "agents", "--json")).stdout)
    [figures] = next(each["outcomes"] for each in listed if each["version"] == "2")
    assert (figures["succeeded"], figures["failed"]) == (6, 2)


async def test_everything_updates_and_typing_is_kept(console, page, where):
    await console.serve(writer("1"))
    other = await console.open()
    async with Worker(writer("2"), **where):
        await page.goto("/console/agents")
        typed = page.get_by_role("textbox", name="Weight of writer@1")
        await page.get_by_role("textbox", name="Weight of writer@2").fill("7")
        await typed.fill("2")
        await other.goto("/console/capability?name=write")
        await other.get_by_label("Params, as JSON").fill("half a thought")
        await press(other, "Pause write")
        await expect(other.get_by_role("status")).to_contain_text("write is paused")
        await expect(page.get_by_role("button", name="Resume write")).to_be_visible()
    await expect(page.locator(".instances .id").filter(has_text="writer")).to_have_count(1)
    await page.keyboard.type("5")
    await expect(typed).to_have_value("25")
    await expect(page.locator("#left-over")).to_contain_text("writer@2 is no longer on this page")
    await expect(page.locator("#left-over").get_by_role("textbox")).to_have_value("7")

    await press(page, "Resume write")
    await expect(other.get_by_role("button", name="Pause write")).to_be_visible()
    await expect(other.get_by_label("Params, as JSON")).to_have_value("half a thought")
    await expect(typed).to_have_value("25")


async def test_a_pause_without_a_worker_and_tasks_for_a_dead_pool_are_named(console, page, where):
    async with Worker(writer("1"), **where):
        async with Worker(writer("2"), **where):
            await controls.set_paused(console.fabric, "write", True)
            await expect(page.locator(".alert")).to_contain_text("Paused")
            directed = await console.client.submit("write", {"number": 1}, agent="writer@2")
        await shows(page, "Tasks wait for writer@2, which has no live instance. It is paused too.")
        await controls.set_paused(console.fabric, "write", False)

        async def lane_is_empty():
            return not any(
                queue["ready"]
                for queue in (await console.http.get("/v1/queues")).json()
                if queue["kind"] == "lane"
            )

        await eventually(lane_is_empty)
        await updated(page)
        await expect(page.locator(".alert")).to_have_text(
            [re.compile(r"Tasks wait for writer@2, which has no live instance\.\s+began")]
        )
        await directed.cancel()
        await expect(page.locator(".alert")).to_have_count(0)
    await controls.set_paused(console.fabric, "write", True)
    task = await console.client.submit("write", {"number": 1})
    await expect(page.locator(".alert")).to_contain_text(["It is paused too.", "No worker offers it."])
    await page.goto(f"/console/task?id={task.id}")
    await shows(page, "write is paused", "No live instance offers write")


async def test_calls_go_to_the_agent_that_made_them(console, page):
    def front(name):
        agent = Agent(name, calls=["write"])

        @agent.capability("draft")
        async def draft(ctx: Context):
            await ctx.call("write", {"number": 1})

        return agent

    await console.serve(writer("1"), front("ann"), front("zed"))
    for agent in ("ann", "ann", "zed"):
        await console.client.call("draft", agent=agent)
    await page.goto("/console/calls")
    for agent, count in (("ann", "2"), ("zed", "1")):
        await expect(row(page, agent).locator("[data-label=Observed]")).to_have_text(count)


async def test_the_slow_alert_stays_until_runs_are_quick_or_a_person_accepts_them(console, page):
    await console.serve(writer("1"))
    numbers = iter(range(10**6))

    def ran(count, ms, ago=0):
        for _ in range(count):
            facts = {
                "task_id": str(next(numbers)),
                "capability": "write",
                "status": "succeeded",
                "runtime_ms": ms,
            }
            console.fabric.events.emit("finished", **facts)
            console.fabric.events._buffer[-1]["at"] -= ago

    ran(40, 20, ago=3600)
    ran(10, 900)
    await shows(page, "Runs take 900 ms, and usually 20 ms.")
    ran(2000, 900, ago=600)
    await page.goto("/?window=1h")
    await expect(page.locator(".tiles b").first).to_have_text(re.compile("2,0[15]0"))
    await console.app.state.watch.look()
    await updated(page)
    await expect(page.locator(".alert")).to_contain_text("Runs take 900 ms, and usually 20 ms.")
    await press(page, "Accept as usual")
    await expect(page.get_by_role("status")).to_contain_text("now usually takes 900 ms")
    await expect(page.locator(".alert")).to_have_count(0)


@pytest.mark.on_broker
async def test_during_an_outage_of_the_broker_pages_show_the_last_known_and_settings_hold(
    where, reach, monkeypatch
):
    with Proxy(where["url"]) as proxy:
        async with (
            gateway(where | {"url": proxy.url}, api_token=TOKEN) as served,
            Worker(writer("1"), **where),
            Client(**where) as client,
            browsing(served) as page,
        ):
            await page.goto("/console/agents")
            await expect(page.locator(".instances .pill")).to_have_text(["healthy", "healthy"])
            proxy.refuse()
            await shows(page, "The broker is out of reach")
            directory = served.app.state.fabric.directory
            monkeypatch.setattr(directory, "_clock", lambda clock=directory._clock: clock() + 3600)
            await updated(page)
            await expect(page.locator(".instances .pill")).to_have_text(["last known", "last known"])
            await expect(page.locator("#stale")).to_be_hidden()

            await page.get_by_role("textbox", name="Weight of writer@1").fill("25")
            await press(page, "Save the weight of writer@1")
            await expect(page.get_by_role("status")).to_contain_text("is 25. It is saved, and holds when")
            assert (await served.http.put("/v1/capabilities/write/paused", json={"paused": True})).is_success
            alias = await served.http.put("/v1/aliases/pen", json={"capability": "write"})
            assert (alias.status_code, "nothing was changed" in alias.text) == (503, True)
            refused = await asyncio.to_thread(reach.run, "resume", "write", "--url", proxy.url)
            assert refused.returncode == 3

            async def holds():
                [instance] = (await client.discover("write"))[0].instances
                return (instance.weight, instance.state) == (25, "paused")

            await eventually(holds)
            assert "pen" not in await (await served.app.state.fabric.store()).entries("names")
            for path in ("/", "/console/capabilities", "/console/capability?name=write", "/console/calls"):
                assert (await page.goto(path)).ok
                await shows(page, "as last known")
            await page.get_by_role("link", name="Dead letters").click()
            await shows(page, "Dead letters are in the broker")
            proxy.resume()
            await shows(page, "No dead letters")
            await expect(page.locator("#outage")).to_be_empty()


async def test_a_page_whose_gateway_is_away_says_so_and_recovers(where):
    async with gateway(where, api_token=TOKEN) as served, Worker(writer("1"), **where):
        with Proxy(served.url) as proxy:
            async with browsing(proxy) as page:
                await page.goto("/console/agents")
                proxy.refuse()
                await expect(page.locator("#stale")).to_have_text(
                    re.compile("stood at .* The gateway does not answer.$")
                )
                await shows(page, "writer@1")
                await press(page, "Pause write")
                await expect(page.locator(".form-error")).to_contain_text("may or may not have been done")
                proxy.resume()
                await expect(page.locator("#stale")).to_be_hidden()


async def test_a_schedule_is_run_and_paused(console, page):
    agent = helpdesk()
    agent.schedule("report", {"hold": True}, cron=NEW_YEAR, name="yearly/report")
    await console.serve(agent)
    await page.goto("/console/schedules")
    await press(page, "Pause yearly/report")
    await expect(page.get_by_role("status")).to_have_text("The schedule yearly/report is paused.")
    await page.get_by_role("button", name="Run yearly/report now").dblclick()
    await expect(page.locator("h1")).to_contain_text("report running")
    await page.goto("/console/schedules")
    await press(page, "Run yearly/report now")
    await expect(row(page, "yearly/report").get_by_role("alert")).to_contain_text("allows no overlap")
    assert len(agent.began) == 1


async def test_groups_and_budgets_show_who_waits_and_who_has_spent(console, page):
    await console.serve(helpdesk())
    chats = [await console.client.submit("chat", {"room": "lobby"}) for _ in range(3)]
    for tenant, team, tokens in (("acme", "red", 700), ("acme", "blue", 50), ("zeta", "red", 8)):
        await console.client.call("ask", {"tokens": tokens}, meta={"tenant": tenant, "team": team})
    await console.client.call("ask", {"tokens": 1, "pause": 600})
    held = await console.client.submit("ask", {"tokens": 1}, meta={"tenant": "late"})
    await page.goto("/console/sharing")
    lobby = row(page, "lobby")
    await expect(lobby.locator("[data-label='In line']")).to_have_text("2")
    await expect(lobby.locator("[data-label='Holding its places']")).to_have_text(f"…{chats[0].id[-12:]}")
    for text in ("paused for", "759 of 1,000,000 tokens", "1 task of ask", f"{held.id[-12:]} tenant=late"):
        await expect(page.get_by_label("Budgets", exact=True)).to_contain_text(text)
    await expect(row(page.locator("#spend"), "acme")).to_contain_text("2 requests, 750 tokens")
    await page.get_by_label("A key of meta").fill("team")
    await press(page, "Show")
    await expect(row(page.locator("#spend"), "red")).to_contain_text("2 requests, 708 tokens")
    await page.get_by_role("link", name="red", exact=True).click()
    await expect(page.locator("tbody tr")).to_have_count(2)
