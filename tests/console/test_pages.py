"""The console's pages, over HTTP and in the system's Chromium."""

import logging

import httpx
import pytest
from playwright.async_api import expect

from reach_mq import Agent, Client, Context, Worker
from reach_mq.history import index
from reach_mq.server import authenticator
from reach_mq.server.console.templating import url
from reach_mq.server.guard import SIGN_IN
from tests.support import eventually
from tests.support.browser import TOKEN, browsing
from tests.support.gateway import gateway

MARKUP = '</pre></textarea></title>"><img id=injected src=/x>'
PAGES = [
    "/",
    *(
        f"/console/{name}"
        for name in ("tasks", "agents", "capabilities", "calls", "dead", "waiting", "schedules", "sharing")
    ),
]


def shop(broken):
    """`charge` fails while `broken` holds anything."""
    agent = Agent("shop", version="1", calls=["stock", "charge"])

    @agent.capability("stock")
    async def stock() -> int:
        return 3

    @agent.capability("charge", retries=0, breaker=3, description=MARKUP)
    async def charge(ctx: Context, note: str) -> str:
        await ctx.call("stock", step=MARKUP)
        await ctx.call("secret")
        if broken:
            raise ValueError(f"declined {note}")
        return f"paid {note}"

    @agent.capability("idle")
    async def idle() -> None: ...

    return agent


async def shows(g, path, *texts):
    async def text():
        page = (await g.http.get(path)).text
        return all(text in page for text in texts) and page

    return await eventually(text)


async def post(g, path, **form):
    return await g.http.post(f"/console/{path}", data=form, follow_redirects=True)


@pytest.mark.browser
async def test_find_a_failed_task_replay_it_and_change_a_weight(where):
    broken = [True]
    async with (
        gateway(where, api_token=TOKEN) as g,
        Worker(shop(broken), **where),
        Client(**where) as client,
        browsing(g) as page,
    ):
        await page.get_by_label("Find a task").fill("10023")
        await page.keyboard.press("Enter")
        await expect(page.get_by_text("No task matches")).to_be_visible()
        await client.call("charge", {"note": "kettle"}, idempotency_key="order-10023")
        row = page.get_by_role("row").filter(has_text="order-10023")  # it arrives without a reload
        await expect(row).to_contain_text("failed")

        await row.get_by_role("link", name="Diagram").click()
        diagram = page.get_by_label("Sequence diagram")
        await expect(diagram.locator(".lane .name")).to_have_text(["caller", "charge", "stock", "secret"])
        await diagram.get_by_text("handler_error").click()
        await expect(page.get_by_text("declined kettle")).to_be_visible()

        broken.clear()
        async with page.expect_request(lambda request: request.method == "POST") as replay:
            await page.get_by_role("button", name="Replay").click()
        await expect(page.locator("pre")).to_have_text("paid kettle")
        again = await page.request.fetch(await replay.value)  # as a double click would
        assert "It was already replayed" in await again.text()
        await page.get_by_role("link", name="Dead letters").click()
        await expect(page.get_by_text("No dead letters")).to_be_visible()

        await page.get_by_role("link", name="Agents").click()
        await page.get_by_role("textbox", name="Weight of shop@1").fill("25")
        async with page.expect_response(lambda response: "reach-refresh" in response.request.headers):
            pass  # an update must leave what is being typed alone
        await page.get_by_role("button", name="Save the weight of shop@1").click()
        await expect(page.get_by_role("status")).to_have_text("The weight of shop@1 is 25.")

        async def weighed():
            return (await client.discover("charge"))[0].instances[0].weight == 25

        await eventually(weighed)


@pytest.mark.browser
async def test_markup_stays_text(where):
    async with (
        gateway(where, api_token=TOKEN) as g,
        Worker(shop([True]), **where),
        Client(**where) as client,
        browsing(g) as page,
    ):
        task = await client.submit("charge", {"note": MARKUP}, idempotency_key=MARKUP, trace_id=MARKUP)
        await task.result()
        for path in (
            *("/", "/console/capabilities", "/console/dead"),
            *(url(name, id=task.id) for name in ("task", "trace", "letter")),
            *(
                url("capability", name="charge"),
                url("tasks", q=MARKUP),
                url("task", id=MARKUP),
            ),
        ):
            await page.goto(g.url + path)
            await expect(page.locator("main")).to_contain_text("<img id=injected")
            assert await page.locator("#injected").count() == 0, path
        await page.goto(f"{g.url}/console/dead")
        await page.get_by_role("button", name="Purge", exact=True).click()
        await expect(page.get_by_role("status")).to_contain_text("1 purged")


