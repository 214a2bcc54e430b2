"""A context for calling a handler as a plain function."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import AsyncIterator, Coroutine, Generator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self, TypeVar

from reach_mq.agents.context import Context
from reach_mq.agents.handler import Handler
from reach_mq.agents.policy import Policy
from reach_mq.agents.reports import ungrouped
from reach_mq.agents.results import Chunks
from reach_mq.agents.steps import Steps
from reach_mq.agents.sync_context import SyncContext
from reach_mq.client.requests import build_request
from reach_mq.client.sync import Bridge
from reach_mq.client.task import Task
from reach_mq.directory.views import Capability
from reach_mq.execution.children import refuse_changed_meta
from reach_mq.execution.decide import Outcome, decide
from reach_mq.files.storage import Storage
from reach_mq.protocol.errors import ConfigError, ReachError
from reach_mq.protocol.files import current_storage
from reach_mq.protocol.messages import (
    Reply,
    Request,
    Status,
    TaskError,
    Update,
    Wait,
    error_reply,
    new_task_id,
    new_trace_id,
    with_storage,
)
from reach_mq.settings import Settings
from reach_mq.store.records import End, Record
from reach_mq.testing.clients import folder_for_files
from reach_mq.testing.fabric import as_function
from reach_mq.testing.journal import FakeJournal
from reach_mq.testing.spender import FakeSpender

T = TypeVar("T")


@dataclass
class _FakeScope:
    request: Request
    state: Any
    cancelled: bool
    stubs: Mapping[str, Any]
    chunks: list[Any] = field(default_factory=list)
    reports: list[tuple[float | None, str | None]] = field(default_factory=list)
    calls: list[tuple[str, Any]] = field(default_factory=list)
    signals: Mapping[str, Any] = field(default_factory=dict)
    suspending: bool = False
    cleaning_up: bool = False
    spender: FakeSpender = field(default_factory=FakeSpender)

    def __post_init__(self) -> None:
        self.journal = FakeJournal(self.signals, self.call)
        self.steps = Steps(self.journal, Policy(), Settings.load().max_message_bytes, asyncio.to_thread)

    @property
    def children(self) -> Self:
        return self

    def progress(self, fraction: float | None, message: str | None) -> None:
        self.reports.append((fraction, message))

    def emit(self, chunk: Any) -> None:
        self.chunks.append(chunk)

    async def let_updates_leave(self) -> None:
        """Nothing is on its way."""

    async def call(self, capability: str, params: Any, **options: Any) -> Reply:
        self.calls.append((capability, params))
        if capability not in self.stubs:
            raise ConfigError(f"The handler called `{capability}`. Give it: `fake_context(stubs={{...}})`.")
        limit = Settings.load().max_message_bytes
        try:
            added = options.get("meta") or {}
            meta = {**added, **(self.request.meta or {})}
            child = build_request(capability, params, limit=limit, trace_id=self.request.trace_id, meta=meta)
            refuse_changed_meta(child, added)
        except TaskError as error:
            return error.reply
        handler = Handler(capability, as_function(self.stubs[capability]), Policy())
        storage = Storage(Settings.load(url="memory://fake", files_url=folder_for_files()))
        token = current_storage.set(storage)
        try:
            reply = await _run_once(handler, _FakeScope(child, None, False, self.stubs), limit)
        finally:
            current_storage.reset(token)
        return with_storage(reply, storage)

    async def submit(self, capability: str, params: Any, **options: Any) -> Task:
        reply = await self.call(capability, params, **options)
        self.journal.submitted[reply.task_id] = reply
        return Task(reply.task_id, _Ended(reply))

    async def discover(self, prefix: str) -> list[Capability]:
        raise ConfigError("`ctx.ask` and `ctx.discover` need a directory. Test this handler in a `Fabric`.")

    async def within_reach(self) -> list[Capability]:
        raise ConfigError("`ctx.tools` needs a directory. Test this handler in a `Fabric`.")


async def _run_once(handler: Handler, scope: _FakeScope, limit: int) -> Reply:
    """The reply that a worker would give, without its retries."""
    try:
        arguments = handler.bind(scope.request.params)
    except ReachError as error:
        return error_reply(scope.request, Status.REJECTED, error.code, error.message)
    try:
        result = await handler.invoke(arguments, scope, asyncio.to_thread, limit)
        outcome = Outcome("returned", result, streamed=isinstance(result, Chunks))
    except Exception as error:
        outcome = Outcome("raised", error=ungrouped(error, handler.policy))
    decision = decide(outcome, handler.policy, Record.of(scope.request, now=0), now=0, jitter=0)
    assert isinstance(decision, End)
    return decision.reply


@dataclass
class _Ended:
    reply: Reply

    async def status(self) -> Status:
        return self.reply.status

    cancel = status

    async def result(self) -> Reply:
        return self.reply

    async def updates(self, after: int) -> AsyncIterator[Update]:
        for update in list[Update]():
            yield update

    async def signal(self, name: str, data: Any) -> None:
        raise ReachError("task_ended", "A stub ends at once, so it takes no signal. Use a `Fabric`.")

    async def waits(self) -> list[Wait]:
        return []


class _Recording:
    """What the handler did: its `chunks`, its progress `reports`, and its child `calls`.

    A durable one's `steps`, `sleeps`, `waits` and `undos` are there too, and the `usage` and `pauses` of budgets.
    """

    def _show(self, scope: _FakeScope) -> None:
        self.chunks, self.reports, self.calls = scope.chunks, scope.reports, scope.calls
        self.usage, self.pauses = scope.spender.usage, scope.spender.pauses
        journal = scope.journal
        self.steps, self.sleeps = journal.steps, journal.sleeps
        self.waits, self.undos = journal.waits, journal.undos


class FakeContext(Context, _Recording):
    pass


class FakeSyncContext(SyncContext, _Recording):
    pass


class _Inline(Bridge):
    def __init__(self) -> None:
        """No loop of its own: each call gets one."""

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        with ThreadPoolExecutor(1) as thread:  # the test may have a running loop
            return thread.submit(contextvars.copy_context().run, asyncio.run, work).result()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        future: Future[T] = Future()
        future.set_result(self.run(work))
        return future

    def iterate(self, source: AsyncIterator[T]) -> Generator[T]:
        async def all_of_it() -> list[T]:
            return [item async for item in source]

        yield from self.run(all_of_it())


def fake_context(
    *,
    sync: bool = False,
    state: Any = None,
    attempt: int = 1,
    idempotency_key: str | None = None,
    deadline: datetime | None = None,
    cancelled: bool = False,
    stubs: Mapping[str, Any] | None = None,
    meta: Mapping[str, str] | None = None,
    capability: str = "",
    signals: Mapping[str, Any] | None = None,
    scheduled_at: datetime | None = None,
) -> Any:
    """A context for calling a handler as a plain function: a `FakeContext`, or with `sync` a `FakeSyncContext`.

    `stubs` answers its child calls, as `Fabric.stub` does. `signals` answers its waits; any other times out.
    """
    request = Request(
        task_id=new_task_id(),
        trace_id=new_trace_id(),
        attempt=attempt,
        idempotency_key=idempotency_key,
        deadline=deadline,
        meta=dict(meta or {}),
        capability=capability,
        scheduled_at=scheduled_at,
    )
    scope = _FakeScope(request, state, cancelled, stubs or {}, signals=signals or {})
    context = FakeSyncContext(Context(scope), _Inline()) if sync else FakeContext(scope)
    context._show(scope)
    return context
