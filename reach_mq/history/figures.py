"""Counts over time, kept as tasks end, so that a chart costs the same for any number of tasks."""

from __future__ import annotations

import math
import sqlite3
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from reach_mq.protocol.events import Event
from reach_mq.protocol.messages import Status

ALL = ""
UNKNOWN = "(unknown)"  # stands for every name that nobody offers, since callers can invent any number
NOT_RUN = -1
DAY = 86400

SCHEMA = """
CREATE TABLE IF NOT EXISTS endings (
    width INTEGER, capability TEXT, slot INTEGER, bin INTEGER, tasks INTEGER, failed INTEGER, ms REAL,
    PRIMARY KEY (width, capability, slot, bin)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS backlog (width INTEGER, slot INTEGER, ready INTEGER, PRIMARY KEY (width, slot));
CREATE TABLE IF NOT EXISTS calls (
    day INTEGER, agent TEXT, caller TEXT, capability TEXT, refusal TEXT, tasks INTEGER,
    PRIMARY KEY (day, agent, caller, capability, refusal)) WITHOUT ROWID;
"""


class Window(NamedTuple):
    """The recent past, in slots of `width` seconds."""

    label: str
    width: int
    slots: int

    def first_slot(self, now: float) -> int:
        return int(now // self.width) - self.slots + 1


WindowName = Literal["15m", "1h", "24h", "7d"]
WINDOWS = {
    "15m": Window("15 minutes", 10, 90),
    "1h": Window("an hour", 60, 60),
    "24h": Window("24 hours", 900, 96),
    "7d": Window("7 days", 7200, 84),
}


def slots_of(at: int, now: float) -> list[tuple[int, int]]:
    """The width and the slot of each window that still shows this time."""
    return [
        (each.width, at // each.width)
        for each in WINDOWS.values()
        if at // each.width >= each.first_slot(now)
    ]


@dataclass
class Sample:
    """Some ended tasks. Their run times lie in bins that are each 19% wider than the last."""

    tasks: int = 0
    failed: int = 0
    bins: dict[int, tuple[int, float]] = field(default_factory=dict)  # how many, and their milliseconds

    def add(self, bin: int, tasks: int, failed: int, ms: float) -> None:
        self.tasks += tasks
        self.failed += failed
        if bin != NOT_RUN:
            count, total = self.bins.get(bin, (0, 0))
            self.bins[bin] = count + tasks, total + ms

    def merge(self, other: Sample, sign: int = 1) -> None:
        """Add the other's run times, or take them away."""
        for bin, (count, ms) in other.bins.items():
            self.add(bin, sign * count, 0, sign * ms)

    @property
    def runs(self) -> int:
        return sum(count for count, _ in self.bins.values())

    def quantile(self, share: float) -> float | None:
        left = share * self.runs
        for _, (count, ms) in sorted(self.bins.items()):
            left -= count
            if count > 0 and left <= 0:
                return ms / count
        return None


def slot_start(at: float) -> int:
    """Events are summed up by the slots of the narrowest window, from which the wider ones are made."""
    return int(at // 10) * 10


def bin_of(ms: float) -> int:
    return int(4 * math.log2(1 + ms * 100)) if ms > 0 else NOT_RUN


class CallCount(NamedTuple):
    agent: str  # empty if its worker is of a release that does not say
    caller: str
    capability: str
    refusal: str  # the guard's code, or empty
    tasks: int


class Tally:
    """What one transaction adds."""

    def __init__(self) -> None:
        self._endings: dict[tuple[str, int, int], list[float]] = defaultdict(lambda: [0, 0, 0])
        self._calls: Counter[tuple[int, str, str, str, str]] = Counter()

    def ended(self, capability: str, status: Status, event: Event) -> None:
        ms = 0 if event.replayed else event.runtime_ms or 0
        name = UNKNOWN if event.code == "capability_not_found" or not capability else capability
        sums = self._endings[name, slot_start(event.at), bin_of(ms)]
        sums[0] += 1
        sums[1] += status is not Status.SUCCEEDED
        sums[2] += ms

    def called(self, caller: str, capability: str, event: Event) -> None:
        refusal = event.code or "refused" if event.kind == "refused" else ""
        self._calls[int(event.at // DAY), event.called_by or "", caller, capability, refusal] += 1

    def save(self, db: sqlite3.Connection) -> None:
        now = time.time()
        db.executemany(
            "INSERT INTO endings VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (width, capability, slot, bin) DO UPDATE SET "
            "tasks = tasks + excluded.tasks, failed = failed + excluded.failed, ms = ms + excluded.ms",
            (
                (width, name, slot, bin, *sums)
                for (capability, at, bin), sums in self._endings.items()
                for width, slot in slots_of(at, now)
                for name in (capability, ALL)
            ),
        )
        db.executemany(
            "INSERT INTO calls VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (day, agent, caller, capability, refusal) "
            "DO UPDATE SET tasks = tasks + excluded.tasks",
            ((*edge, tasks) for edge, tasks in self._calls.items()),
        )


def note_backlog(db: sqlite3.Connection, ready: int) -> None:
    db.executemany(
        "INSERT INTO backlog VALUES (?, ?, ?) ON CONFLICT (width, slot) "
        "DO UPDATE SET ready = max(ready, excluded.ready)",
        ((window.width, int(time.time() // window.width), ready) for window in WINDOWS.values()),
    )


def prune(db: sqlite3.Connection, now: float) -> None:
    for table in ("endings", "backlog"):
        prune_slots(db, table, now)
    db.execute("DELETE FROM calls WHERE day < ?", (now // DAY - 7,))


def prune_slots(db: sqlite3.Connection, table: str, now: float) -> None:
    for window in WINDOWS.values():
        db.execute(
            f"DELETE FROM {table} WHERE width = ? AND slot < ?", (window.width, window.first_slot(now))
        )


def series(db: sqlite3.Connection, window: Window, now: float, capability: str = ALL) -> list[Sample]:
    """One sample for each slot, oldest first."""
    first = window.first_slot(now)
    found = _samples(
        db.execute(
            "SELECT slot, bin, tasks, failed, ms FROM endings WHERE width = ? AND capability = ? AND slot >= ?",
            (window.width, capability, first),
        )
    )
    return [found[first + offset] for offset in range(window.slots)]


def totals(db: sqlite3.Connection, window: Window, now: float, capability: str = ALL) -> Sample:
    rows = db.execute(
        "SELECT 0, bin, sum(tasks), sum(failed), sum(ms) FROM endings "
        "WHERE width = ? AND capability = ? AND slot >= ? GROUP BY bin",
        (window.width, capability, window.first_slot(now)),
    )
    return _samples(rows)[0]


def usage(db: sqlite3.Connection, window: Window, now: float) -> dict[str, Sample]:
    rows = db.execute(
        "SELECT DISTINCT capability FROM endings WHERE width = ? AND capability > ''", (window.width,)
    )
    return {name: sample for (name,) in rows.fetchall() if (sample := totals(db, window, now, name)).tasks}


def backlog(db: sqlite3.Connection, window: Window, now: float) -> list[float | None]:
    """The most that waited in each slot. None where no gateway looked."""
    seen = dict(db.execute("SELECT slot, ready FROM backlog WHERE width = ?", (window.width,)))
    return [seen.get(window.first_slot(now) + offset) for offset in range(window.slots)]


def calls(db: sqlite3.Connection) -> list[CallCount]:
    sql = (
        "SELECT agent, caller, capability, refusal, sum(tasks) FROM calls "
        "GROUP BY 1, 2, 3, 4 ORDER BY 5 DESC LIMIT 1000"
    )
    return [CallCount(*row) for row in db.execute(sql)]


def _samples(rows: Iterable[tuple[int, int, int, int, float]]) -> dict[int, Sample]:
    found: dict[int, Sample] = defaultdict(Sample)
    for slot, bin, tasks, failed, ms in rows:
        found[slot].add(bin, tasks, failed, ms)
    return found
