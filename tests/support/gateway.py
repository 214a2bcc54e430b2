"""A gateway on a loopback port: in the test's own process, or as `reach serve`."""

import asyncio
import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx

from reach_mq.server.app import create_app
from reach_mq.server.config import GatewaySettings
from reach_mq.server.serving import serving


@asynccontextmanager
async def gateway(where, *, expose=(), **settings):
    """Gives `url`, `app` and `http`, a client that sends the token. `settings` are as in `api_token="x"`."""
    loaded = GatewaySettings.load(
        url=where["url"], store_url=where.get("store"), namespace=where.get("namespace"), **settings
    )
    app = create_app(loaded, expose=expose)
    headers = {"Authorization": f"Bearer {settings['api_token']}"} if settings.get("api_token") else {}
    async with (
        serving(app, "127.0.0.1", 0) as url,
        httpx.AsyncClient(base_url=url, headers=headers, timeout=90, trust_env=False) as http,
    ):
        yield SimpleNamespace(url=url, app=app, http=http)


async def spawn_gateway(reach, *arguments, env=None):
    """The process of a `reach serve` that is ready, with its `url`."""
    process = reach.spawn("serve", "--port", "0", *arguments, env=env)
    await asyncio.to_thread(process.wait_for, "gateway ready")
    process.url = process.logs("gateway ready")[0]["url"]
    return process


async def server_sent(response):
    """Each event as a namespace of `id`, `event` and parsed `data`."""
    fields = {}
    async for line in response.aiter_lines():
        if line:
            name, _, value = line.partition(": ")
            fields[name] = value
        elif "data" in fields:
            yield SimpleNamespace(id=fields.get("id"), event=fields["event"], data=json.loads(fields["data"]))
            fields = {}
