"""A gateway on a loopback port: in the test's own process, or as `reach serve`."""

import asyncio
import json
import os
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from types import SimpleNamespace

import httpx
import pytest

from reach_mq.server.app import create_app
from reach_mq.server.config import GatewaySettings
from reach_mq.server.serving import serving
from tests.support import free_port

SYSTEM_CERTIFICATES = os.environ.get("SSL_CERT_FILE")


@asynccontextmanager
async def gateway(where, *, expose=(), underscores=False, **settings):
    """Gives `url`, `app` and `http`, a client that sends the token. `settings` are as in `api_token="x"`."""
    loaded = GatewaySettings.load(
        url=where["url"], store_url=where.get("store"), namespace=where.get("namespace"), **settings
    )
    app = create_app(loaded, expose=expose, underscores=underscores)
    headers = {"Authorization": f"Bearer {settings['api_token']}"} if settings.get("api_token") else {}
    with _without_root_certificates():
        async with (
            serving(app, "127.0.0.1", 0) as url,
            # The URL is plain HTTP, so `verify` would only load certificates.
            httpx.AsyncClient(
                base_url=url, headers=headers, timeout=90, trust_env=False, verify=False
            ) as http,
        ):
            yield SimpleNamespace(url=url, app=app, http=http)


@contextmanager
def _without_root_certificates():
    """The gateway and each of its clients would load them all, and nothing on loopback needs one."""
    with pytest.MonkeyPatch.context() as patch:
        if os.environ.get("SSL_CERT_FILE") == SYSTEM_CERTIFICATES:  # A test may have named its own.
            patch.delenv("SSL_CERT_FILE", raising=False)
            patch.setenv("SSL_CERT_DIR", os.devnull)
        yield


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


class Receiver:
    """An HTTP server on loopback. It gives its `statuses` in order, and the last one from then on."""

    def __init__(self, host="127.0.0.1", port=None, *, statuses=(200,), headers="", tls=None):
        self.host, self.port, self._headers, self._tls = host, port or free_port(), headers, tls
        self.url = f"http://{host}:{self.port}"
        self.statuses, self.requests, self.connections = list(statuses), [], 0

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._answer, self.host, self.port, ssl=self._tls)
        return self

    async def __aexit__(self, *_):
        self._server.close()

    async def _answer(self, reader, writer):
        """A request's own body is the answer's."""
        self.connections += 1
        with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
            first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
            body = await reader.readexactly(int(headers.get("content-length", 0)))
            self.requests.append(
                SimpleNamespace(
                    path=first.split()[1], headers=headers, body=body, json=json.loads(body or "null")
                )
            )
            status = self.statuses.pop(0) if len(self.statuses) > 1 else self.statuses[0]
            head = f"HTTP/1.1 {status} -\r\n{self._headers}Connection: close\r\nContent-Length: {len(body)}"
            writer.write(head.encode() + b"\r\n\r\n" + body)
            await writer.drain()


def problem(response):
    """The status and code of an error."""
    return response.status_code, response.json()["error"]["code"]
