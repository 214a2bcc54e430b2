"""What a handler in a thread needs done on the worker's event loop."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Any, TypeVar

from reach_mq.agents.budget import Spent
from reach_mq.agents.context import Scope
from reach_mq.client.sync import Bridge
from reach_mq.client.task import Task
from reach_mq.client.tools import Tool, facts_of

T = TypeVar("T")
POLL = 0.05  # seconds between two looks at whether the attempt has been stopped


class DurableBridge(Bridge):
    """A durable `def` is stopped by asyncio's `CancelledError`, which no `except Exception` swallows."""

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        if asyncio._get_running_loop() is self.loop:
            return super().run(work)  # it refuses
        return start_on_loop(self, work, lambda: False).result()


def start_on_loop(bridge: Bridge, work: Awaitable[T], must_stop: Callable[[], bool]) -> Future[T]:
    """Like an `async def` handler, the work is cancelled when it must stop."""
    outcome: Future[T] = Future()

    async def run() -> None:
        task, loop = asyncio.current_task(), bridge.loop
        timer: asyncio.TimerHandle

        def look() -> None:
            nonlocal timer
            if must_stop() and task:
                task.cancel()
            else:
                timer = loop.call_later(POLL, look)

        timer = loop.call_later(POLL, look)
        try:
            outcome.set_result(await work)
        except BaseException as error:  # left to its task, a `SystemExit` would end the loop
            outcome.set_exception(error)
        finally:
            timer.cancel()

    bridge.start(run())
    return outcome


@contextmanager
def held_on_loop(bridge: Bridge, scope: Scope, manager: AbstractAsyncContextManager[Any]) -> Iterator[None]:
    """Stay within an async context manager from a thread, with the context variables that it sets."""
    entered: Future[contextvars.Context] = Future()
    left: Future[BaseException | None] = Future()

    async def hold() -> None:
        # It is entered and left in one task, as a task group or a timeout within it requires.
        async with manager:
            entered.set_result(contextvars.copy_context())
            if error := await asyncio.shield(asyncio.wrap_future(left)):
                raise error

    # A stop does not end a thread. So what is held for it, such as a lock, stays held, and is then left in peace.
    held = start_on_loop(bridge, hold(), lambda: scope.cancelled and not entered.done())
    wait(list[Future[Any]]([entered, held]), return_when=FIRST_COMPLETED)
    if not entered.done():
        held.result()
    tokens = [variable.set(value) for variable, value in entered.result().items()]
    error = None
    try:
        yield
    except BaseException as raised:
        error = raised
    for token in tokens:
        token.var.reset(token)
    left.set_result(error)
    held.result()


class FromAnyLoop:
    """Stands in for a context or a task, in a handler that runs an event loop of its own."""

    def __init__(self, target: Any, bridge: Bridge) -> None:
        self._target, self._bridge = target, bridge

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._target, name)
        if not inspect.ismethod(value):
            return value
        return lambda *args, **options: self._forwarded(value(*args, **options))

    def __getitem__(self, unit: str) -> Any:
        return self._target[unit]

    def __setitem__(self, unit: str, amount: Any) -> None:
        self._target[unit] = amount

    def __aenter__(self) -> Awaitable[Any]:
        return self._there(self._target.__aenter__())

    def __aexit__(self, *error: object) -> Awaitable[Any]:
        return self._there(self._target.__aexit__(*error))

    def __aiter__(self) -> FromAnyLoop:
        return self

    def __anext__(self) -> Awaitable[Any]:
        return self._there(anext(self._target))

    def _forwarded(self, value: Any) -> Any:
        if inspect.isawaitable(value):
            return self._there(value)
        if isinstance(value, list) and value and isinstance(value[0], Tool):
            return [Tool(**facts_of(each), _call=self.call) for each in value]
        return FromAnyLoop(value, self._bridge) if isinstance(value, Task | AsyncIterator | Spent) else value

    async def _there(self, work: Awaitable[Any]) -> Any:
        async def awaited() -> Any:
            return await work

        return self._forwarded(await asyncio.wrap_future(self._bridge.start(awaited())))
