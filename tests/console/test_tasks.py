"""Finding a task, reading what became of it and why, and stopping it."""

import asyncio
import re
from pathlib import Path

import pytest
from playwright.async_api import expect

from reach_mq import Agent, Context, Fail, Status, Worker
from reach_mq.admin import dead, tokens
from reach_mq.workflows.files import load_agent
from tests.support import eventually
from tests.support.browser import press, row, shows
from tests.support.durable_shop import durable_shop, suspended
from tests.support.helpdesk import LLM
from workers import desk, faq, shop

pytestmark = [pytest.mark.browser, pytest.mark.in_memory]
FLOW = """
workflow: flow
version: 1.0.0
nodes:
  - {node_id: first, route_key: echo, input_from: {a: {value: 1}}}
"""
HANGING = """
import time
from reach_mq import Agent

agent = Agent("till")

@agent.capability("pay", repeatable=False)
def pay():
    print("paying", flush=True)
    time.sleep(600)
"""


def store_agent():
    agent = Agent("store", calls=["*"])
    agent.gate, agent.began, agent.broken = asyncio.Event(), [], True

    @agent.capability("hold", concurrency=2)
    async def hold(ctx: Context):
        agent.began.append(ctx.task_id)
        await ctx.progress(0.25, "reading `page 3` of the contract")
        await agent.gate.wait()

    @agent.capability("echo")
    async def echo(**params):
        return params

    @agent.capability("stock")
    async def stock():
        raise Fail("SOLD_OUT", "There is no `kettle` left.")

    @agent.capability("order")
    async def order(ctx: Context, number: str = ""):
        await ctx.call("stock", idempotency_key=number or None)

    @agent.capability("charge", retries=0)
    async def charge():
        if agent.broken:
            raise ValueError("declined")

    return agent


def node(page, name):
    return page.get_by_label("Workflow").get_by_label(f"{name}:")


async def test_a_queued_and_a_running_task_can_be_cancelled_and_the_timeline_names_who_did(console):
    await console.serve(agent := store_agent())
    tasks = [await console.client.submit("hold") for _ in range(3)]
    await eventually(lambda: len(agent.began) == 2)
    page = await console.open(await tokens.create(console.fabric, "night-shift", role="operator"))
    for task, status in ((tasks[2], "queued"), (tasks[0], "running")):
        await page.goto(f"/console/task?id={task.id}")
        await expect(page.locator("h1")).to_contain_text(status)
        await press(page, "Cancel")
        await expect(page.get_by_role("status")).to_contain_text("Cancelled.")
        await expect(page.locator(".timeline")).to_contain_text("cancelled by night-shift")
        await expect(page.get_by_role("button", name="Cancel")).to_have_count(0)
        assert await task.status() is Status.CANCELLED
    agent.gate.set()
    await tasks[1].result()
    late = await console.http.post("/console/cancel", data={"id": tasks[1].id}, follow_redirects=True)
    assert "had already ended as succeeded" in late.text


async def test_the_node_that_stopped_a_run_is_marked(console, page, tmp_path):
    second = "  - {node_id: second, route_key: echo, input_from: {b: first.output.nothing}}\n"
    (tmp_path / "flow.yaml").write_text(FLOW + second)
    after_sales = load_agent(Path(desk.__file__).with_name("after_sales.yaml"))
    await console.serve(desk.agent, shop.agent, faq.agent, after_sales)
    await console.serve(store_agent(), load_agent(tmp_path / "flow.yaml"))
    for name, params, code, before, stopper in [
        (
            "desk.after_sales",
            {"message": "I want to return order Z9999"},
            "ORDER_NOT_FOUND",
            "intent",
            "order",
        ),
        ("flow", {}, "missing_value", "first", "second"),
    ]:
        reply = await console.client.call(name, params)
        assert reply.error.code == code
        await page.goto(f"/console/trace?id={reply.task_id}")
        await expect(node(page, before)).to_contain_text("succeeded")
        await expect(node(page, stopper)).to_contain_text("stopped the run")
        await expect(page.locator(".node.stopped")).to_have_count(1)


async def test_a_run_that_is_drawn_on_a_newer_graph_says_so(console, page, where, tmp_path):
    await console.serve(store_agent())
    (path := tmp_path / "flow.yaml").write_text(FLOW)
    async with Worker(load_agent(path), **where):
        old = await console.client.call("flow")
    path.write_text(FLOW + "  - {node_id: added, route_key: echo, input_from: {a: {value: 2}}}\n")
    await console.serve(load_agent(path))
    new = await console.client.call("flow")
    await page.goto(f"/console/task?id={old.task_id}")
    await shows(page, "The workflow has changed since this run started")
    await page.goto(f"/console/task?id={new.task_id}")
    await expect(page.locator(".timeline")).to_contain_text("finished")
    await expect(page.get_by_text("The workflow has changed")).to_have_count(0)


async def test_no_match_hides_another_and_any_case_and_the_short_id_are_found(console, page):
    await console.serve(store_agent())
    run = await console.client.call("order", {"number": "A1001"}, idempotency_key="return-A1001")
    await console.client.call("echo", idempotency_key="Z9999-Ärger", meta={"tenant": "acme"})

    async def finds(text, *capabilities):
        await page.get_by_label("Find a task").fill(text)
        async with page.expect_navigation():
            await page.keyboard.press("Enter")
        await expect(page.locator("tbody td:nth-child(2)")).to_have_text(list(capabilities))

    await finds("A1001", "stock", "order")
    short = await row(page, "return-A1001").get_by_role("link").first.inner_text()
    assert short == "…" + run.task_id[-12:]
    for text in (short, short[1:]):
        await finds(text, "order")
    for text in ("z9999", "ärger", "tenant=acme"):
        await finds(text, "echo")


