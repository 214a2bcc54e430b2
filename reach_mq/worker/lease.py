"""A worker's lease, on which all its claims hang. A thread renews it, so a blocked event loop loses none."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from reach_mq.background import Clock, in_our_thread
from reach_mq.protocol.errors import Unavailable
from reach_mq.protocol.log import get_logger
from reach_mq.store.base import Store

log = get_logger("reach_mq.worker")


class Lease:
    def __init__(
        self,
        store: Store,
        owner: str,
        seconds: float,
        watch: Callable[[], None],
        clock: Clock = time.monotonic,
    ) -> None:
        """`watch` is called from the thread, twice a second or more."""
        self.owner = owner
        self._store, self._seconds, self._watch, self._clock = store, seconds, watch, clock
        self._period = seconds / 5  # between two renewals
        self._expires = self._trusted_from = 0.0
        self.takes_over_from = 0.0
        self._failing = False
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="reach-lease", daemon=True)
        self._still_needed: Callable[[], bool] = lambda: False

    @property
    def held(self) -> bool:
        """Whether the worker may take new claims."""
        return not self._failing and self._trusted_from <= self._clock() < self._expires - self._period

    @property
    def may_take_over(self) -> bool:
        """A worker that has just started cannot know whether an outage has just ended, so it waits as after one."""
        return self._clock() >= self.takes_over_from

    async def take(self) -> None:
        await in_our_thread(self._renew)
        self.takes_over_from = self._clock() + self._period
        self._thread.start()

    async def give_up(self, still_needed: Callable[[], bool]) -> None:
        """End the lease, but not before handlers that could not be stopped have returned."""
        self._still_needed = still_needed
        self._stop.set()
        if not still_needed():
            await in_our_thread(self._thread.join)

    def end_in(self, seconds: float) -> None:
        with suppress(Unavailable):
            self._store.renew(self.owner, seconds)

    def _renew(self) -> None:
        began = self._clock()
        self._store.renew(self.owner, self._seconds)
        had_lapsed = 0 < self._expires < self._clock()
        if self._failing or had_lapsed:
            # After an outage any lease may have lapsed. The others get time to renew before we take theirs over.
            self._trusted_from = self._clock() + self._period
        self._expires = began + self._seconds

    def _keep(self) -> None:
        tick = min(0.5, self._period)
        while not self._stop.wait(tick) or self._still_needed():
            if self._stop.is_set():
                time.sleep(tick)  # the wait above returns at once from now on
            else:
                self._try_to_watch()
            renewed_at = self._expires - self._seconds
            if self._failing or self._clock() >= renewed_at + self._period:
                self._try_to_renew()
        self.end_in(0)

    def _try_to_watch(self) -> None:
        try:
            self._watch()
        except Exception:  # nothing may end this thread, since the worker's claims would lapse
            log.exception("the watch over running tasks failed")

    def _try_to_renew(self) -> None:
        try:
            self._renew()
        except Exception as error:
            if not self._failing:
                reason = error.message if isinstance(error, Unavailable) else repr(error)
                log.warning("store lost; taking no tasks until it is back", reason=reason)
            self._failing = True
        else:
            if self._failing:
                log.info("store restored")
            self._failing = False
