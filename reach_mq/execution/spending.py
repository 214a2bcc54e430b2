"""A worker's waiting rooms for budgets, and what one attempt spends."""

from __future__ import annotations

import asyncio
import bisect
import itertools
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import partial

from reach_mq.background import TICK, retry_while_unavailable, wait
from reach_mq.fabric.connection import FabricConnection
from reach_mq.protocol.errors import ConfigError, upgrade_needed
from reach_mq.protocol.messages import Request
from reach_mq.store import budgets
from reach_mq.store.base import Store
from reach_mq.store.budgets import Ask, Quota

AT_ONCE = 32
_numbers = itertools.count()


@dataclass(eq=False)
class _Waiter:
    request: Request
    token: str  # of its run
    quota: Quota
    ask: Ask
    since: float
    admitted: asyncio.Future[None]
    noted: bool = False  # its record says that it waits


@dataclass
class _WaitQueue:
    waiters: list[_Waiter] = field(default_factory=list)  # by priority, and then by age
    news: asyncio.Event = field(default_factory=asyncio.Event)
    fits_at: float | None = None  # when the first will fit, unless the store is being asked


class Budgets:
    """Only the first in each room asks the store, however many wait."""

    def __init__(self, fabric: FabricConnection, store: Store) -> None:
        self.fabric, self.store = fabric, store
        self.rooms: dict[str, _WaitQueue] = {}

    def waiting(self, capability: str) -> dict[str, int]:
        """How many of its tasks wait for each budget."""
        pairs = {
            (name, waiter.request.task_id)
            for name, room in self.rooms.items()
            for waiter in room.waiters
            if waiter.noted and waiter.request.capability == capability
        }
        return Counter(name for name, _ in pairs)

    def enter(self, request: Request, token: str, quota: Quota, ask: Ask) -> asyncio.Future[None]:
        """Cancel the future to leave."""
        if not (room := self.rooms.get(quota.name)):
            room = self.rooms[quota.name] = _WaitQueue()
            self.fabric.background.spawn(self._serve(quota.name, room))
        admitted = asyncio.get_running_loop().create_future()
        waiter = _Waiter(request, token, quota, ask, self.fabric.now(), admitted)
        bisect.insort(room.waiters, waiter, key=lambda each: -each.request.priority)
        waiter.admitted.add_done_callback(lambda _: self.look_again(quota.name))
        if room.waiters[0] is waiter:
            self.look_again(quota.name)
        return waiter.admitted

    def look_again(self, name: str) -> None:
        if room := self.rooms.get(name):
            room.fits_at = None
            room.news.set()

    def settle(self, quota: Quota, ask: Ask, spent: dict[str, float]) -> asyncio.Task[None]:
        async def write() -> None:
            await retry_while_unavailable(partial(self.store.change, budgets.settle, quota, ask, spent))
            self.look_again(quota.name)

        return self.fabric.background.spawn(write())

    async def _serve(self, name: str, room: _WaitQueue) -> None:
        try:
            while self._drop_finished_waiters(room):
                room.news.clear()
                if (pause := await self._admit_some(room)) > 0:
                    await self._note_waiting(name, room)
                    if not room.news.is_set():
                        room.fits_at = self.fabric.now() + pause
                    # Another worker may give some of its estimate back before then.
                    await wait(room.news, min(pause, TICK))
        except Exception as error:
            for waiter in (each for each in room.waiters if not each.admitted.done()):
                waiter.admitted.set_exception(error)
        finally:
            del self.rooms[name]

    def _drop_finished_waiters(self, room: _WaitQueue) -> bool:
        for waiter in (each for each in room.waiters if each.admitted.cancelled() and each.noted):
            self.fabric.background.spawn(self._note(waiter, None))
        room.waiters = [waiter for waiter in room.waiters if not waiter.admitted.done()]
        return bool(room.waiters)

    async def _admit_some(self, room: _WaitQueue) -> float:
        quota, now = room.waiters[0].quota, self.fabric.now()
        first = list(itertools.takewhile(lambda each: each.quota == quota, room.waiters[:AT_ONCE]))
        asks = [waiter.ask._replace(waited=now - waiter.since) for waiter in first]
        count, pause = await retry_while_unavailable(partial(self.store.change, budgets.admit, quota, asks))
        for waiter in first[:count]:
            if waiter.admitted.cancelled():
                self.settle(quota, waiter.ask, {})
            else:
                waiter.admitted.set_result(None)
        return pause

    async def _note_waiting(self, name: str, room: _WaitQueue) -> None:
        # A short wait is not worth a write.
        long_ago = self.fabric.now() - (TICK if self.fabric.time_passes else 0)
        new = [
            each for each in room.waiters if not (each.noted or each.admitted.done() or each.since > long_ago)
        ]
        await asyncio.gather(*(self._note(waiter, name) for waiter in new))

    async def _note(self, waiter: _Waiter, name: str | None) -> None:
        waiter.noted = name is not None
        with suppress(Exception):  # it is only for people to see
            await self.store.change(budgets.note_waiting, waiter.request.task_id, waiter.token, name)


class AttemptSpender:
    def __init__(
        self,
        rooms: Budgets,
        request: Request,
        token: str,
        clock_stopped: Callable[[], AbstractContextManager[None]],
        before_refusal: Callable[[], None],
    ) -> None:
        self._before_refusal = before_refusal
        self._budgets, self._request, self._token, self._clock_stopped = rooms, request, token, clock_stopped
        self._open: dict[str, tuple[Quota, Ask]] = {}
        self.waiting: dict[asyncio.Future[None], str] = {}  # each with its budget
        self.stopped_on: str | None = None  # the budget for which it was waiting then
        self._stopped = False

    def stop(self) -> None:
        """A thread cannot be cancelled, so its wait is."""
        self._stopped, self.stopped_on = True, next(iter(self.waiting.values()), None)
        for admitted in self.waiting:
            self._before_refusal()
            admitted.cancel()

    async def admit(self, quota: Quota, estimate: dict[str, float]) -> str:
        if not await retry_while_unavailable(self._budgets.store.upgraded):
            raise ConfigError(upgrade_needed(["budgets"]), "upgrade_needed")
        if self._stopped:
            self._before_refusal()
            await asyncio.sleep(0)  # so that a cancel of this very task ends here, and not in its clean-up
            raise asyncio.CancelledError
        ask = Ask(self._request.task_id, f"{self._token}.{next(_numbers)}", estimate)
        admitted = self._budgets.enter(self._request, self._token, quota, ask)
        self.waiting[admitted] = quota.name
        try:
            with self._clock_stopped():
                await admitted
        except asyncio.CancelledError:
            if not admitted.cancelled():
                self._budgets.settle(quota, ask, {})
            raise
        finally:
            del self.waiting[admitted]
        self._open[ask.ticket] = quota, ask
        return ask.ticket

    async def settle(self, ticket: str, spent: dict[str, float]) -> None:
        await asyncio.shield(self._budgets.settle(*self._open.pop(ticket), spent))

    async def pause(self, budget: str, seconds: float) -> None:
        await retry_while_unavailable(partial(self._budgets.store.change, budgets.pause, budget, seconds))
