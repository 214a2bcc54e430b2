"""Wakes those in this process who follow a task in the store, when another process has changed it.

A nudge can be lost, and a 0.1.0 worker sends none. So each follower also looks now and then, and the more of
them there are, the more seldom it does.
"""

from __future__ import annotations

import asyncio
import math
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from reach_mq.background import Background, Sleepers
from reach_mq.protocol.errors import ReachError, Unavailable
from reach_mq.store import watching
from reach_mq.store.base import Store

# The seconds between two looks of one follower, and how many looks all of them share in a second.
WOKEN_PAUSE, WOKEN_LOOKS_PER_SECOND = 1.0, 100
POLLING_PAUSE, POLLING_LOOKS_PER_SECOND = 0.25, 1000
READS_FOR_UPDATES = 4  # what a look for updates costs, in looks at a record
# No follower looks more often than this, so that a quick stream is read in batches.
SHORTEST_PAUSE = 0.02
CONNECT_PAUSE = 15.0


@dataclass(eq=False)
class _Watch:
    """What the followers of one task share."""

    news: int = 0
    sleepers: Sleepers = field(default_factory=Sleepers)
    listed: bool = False  # in the task's record
    listed_for_updates: bool = False

    def wake(self) -> None:
        self.news += 1
        self.sleepers.wake_all()


@dataclass(kw_only=True, eq=False)
class Watches:
    id: str  # of this process
    connect: Callable[[], Awaitable[None]]
    listening: Callable[[], bool]
    store: Callable[[], Awaitable[Store]]
    background: Background
    sleeping: int = 0
    _watches: WeakValueDictionary[str, _Watch] = field(default_factory=WeakValueDictionary)
    _next_connect: float = 0

    def follow(self, task_id: str, *, with_updates: bool = False) -> Follower:
        return Follower(self, task_id, self._watches.setdefault(task_id, _Watch()), with_updates)

    def wake(self, task_id: str) -> None:
        if watch := self._watches.get(task_id):
            watch.wake()

    def wake_all(self) -> None:
        for watch in list(self._watches.values()):
            watch.wake()

    def start_listening(self) -> None:
        """A process may have needed only the store so far. If the broker will not have it, it goes on looking."""
        if time.monotonic() > self._next_connect:
            self._next_connect = time.monotonic() + CONNECT_PAUSE
            self.background.spawn(self._try_to_connect())

    async def _try_to_connect(self) -> None:
        with suppress(ReachError):
            await self.connect()


class Follower:
    """One loop that looks at a task and pauses in turn."""

    def __init__(self, watches: Watches, task_id: str, watch: _Watch, with_updates: bool) -> None:
        self._watches, self._task_id, self._watch, self._with_updates = watches, task_id, watch, with_updates
        # It may have looked before it came here, and then a nudge since would be news to it.
        self._seen = None if watch.listed else watch.news
        self._paused_at = -math.inf

    async def pause(self, looks: int, at_most: float = math.inf) -> None:
        """Until the task may have changed. So many `looks` in a row have found nothing new."""
        watches, watch = self._watches, self._watch
        if not watches.listening():
            if looks:  # a task that ends at once is not worth a connection
                watches.start_listening()
        elif not self._is_listed and await self._get_listed():
            return  # it may have changed just before that
        if self._is_listed and watches.listening():
            seconds = self._until_next_look()
        else:
            soon = min(SHORTEST_PAUSE * 1.5 ** min(looks, 10), POLLING_PAUSE)
            seconds = self._spread(soon, POLLING_LOOKS_PER_SECOND)
        if (too_soon := self._paused_at + SHORTEST_PAUSE - time.monotonic()) > 0:
            await asyncio.sleep(too_soon)
        if watch.news == self._seen:
            await self._sleep(min(seconds, at_most), watch.sleepers)
        self._seen, self._paused_at = watch.news, time.monotonic()

    async def pause_as_caller(self, readers: Sleepers, at_most: float = math.inf) -> None:
        """A task's caller gets its reply, and is woken as one of its mailbox's `readers`. It needs no nudge."""
        await self._sleep(min(self._until_next_look(), at_most), readers)

    @property
    def _is_listed(self) -> bool:
        return self._watch.listed_for_updates if self._with_updates else self._watch.listed

    async def _get_listed(self) -> bool:
        with suppress(Unavailable):
            store = await self._watches.store()
            if store.is_upgraded:  # or else a 0.1.0 worker may run it, which nudges nobody
                await store.change(watching.watch, self._task_id, self._watches.id, self._with_updates)
                self._watch.listed = True
                self._watch.listed_for_updates |= self._with_updates
                return True
        return False

    def _until_next_look(self) -> float:
        """It falls on a whole second. Looks that come together share one read, and wake the process once."""
        rate = WOKEN_LOOKS_PER_SECOND / READS_FOR_UPDATES if self._with_updates else WOKEN_LOOKS_PER_SECOND
        now = asyncio.get_running_loop().time()
        return round(now + self._spread(WOKEN_PAUSE, rate)) - now

    def _spread(self, seconds: float, shared_rate: float) -> float:
        """Those who began together would otherwise all look together."""
        return max(seconds, self._watches.sleeping / shared_rate * random.uniform(0.5, 1.5))

    async def _sleep(self, seconds: float, sleepers: Sleepers) -> None:
        self._watches.sleeping += 1
        try:
            await sleepers.sleep(seconds)
        finally:
            self._watches.sleeping -= 1
