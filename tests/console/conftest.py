"""Each test has a fabric, a gateway with a token, and a browser that has signed in."""

from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from reach_mq import Client, Worker
from tests.support.browser import TOKEN, chromium, signed_in
from tests.support.durable_shop import suspend_soon
from tests.support.gateway import gateway


@pytest.fixture
async def console(where, monkeypatch):
    """`await console.serve(*agents)` starts a worker, and `await console.open(token)` another browser."""
    suspend_soon(monkeypatch)
    monkeypatch.setattr("reach_mq.server.console.INTERVAL", 0.5)
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        served, client = await enter(gateway(where, api_token=TOKEN)), await enter(Client(**where))
        browser = await enter(chromium())
        yield SimpleNamespace(
            http=served.http,
            app=served.app,
            fabric=served.app.state.fabric,
            client=client,
            page=await enter(signed_in(browser, served.url)),
            serve=lambda *agents: enter(Worker(*agents, **where, grace=0)),
            open=lambda token=TOKEN, **options: enter(signed_in(browser, served.url, token, **options)),
        )


@pytest.fixture
def page(console):
    return console.page
