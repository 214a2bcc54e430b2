"""When a worker under a parent process has done enough, and makes way for a fresh one."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from typing import Any

from reach_mq.execution.running import Run


def memory_in_use() -> int:
    """The resident bytes of this process."""
    import psutil  # slow to import, and few workers have a limit

    return int(psutil.Process().memory_info().rss)


class Recycling:
    def __init__(self, retire: Callable[[str], None], max_tasks: int | None, max_memory: int | None) -> None:
        """`retire` is called with the reason, perhaps more than once."""
        self.retire, self._max_tasks, self._max_memory = retire, max_tasks or math.inf, max_memory
        self._begun = 0
        # These may yet begin an attempt. They count too, or tasks that arrive together would pass the limit.
        self._undecided: set[asyncio.Task[Any] | None] = set()

    @property
    def has_taken_all(self) -> bool:
        return self._begun + len(self._undecided) >= self._max_tasks

    def reserve(self, execution: asyncio.Task[Any]) -> None:
        self._undecided.add(execution)
        execution.add_done_callback(self._undecided.discard)

    def began(self, _run: Run) -> None:
        self._undecided.discard(asyncio.current_task())
        self._begun += 1
        if self._begun >= self._max_tasks:
            self.retire(f"it has begun {self._begun} tasks, which is --max-tasks")

    def ended(self, _run: Run) -> None:
        """Memory is not read here, because that would cost each task a system call."""

    def check_memory(self) -> None:
        # A process that has run nothing would be replaced by one just as large, again and again.
        if self._max_memory and self._begun and (used := memory_in_use()) > self._max_memory:
            self.retire(f"it uses {used / 2**20:.0f} MiB, which is more than --max-memory")
