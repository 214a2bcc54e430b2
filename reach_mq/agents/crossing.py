"""What a handler in a thread needs done on the worker's event loop."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
from collections.abc import AsyncIterator, Awaitable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Any, TypeVar

from reach_mq.agents.context import Scope
from reach_mq.client.sync import Bridge
from reach_mq.client.task import Task

T = TypeVar("T")
POLL = 0.05  # seconds between two looks at whether the attempt has been stopped


def start_on_loop(bridge: Bridge, scope: Scope, work: Awaitable[T]) -> Future[T]:
    """Like an `async def` handler, the work is cancelled when its attempt is stopped."""
    outcome: Future[T] = Future()

    async def run() -> None:
        task, loop = asyncio.current_task(), bridge.loop
        timer: asyncio.TimerHandle

        def look() -> None:
            nonlocal timer
            if scope.cancelled and task:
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
            if error := await _despite_stop(scope, asyncio.wrap_future(left)):
                raise error

    held = start_on_loop(bridge, scope, hold())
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


async def _despite_stop(scope: Scope, ended: asyncio.Future[T]) -> T:
    """A stop does not end a thread, so what is held for the thread, such as a lock, stays held."""
    try:
        return await asyncio.shield(ended)
    except asyncio.CancelledError:
        if not scope.cancelled:
            raise
        return await asyncio.shield(ended)


class FromAnyLoop:
    """Stands in for a context or a task, in a handler that runs an event loop of its own."""

    def __init__(self, target: Any, bridge: Bridge) -> None:
        self._target, self._bridge = target, bridge

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._target, name)
        if not inspect.ismethod(value):
            return value
        return lambda *args, **options: self._forwarded(value(*args, **options))

    def __aiter__(self) -> FromAnyLoop:
        return self

    def __anext__(self) -> Awaitable[Any]:
        return self._there(anext(self._target))

    def _forwarded(self, value: Any) -> Any:
        if inspect.isawaitable(value):
            return self._there(value)
        return FromAnyLoop(value, self._bridge) if isinstance(value, Task | AsyncIterator) else value

    async def _there(self, work: Awaitable[Any]) -> Any:
        async def awaited() -> Any:
            return await work

        return self._forwarded(await asyncio.wrap_future(self._bridge.start(awaited())))
