"""Makes tasks of what callers have committed to the outbox.

A caller's own process watches its transactions, and does so as soon as one ends. LISTEN would not pass through
PgBouncer. Workers sweep, for callers who died.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from pydantic import ValidationError

from reach_mq.background import Background, Batcher, wait
from reach_mq.history.events import EventLog
from reach_mq.protocol.errors import ReachError, Unavailable
from reach_mq.protocol.log import get_logger
from reach_mq.store import outbox
from reach_mq.store.base import Store
from reach_mq.transport.base import Transport

log = get_logger("reach_mq.worker")

SHORTEST_PAUSE, USUAL_PAUSE, LONGEST_PAUSE = 0.003, 0.03, 0.25


class StagedTasks:
    def __init__(
        self,
        store: Callable[[], Awaitable[Store]],
        transport: Transport,
        events: EventLog,
        background: Background,
    ) -> None:
        self._store, self._transport, self._events, self._background = store, transport, events, background
        self._open: dict[str, asyncio.Event] = {}  # by the id of the transaction
        self._latest = 0.0
        self._news = asyncio.Event()
        self._watcher: asyncio.Task[None] | None = None
        self._draining = asyncio.Lock()
        self._unreadable: set[int] = set()
        self._looks = Batcher(self._look_once_for, most=10_000)

    def watch(self, transaction: str) -> asyncio.Event:
        """It is set once the transaction has ended, and what it has committed has records."""
        self._latest = time.monotonic()
        self._news.set()
        if not self._watcher or self._watcher.done():
            self._watcher = self._background.spawn(self._watch())
        return self._open.setdefault(transaction, asyncio.Event())

    async def _watch(self) -> None:
        while self._open:
            age = time.monotonic() - self._latest
            await asyncio.sleep(SHORTEST_PAUSE)
            self._news.clear()
            await wait(self._news, min(age / 4, USUAL_PAUSE if age < 10 else LONGEST_PAUSE))
            try:
                await self.look()
            except ReachError:
                await asyncio.sleep(LONGEST_PAUSE)

    async def look(self) -> None:
        if self._open:
            await self._looks.ask(None)

    async def _look_once_for(self, askers: list[None]) -> list[None]:
        box = (await self._store()).outbox
        if box and self._open and (ended := await box.ended(list(self._open))):
            await self.drain()
            for transaction in ended:
                self._open.pop(transaction, asyncio.Event()).set()
        return askers

    async def finish(self) -> None:
        """A program that ends just after its commit need not leave its tasks to the sweep."""
        with suppress(ReachError, TimeoutError):
            async with asyncio.timeout(2):
                await self.look()

    def stop_watching(self) -> None:
        """Whoever waits for a transaction then finds the fabric closed."""
        while self._open:
            self._open.popitem()[1].set()

    async def drain(self) -> None:
        """Safe to do twice at once, since a row is removed only after its task has a record."""
        store, handled = await self._store(), set[int]()
        async with self._draining:
            # Each page begins at the start, since a transaction that commits meanwhile has earlier numbers.
            while store.outbox and (rows := await store.outbox.committed(self._unreadable | handled)):
                await asyncio.gather(*(self._admit(store, *row) for row in rows))
                handled = {number for number, _ in rows} - self._unreadable
                await store.outbox.remove(handled)
                if not outbox.is_full_page(rows):
                    return

    async def _admit(self, store: Store, number: int, data: bytes) -> None:
        try:
            staged = outbox.Staged.model_validate_json(data)
            outcome = await store.change(outbox.admit, staged, self._transport.connected)
        except Unavailable:
            raise
        except (ValidationError, ReachError) as error:
            self._unreadable.add(number)  # it stays for a later version, and holds up no other
            log.error("a row of the outbox cannot be read", number=number, reason=type(error).__name__)
            return
        if outcome == "new":
            self._events.about(staged.request, "created")
        elif outcome == "conflict":
            about = {"task_id": staged.request.task_id, "capability": staged.request.capability}
            log.error("a committed task is dropped, because another has its id", **about)
