"""Looks over the fabric every few seconds, for the backlog chart, the alerts and the gauges."""

from __future__ import annotations

import time
from collections import Counter

from reach_mq.admin import holdups, overview
from reach_mq.admin.holdups import Holdups
from reach_mq.admin.overview import QueueInfo
from reach_mq.admin.traces import History
from reach_mq.history import alerts, figures
from reach_mq.history.alerts import Alert, Alerts

INTERVAL = 3.0


class Watch:
    def __init__(self, history: History) -> None:
        self._fabric, self._index = history.fabric, history.index
        self.alerts = Alerts(history.fabric.events)
        self.queues: list[QueueInfo] = []  # as of the last look
        self.holdups = Holdups()
        self.skipped: Counter[tuple[str, str]] = Counter()  # as `holdups.skipped`, but it never falls
        self._unread: set[str] = set()

    def ready(self, *kinds: str, capability: str | None = None) -> int:
        return sum(q.ready for q in self.queues if q.kind in kinds and capability in (None, q.capability))

    def parked(self, capability: str | None = None) -> int:
        return sum(q.parked or 0 for q in self.queues if capability in (None, q.capability))

    async def look(self) -> None:
        directory = self._fabric.directory
        self.queues = await overview.queues(self._fabric)
        await self._index.write(figures.note_backlog, self.ready("shared", "lane"))
        slow = await self._index.read(alerts.slow, list(directory.providers), time.time())
        if directory.warm:
            self.alerts.update([*self._without_consumer(), *self._open_breakers(), *slow])
        if self._fabric.has_store:
            self._note_holdups(await holdups.look(await self._fabric.store()))

    def _note_holdups(self, found: Holdups) -> None:
        # The store takes back a missed tick that runs after all, which Prometheus would read as a restart.
        for key, count in found.skipped.items():
            self.skipped[key] += max(count - self.holdups.skipped.get(key, 0), 0)
        self.holdups = found

    def _without_consumer(self) -> list[Alert]:
        """Seen twice in a row, so that a worker's restart is no alert."""
        before, self._unread = self._unread, set()
        for queue in self.queues:
            if queue.capability and queue.kind in ("shared", "lane") and queue.ready and not queue.consumers:
                # One with a rate pulls without a consumer, a pause is meant, and a breaker has its own alert.
                states = {instance.state for instance in self._fabric.directory.instances(queue.capability)}
                if not states & {"serving", "paused", "open", "trial"}:
                    self._unread.add(queue.capability)
        return [
            Alert(
                "no_consumer",
                name,
                f"No worker takes its tasks; {self.ready('shared', 'lane', capability=name):,} waiting.",
            )
            for name in self._unread & before
        ]

    def _open_breakers(self) -> list[Alert]:
        """One that waits for its trial is still open."""
        found = []
        for name, providers in self._fabric.directory.providers.items():
            if count := sum(pool.states["open"] + pool.states["trial"] for pool in providers.pools.values()):
                detail = f"The breaker is open on {count} of {providers.instances} instances."
                found.append(Alert("breaker_open", name, detail))
        return found
