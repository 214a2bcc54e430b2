"""Tasks that run beside the main flow and end with their owner."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from reach_mq.protocol.errors import Unavailable
from reach_mq.protocol.log import get_logger

T = TypeVar("T")
log = get_logger("reach_mq")


class Background:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        # An empty context, or its log lines would name whichever task happened to start it.
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    def every(self, seconds: float, chore: Callable[[], Awaitable[object]]) -> None:
        async def repeat() -> None:
            while True:
                await asyncio.sleep(seconds)
                try:
                    await chore()
                except Exception as error:
                    _report(error)

        self.spawn(repeat())

    async def close(self) -> None:
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks, timeout=0.5)

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            _report(error)


def _report(error: BaseException) -> None:
    if isinstance(error, Unavailable):  # the outage itself is reported once, where it is noticed
        log.debug("background work postponed", reason=error.message)
    else:
        log.error("background work failed", exc_info=error)


async def wait(event: asyncio.Event, seconds: float | None) -> None:
    """Until the event is set or the time is up."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


async def persist(work: Callable[[], Awaitable[T]], wanted: Callable[[], bool] = lambda: True) -> T:
    """Do `work`, again and again while the broker or store is away and it is still `wanted`."""
    pause = 0.05
    while True:
        try:
            return await work()
        except Unavailable as error:
            if not wanted():
                raise
            if pause == 0.8:
                log.warning("still trying", reason=error.message)
        await asyncio.sleep(pause)
        pause = min(pause * 2, 1)
