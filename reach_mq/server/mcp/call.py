"""One request for a call of a tool. It follows the task until that ends, or the host must ask its user."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from mcp import MCPError, types
from mcp.server import ServerRequestContext
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic_core import to_json

from reach_mq.admin.journals import answering_command
from reach_mq.background import retry_while_unavailable, wait
from reach_mq.client.backend import Backend, Tracker
from reach_mq.client.signals import question_of
from reach_mq.client.streaming import take_updates
from reach_mq.protocol.aliases import reader_for
from reach_mq.protocol.errors import ReachError
from reach_mq.protocol.messages import Model, Reply, Update, Wait
from reach_mq.server.chunks import Chunks
from reach_mq.server.mcp.questions import Questions, request_for
from reach_mq.server.mcp.tools import result_of
from reach_mq.server.visitor import SCOPE_KEY, Visitor

LOOK_INTERVAL = 1.0  # a descendant's wait sends no update to this task
#: Where the scope of an older host's request has the function that puts an event into its stream.
SEND_EVENT = "reach.mcp.send_event"
SMALLEST_PROGRESS = 1e-6
QUESTION_ID = "reach.question:"

Outcome = types.CallToolResult | types.InputRequiredResult


class CallState(Model):
    """What the host keeps for us while it asks its user."""

    task_id: str
    wrapped: bool
    reported: int = 0  # the number of the last update that the host has been told of


class Call:
    def __init__(
        self, ctx: ServerRequestContext[Any], backend: Backend, tracker: Tracker, state: CallState, limit: int
    ) -> None:
        self._ctx, self._tracker, self._state, self._visitor = ctx, tracker, state, visitor_of(ctx)
        self._questions = Questions(backend, self._visitor, state.task_id)
        self._chunks, self._news = Chunks(limit), asyncio.Event()
        self._done = -SMALLEST_PROGRESS  # so that the first report can be 0
        self._total: float | None = None
        self._problems: dict[str, str | None] = {}
        self._asking: dict[str, asyncio.Task[None]] = {}
        self._send_event = ctx.request.scope.get(SEND_EVENT) if ctx.request else None

    async def take_answers(self, answers: Mapping[str, object]) -> None:
        for key, answer in answers.items():
            if isinstance(answer, types.ElicitResult):
                self._problems[key] = await self._questions.answer(key, answer)

    async def follow(self) -> Outcome:
        relay = asyncio.create_task(self._relay())
        relay.add_done_callback(lambda _: self._news.set())
        try:
            can_ask = self._send_event or has_forms(self._ctx.session.client_capabilities)
            while can_ask and not relay.done():
                await wait(self._news, LOOK_INTERVAL)
                self._news.clear()
                if not relay.done() and (questions := await self._ask()):
                    return questions
            reply = await relay
        finally:
            for task in (relay, *self._asking.values()):
                task.cancel()
        if self._visitor:
            await self._visitor.grant_files([reply, self._chunks.kept])
        return result_of(reply, self._chunks, self._state.wrapped)

    async def _relay(self) -> Reply:
        async for update in take_updates(self._tracker):
            self._chunks.take(update)
            if update.kind == "wait":
                self._news.set()
            if update.seq > self._state.reported:
                self._state.reported = update.seq
                await self._report(update)
        return await self._tracker.result()

    async def _report(self, update: Update) -> None:
        if update.kind == "wait":
            fraction, message = None, _waiting(reader_for(Wait).validate_python(update.data))
        elif update.kind == "progress":
            fraction, message = update.data.get("fraction"), update.data.get("message")
        else:
            return
        # MCP wants each figure above the last, also for a bare message and after a retry.
        self._done = max(fraction or 0, self._done + SMALLEST_PROGRESS)
        self._total = self._total if fraction is None else 1
        await self._ctx.session.report_progress(self._done, self._total, message)

    async def _ask(self) -> types.InputRequiredResult | None:
        """From 2026-07-28 on, the questions are this request's result. Earlier hosts are asked beside it."""
        try:
            waits = await self._questions.open()
        except ReachError:
            return None  # the store is away, or this process has none
        if waits and self._ctx.protocol_version in MODERN_PROTOCOL_VERSIONS:
            requests: types.InputRequests = {
                key: request_for(each, self._problems.get(key)) for key, each in waits.items()
            }
            return types.InputRequiredResult(
                input_requests=requests, request_state=self._state.model_dump_json()
            )
        for key in waits.keys() - self._asking.keys():
            ask = self._ask_over_http if self._send_event else self._ask_on_stdio
            self._asking[key] = asyncio.create_task(ask(key, waits[key]))
        return None

    async def _ask_on_stdio(self, key: str, open_wait: Wait) -> None:
        problem = None
        with suppress(MCPError, ReachError):  # the progress notification has told how else to answer
            while True:
                answer = await self._ctx.session.send_request(
                    request_for(open_wait, problem), types.ElicitResult
                )
                take = partial(self._questions.answer, key, answer)
                if not (problem := await retry_while_unavailable(take)):
                    return

    async def _ask_over_http(self, key: str, open_wait: Wait) -> None:
        """The SDK would expect the answer at this gateway, so the request is written here. See `http.py`."""
        assert self._send_event
        request = request_for(open_wait).model_dump(mode="json", by_alias=True, exclude_none=True)
        request_id = f"{QUESTION_ID}{key}:{self._state.task_id}"
        await self._send_event(to_json({"jsonrpc": "2.0", "id": request_id, **request}))


def visitor_of(ctx: ServerRequestContext[Any]) -> Visitor | None:
    """None on stdio, where the process itself has the broker's URL or a token."""
    return ctx.request.scope[SCOPE_KEY] if ctx.request else None


def has_forms(capabilities: types.ClientCapabilities | None) -> bool:
    """A host that names no mode of elicitation has forms."""
    modes = capabilities.elicitation if capabilities else None
    return modes is not None and (modes.form is not None or modes.url is None)


def _waiting(open_wait: Wait) -> str:
    asked = "" if open_wait.question is None else f" {question_of(open_wait):.500}"
    return f"Waiting for `{open_wait.name}`.{asked} To answer: {answering_command(open_wait)}"
