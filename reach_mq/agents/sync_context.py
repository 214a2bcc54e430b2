"""The context of a `def` handler. Its methods are those of `Context`, and block."""

from __future__ import annotations

from builtins import type as Type
from collections.abc import (
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
)
from functools import partial
from typing import Any, Unpack, overload

from reach_mq.agents.budget import Budget, SyncSpent
from reach_mq.agents.context import Context, Facts, R, State, ids_of
from reach_mq.agents.step_values import work_of
from reach_mq.client.options import CallOptions, MapOptions, SubmitOptions
from reach_mq.client.remote import Call, check_is_call, result_of
from reach_mq.client.sync import Bridge, SyncTask, in_window
from reach_mq.client.tools import SyncTool, facts_of
from reach_mq.client.transactions import submit_from_thread
from reach_mq.directory.views import Capability
from reach_mq.protocol.messages import Reply


class SyncContext(Facts[State]):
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
        new_path: bool = False,
        **options: Unpack[SubmitOptions],
    ) -> SyncTask:
        submit = partial(self._context.submit, capability, params, step=step, new_path=new_path)
        return SyncTask(submit_from_thread(self._bridge.run, submit, options), self._bridge)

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

    def map(
        self,
        capability: str,
        items: Iterable[Any],
        *,
        window: int = 128,
        key: Callable[[Any], str] | None = None,
        ordered: bool = True,
        step: str | None = None,
        **options: Unpack[MapOptions],
    ) -> Iterator[Reply]:
        calls = map(self._context._caller(capability, window, key, step, options), items)
        return in_window(map(self._bridge.start, calls), window, ordered)

    def discover(self, prefix: str = "") -> list[Capability]:
        return self._bridge.run(self._context.discover(prefix))

    def tools(self, *patterns: str) -> list[SyncTool]:
        tools = self._bridge.run(self._context.tools(*patterns))
        return [SyncTool(**facts_of(each), _call=self.call) for each in tools]

    def spend(self, budget: Budget, /, **estimate: float) -> SyncSpent:
        return SyncSpent(self._bridge, self._scope.spender, budget, estimate)

    @overload
    def step(
        self, name: str, function: Callable[..., Any], /, *args: Any, type: Type[R], repeatable: bool = True
    ) -> R: ...
    @overload
    def step(
        self, name: str, function: Callable[..., Awaitable[R]], /, *args: Any, repeatable: bool = True
    ) -> R: ...
    @overload
    def step(self, name: str, function: Callable[..., R], /, *args: Any, repeatable: bool = True) -> R: ...
    @overload
    def step(
        self, name: str, function: Callable[..., Any], /, *args: Any, type: Any, repeatable: bool = True
    ) -> Any: ...
    def step(
        self,
        name: str,
        function: Callable[..., Any],
        /,
        *args: Any,
        type: Any = None,
        repeatable: bool = True,
    ) -> Any:
        work = work_of(name, function, args)
        return self._steps("step").step_here(self._bridge, name, work, type, repeatable)

    def sleep(self, name: str, seconds: float) -> None:
        self._bridge.run(self._context.sleep(name, seconds))

    @overload
    def wait(self, name: str, *, type: Type[R], timeout: float | None = None, question: Any = None) -> R: ...
    @overload
    def wait(
        self, name: str, *, type: Any = None, timeout: float | None = None, question: Any = None
    ) -> Any: ...
    def wait(self, name: str, *, type: Any = None, timeout: float | None = None, question: Any = None) -> Any:
        return self._bridge.run(self._context.wait(name, type=type, timeout=timeout, question=question))

    def join(self, tasks: Iterable[SyncTask]) -> list[Reply]:
        return self._bridge.run(self._steps("join").journal.join(ids_of(tasks)))

    def stream(
        self, capability: str | Call[Any], params: Any = None, *, step: str, **options: Unpack[CallOptions]
    ) -> Iterator[Any]:
        return self._bridge.iterate(self._context.stream(capability, params, step=step, **options))

    def on_failure(self, name: str, capability: str | Call[Any], params: Any = None) -> None:
        self._bridge.run(self._context.on_failure(name, capability, params))
