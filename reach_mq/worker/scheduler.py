"""Fires a worker's schedules. Every worker that has one does, and the store lets one task through for each tick."""

from __future__ import annotations

import asyncio
import math
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from reach_mq.background import retry_while_unavailable
from reach_mq.client.broker import BrokerBackend
from reach_mq.protocol.errors import ReachError
from reach_mq.protocol.log import get_logger
from reach_mq.protocol.messages import Request, TaskError
from reach_mq.protocol.schedule import Schedule
from reach_mq.store import schedules
from reach_mq.store.base import Store

log = get_logger("reach_mq.worker")

# A tick that is noticed later than this has been missed, as by a machine that slept or a process that was frozen.
AWAKE = 2.0


@dataclass
class _Ticking:
    schedule: Schedule
    next: float = -math.inf
    due: deque[tuple[float, bool]] = field(default_factory=deque)  # each with whether it was seen to come
    firing: asyncio.Task[None] | None = None


class Scheduler:
    def __init__(self, declared: Sequence[Schedule], backend: BrokerBackend, store: Store) -> None:
        self._all = [_Ticking(schedule) for schedule in declared]
        self._routing, self._fabric, self._store = backend.routing, backend.fabric, store
        # The store's clock, which all workers share, is this far ahead of the monotonic one, which nobody sets.
        self._store_ahead = self._wall_ahead = self._fabric.now() - time.monotonic()

    @property
    def next_due(self) -> float | None:
        return min((each.next for each in self._all if each.next < math.inf), default=None)

    @property
    def busy(self) -> bool:
        return any(each.due for each in self._all)

    async def declare(self) -> None:
        """It is repeated, so that the store knows who is live, and learns them again if it has lost them."""
        for each in self._all:
            if await self._store.change(schedules.declare, each.schedule, self._fabric.id):
                log.warning(
                    "this schedule is also declared with another capability or other params, and each tick "
                    "runs only one of them. Unless a deploy is under way, give each its own `name`.",
                    schedule=each.schedule.name,
                )
        await self._read_the_store_s_clock()

    async def _read_the_store_s_clock(self) -> None:
        if not self._all or not self._fabric.time_passes:
            return
        asked_at, wall_ahead = time.monotonic(), self._fabric.now() - time.monotonic()
        now, before = await self._store.now(), self._store_ahead
        # It was read at some time between question and answer. So a slow answer is no reason to change ours.
        self._store_ahead = min(max(before, now - time.monotonic()), now - asked_at)
        self._wall_ahead = wall_ahead
        for each in self._all if self._store_ahead < before - AWAKE else ():
            each.due = deque(due for due in each.due if due[0] <= now)
            each.next = min(each.next, each.schedule.timing.after(now) or math.inf)

    async def keep(self) -> None:
        while self._all:
            # The time of day is read each second, because the monotonic clock stands still while a machine sleeps.
            if abs(self._fabric.now() - time.monotonic() - self._wall_ahead) > AWAKE:
                with suppress(ReachError, TimeoutError):
                    async with asyncio.timeout(AWAKE / 4):
                        await self._read_the_store_s_clock()
            self.look()
            await asyncio.sleep(min(max((self.next_due or math.inf) - self._now(), 0.001), 1))

    def close(self) -> None:
        for each in self._all:
            if each.firing:
                each.firing.cancel()

    def look(self) -> None:
        """It needs no store, so it sees the ticks of an outage come too."""
        now = self._now()
        for each in (each for each in self._all if each.next <= now):
            timing = each.schedule.timing
            if each.next < now - AWAKE:
                latest = timing.latest(now)
                each.due += [] if latest is None else [(latest, False)]
                each.next = timing.after(now) or math.inf
            while each.next <= now:
                each.due.append((each.next, True))
                each.next = timing.after(each.next) or math.inf
            while len(each.due) > 1 and each.due[0][0] < now - schedules.LATE:
                each.due.popleft()
            if each.due and (not each.firing or each.firing.done()):
                each.firing = self._fabric.background.spawn(self._fire_all(each))

    def _now(self) -> float:
        return time.monotonic() + self._store_ahead if self._fabric.time_passes else self._fabric.now()

    async def _fire_all(self, ticking: _Ticking) -> None:
        while ticking.due:
            if not await retry_while_unavailable(partial(self._fire_first, ticking)):
                await asyncio.sleep(0.02)

    async def _fire_first(self, ticking: _Ticking) -> bool:
        """False if the store's clock has not reached it."""
        if not ticking.due:
            return True  # the clock was set back while the store was away
        first, request = ticking.due[0], Request(capability=ticking.schedule.capability)
        try:
            await self._routing.resolve(request)
            await self._routing.require_queue(request)
            is_offered = True
        except TaskError:
            is_offered = False
        schedule = ticking.schedule.model_copy(update={"capability": request.capability})
        skipped = await self._store.change(schedules.fire, schedule, *first, is_offered, durable=True)
        if skipped is not None and ticking.due and ticking.due[0] == first:
            ticking.due.popleft()
        for why, count in (skipped or {}).items():
            log.warning("a schedule has skipped a tick", schedule=schedule.name, why=why, ticks=count)
            self._fabric.events.emit(
                "tick_skipped", capability=schedule.capability, name=schedule.name, code=why
            )
        return skipped is not None


async def forget_old_schedules(store: Store) -> None:
    """Looking at a schedule removes it, once nobody has declared it for long."""
    (stored,) = await store.rows(schedules.SCHEDULES)
    await asyncio.gather(*(store.change(schedules.look, name) for name in stored))
