"""Trying a capability, answering a wait and settling an outcome. A form says what it did, and loses no text."""

import re
from typing import Annotated, Literal

import pytest
from playwright.async_api import expect
from pydantic import BaseModel, Field

from reach_mq import Agent, Context
from reach_mq.admin import dead, tokens
from reach_mq.server.console import forms, schemas
from tests.support import eventually
from tests.support.browser import press, row, shows, sign_in
from tests.support.durable_shop import durable_shop, suspended

pytestmark = [pytest.mark.browser, pytest.mark.in_memory]
CHINESE = "请把这份很长的合同翻译成英文" * 600


class Address(BaseModel):
    city: Annotated[str, Field(max_length=40, description="As on `the label`.")]
    floor: Annotated[int, Field(ge=0, le=99)] = 0
    care_of: "Address | None" = None


class Decision(BaseModel):
    ok: bool
    reason: Literal["damaged", "late"]
    amount: Annotated[float, Field(le=500)]
    to: Address
    note: str = "none"
    tags: list[str] = Field(default_factory=list)


def post_office():
    agent = Agent("post")
    agent.sent = []

    @agent.capability("send")
    async def send(text: str, to: Address) -> int:
        agent.sent.append(text)
        return len(text)

    @agent.capability("decide", durable=True)
    async def decide(ctx: Context, timeout: float | None = None):
        question = {"text": "Refund this order?", "order": "A1006"}
        return await ctx.wait("decision", type=Decision, question=question, timeout=timeout)

    return agent


@pytest.fixture
async def office(console, page):
    await console.serve(agent := post_office())
    await page.goto("/console/capability?name=send")
    return agent


async def test_a_double_click_makes_one_task_with_and_without_the_script(console, page, office):
    async with page.expect_request(lambda request: request.method == "POST") as sent:
        await page.get_by_role("button", name="Submit").dblclick()
    await expect(page.locator("h1")).to_contain_text("succeeded")
    assert "The form came twice" in await (await page.request.fetch(await sent.value)).text()
    plain = await console.open(java_script_enabled=False)
    await plain.goto("/console/capability?name=send")
    async with plain.expect_request(lambda request: request.method == "POST") as sent:
        await press(plain, "Submit")
    await plain.request.fetch(await sent.value)
    assert len((await console.http.get("/v1/tasks")).json()) == 2


async def test_an_error_stands_beside_the_form_and_the_text_is_kept(console, page, office):
    await expect(row(page, "to.city")).to_contain_text("string, at most 40 characters")
    await expect(row(page, "to.floor")).to_contain_text("at least 0, at most 99")
    box, error = page.get_by_label("Params, as JSON"), page.get_by_label("Try it").get_by_role("alert")
    for text, said in [
        ('{"text": "a", "too": 1, "to": {"city": "Oslo"}}', "Did you mean to?"),
        ('{"text": "a", "to": {"city": "Oslo", "floor": 100}}', "to.floor: must have maximum 99"),
        ("{“text”: 1}", "straight double quotes"),
    ]:
        await box.fill(text)
        await press(page, "Submit")
        await expect(error).to_contain_text(said)
        await expect(box).to_have_value(text)
    assert (await console.http.get("/v1/tasks")).json() == await dead.letters(console.fabric) == []

    await box.fill(text := f'{{"text": "{CHINESE}", "to": {{"city": "北京"}}}}')
    await page.context.clear_cookies()
    await press(page, "Submit")
    await expect(error).to_contain_text("You are signed out")
    await expect(page.locator("#stale")).to_contain_text("You are signed out")
    await expect(box).to_have_value(text)
    await sign_in(await page.context.new_page())
    await press(page, "Submit")
    await expect(page.locator("#result pre")).to_have_text("8400")
    assert office.sent == [CHINESE]


