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
from reach_mq.protocol.codec import OVERHEAD_BYTES
from reach_mq.protocol.errors import ReachError
from reach_mq.server import roles
from reach_mq.server.exposure import Exposure
from reach_mq.server.mcp.bridge import SESSION_HEADER, Bridge, call_key
from reach_mq.server.mcp.call import QUESTION_ID, SEND_EVENT, has_forms
from reach_mq.server.mcp.questions import Questions
from reach_mq.server.visitor import SCOPE_KEY, Visitor
from reach_mq.settings import Settings

HAS_FORMS = "-forms"


class Endpoint:
    """Hosts before 2026-07-28 cancel a call in a second request, which names it only by a counter.

    So each gets a session id, which tells their counters apart. They also say only once whether they can show
    a form, so the id carries that. The id of a question names its task, so any gateway can take the answer.
    """

    def __init__(self, exposure: Exposure) -> None:
        self._exposure = exposure

    @asynccontextmanager
    async def running(
        self, backend: Backend, settings: Settings, stopping: asyncio.Event
    ) -> AsyncIterator[None]:
        self._bridge = Bridge(backend, self._exposure, settings.max_message_bytes)
        self._manager = StreamableHTTPSessionManager(
            self._bridge.server,
            stateless=True,
            max_request_body_size=settings.max_message_bytes + OVERHEAD_BYTES,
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
        headers, first = Headers(scope=scope), await receive()  # the guard hands over the body in one piece
        session, body, unread = headers.get(SESSION_HEADER), first.get("body", b""), [first]
        needs_one = not session and headers.get("mcp-protocol-version") not in MODERN_PROTOCOL_VERSIONS
        if session and b"cancelled" in body:
            await self._cancel(visitor, session, body)
        if session and QUESTION_ID.encode() in body:
            await self._answer(visitor, body)
        started = asyncio.Event()

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        async def name_the_session(message: Message) -> None:
            if needs_one and message["type"] == "http.response.start":
                MutableHeaders(scope=message)[SESSION_HEADER] = _new_session(body)
            await send(message)
            started.set()

        async def send_event(data: bytes) -> None:
            await started.wait()
            event = b"event: message\ndata: %b\n\n" % data
            await send({"type": "http.response.body", "body": event, "more_body": True})

        if session and session.endswith(HAS_FORMS):
            scope[SEND_EVENT] = send_event
        await self._manager.handle_request(scope, receive_again, name_the_session)

    async def _cancel(self, visitor: Visitor, session: str, body: bytes) -> None:
        with suppress(ValidationError, ReachError):
            request_id = types.CancelledNotification.model_validate_json(body).params.request_id
            if cancel := self._bridge.cancels.get(call_key(visitor, session, request_id)):
                await cancel()

    async def _answer(self, visitor: Visitor, body: bytes) -> None:
        try:
            response = types.JSONRPCResponse.model_validate_json(body)
            answer = types.ElicitResult.model_validate(response.result)
        except ValidationError:
            return
        key, _, task_id = str(response.id).removeprefix(QUESTION_ID).partition(":")
        task = await visitor.exposed_task(task_id, self._exposure)
        questions = Questions(visitor.backend, visitor, task.task_id)
        if problem := await questions.answer(key, answer):
            raise ReachError("invalid_params", problem)


def _new_session(body: bytes) -> str:
    with suppress(ValidationError):
        if has_forms(types.InitializeRequest.model_validate_json(body).params.capabilities):
            return secrets.token_hex(16) + HAS_FORMS
    return secrets.token_hex(16)
