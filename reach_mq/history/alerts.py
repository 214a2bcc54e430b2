"""What deserves a person's attention, and the telling of it: an event and a log line when it begins."""

from __future__ import annotations

import sqlite3
import time
from collections.abc import Iterable
from typing import Literal, NamedTuple

from reach_mq.history import figures
from reach_mq.history.events import EventLog
from reach_mq.history.figures import Sample
from reach_mq.history.traces import duration
from reach_mq.protocol.log import get_logger

log = get_logger("reach_mq.alerts")

RECENT_SLOTS = 30  # five minutes
RECENT_RUNS = 10
USUAL_RUNS = 30
SLOW_FACTOR = 3
SLOW_MARGIN_MS = 50  # from 1 ms to 4 ms is a busy machine, and no news


class Alert(NamedTuple):
    name: Literal["slow", "no_consumer", "breaker_open"]
    capability: str
    detail: str


class Alerts:
    def __init__(self, events: EventLog) -> None:
        self._events = events
        self.firing: dict[tuple[str, str], Alert] = {}
        self.since: dict[tuple[str, str], float] = {}

    def update(self, found: Iterable[Alert]) -> None:
        firing: dict[tuple[str, str], Alert] = {(alert.name, alert.capability): alert for alert in found}
        for name, capability in sorted(firing.keys() - self.firing.keys()):
            detail = firing[name, capability].detail
            self._events.emit("alert", capability=capability, code=name, detail=detail)
            log.warning("alert", alert=name, capability=capability, detail=detail)
        for name, capability in sorted(self.firing.keys() - firing.keys()):
            log.info("alert over", alert=name, capability=capability)
        self.firing, self.since = firing, {key: self.since.get(key, time.time()) for key in firing}


class Pace(NamedTuple):
    """Run times, in milliseconds."""

    median: float
    upper_quartile: float

    @classmethod
    def of(cls, sample: Sample) -> Pace:
        return cls(sample.quantile(0.5) or 0, sample.quantile(0.75) or 0)


class Paces(NamedTuple):
    recent: Pace
    earlier: Pace | None  # None if there were too few runs to tell


def paces(db: sqlite3.Connection, capabilities: Iterable[str], now: float) -> dict[str, Paces]:
    """Of those that have run enough in the last minutes."""
    found = {}
    for name in capabilities:
        recent = Sample()
        for sample in reversed(figures.series(db, figures.WINDOWS["15m"], now, name)[-RECENT_SLOTS:]):
            if recent.runs < RECENT_RUNS:
                recent.merge(sample)
        if recent.runs >= RECENT_RUNS:
            earlier = figures.totals(db, figures.WINDOWS["7d"], now, name)
            earlier.merge(recent, -1)
            found[name] = Paces(Pace.of(recent), Pace.of(earlier) if earlier.runs >= USUAL_RUNS else None)
    return found


def slow(capability: str, recent: Pace, usual: Pace | None) -> Alert | None:
    """If the recent median is far above the usual upper quartile."""
    if not usual or recent.median <= max(
        SLOW_FACTOR * usual.upper_quartile, usual.upper_quartile + SLOW_MARGIN_MS
    ):
        return None
    return Alert(
        "slow", capability, f"Runs take {duration(recent.median)}, and usually {duration(usual.median)}."
    )