async def test_no_page_is_bare_json(console, page, office):
    for path in ("/nothing", "/console/nothing", "/console/static/nothing", "/console/try", "/console/task"):
        response = await page.goto(path)
        assert (response.ok, response.headers["content-type"][:9]) == (False, "text/html"), path
    for options, status in [
        ({"headers": {"Authorization": "", "Origin": "http://elsewhere.invalid"}}, 403),
        ({"headers": {"Authorization": ""}, "content": b"x" * 70_000}, 401),
    ]:
        response = await console.http.post("/console/try", **options)
        assert (response.status_code, response.headers["content-type"][:9]) == (status, "text/html")


async def fill_in(page, amount):
    await page.get_by_label("ok").select_option("Yes")
    await page.get_by_label("reason").select_option("late")
    await page.get_by_label("amount").fill(amount)
    await page.get_by_label("to.city").fill("Oslo\nNorway")
    await page.get_by_label("tags").fill('["vip"]')


async def test_a_wait_is_answered_in_a_form_from_its_schema_and_a_second_answer_says_so(
    console, page, office
):
    task = await suspended(await console.client.submit("decide", meta={"tenant": "acme"}))
    other = await console.open()
    for each, amount in ((page, "501"), (other, "3")):
        await each.goto("/console/waiting")
        await shows(each, "Refund this order?", "A1006", "tenant=acme", "at most 500")
        await fill_in(each, amount)
    await press(page, "Answer")
    await expect(page.get_by_role("alert")).to_contain_text("amount: must have maximum 500")
    await page.get_by_label("amount").clear()
    await page.keyboard.type("1,50")
    await press(page, "Answer")
    await expect(page.get_by_role("alert")).to_contain_text("amount is not a number")
    await page.get_by_label("amount").fill(".5")
    await press(page, "Answer")
    await shows(page, "decision is answered", "No open question")
    address = {"city": "Oslo\nNorway", "floor": 0, "care_of": None}
    wanted = {"ok": True, "reason": "late", "amount": 0.5, "to": address, "note": "none", "tags": ["vip"]}
    assert (await task.result()).result == wanted

    await shows(other, "is no longer on this page")
    await press(other, "Answer")
    await expect(other.get_by_role("alert")).to_contain_text(
        "too late, and was not taken. decision has been answered"
    )
    await other.get_by_label("amount").fill("0.5")
    await press(other, "Answer")
    await expect(other.get_by_role("status")).to_contain_text("had been answered already")


async def test_an_answer_after_the_timeout_or_a_cancel_says_so(console, page, office):
    task = await suspended(await console.client.submit("decide"))
    await page.goto(f"/console/task?id={task.id}")
    await fill_in(page, "1")
    await task.cancel()
    await press(page, "Answer")
    await expect(page.locator(".form-error")).to_have_text(re.compile("too late.* ended as cancelled"))
    expired = await console.client.submit("decide", {"timeout": 0.01})
    await expired.result()
    late = await console.http.post("/console/answer", data={"task": expired.id, "name": "decision"})
    assert (late.status_code, "too late" in late.text, "has timed out" in late.text) == (409, True, True)
    assert await (await console.fabric.store()).line("waits", 10) == []


async def test_an_unknown_outcome_is_settled_either_way(console, page):
    await console.serve((shop := durable_shop()).agent)
    await page.goto(f"/console/task?id={(await console.client.call('pay')).task_id}")
    await shows(page, "The outcome of pay is unknown")
    for text, said in (("", "Give the result"), ("receipt 7", "The result is not JSON")):
        await page.get_by_label("Result").fill(text)
        await press(page, "It happened")
        await expect(page.locator(".form-error")).to_contain_text(said)
    await page.get_by_label("Result").fill('"receipt 7"')
    await press(page, "It happened")
    await expect(page.locator("#result pre")).to_have_text("receipt 7")

    await page.goto(f"/console/task?id={(await console.client.call('wire', idempotency_key='w')).task_id}")
    await press(page, "It did not happen, and is not wanted")
    await expect(page.get_by_role("status")).to_contain_text("now gets settled_failed")
    await expect(page.locator("main").get_by_role("button")).to_have_count(0)
    await page.get_by_role("link", name="Diagram").click()
    await expect(page.locator("#summary")).to_contain_text("It is no longer in doubt. A person has settled")
    assert (await console.client.call("wire", idempotency_key="w")).error.code == "settled_failed"
    assert shop.did == ["read", "pay", "wire"]


