"""The threads that work for an attempt: its `def`, and what it has given to `asyncio.to_thread`."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

current: ContextVar[BusyThreads | None] = ContextVar("busy_threads", default=None)


class BusyThreads:
    __slots__ = ("on_change", "threads")

    def __init__(self) -> None:
        self.threads: list[threading.Thread] = []
        #: Called in the thread that begins or ends its work.
        self.on_change: Callable[[list[threading.Thread]], None] | None = None

    def run(self, work: Callable[[], Any]) -> Any:
        thread = threading.current_thread()
        self.threads.append(thread)
        self._changed()
        try:
            return work()
        finally:
            self.threads.remove(thread)
            self._changed()

    def stacks(self) -> list[str]:
        frames = sys._current_frames()
        found = (frames.get(thread.ident or 0) for thread in list(self.threads))
        return ["".join(traceback.format_stack(frame)) for frame in found if frame]

    def _changed(self) -> None:
        if on_change := self.on_change:
            on_change(self.threads)


def noted(work: Callable[[], Any]) -> Callable[[], Any]:
    """`work`, such that the thread which runs it counts as the current attempt's."""
    busy = current.get()
    return partial(busy.run, work) if busy else work
