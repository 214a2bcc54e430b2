"""Where an asyncio task stands."""

from __future__ import annotations

import asyncio
import gc
from collections.abc import Iterator
from types import AsyncGeneratorType, FrameType
from typing import Any


def frames_of(task: asyncio.Task[Any]) -> Iterator[FrameType]:
    """What the task is in the middle of, outermost first."""
    awaited: Any = task.get_coro()
    while awaited is not None:
        if type(awaited).__name__ == "async_generator_asend":  # it does not name its generator
            generator = next(
                each for each in gc.get_referents(awaited) if isinstance(each, AsyncGeneratorType)
            )
            frame, awaited = generator.ag_frame, generator.ag_await
        else:
            frame, awaited = getattr(awaited, "cr_frame", None), getattr(awaited, "cr_await", None)
        if frame:
            yield frame


def module_of(task: asyncio.Task[Any]) -> str:
    """The module of its coroutine. Empty if it has ended."""
    frame = getattr(task.get_coro(), "cr_frame", None)
    return str(frame.f_globals.get("__name__", "")) if frame else ""
