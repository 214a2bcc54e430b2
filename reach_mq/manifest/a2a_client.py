"""Speaks to one outside agent over A2A. No message here quotes its URL or a header, since either may hold a secret."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import httpx
from a2a import types
from a2a.client import Client, ClientConfig, ClientFactory
from a2a.client.card_resolver import parse_agent_card
from a2a.client.errors import A2AClientError
from a2a.utils import errors
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH, TransportProtocol
from google.protobuf.json_format import ParseError

from reach_mq.manifest.endpoint import BadResponse, Endpoint
from reach_mq.protocol.errors import Fail, Retry

CARD_LIFE = 60
BINDINGS = [TransportProtocol.JSONRPC.value, TransportProtocol.HTTP_JSON.value]


class OutsideAgent:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._card: types.AgentCard | None = None
        self._card_expires = 0.0

    @asynccontextmanager
    async def session(self, transport: httpx.AsyncBaseTransport) -> AsyncIterator[Session]:
        """Raises what an `endpoint` would for the same trouble. The agent's own refusal is a `Fail`."""
        guarded = _Guarded(self.endpoint, transport)
        # The attempt has a timeout of its own.
        async with httpx.AsyncClient(transport=guarded, timeout=None, trust_env=False) as http:
            client = await self._connect(http, guarded)
            try:
                yield Session(client, http)
            except errors.A2AError as error:
                raise _failure(error) from None

    async def _connect(self, http: httpx.AsyncClient, guarded: _Guarded) -> Client:
        try:
            if not self._card or time.monotonic() > self._card_expires:
                self._card, self._card_expires = await self._read_card(guarded), time.monotonic() + CARD_LIFE
            config = ClientConfig(httpx_client=http, streaming=False, supported_protocol_bindings=BINDINGS)
            return ClientFactory(config).create(self._card)
        except ConnectionError as error:
            raise Retry from error  # the message has not been sent, so it is safe to send
        except (ParseError, ValueError, TypeError, AttributeError):
            raise _no_card("is no card with JSON-RPC or HTTP+JSON") from None

    async def _read_card(self, guarded: _Guarded) -> types.AgentCard:
        """Not by the SDK's resolver or an httpx client, both of which log the URL."""
        url = self.endpoint.url
        if not url.path.endswith(".json"):
            url = url.copy_with(path=url.path.rstrip("/") + AGENT_CARD_WELL_KNOWN_PATH)
        response = await guarded.handle_async_request(httpx.Request("GET", url))
        if not response.is_success:
            raise _no_card(f"answered {response.status_code}")
        return parse_agent_card(response.json())


def _no_card(why: str) -> Fail:
    return Fail("a2a_no_card", f"The agent's card {why}. Check `a2a` and `headers`.")


class Session:
    def __init__(self, client: Client, http: httpx.AsyncClient) -> None:
        self.client, self._http = client, http

    async def send(self, message: types.Message) -> types.Task | types.Message:
        """It asks for an answer at once, so that the task's id is known before its work is done."""
        at_once = types.SendMessageConfiguration(return_immediately=True)
        request = types.SendMessageRequest(message=message, configuration=at_once)
        [answer] = [each async for each in self.client.send_message(request)]
        return answer.task if answer.HasField("task") else answer.message

    async def get(self, task_id: str) -> types.Task:
        return await self.client.get_task(types.GetTaskRequest(id=task_id, history_length=0))

    async def download(self, url: str) -> bytes | None:
        """None for a file that is elsewhere, too large or not to be had."""
        with suppress(BadResponse, _Elsewhere, httpx.InvalidURL, httpx.HTTPStatusError):
            return (await self._http.get(url)).raise_for_status().content
        return None


class _Elsewhere(Fail):
    def __init__(self, url: httpx.URL) -> None:
        origin = f"{url.scheme}://{url.netloc.decode()}"
        message = f"The agent's card sends requests to {origin:.200}. If you trust that, write it as `a2a`."
        super().__init__("a2a_no_card", message)


class _Guarded(httpx.AsyncBaseTransport):
    """The agent chooses URLs. They must not lead the worker, and its headers, anywhere else."""

    def __init__(self, endpoint: Endpoint, transport: httpx.AsyncBaseTransport) -> None:
        self._endpoint, self._transport = endpoint, transport

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        ours, theirs = self._endpoint.url, request.url
        if (ours.scheme, ours.host, ours.port) != (theirs.scheme, theirs.host, theirs.port):
            raise _Elsewhere(theirs)
        request.headers.update({**self._endpoint.headers, "Accept-Encoding": "identity"})
        response, body = await self._endpoint.exchange(request, self._transport)
        return httpx.Response(response.status_code, headers=response.headers, content=body)


def _failure(error: errors.A2AError) -> Exception:
    if isinstance(cause := error.__cause__, httpx.HTTPStatusError) and isinstance(error, A2AClientError):
        response = cause.response
        return Fail(
            f"http_{response.status_code}",
            f"The agent answered {response.status_code} {response.reason_phrase}.",
        )
    if isinstance(error, errors.InternalError):
        return ConnectionError(f"The agent has failed: {error.message:.2000}")
    if reason := errors.A2A_ERROR_REASONS.get(type(error)):
        return Fail(f"a2a_{reason.lower()}", error.message[:2000])
    return BadResponse("The agent's answer is not A2A.")