async def test_the_token_signs_in_and_other_sites_cannot_post(where, monkeypatch):
    async with (
        gateway(where, api_token=TOKEN) as g,
        httpx.AsyncClient(base_url=g.url, trust_env=False, timeout=60) as person,
    ):
        weight = {"pool": "shop@1", "weight": "5"}
        for path in (*PAGES, "/metrics"):
            assert (await person.get(path)).status_code == 401
        for path in ("weight", "pause", "try", "dead"):
            assert (await person.post(f"/console/{path}", data=weight)).status_code == 401
        assert (await person.post(SIGN_IN, data={"token": "wrong"})).status_code == 401
        with monkeypatch.context() as patch:
            patch.setattr(authenticator, "SESSION_SECONDS", -1)
            expired = g.app.state.authenticator.new_cookie(None)
        for cookie in (expired, "9" + expired, "9999999999.0", TOKEN):
            assert (
                await person.get("/", headers={"Cookie": f"{authenticator.SESSION_COOKIE}={cookie}"})
            ).status_code == 401

        entered = await person.post(SIGN_IN, data={"token": f" {TOKEN}\n", "back": "//elsewhere.invalid"})
        assert entered.headers["location"] == "/"
        assert "HttpOnly" in entered.headers["set-cookie"] and TOKEN not in entered.headers["set-cookie"]
        for path in PAGES:
            page = await person.get(path)
            assert (
                page.status_code == 200
                and "frame-ancestors 'none'" in page.headers["content-security-policy"]
            )
        for headers in (
            {"Origin": "http://elsewhere.invalid"},
            {"Origin": "null"},
            {"Origin": "http://127.0.0.1:1"},
        ):
            assert (await person.post("/console/weight", data=weight, headers=headers)).status_code == 403
        store = await g.app.state.fabric.store()
        assert await store.entries("weights") == {}
        await person.post("/console/weight", data=weight, headers={"Origin": g.url})
        assert await store.entries("weights") == {"shop@1": 5}
        await person.post("/console/weight", data=weight | {"weight": ""})
        assert await store.entries("weights") == {}
        await person.post("/console/sign-out")
        assert (await person.get("/")).status_code == 401


async def test_usage_and_calls_include_what_happened_before_the_gateway(where):
    async with Worker(shop([]), **where), Client(**where) as client:
        await client.call("charge", {"note": "x"})
        for _ in range(8):
            await client.call("stock")
        async with gateway(where) as g:
            page = await shows(g, "/console/capabilities", "90%")
            rows = {
                name: row
                for row in page.split("<tr")
                for name in ("stock", "charge", "idle")
                if f">{name}<" in row
            }
            assert "over 70%" in rows["stock"] and "unused" in rows["idle"] and "pill" not in rows["charge"]
            await shows(g, "/console/calls", "1 forbidden", "edge allowed", "edge observed", "edge refused")
            await shows(g, "/console/capability?name=stock", f"/#/queues/%2F/{where['namespace']}.cap.stock")


async def test_trying_pausing_and_wrong_input(where):
    async with gateway(where) as g, Worker(shop([]), **where):
        await post(g, "pause", name="charge", paused="True")
        await shows(g, "/", "Paused")
        tried = await post(g, "try", name="charge", params='\ufeff{"note": "té"}\r\n')
        await shows(g, tried.url, "is paused")
        await post(g, "pause", name="charge", paused="False")
        await shows(g, tried.url, "paid té")

        wrong = await post(g, "try", name="charge", params="{“note”: 1}")
        assert (
            wrong.status_code == 422
            and "straight double quotes" in wrong.text
            and "{“note”: 1}" in wrong.text
        )
        for response, status, text in [
            (await post(g, "try", name="charge", params="[1]"), 422, "must be a mapping"),
            (await post(g, "weight", pool="shop@1", weight="-1"), 422, "weight"),
            (await post(g, "weight", pool="shop@1", weight="many"), 422, "valid number"),
            (await post(g, "dead", action="replay", id="gone"), 200, "No such dead letter"),
            (await g.http.get("/console/capability?name=chrage"), 404, "Did you mean"),
            (await g.http.get("/console/trace?id=gone"), 404, "No trace or task"),
            (await g.http.get("/?window=year"), 422, "window"),
        ]:
            assert (response.status_code, text in response.text) == (status, True), response.text


async def test_alerts_are_an_event_a_log_line_and_a_metric(where, caplog):
    caplog.set_level(logging.INFO, "reach_mq.alerts")
    gone = Agent("gone")

    @gone.capability("report")
    async def report() -> None: ...

    async with Worker(gone, **where):
        pass
    async with gateway(where) as g, Worker(shop([True]), **where), Client(**where) as client:
        for _ in range(3):
            await client.call("charge", {"note": "x"})
        await client.submit("report")
        for number in range(50):  # an hour ago it was quick
            ago, ms = (3600, 20) if number >= 10 else (0, 900)
            g.app.state.fabric.events.emit(
                "finished", task_id=str(number), capability="idle", status="succeeded", runtime_ms=ms
            )
            g.app.state.fabric.events._buffer[-1]["at"] -= ago
        wanted = {("breaker_open", "charge"), ("no_consumer", "report"), ("slow", "idle")}
        await shows(g, "/metrics", *(f'reach_alerts{{alert="{a}",capability="{c}"}} 1.0' for a, c in wanted))
        await shows(g, "/metrics", 'reach_tasks_total{capability="charge",status="failed"} 3.0')
        await shows(g, "/", "No consumer", "Breaker open", "Runs take 900 ms, and usually 20 ms.")

        async def on_the_stream():
            notices = await g.app.state.history.index.read(index.notices, 100)
            return {(e.code, e.capability) for e in notices if e.kind == "alert"} == wanted

        await eventually(on_the_stream)
        assert all(f"alert alert={a} capability={c}" in caplog.text for a, c in wanted)
        async with Worker(gone, **where):
            await eventually(lambda: "alert over alert=no_consumer" in caplog.text)
        assert "no_consumer" not in (await g.http.get("/metrics")).text
