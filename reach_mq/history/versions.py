"""What became of the tasks that each version of an agent took, so that a canary can be held against the rest."""

from __future__ import annotations

import sqlite3
import time
from collections import Counter, defaultdict

from pydantic import Field

from reach_mq.history.figures import Sample, Window, bin_of, prune_slots, slot_start, slots_of
from reach_mq.protocol.events import Event
from reach_mq.protocol.messages import Model

SCHEMA = """
CREATE TABLE IF NOT EXISTS versions (
    width INTEGER, slot INTEGER, capability TEXT, pool TEXT, outcome TEXT, bin INTEGER, tasks INTEGER, ms REAL,
    PRIMARY KEY (width, slot, capability, pool, outcome, bin)) WITHOUT ROWID;
"""
RETRIED = "retried"


class VersionFigures(Model):
    """One capability in one pool, over a period."""

    capability: str
    pool: str
    tasks: int = Field(description="Those that it has ended, or passed on. The next five add up to this.")
    succeeded: int = 0
    failed: int = 0
    rejected: int = Field(
        0, description="With those whose params it has refused, and left to another version."
    )
    timeout: int = 0
    cancelled: int = 0
    retried: int = Field(0, description="Attempts that failed, and were tried again by whichever version.")
    median_ms: float | None = None
    p95_ms: float | None = None

    @property
    def unsuccessful(self) -> int:
        return self.failed + self.rejected + self.timeout


class Tally:
    """What one transaction adds."""

    def __init__(self) -> None:
        self._sums: dict[tuple[int, str, str, str, int], list[float]] = defaultdict(lambda: [0, 0])

    def add(self, capability: str, outcome: str, event: Event) -> None:
        if event.agent and not event.replayed:  # a replayed reply names the version that ran an earlier task
            ms = event.runtime_ms or 0
            sums = self._sums[slot_start(event.at), capability, event.agent, outcome, bin_of(ms)]
            sums[0] += 1
            sums[1] += ms

    def save(self, db: sqlite3.Connection) -> None:
        now = time.time()
        db.executemany(
            "INSERT INTO versions VALUES (?, ?, ?, ?, ?, ?, ?, ?) "
            "ON CONFLICT (width, slot, capability, pool, outcome, bin) "
            "DO UPDATE SET tasks = tasks + excluded.tasks, ms = ms + excluded.ms",
            (
                (width, slot, *rest, *sums)
                for (at, *rest), sums in self._sums.items()
                for width, slot in slots_of(at, now)
            ),
        )


def prune(db: sqlite3.Connection, now: float) -> None:
    prune_slots(db, "versions", now)


def read(db: sqlite3.Connection, window: Window, now: float) -> list[VersionFigures]:
    outcomes: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    runs: dict[tuple[str, str], Sample] = defaultdict(Sample)
    for capability, pool, outcome, bin, tasks, ms in db.execute(
        "SELECT capability, pool, outcome, bin, sum(tasks), sum(ms) FROM versions "
        "WHERE width = ? AND slot >= ? GROUP BY 1, 2, 3, 4",
        (window.width, window.first_slot(now)),
    ):
        outcomes[capability, pool][outcome] += tasks
        runs[capability, pool].add(bin, tasks, 0, ms)
    return [
        VersionFigures(
            capability=capability,
            pool=pool,
            tasks=counts.total() - counts[RETRIED],
            **counts,
            median_ms=runs[capability, pool].quantile(0.5),
            p95_ms=runs[capability, pool].quantile(0.95),
        )
        for (capability, pool), counts in outcomes.items()
    ]
