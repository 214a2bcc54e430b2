"""Replays, purges, filters and signing out: in memory, and as a fabric is run in production."""

import asyncio
import ssl
from contextlib import asynccontextmanager, closing, suppress

import httpx
import pytest
import trustme
from playwright.async_api import expect

from reach_mq import Agent, Client, Worker
from reach_mq.server.console import dead
from tests.support import eventually
from tests.support.browser import TOKEN, chromium, press, row, shows, signed_in
from tests.support.gateway import gateway

pytestmark = pytest.mark.browser


def fragile():
    agent = Agent("fragile")
    agent.broken = True

    async def work(why: str = "broken"):
        if agent.broken:
            raise ValueError(why)

    for name in ("mail", "bill"):
        agent.capability(name, retries=0, breaker=None)(work)
    return agent


async def kill(client, http, capability, keys, **params):
    """Gives the ids of the tasks, once all their letters are there."""
    replies = [await client.call(capability, params, idempotency_key=key) for key in keys]
    ids = [reply.task_id for reply in replies]

    async def are_there():
        return {letter["task_id"] for letter in (await http.get("/v1/dead")).json()} >= set(ids)

    await eventually(are_there)
    return ids


async def keys_left(http):
    return sorted(letter["idempotency_key"] for letter in (await http.get("/v1/dead")).json())


@asynccontextmanager
async def behind_https(*gateways):
    """A proxy that ends TLS, names the gateway as Host, and sends each request to the next of them."""
    context, turns = (
        ssl.create_default_context(ssl.Purpose.CLIENT_AUTH),
        [httpx.URL(g.url).port for g in gateways],
    )
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)

    async def pump(reader, writer):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
        writer.close()

    async def relay(reader, writer):
        with closing(writer), suppress(OSError, asyncio.IncompleteReadError):
            first, *lines = (await reader.readuntil(b"\r\n\r\n")).strip().split(b"\r\n")
            turns.append(port := turns.pop(0))
            lines = [line for line in lines if not line.lower().startswith((b"host:", b"connection:"))]
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
            far_writer.write(
                b"\r\n".join([first, *lines, b"Host: gateway:%d" % port, b"Connection: close\r\n\r\n"])
            )
            await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))

    with closing(await asyncio.start_server(relay, "127.0.0.1", 0, ssl=context)) as server:
        yield f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"


@pytest.mark.parametrize(
    ("store", "queues"), [("redis", "quorum"), ("postgres", "quorum"), ("sqlite", "classic")]
)
async def test_with_two_gateways_behind_https(where, url_of_store, store, queues, monkeypatch, tmp_path):
    monkeypatch.setenv("REACH_QUEUE_TYPE", queues)
    where |= {"store": url_of_store(store)}
    async with (
        gateway(where, api_token=TOKEN) as one,
        gateway(where, api_token=TOKEN, home=tmp_path / "another machine") as two,
        Worker(agent := fragile(), **where),
        Client(**where) as client,
        behind_https(one, two) as url,
        chromium() as browser,
        signed_in(browser, url, ignore_https_errors=True) as page,
    ):
        await kill(client, one.http, "bill", ["b1", "b2"])
        purged, *_ = await kill(client, one.http, "mail", ["m1", "m2", "m3"])
        await page.goto("/console/tasks?status=failed&capability=bill")
        await expect(page.locator("tbody tr")).to_have_count(2)

        await page.goto("/console/dead")
        await page.get_by_label("Capability").select_option("mail")
        await shows(page, "of 3 letters")
        await press(row(page, "m1"), "Purge")
        await shows(page, "1 purged.", "of 2 letters")
        await expect(page.get_by_label("Capability")).to_have_value("mail")
        await expect(page.locator("#nav a[aria-current] b")).to_have_text("4")
        await kill(client, one.http, "mail", ["newcomer"])
        await press(page, "Purge all 2")
        await shows(page, "2 purged.", "of 1 letter,")
        assert page.questions[-1] == "Delete 2 dead letters of mail for good?"
        assert await keys_left(two.http) == ["b1", "b2", "newcomer"]

        await page.goto(f"/console/task?id={purged}")
        await expect(page.locator(".timeline")).to_contain_text("purged in the console")
        await expect(page.get_by_role("button", name="Replay")).to_have_count(0)

        agent.broken = False
        await page.goto("/console/dead?capability=bill")
        await press(page, "Replay all 2")
        await shows(page, "2 replayed.", "No dead letter matches")
        await page.goto("/console/tasks?status=succeeded")
        await expect(page.locator("tbody tr").filter(has_text="replay")).to_have_count(2)

        [cookie] = [each for each in await page.context.cookies() if each["name"] == "reach_session"]
        assert cookie["secure"]
        old = {"Authorization": "", "Cookie": f"reach_session={cookie['value']}"}
        assert [(await each.http.get("/", headers=old)).status_code for each in (one, two)] == [200, 200]
        await press(page, "Sign out")
        await expect(page.get_by_label("Token")).to_be_visible()
        for each in (one, two):
            assert (await each.http.get("/", headers=old)).status_code == 401
            purge = await each.http.post("/console/dead", headers=old, data={"action": "purge_all"})
            assert purge.status_code == 401
        assert await keys_left(one.http) == ["newcomer"]


@pytest.mark.in_memory
async def test_letters_have_pages_and_a_search_and_a_bulk_action_says_where_it_stops(
    console, page, monkeypatch
):
    monkeypatch.setattr(dead, "PAGE", 2)
    monkeypatch.setattr(dead, "AT_ONCE", 4)
    await console.serve(fragile())
    await kill(console.client, console.http, "mail", ["k1", "k2", "k3", "k4"])
    await kill(console.client, console.http, "mail", ["k5"], why="Mailbox `FULL`")
    await page.goto("/console/dead")
    keys = page.locator("[data-label=Key]")
    await shows(page, "1 to 2 of over 4 letters", "Purge the first 4")
    for shown in (["k3", "k4"], ["k5"]):
        await page.get_by_role("link", name="Next").click()
        await expect(keys).to_have_text(shown)
    await page.get_by_label("Id, key or error").fill("full")
    await press(page, "Search")
    await shows(page, "1 to 1 of 1 letter")
    await expect(page.locator("td code")).to_have_text("FULL")
    await press(page, "Purge all 1")
    await shows(page, "No dead letter matches")
    assert await keys_left(console.http) == ["k1", "k2", "k3", "k4"]
