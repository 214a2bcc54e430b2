"""What a handler knows of its task, and can do from within it."""

from __future__ import annotations

import itertools
from builtins import type as Type
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Mapping,
)
from datetime import datetime
from typing import Any, Generic, Protocol, Unpack, cast, overload

from typing_extensions import TypeVar

from reach_mq.agents.budget import Budget, Spender, Spent
from reach_mq.agents.results import with_files_sent
from reach_mq.agents.step_values import work_of
from reach_mq.agents.steps import Steps
from reach_mq.client import asking
from reach_mq.client.client import Client
from reach_mq.client.mapping import check_map, key_of, windowed
from reach_mq.client.options import CallOptions, MapOptions, SubmitOptions
from reach_mq.client.remote import Call, check_is_call, result_of, unpacked
from reach_mq.client.sync import SyncTask
from reach_mq.client.task import Task
from reach_mq.client.tools import Listing, Tool, check_tool_patterns, facts_of, listings
from reach_mq.directory.views import Capability
from reach_mq.files.file import UNSENT
from reach_mq.protocol.errors import ConfigError, did_you_mean
from reach_mq.protocol.log import Logger, get_logger
from reach_mq.protocol.messages import Reply, Request
from reach_mq.protocol.names import check_step_name, digest

_log = get_logger("reach_mq.handler")
R = TypeVar("R")
State = TypeVar("State", default=Any, covariant=True)


class Calls(Protocol):
    async def call(self, capability: str, params: Any, **options: Any) -> Reply: ...
    async def submit(self, capability: str, params: Any, **options: Any) -> Task: ...
    async def discover(self, prefix: str) -> list[Capability]: ...

    async def within_reach(self) -> list[Capability]:
        """The live capabilities that this task may call."""


class Scope(Protocol):
    """The attempt behind a context."""

    request: Request
    state: Any
    cleaning_up: bool  # whether only what the hooks do after their `yield` is left

    @property
    def steps(self) -> Steps | None:
        """None unless the handler is durable."""

    @property
    def cancelled(self) -> bool:
        """Whether the run has been told to stop, for whatever reason."""

    @property
    def suspending(self) -> bool: ...
    @property
    def children(self) -> Calls: ...
    @property
    def spender(self) -> Spender: ...
    def progress(self, fraction: float | None, message: str | None) -> None: ...
    def emit(self, chunk: Any) -> None: ...
    async def let_updates_leave(self) -> None: ...


class Facts(Generic[State]):
    """What both kinds of context know."""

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
    def scheduled_at(self) -> datetime | None:
        """The tick, in UTC, if a schedule has made this task."""
        return self._scope.request.scheduled_at

    @property
    def cancelled(self) -> bool:
        """True after a timeout, a cancel or a shutdown. A `def` handler should then return soon."""
        return self._scope.cancelled and not self._scope.suspending

    @property
    def suspending(self) -> bool:
        """True while a durable handler is being stopped only because it waits. It will run again."""
        return self._scope.suspending

    @property
    def state(self) -> State:
        """What the agent's `lifespan` yielded."""
        return cast(State, self._scope.state)

    @property
    def log(self) -> Logger:
        """A structlog logger whose lines name this task."""
        return _log

    def key(self, name: str) -> str:
        """An idempotency key for the provider of one step. It is the same on every run and in a replay."""
        self._steps("key")
        return digest("step", self.capability, self.idempotency_key, check_step_name(name, "a step"))

    def _steps(self, method: str) -> Steps:
        if not (steps := self._scope.steps):
            raise ConfigError(
                f"`ctx.{method}` needs a durable handler. Set `durable=True` on `{self.capability}`."
            )
        return steps


