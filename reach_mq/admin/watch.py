"""Looks over the fabric every few seconds, for the backlog chart, the alerts and the gauges.

During an outage, it keeps what it saw last.
"""

from __future__ import annotations

from collections import Counter, defaultdict

from reach_mq.admin import holdups, overview, slowness
from reach_mq.admin.holdups import Holdups
from reach_mq.admin.overview import QueueInfo
from reach_mq.admin.traces import History
from reach_mq.history import figures
from reach_mq.history.alerts import Alert, Alerts

INTERVAL = 3.0


class Watch:
    def __init__(self, history: History) -> None:
        self._history, self._fabric = history, history.fabric
        self.alerts = Alerts(history.fabric.events)
        self.queues: list[QueueInfo] = []  # as of the last look
        self.holdups = Holdups()
        self.skipped: Counter[tuple[str, str]] = Counter()  # as `holdups.skipped`, but it never falls
        self._unserved: set[str] = set()

    def ready(self, *kinds: str, capability: str | None = None) -> int:
        return sum(q.ready for q in self.queues if q.kind in kinds and capability in (None, q.capability))

    def parked(self, capability: str | None = None) -> int:
        return sum(q.parked or 0 for q in self.queues if capability in (None, q.capability))

    async def look(self) -> None:
        directory, store = self._fabric.directory, await self._fabric.store()
        await self.count()
        await self._history.index.write(figures.note_backlog, self.ready("shared", "lane"))
        slow = await slowness.look(self._history, list(directory.providers))
        paused = await store.entries("paused")
        if directory.warm:
            self.alerts.update([*self._without_consumer(set(paused)), *self._open_breakers(), *slow])
        self._note_holdups(await holdups.look(store))

    async def count(self) -> None:
        was_scanning, queues = self._fabric.scanning.locked(), await overview.queues(self._fabric)
        # The broker leaves out the letters that are being read.
        if was_scanning or self._fabric.scanning.locked():
            queues = [q for q in queues if q.kind != "dead"] + [q for q in self.queues if q.kind == "dead"]
        self.queues = queues

    def _note_holdups(self, found: Holdups) -> None:
        # The store takes back a missed tick that runs after all, which Prometheus would read as a restart.
        for key, count in found.skipped.items():
            self.skipped[key] += max(count - self.holdups.skipped.get(key, 0), 0)
        self.holdups = found

    def _without_consumer(self, paused: set[str]) -> list[Alert]:
        """Seen twice in a row, so that a worker's restart is no alert."""
        by_capability: dict[str, list[QueueInfo]] = defaultdict(list)
        for queue in self.queues:
            if queue.capability:
                by_capability[queue.capability].append(queue)
        causes = {
            name: cause
            for name, queues in by_capability.items()
            if (cause := self._why_unserved(name, queues))
        }
        before, self._unserved = self._unserved, set(causes)
        return [
            Alert("no_consumer", name, cause + (" It is paused too." if name in paused else ""))
            for name, cause in causes.items()
            if name in before
        ]

    def _why_unserved(self, name: str, queues: list[QueueInfo]) -> str:
        providers = self._fabric.directory.providers.get(name)
        pools = providers.pools if providers else {}
        offers = [offer for pool in pools.values() for offer in pool.offers.values()]
        unread = [q for q in queues if q.kind != "dead" and q.ready and not q.consumers]
        sentences = []
        # One with a rate pulls without a consumer, a pause is meant, and a breaker has its own alert.
        if unread and not {offer.state for offer in offers} & {"serving", "paused", "open", "trial"}:
            sentences.append(
                f"No worker takes its tasks; {self.ready('shared', 'lane', capability=name):,} waiting."
            )
        # Workers empty the lane of a pool that is gone, and then only they know of the tasks that insist on it.
        absent = providers.awaited_in_vain() if providers else set()
        absent |= {q.name.partition("@")[2] for q in unread if q.kind == "lane"} - pools.keys()
        sentences += [f"Tasks wait for `{agent}`, which has no live instance." for agent in sorted(absent)]
        return " ".join(sentences)

    def _open_breakers(self) -> list[Alert]:
        """One that waits for its trial is still open."""
        found = []
        for name, providers in self._fabric.directory.providers.items():
            if count := sum(pool.states["open"] + pool.states["trial"] for pool in providers.pools.values()):
                detail = f"The breaker is open on {count} of {providers.instances} instances."
                found.append(Alert("breaker_open", name, detail))
        return found
