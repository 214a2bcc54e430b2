"""Every page is readable: light and dark, wide and narrow, with long and Chinese names.

With REACH_TEST_SCREENSHOTS naming a folder, it leaves a picture of each there.
"""

import os
from pathlib import Path

import pytest
from playwright.async_api import expect

from reach_mq import Agent, Budget, Context
from reach_mq.admin import controls, dead
from reach_mq.workflows.files import load_agent
from tests.support import eventually
from tests.support.browser import shows
from tests.support.durable_shop import suspended

pytestmark = [pytest.mark.browser, pytest.mark.in_memory]
AUDIT = Path(__file__).with_name("audit.js").read_text()
LONG = "customer_service.after_sales.international_returns.check_the_customs_declaration"
NODES = [
    "查询订单并核对客户的收货地址和电话一",
    "查询订单并核对客户的收货地址和电话二",
    "check_the_customs_declaration_again",
]
FLOW = f"""
workflow: returns
version: 1.0.0
nodes:
  - {{node_id: {NODES[0]}, route_key: {LONG}_a}}
  - {{node_id: {NODES[1]}, route_key: {LONG}_b}}
  - {{node_id: {NODES[2]}, route_key: refund, after: [{NODES[0]}, {NODES[1]}]}}
"""


def customs(version):
    agent = Agent("international-returns-and-customs-desk", version, calls=["*"])
    agent.schedule(f"{LONG}_a", cron="0 3 * * *", name="每天夜里的对账")

    @agent.capability(f"{LONG}_a")
    async def first(ctx: Context):
        """Reads the `declaration`, and says whether it is complete."""
        async with ctx.spend(Budget("llm", tokens="100000/min"), tokens=1200):
            await ctx.progress(0.5, "正在阅读第三页")

    @agent.capability(f"{LONG}_b")
    async def second(): ...

    @agent.capability("refund", retries=0)
    async def refund():
        raise ValueError("The provider answered 402 for `card_" + "9" * 90 + "`.")

    @agent.capability("approve", durable=True, group_by="room")
    async def approve(ctx: Context, room: str, asks: bool = False):
        await ctx.step("查询订单", lambda: {"amount": 798})
        schema = {"type": "object", "properties": {"ok": {"type": "boolean"}, "why": {"type": "string"}}}
        await (
            ctx.wait("审批", type=schema, question={"text": "退款吗？"}) if asks else ctx.sleep("nap", 600)
        )

    @agent.capability("wire", repeatable=False)
    async def wire():
        raise ConnectionError("cut off")

    return agent


async def test_every_page(console, page, tmp_path):
    (tmp_path / "flow.yaml").write_text(FLOW, encoding="utf-8")
    await console.serve(customs("1.9.0"), customs("1.10.0"), load_agent(tmp_path / "flow.yaml"))
    run = await console.client.call(
        "returns", idempotency_key="退货-A1006-" + "k" * 80, meta={"tenant": "acme"}
    )
    asking = await suspended(await console.client.submit("approve", {"room": "a", "asks": True}))
    for _ in range(3):
        await console.client.submit("approve", {"room": "客服一号房间"})
    unknown = await console.client.call("wire")
    await controls.set_paused(console.fabric, "wire", True)
    letter, *_ = await eventually(lambda: dead.letters(console.fabric))
    paths = {
        **{
            name: name
            for name in (
                "tasks",
                "waiting",
                "agents",
                "capabilities",
                "calls",
                "schedules",
                "sharing",
                "dead",
            )
        },
        "overview": "../",
        "capability": f"capability?name={LONG}_a",
        "workflow": "capability?name=returns",
        "run": f"task?id={run.task_id}",
        "wait": f"task?id={asking.id}",
        "unknown": f"task?id={unknown.task_id}",
        "trace": f"trace?id={run.task_id}",
        "letter": f"letter?id={letter.task_id}",
        "problem": "task?id=none",
    }
    await page.goto(f"/console/{paths['trace']}")
    await shows(page, "4 tasks", "stopped the run")
    for name in NODES:  # Each is whole, so no two read alike.
        await expect(page.get_by_label("Workflow").get_by_label(f"{name}:")).to_contain_text(name)

    await page.goto("/console/agents")
    await shows(page, "partly paused")

    faults = {}
    for name, path in [*paths.items(), ("sign-in", "tasks")]:
        if name == "sign-in":
            await page.context.clear_cookies()
        assert (await page.goto(f"/console/{path}")).ok or name in ("problem", "sign-in")
        for width in (1400, 1110, 360):
            await page.set_viewport_size({"width": width, "height": 700})
            for scheme in ("light", "dark"):
                await page.emulate_media(color_scheme=scheme)
                if found := await page.evaluate(AUDIT):
                    faults[name, width, scheme] = found[:5]
                if folder := os.environ.get("REACH_TEST_SCREENSHOTS"):
                    await page.screenshot(path=f"{folder}/{name}-{width}-{scheme}.png", full_page=True)
    assert faults == {}

    await page.evaluate(
        "document.querySelector('p').style.cssText = 'color: gray; margin-left: 900px; width: 99px'"
    )
    found = " ".join(await page.evaluate(AUDIT))
    assert ("too little contrast" in found, "out of sight" in found) == (True, True)