class Context(Facts[State]):
    """For `async def` handlers."""

    async def progress(self, fraction: float | None = None, message: str | None = None) -> None:
        self._scope.progress(fraction, message)
        await self._scope.let_updates_leave()

    async def emit(self, chunk: Any) -> None:
        """Stream a chunk to the caller. Unless the handler is durable, only `Retry` now retries this attempt."""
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
        new_path: bool = False,
        **options: Unpack[SubmitOptions],
    ) -> Task:
        """As `Client.submit`. The child outlives this task, and a cancel of it.

        With `new_path` its depth counts from here, for work that hands on to itself without end.
        """
        _check_options(Client.submit, options)
        if options.get("transaction") is None:
            options.pop("transaction", None)
        capability, params = unpacked(capability, params)
        return await self._scope.children.submit(capability, params, step=step, new_path=new_path, **options)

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

    def map(
        self,
        capability: str,
        items: Iterable[Any] | AsyncIterable[Any],
        *,
        window: int = 128,
        key: Callable[[Any], str] | None = None,
        ordered: bool = True,
        step: str | None = None,
        **options: Unpack[MapOptions],
    ) -> AsyncIterator[Reply]:
        """As `Client.map`. With a `step`, each call gets it with its index."""
        return windowed(self._caller(capability, window, key, step, options), items, window, ordered)

    def _caller(
        self,
        capability: str,
        window: int,
        key: Callable[[Any], str] | None,
        step: str | None,
        options: MapOptions,
    ) -> Callable[[Any], Coroutine[Any, Any, Reply]]:
        check_map(window, options)
        indexes = itertools.count()

        def call(item: Any) -> Coroutine[Any, Any, Reply]:
            name = step and f"{step}[{next(indexes)}]"
            return self.call(capability, item, step=name, idempotency_key=key_of(item, key), **options)

        return call

    async def discover(self, prefix: str = "") -> list[Capability]:
        """As `Client.discover`."""
        return await self._scope.children.discover(prefix)

    async def tools(self, *patterns: str) -> list[Tool]:
        """As `Client.tools`, within the agent's `calls`. A durable handler gets the same on every run."""
        check_tool_patterns(patterns)

        async def look() -> list[Listing]:
            return listings(await self._scope.children.within_reach(), patterns)

        if steps := self._scope.steps:
            # A recorded answer of the model names tools, and one of them may have no worker just now.
            found = await self.step(steps.numbered(f"reach.tools.{digest(*patterns)}"), look)
        else:
            found = await look()
        return [Tool(**facts_of(each), _call=self.call) for each in found]

    def spend(self, budget: Budget, /, **estimate: float) -> Spent:
        """For `async with`, which waits until the estimate fits. `requests` is 1 unless it is given."""
        return Spent(self._scope.spender, budget, estimate)

    # The rest is for durable handlers.

    @overload
    async def step(
        self, name: str, function: Callable[..., Any], /, *args: Any, type: Type[R], repeatable: bool = True
    ) -> R: ...
    @overload
    async def step(
        self, name: str, function: Callable[..., Awaitable[R]], /, *args: Any, repeatable: bool = True
    ) -> R: ...
    @overload
    async def step(
        self, name: str, function: Callable[..., R], /, *args: Any, repeatable: bool = True
    ) -> R: ...
    @overload
    async def step(
        self, name: str, function: Callable[..., Any], /, *args: Any, type: Any, repeatable: bool = True
    ) -> Any: ...
    async def step(
        self,
        name: str,
        function: Callable[..., Any],
        /,
        *args: Any,
        type: Any = None,
        repeatable: bool = True,
    ) -> Any:
        """Run the function and record its value, or give the value that an earlier run has recorded.

        A `Fail` passes as it is, and any other exception comes as a `StepError`.
        """
        work = work_of(name, function, args)
        return await self._steps("step").step(name, work, type, repeatable)

    async def sleep(self, name: str, seconds: float) -> None:
        """Until a time that is fixed on the first run."""
        await self._steps("sleep").sleep(name, seconds)

    @overload
    async def wait(
        self, name: str, *, type: Type[R], timeout: float | None = None, question: Any = None
    ) -> R: ...
    @overload
    async def wait(
        self, name: str, *, type: Any = None, timeout: float | None = None, question: Any = None
    ) -> Any: ...
    async def wait(
        self, name: str, *, type: Any = None, timeout: float | None = None, question: Any = None
    ) -> Any:
        """The data of the signal with this name. `type` may also be a JSON Schema. Raises `WaitTimeout`."""
        return await self._steps("wait").wait(name, type, timeout, question)

    async def join(self, tasks: Iterable[Task]) -> list[Reply]:
        """The replies of submitted children, in order. From here on a cancel of this task reaches them."""
        return await self._steps("join").journal.join(ids_of(tasks))

    async def stream(
        self, capability: str | Call[Any], params: Any = None, *, step: str, **options: Unpack[CallOptions]
    ) -> AsyncIterator[Any]:
        """A child's chunks. Every run gets them all, from the same child. Raises `TaskError` if that fails."""
        journal = self._steps("stream").journal
        _check_options(Client.call, options, "stream")
        capability, params = unpacked(capability, params)
        stream = await journal.open_stream(capability, params, {"step": step, **options})
        while (chunks := await journal.read_stream(stream)) is not None:
            for chunk in chunks:
                yield chunk

    async def on_failure(self, name: str, capability: str | Call[Any], params: Any = None) -> None:
        """Register an undo: a task that is called if this one ends in anything but success."""
        journal = self._steps("on_failure").journal
        capability, params = unpacked(capability, params)
        if callable(capability):
            raise ConfigError(
                "An undo is a task, so that it outlives this one. Give a capability's name and params."
            )
        await journal.on_failure(check_step_name(name, "an undo"), capability, params)


def request_of(context: Context) -> Request:
    """For the rest of the package. A handler of a user's sees only the fields that the context offers."""
    return context._scope.request


def ids_of(tasks: Iterable[Task | SyncTask]) -> list[str]:
    try:
        return [task.id for task in tasks]
    except (TypeError, AttributeError):
        raise ConfigError("`ctx.join` takes a list of the tasks that `ctx.submit` has given.") from None


def _check_options(method: Callable[..., Any], options: Mapping[str, Any], name: str = "") -> None:
    """A misspelt `idempotency_key` must not pass for none."""
    known = ["step", *(method.__kwdefaults__ or ())]
    if unknown := options.keys() - known:
        hint = did_you_mean(min(unknown), known) or f" It takes: {', '.join(known)}."
        raise ConfigError(f"`ctx.{name or method.__name__}` has no option `{min(unknown)}`.{hint}")
