"""The MCP server. A call of a tool is a task, and the worker validates its arguments."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version
from typing import Any

import anyio
from mcp import MCPError, types
from mcp.server import NotificationOptions, Server, ServerRequestContext
from mcp.server.context import CallNext, HandlerResult
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic_core import to_json

from reach_mq.admin.journals import answering_command
from reach_mq.background import Background
from reach_mq.client.backend import Backend, Tracker
from reach_mq.client.client import DEFAULT_TIMEOUT
from reach_mq.client.requests import build_request
from reach_mq.client.streaming import take_updates
from reach_mq.protocol.aliases import reader_for
from reach_mq.protocol.errors import ReachError, did_you_mean
from reach_mq.protocol.messages import Wait
from reach_mq.server import roles
from reach_mq.server.mcp.tools import Chunks, Exposure, Tool
from reach_mq.server.visitor import SCOPE_KEY, Visitor

WATCH_INTERVAL = 1.0
SESSION_HEADER = "mcp-session-id"
# The usual advice is to use the same idempotency key, which a call of a tool cannot do.
UNCONFIRMED = "The task {} may or may not run. Find out before calling again, or it may run twice."


class Bridge:
    def __init__(
        self, backend: Backend, exposure: Exposure, limit: int, timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        self._backend, self._exposure, self._limit, self._timeout = backend, exposure, limit, timeout
        self._known: dict[str, Tool] = {}
        self._changes = InMemorySubscriptionBus()
        self._tell_older_host: Callable[[], Awaitable[None]] | None = None
        #: The calls under way, by token, HTTP session and request id.
        self.calls: dict[Hashable, Tracker] = {}
        self.listeners = ListenHandler(self._changes)
        self.server: Server[Any] = Server(
            "reach-mq",
            version=version("reach-mq"),
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
            on_subscriptions_listen=self.listeners,
        )
        self.server.middleware.append(_authorise)

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """Tell hosts when the tools change."""
        background = Background()
        background.every(WATCH_INTERVAL, self._look_for_changes)
        try:
            yield
        finally:
            await background.close()

    async def serve_stdio(self) -> None:
        options = self.server.create_initialization_options(NotificationOptions(tools_changed=True))
        async with self.watching(), stdio_server() as (read, write):
            await self.server.run(read, write, options)

    async def _tools(self) -> dict[str, Tool]:
        return self._exposure.tools(await self._backend.discover(""))

    async def _look_for_changes(self) -> None:
        if (tools := await self._tools()) != self._known:
            self._known = tools
            await self._changes.publish(ToolsListChanged())
            if self._tell_older_host:
                await self._tell_older_host()

    async def _list_tools(self, ctx: ServerRequestContext[Any], _: object) -> types.ListToolsResult:
        if ctx.request is None and ctx.protocol_version not in MODERN_PROTOCOL_VERSIONS:
            self._tell_older_host = ctx.session.send_tool_list_changed  # on stdio, it does not subscribe
        tools = await self._tools()
        self._known = self._known or tools
        return types.ListToolsResult(tools=[tool.listing for tool in _for_visitor(ctx, tools).values()])

    async def _call_tool(
        self, ctx: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        # Only a listed name is taken: a pattern or an alias could lead to what is not exposed.
        known = _for_visitor(ctx, self._known)
        if not (tool := known.get(params.name) or _for_visitor(ctx, await self._tools()).get(params.name)):
            hint = did_you_mean(params.name, known)
            raise MCPError(types.INVALID_PARAMS, f"No tool `{params.name:.120}`.{hint}")
        try:
            return await self._run(ctx, tool, params.arguments)
        except ReachError as error:
            message = UNCONFIRMED.format(error.task_id) if error.code == "unconfirmed" else error.message
            text = types.TextContent(text=f"{error.code}: {message}")
            return types.CallToolResult(content=[text], is_error=True)

    async def _run(self, ctx: ServerRequestContext[Any], tool: Tool, arguments: Any) -> types.CallToolResult:
        request = build_request(tool.capability, arguments, limit=self._limit, timeout=self._timeout)
        if visitor := _visitor(ctx):
            await visitor.admit(request)
        session = ctx.request.headers.get(SESSION_HEADER) if ctx.request else None
        key = call_key(visitor, session or request.task_id, ctx.request_id)
        with anyio.CancelScope(shield=True):  # or a cancel could leave a task that nobody knows of
            tracker = self.calls[key] = await self._backend.submit(request, reply=True, require_agent=False)
        try:
            if visitor and visitor.role == "operator":
                await visitor.note("submitted", [request.task_id])
            chunks = await _relay_progress(tracker, ctx, self._limit)
            reply = await tracker.result()
            if visitor:
                await visitor.grant_files([reply, chunks.kept])
            return tool.result(reply, chunks)
        except asyncio.CancelledError:
            with anyio.move_on_after(3, shield=True), suppress(ReachError, TimeoutError):
                await tracker.cancel()
            raise
        finally:
            self.calls.pop(key, None)


def call_key(visitor: Visitor | None, session: str, request_id: object) -> Hashable:
    return visitor and visitor.token and visitor.token.name, session, request_id


def _visitor(ctx: ServerRequestContext[Any]) -> Visitor | None:
    """None on stdio, where the process itself has the broker's URL or a token."""
    return ctx.request.scope[SCOPE_KEY] if ctx.request else None


def _for_visitor(ctx: ServerRequestContext[Any], tools: dict[str, Tool]) -> dict[str, Tool]:
    visitor = _visitor(ctx)
    return {name: tool for name, tool in tools.items() if not visitor or visitor.sees(tool.capability)}


async def _authorise(ctx: ServerRequestContext[Any], call_next: CallNext) -> HandlerResult:
    # Hosts try methods to learn what a server has, and expect this code for those that it has not.
    if (visitor := _visitor(ctx)) and not roles.may(visitor, f"MCP {ctx.method}"):
        raise MCPError(types.METHOD_NOT_FOUND, "Your token may not use this method.")
    return await call_next(ctx)


async def _relay_progress(tracker: Tracker, ctx: ServerRequestContext[Any], limit: int) -> Chunks:
    """Until the task ends. Gives the chunks of its last attempt."""
    chunks = Chunks(limit)
    done, total, attempt = -1e-6, None, 0
    async for update in take_updates(tracker):
        if update.attempt != attempt and not update.durable:
            chunks, attempt = Chunks(limit), update.attempt
        if update.kind == "chunk":
            chunks.add(update.data)
        elif update.kind == "rewind":
            chunks.rewind(update.data)
        if update.kind == "wait":
            fraction, message = None, _waiting(reader_for(Wait).validate_python(update.data))
        elif update.kind == "progress":
            fraction, message = update.data.get("fraction"), update.data.get("message")
        else:
            continue
        # MCP wants each figure above the last, also for a bare message and after a retry.
        done, total = max(fraction or 0, done + 1e-6), total if fraction is None else 1
        await ctx.session.report_progress(done, total, message)
    return chunks


def _waiting(wait: Wait) -> str:
    """No tool answers a wait, or a model could approve its own call. So this is for the host's user."""
    question = wait.question if isinstance(wait.question, str) else to_json(wait.question).decode()
    asked = "" if wait.question is None else f" {question:.500}"
    return f"Waiting for `{wait.name}`.{asked} To answer: {answering_command(wait)}"
