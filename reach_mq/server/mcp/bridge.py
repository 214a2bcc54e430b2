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
from pydantic import ValidationError

from reach_mq.background import Background
from reach_mq.client.backend import Backend, Tracker
from reach_mq.client.client import DEFAULT_TIMEOUT
from reach_mq.client.requests import build_request
from reach_mq.protocol.errors import ReachError, did_you_mean
from reach_mq.server import roles
from reach_mq.server.exposure import Exposure
from reach_mq.server.mcp.call import Call, CallState, Outcome, has_forms, visitor_of
from reach_mq.server.mcp.tools import Catalogue, Tool
from reach_mq.server.visitor import Visitor

WATCH_INTERVAL = 1.0
SESSION_HEADER = "mcp-session-id"
# The usual advice is to use the same idempotency key, which a call of a tool cannot do.
UNCONFIRMED = "The task {} may or may not run. Find out before calling again, or it may run twice."


class Bridge:
    def __init__(
        self, backend: Backend, exposure: Exposure, limit: int, timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        self._backend, self._exposure, self._limit, self._timeout = backend, exposure, limit, timeout
        self._known = Catalogue({}, exposure.underscores)
        self._changes = InMemorySubscriptionBus()
        self._tell_older_host: Callable[[], Awaitable[None]] | None = None
        #: What cancels each call that is under way, by token, HTTP session and request id.
        self.cancels: dict[Hashable, Callable[[], Awaitable[None]]] = {}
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

    async def _look(self) -> Catalogue:
        """What is exposed and live. Instances come and go without changing a tool, so they are left out."""
        live = await self._backend.discover("")
        exposed = {
            each.name: each.model_copy(update={"instances": []})
            for each in live
            if self._exposure.has(each.name)
        }
        return Catalogue(exposed, self._exposure.underscores)

    async def _look_for_changes(self) -> None:
        if (found := await self._look()) != self._known:
            self._known = found
            await self._changes.publish(ToolsListChanged())
            if self._tell_older_host:
                await self._tell_older_host()

    async def _list_tools(self, ctx: ServerRequestContext[Any], _: object) -> types.ListToolsResult:
        if ctx.request is None and ctx.protocol_version not in MODERN_PROTOCOL_VERSIONS:
            self._tell_older_host = ctx.session.send_tool_list_changed  # on stdio, it does not subscribe
        found = await self._look()
        if not self._known.capabilities:
            self._known = found
        return types.ListToolsResult(tools=[found.tool(each).listing for each in _listed(ctx, found)])

    async def _call_tool(
        self, ctx: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> Outcome:
        try:
            if params.request_state:
                return await self._resume(ctx, params)
            name = params.name
            if tool := _find(ctx, name, self._known) or _find(ctx, name, await self._look()):
                return await self._start(ctx, tool, params.arguments)
        except ReachError as error:
            message = UNCONFIRMED.format(error.task_id) if error.code == "unconfirmed" else error.message
            text = types.TextContent(text=f"{error.code}: {message}")
            return types.CallToolResult(content=[text], is_error=True)
        hint = did_you_mean(params.name, _listed(ctx, self._known).values())
        raise MCPError(types.INVALID_PARAMS, f"No tool `{params.name:.120}`.{hint}")

    async def _start(self, ctx: ServerRequestContext[Any], tool: Tool, arguments: Any) -> Outcome:
        capability, params = tool.about.capability, tool.about.params(arguments)
        request = build_request(capability, params, limit=self._limit, timeout=self._timeout)
        # After a question, the host may come back to another gateway, which has only the store.
        request.updates = (
            has_forms(ctx.session.client_capabilities) and ctx.protocol_version in MODERN_PROTOCOL_VERSIONS
        )
        if visitor := visitor_of(ctx):
            await visitor.admit(request)
        with anyio.CancelScope(shield=True):  # or a cancel could leave a task that nobody knows of
            tracker = await self._backend.submit(request, reply=True, require_agent=False)
        async with self._under_way(ctx, request.task_id, tracker):
            if visitor:
                await visitor.note_submission(request.task_id)
            state = CallState(task_id=request.task_id, wrapped=tool.wrapped)
            return await Call(ctx, self._backend, tracker, state, self._limit).follow()

    async def _resume(self, ctx: ServerRequestContext[Any], params: types.CallToolRequestParams) -> Outcome:
        """The host is back with its user's answers. All that it needs is in the store, so any gateway will do."""
        try:
            state = CallState.model_validate_json(params.request_state or "")
        except ValidationError:
            raise MCPError(types.INVALID_PARAMS, "Send `requestState` back as it was given.") from None
        # The state needs no seal, since the token's rights are checked again.
        if visitor := visitor_of(ctx):
            state.task_id = (await visitor.exposed_task(state.task_id, self._exposure)).task_id
        tracker = self._backend.track(state.task_id)
        async with self._under_way(ctx, state.task_id, tracker):
            call = Call(ctx, self._backend, tracker, state, self._limit)
            await call.take_answers(params.input_responses or {})
            return await call.follow()

    @asynccontextmanager
    async def _under_way(
        self, ctx: ServerRequestContext[Any], task_id: str, tracker: Tracker
    ) -> AsyncIterator[None]:
        """Cancelling the call cancels its task."""
        session = ctx.request.headers.get(SESSION_HEADER) if ctx.request else None
        visitor = visitor_of(ctx)

        async def cancel() -> None:
            if visitor:
                await visitor.cancel(task_id, tracker)  # this puts its name on the timeline
            else:
                await tracker.cancel()

        self.cancels[key := call_key(visitor, session or task_id, ctx.request_id)] = cancel
        try:
            yield
        except asyncio.CancelledError:
            with anyio.move_on_after(3, shield=True), suppress(ReachError, TimeoutError):
                await cancel()
            raise
        finally:
            self.cancels.pop(key, None)


def call_key(visitor: Visitor | None, session: str, request_id: object) -> Hashable:
    return visitor and visitor.token and visitor.token.name, session, request_id


def _listed(ctx: ServerRequestContext[Any], found: Catalogue) -> dict[str, str]:
    return {capability: name for capability, name in found.listed.items() if _sees(ctx, capability)}


def _find(ctx: ServerRequestContext[Any], name: str, found: Catalogue) -> Tool | None:
    # Only a tool's name is taken: a pattern or an alias could lead to what is not exposed.
    capability = found.known.get(name)
    return found.tool(capability) if capability and _sees(ctx, capability) else None


def _sees(ctx: ServerRequestContext[Any], capability: str) -> bool:
    return not (visitor := visitor_of(ctx)) or visitor.sees(capability)


async def _authorise(ctx: ServerRequestContext[Any], call_next: CallNext) -> HandlerResult:
    # Hosts try methods to learn what a server has, and expect this code for those that it has not.
    if (visitor := visitor_of(ctx)) and not roles.may(visitor, f"MCP {ctx.method}"):
        raise MCPError(types.METHOD_NOT_FOUND, "Your token may not use this method.")
    return await call_next(ctx)