async def test_filter_and_row_agree_for_tasks_that_ended_with_no_worker_alive(console, page, where):
    async with Worker(store_agent(), **where):
        pass
    await console.client.submit("echo", expires=0.1, idempotency_key="overdue")
    await console.client.submit("echo", idempotency_key="patient")
    # The store is told directly, as by a process that dies before it can send its event.
    silent = await console.client.submit("echo", idempotency_key="dropped")
    await (await console.fabric.store()).cancel(silent.id)
    for status, key in (("timeout", "overdue"), ("cancelled", "dropped"), ("queued", "patient")):
        await page.goto(f"/console/tasks?status={status}")
        await expect(page.locator("tbody tr")).to_have_text([re.compile(rf"{status}\s+{key}")])
    await page.goto("/console/tasks?q=overdue")
    await row(page, "overdue").get_by_role("link").first.click()
    await shows(page, "its deadline passed while it waited in the queue")
    await expect(page.get_by_text("Start a worker")).to_have_count(0)


@pytest.mark.on_broker
async def test_an_unrepeatable_task_whose_only_worker_was_killed_names_its_next_step(
    console, page, reach, tmp_path
):
    (tmp_path / "till.py").write_text(HANGING)
    worker = reach.spawn("worker", "till.py")
    await asyncio.to_thread(worker.wait_for, "worker ready")
    task = await console.client.submit("pay")
    await asyncio.to_thread(worker.wait_for, "paying")
    await page.goto(f"/console/task?id={task.id}")
    await shows(page, "Running on")
    worker.kill()
    await shows(page, "it will not run again", "outcome_unknown", "start a worker", "settle it")
    await expect(page.get_by_text("Another takes over")).to_have_count(0)

    await press(page, "Cancel")
    await shows(page, "may have had its effect", "The outcome is unknown")
    assert "its outcome will then be unknown" in page.questions[0]
    await page.goto("/console/tasks?status=failed")
    await expect(row(page, "outcome_unknown")).to_be_visible()
    await page.goto("/console/tasks?status=running")
    await shows(page, "No task matches")


async def test_a_task_behind_a_running_key_names_that_task_and_progress_messages_show(console, page):
    await console.serve(agent := store_agent())
    first = await console.client.submit("hold", idempotency_key="k")
    await eventually(lambda: agent.began)
    second = await console.client.submit("hold", idempotency_key="k")
    await page.goto(f"/console/task?id={second.id}")
    await shows(page, f"The task {first.id} runs under the same key")
    await page.goto(f"/console/task?id={first.id}")
    await expect(page.locator(".timeline li.progress")).to_have_text(
        [re.compile("25% reading page 3 of the contract")]
    )
    await expect(page.locator(".timeline code")).to_have_text("page 3")
    assert b"contract" not in b"".join(
        path.read_bytes() for path in console.app.state.history.index.path.parent.iterdir()
    )


async def test_the_real_outcome_stands_first_and_a_replay_is_marked(console, page):
    await console.serve(agent := store_agent())
    lines = page.locator("#summary .banner")
    await page.goto(f"/console/trace?id={(await console.client.call('order')).task_id}")
    await expect(lines).to_contain_text(["succeeded", "This did not decide the outcome"])
    await expect(lines.locator("code")).to_have_text("kettle")
    await expect(page.locator("#summary .bad")).to_have_count(0)

    failed = await console.client.call("charge")
    await page.goto(f"/console/trace?id={failed.task_id}")
    await expect(page.locator("#summary .bad")).to_contain_text("declined")
    agent.broken = False
    await eventually(lambda: dead.letters(console.fabric))
    await dead.replay(console.fabric, [failed.task_id])
    await expect(lines).to_contain_text(["succeeded", "It was replayed"])
    await expect(lines.first.locator(".pill")).to_have_text(["succeeded", "replay"])
    await expect(page.locator("#summary .bad")).to_have_count(0)


async def test_steps_waits_undos_and_usage_are_in_the_timeline_and_the_trace(console, page):
    await console.serve(durable_shop().agent, spender())
    task = await suspended(await console.client.submit("refund"))
    await task.cancel()
    await page.goto(f"/console/task?id={task.id}")
    for text in (
        "read: succeeded",
        "card: DECLINED",
        "wait opened approval",
        "undo hold, by release: succeeded",
    ):
        await expect(page.locator(".timeline")).to_contain_text(text)
    await page.get_by_role("link", name="Diagram").click()
    for text in ("step card", "wait approval", "undo hold"):
        await expect(page.locator("#timing")).to_contain_text(text)
    await page.goto(f"/console/task?id={(await console.client.call('think')).task_id}")
    await expect(page.locator(".timeline")).to_contain_text("having spent llm: 1 requests, 1,200 tokens")
    await page.get_by_role("link", name="Diagram").click()
    await expect(page.locator("#timing")).to_contain_text("spent llm: 1 requests, 1,200 tokens")


def spender():
    agent = Agent("thinker")

    @agent.capability("think")
    async def think(ctx: Context):
        async with ctx.spend(LLM, tokens=1200):
            pass

    return agent
