"""Gathers the progress messages of a process, and stores them together. Nothing here may slow or fail a task."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress

from reach_mq.background import Background
from reach_mq.protocol.errors import ReachError
from reach_mq.protocol.messages import Request
from reach_mq.store import progress
from reach_mq.store.base import Store
from reach_mq.store.progress import Note

INTERVAL = 1.0


class ProgressLog:
    def __init__(self, store: Callable[[], Awaitable[Store]], background: Background) -> None:
        self._store, self._background = store, background
        self._unsaved: dict[str, deque[Note]] = {}

    def add(self, request: Request, fraction: float | None, message: str) -> None:
        if not self._unsaved:
            self._background.spawn(self._save_soon())
        notes = self._unsaved.setdefault(request.task_id, deque(maxlen=progress.KEPT))
        notes.append(Note(time.time(), request.attempt, fraction, message[: progress.LONGEST]))

    async def save(self) -> None:
        unsaved, self._unsaved = self._unsaved, {}
        if not unsaved:
            return
        with suppress(ReachError, TimeoutError):
            async with asyncio.timeout(INTERVAL):
                store = await self._store()
                changes = [store.change(progress.add, task_id, notes) for task_id, notes in unsaved.items()]
                await asyncio.gather(*changes)

    async def _save_soon(self) -> None:
        await asyncio.sleep(INTERVAL)
        await self.save()