async def test_a_result_of_the_wrong_type_is_refused_and_a_purge_warns_of_an_unknown_outcome(console, page):
    @(mail := Agent("mail")).capability("mail", repeatable=False)
    async def send() -> str:
        raise ConnectionError

    await console.serve(mail)
    await page.goto(f"/console/task?id={(await console.client.call('mail')).task_id}")
    await page.get_by_label("Result").fill("5")
    await press(page, "It happened")
    await expect(page.locator(".form-error")).to_contain_text("That is no result of mail")
    await page.goto("/console/dead")
    await press(page, "Purge all 1")
    await shows(page, "1 purged")
    assert "1 task will still have an unknown outcome" in page.questions[-1]


async def test_a_form_that_comes_again_does_not_settle_the_next_unknown_outcome(console, page):
    payroll = Agent("payroll", calls=["wire"])

    @payroll.capability("payroll", durable=True)
    async def pay_both(ctx: Context):
        return [(await ctx.call("wire")).unwrap() for _ in range(2)]

    await console.serve(durable_shop().agent, payroll)
    first = await console.client.call("payroll")
    await page.goto(f"/console/task?id={first.task_id}")
    await page.locator(".banner").filter(has_text="Settle it at").get_by_role("link").click()
    await page.get_by_label("Result").fill('"first receipt"')
    async with page.expect_request(lambda request: request.method == "POST") as sent:
        await press(page, "It happened")
    await shows(page, "It goes on as this task", "Settle it at")
    again = await page.request.fetch(await sent.value)
    by_its_parent = await console.http.post(
        f"/v1/dead/{first.task_id}/settle", json={"result": "first receipt"}
    )
    assert (again.status, by_its_parent.status_code, "It went on as" in by_its_parent.text) == (
        409,
        409,
        True,
    )
    await page.goto(f"/console/task?id={first.task_id}")
    await expect(page.get_by_text("Settle it")).to_have_count(0)


async def test_a_viewer_is_offered_no_change_and_is_out_once_revoked(console, office):
    task = await suspended(await console.client.submit("decide"))
    page = await console.open(await tokens.create(console.fabric, "audit", role="viewer"))
    for path in ("agents", "capability?name=send", f"task?id={task.id}", "waiting"):
        assert (await page.goto(f"/console/{path}")).ok
        await expect(page.locator("main form[method=post] button")).to_have_count(0)
    await shows(page, "Refund this order?")
    await tokens.revoke(console.fabric, "audit")
    await tokens.create(console.fabric, "audit", role="viewer")
    await eventually(lambda: page.locator("#stale").filter(has_text="You are signed out").is_visible())


@pytest.mark.parametrize(
    ("schema", "widgets", "data"),
    [
        (None, ["json"], None),
        ({"type": "string"}, ["text"], None),
        ({"type": "object", "properties": {"a": {"type": "string"}}}, ["object", "text"], {}),
        ({"type": "object"}, ["json"], None),
        ({"$ref": "#"}, ["json"], None),
        ({"properties": {"a": True, "b": {"$ref": "#/none"}}, "required": 3}, ["object", "json", "json"], {}),
    ],
)
def test_any_schema_has_a_form(schema, widgets, data):
    found = forms.inputs(schema)
    assert [each.widget for each in found] == widgets
    assert forms.data_in((each.name, "{}") for each in found if each.widget == "object") == data


def test_a_model_that_holds_itself_is_listed_once():
    assert [field.name for field in schemas.fields(Address.model_json_schema())] == [
        "city",
        "floor",
        "care_of",
    ]
