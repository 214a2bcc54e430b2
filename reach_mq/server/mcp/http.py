"""MCP at `/mcp`. It keeps no sessions, so any gateway can answer any request."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from mcp import types
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import Message, Receive, Scope, Send

from reach_mq.background import Background
from reach_mq.client.backend import Backend
from reach_mq.protocol.codec import ENVELOPE
from reach_mq.protocol.errors import ReachError
from reach_mq.server import roles
from reach_mq.server.mcp.bridge import SESSION_HEADER, Bridge, call_key
from reach_mq.server.mcp.tools import Exposure
from reach_mq.server.visitor import SCOPE_KEY, Visitor
from reach_mq.settings import Settings


class Endpoint:
    """Hosts before 2026-07-28 cancel a call in a second request, which names it only by a counter.

    So each gets a session id, whose one use is to tell their counters apart.
    """

    def __init__(self, exposure: Exposure) -> None:
        self._exposure = exposure

    @asynccontextmanager
    async def running(
        self, backend: Backend, settings: Settings, stopping: asyncio.Event
    ) -> AsyncIterator[None]:
        self._bridge = Bridge(backend, self._exposure, settings.max_message_bytes)
        self._manager = StreamableHTTPSessionManager(
            self._bridge.server, stateless=True, max_request_body_size=settings.max_message_bytes + ENVELOPE
        )
        background, started = Background(), asyncio.Event()

        async def manage() -> None:  # a task of its own, since its task group must end where it began
            async with self._manager.run():
                started.set()
                await stopping.wait()
                self._bridge.listeners.close()
                await asyncio.Future()

        background.spawn(manage())
        try:
            await started.wait()
            async with self._bridge.watching():
                yield
        finally:
            await background.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        roles.require(visitor := scope[SCOPE_KEY], "MCP")
        headers = Headers(scope=scope)
        session = headers.get(SESSION_HEADER)
        needs_one = not session and headers.get("mcp-protocol-version") not in MODERN_PROTOCOL_VERSIONS

        async def notice_cancels() -> Message:
            message = await receive()  # the guard hands over the body in one piece
            if session and b"cancelled" in message.get("body", b""):
                await self._cancel(visitor, session, message["body"])
            return message

        async def name_the_session(message: Message) -> None:
            if needs_one and message["type"] == "http.response.start":
                MutableHeaders(scope=message)[SESSION_HEADER] = secrets.token_hex(16)
            await send(message)

        await self._manager.handle_request(scope, notice_cancels, name_the_session)

    async def _cancel(self, visitor: Visitor, session: str, body: bytes) -> None:
        with suppress(ValidationError, ReachError):
            request_id = types.CancelledNotification.model_validate_json(body).params.request_id
            if tracker := self._bridge.calls.get(call_key(visitor, session, request_id)):
                await tracker.cancel()
