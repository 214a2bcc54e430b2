"""Many calls with a bounded number in flight."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable, Mapping
from typing import Any, TypeVar

from reach_mq.protocol.errors import ConfigError

Item = TypeVar("Item")
Result = TypeVar("Result")
WAVE = 32


def check_map(window: int, options: Mapping[str, Any]) -> None:
    if window < 1:
        raise ConfigError(f"`window` must be at least 1, not {window}.")
    if "idempotency_key" in options:
        raise ConfigError("Each item of a `map` needs its own key. Pass `key=lambda item: ...`.")


def key_of(item: Item, key: Callable[[Item], object] | None) -> str | None:
    value = key(item) if key else None
    return None if value is None else str(value)


async def _each(items: Iterable[Item] | AsyncIterable[Item]) -> AsyncIterator[Item]:
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    else:
        for item in items:
            yield item


async def windowed(
    work: Callable[[Item], Coroutine[Any, Any, Result]],
    items: Iterable[Item] | AsyncIterable[Item],
    window: int,
    ordered: bool,
) -> AsyncIterator[Result]:
    """At most `window` items are begun and not yet handed out. A slow source holds back no result."""
    room = asyncio.Semaphore(window)
    ready: asyncio.Queue[asyncio.Task[Result] | None] = asyncio.Queue()
    begun: set[asyncio.Task[Result]] = set()
    fed = itertools.count(1)

    async def feed() -> None:
        try:
            async for item in _each(items):
                await room.acquire()
                task = asyncio.create_task(work(item))
                begun.add(task)
                if ordered:
                    ready.put_nowait(task)
                else:
                    task.add_done_callback(ready.put_nowait)
                if next(fed) % WAVE == 0:
                    await asyncio.sleep(0)  # or none of a wide window would leave before all of it was ready
        finally:
            ready.put_nowait(None)

    feeder = asyncio.create_task(feed())
    try:
        while begun or not feeder.done():
            if task := await ready.get():
                result = await task
                begun.remove(task)
                room.release()
                yield result
        feeder.result()  # an error in the source comes after the results of all that it gave
    finally:
        for pending in (feeder, *begun):
            pending.cancel()
        await asyncio.gather(feeder, *begun, return_exceptions=True)
