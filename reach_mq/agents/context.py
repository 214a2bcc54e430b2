"""What a handler knows of its task, and can do from within it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, Generic, Protocol, Unpack, cast

from typing_extensions import TypeVar

from reach_mq.agents.results import with_files_sent
from reach_mq.client import asking
from reach_mq.client.client import Client
from reach_mq.client.options import CallOptions, SubmitOptions
from reach_mq.client.remote import Call, check_is_call, result_of, unpacked
from reach_mq.client.sync import Bridge, SyncTask
from reach_mq.client.task import Task
from reach_mq.directory.views import Capability
from reach_mq.files.file import UNSENT
from reach_mq.protocol.errors import ConfigError, did_you_mean
from reach_mq.protocol.log import Logger, get_logger
from reach_mq.protocol.messages import Reply, Request

_log = get_logger("reach_mq.handler")
R = TypeVar("R")
State = TypeVar("State", default=Any, covariant=True)


class Calls(Protocol):
    async def call(self, capability: str, params: Any, **options: Any) -> Reply: ...
    async def submit(self, capability: str, params: Any, **options: Any) -> Task: ...
    async def discover(self, prefix: str) -> list[Capability]: ...


class Scope(Protocol):
    """The attempt behind a context."""

    request: Request
    state: Any

    @property
    def cancelled(self) -> bool: ...
    @property
    def children(self) -> Calls: ...
    def progress(self, fraction: float | None, message: str | None) -> None: ...
    def emit(self, chunk: Any) -> None: ...
    async def let_updates_leave(self) -> None: ...


class _Facts(Generic[State]):
    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    @property
    def capability(self) -> str:
        """The handler's own name, even if the caller used an alias."""
        return self._scope.request.capability

    @property
    def meta(self) -> dict[str, str]:
        """What the caller, and the callers above it, have sent as `meta`. It is a copy."""
        return dict(self._scope.request.meta or ())

    @property
    def task_id(self) -> str:
        return self._scope.request.task_id

    @property
    def trace_id(self) -> str:
        return self._scope.request.trace_id

    @property
    def idempotency_key(self) -> str:
        """The same on every attempt, so it is safe to give to a payment provider."""
        return self._scope.request.key

    @property
    def attempt(self) -> int:
        """From 1."""
        return self._scope.request.attempt

    @property
    def deadline(self) -> datetime | None:
        """When the caller stops waiting, if it ever does."""
        return self._scope.request.deadline

    @property
    def cancelled(self) -> bool:
        """True after a timeout, a cancel or a shutdown. A `def` handler should then return soon."""
        return self._scope.cancelled

    @property
    def state(self) -> State:
        """What the agent's `lifespan` yielded."""
        return cast(State, self._scope.state)

    @property
    def log(self) -> Logger:
        """A structlog logger whose lines name this task."""
        return _log


class Context(_Facts[State]):
    """For `async def` handlers."""

    async def progress(self, fraction: float | None = None, message: str | None = None) -> None:
        self._scope.progress(fraction, message)
        await self._scope.let_updates_leave()

    async def emit(self, chunk: Any) -> None:
        """Stream a chunk to the caller. From now on only `Retry` retries this attempt."""
        self._scope.emit(await with_files_sent(chunk) if UNSENT else chunk)
        await self._scope.let_updates_leave()

    async def call(
        self,
        capability: str | Call[Any],
        params: Any = None,
        *,
        step: str | None = None,
        **options: Unpack[CallOptions],
    ) -> Reply:
        """As `Client.call`. If this handler runs again, a child that has succeeded does not."""
        _check_options(Client.call, options)
        if isinstance(capability, Call):
            capability, params = unpacked(capability, params)
        return await self._scope.children.call(capability, params, step=step, **options)

    async def run(self, call: Call[R], *, step: str | None = None, **options: Unpack[CallOptions]) -> R:
        """As `Client.run`. Its `TaskError`, if uncaught, fails this task with the child's code."""
        check_is_call(call)
        return result_of(call, await self.call(call, step=step, **options))

    async def submit(
        self,
        capability: str | Call[Any],
        params: Any = None,
        *,
        step: str | None = None,
        **options: Unpack[SubmitOptions],
    ) -> Task:
        """As `Client.submit`. The child outlives this task, and a cancel of it."""
        _check_options(Client.submit, options)
        if isinstance(capability, Call):
            capability, params = unpacked(capability, params)
        return await self._scope.children.submit(capability, params, step=step, **options)

    async def ask(
        self,
        text: str,
        params: Mapping[str, Any] | None = None,
        *,
        split: bool = False,
        step: str | None = None,
        **options: Unpack[CallOptions],
    ) -> list[Reply]:
        """As `Client.ask`, within the agent's `calls`."""
        discover = self._scope.children.discover
        return await asking.ask(self.call, discover, text, params, split, {"step": step, **options})


class SyncContext(_Facts[State]):
    """For `def` handlers, which run in a thread."""

    def __init__(self, context: Context, bridge: Bridge) -> None:
        super().__init__(context._scope)
        self._context, self._bridge = context, bridge

    def progress(self, fraction: float | None = None, message: str | None = None) -> None:
        self._bridge.run(self._context.progress(fraction, message))

    def emit(self, chunk: Any) -> None:
        self._bridge.run(self._context.emit(chunk))

    def call(
        self,
        capability: str | Call[Any],
        params: Any = None,
        *,
        step: str | None = None,
        **options: Unpack[CallOptions],
    ) -> Reply:
        return self._bridge.run(self._context.call(capability, params, step=step, **options))

    def run(self, call: Call[R], *, step: str | None = None, **options: Unpack[CallOptions]) -> R:
        check_is_call(call)
        return result_of(call, self.call(call, step=step, **options))

    def submit(
        self,
        capability: str | Call[Any],
        params: Any = None,
        *,
        step: str | None = None,
        **options: Unpack[SubmitOptions],
    ) -> SyncTask:
        return SyncTask(
            self._bridge.run(self._context.submit(capability, params, step=step, **options)), self._bridge
        )

    def ask(
        self,
        text: str,
        params: Mapping[str, Any] | None = None,
        *,
        split: bool = False,
        step: str | None = None,
        **options: Unpack[CallOptions],
    ) -> list[Reply]:
        return self._bridge.run(self._context.ask(text, params, split=split, step=step, **options))


def request_of(context: Context) -> Request:
    """For the rest of the package. A handler of a user's sees only the fields that the context offers."""
    return context._scope.request


def _check_options(method: Callable[..., Any], options: Mapping[str, Any]) -> None:
    """A misspelt `idempotency_key` must not pass for none."""
    known = ["step", *(method.__kwdefaults__ or ())]
    if unknown := options.keys() - known:
        hint = did_you_mean(min(unknown), known) or f" It takes: {', '.join(known)}."
        raise ConfigError(f"`ctx.{method.__name__}` has no option `{min(unknown)}`.{hint}")
