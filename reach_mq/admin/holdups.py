"""Groups that are stuck, ticks that were skipped and budgets that are paused.

A gateway asks every few seconds, so the reads here are bounded, however many groups or parked tasks there are.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from reach_mq.protocol.messages import Model
from reach_mq.store import budgets, groups, schedules
from reach_mq.store.base import Store

STUCK_AFTER = 600.0  # seconds
COUNTED = 1000  # of a capability's stuck groups
WHY_SKIPPED = ("overlap", "missed", "capability_not_found")


class HeldUp(NamedTuple):
    """A capability's groups that have tasks in line."""

    longest_still: float  # seconds since the one that has stood longest let a task out
    stuck: list[tuple[str, float]]  # the name and those seconds of each, longest first


@dataclass
class Holdups:
    groups: dict[str, HeldUp] = field(default_factory=dict)  # by capability
    skipped: dict[tuple[str, str], int] = field(default_factory=dict)  # ticks, by schedule and reason
    paused: dict[str, float] = field(default_factory=dict)  # the seconds that are left, by budget


class _Pause(Model):
    """All that is needed of `budgets.Spending`, whose windows are slow to read."""

    paused_until: float = 0


async def look(store: Store) -> Holdups:
    found = Holdups()
    if not await store.upgraded():
        return found
    grouped, standings, spendings = await store.rows(groups.GROUPINGS, schedules.SCHEDULES, budgets.BUDGETS)
    now = await store.now()
    for capability in sorted(grouped):
        found.groups[capability] = await _held_up(store, capability, now)
    for name, data in sorted(standings.items()):
        # Prometheus sees no increase in a series that begins at 1, so each begins at 0.
        skipped = dict.fromkeys(WHY_SKIPPED, 0) | schedules.Standing.model_validate_json(data).skipped
        for why, count in skipped.items():
            found.skipped[name, why] = count
    for name, data in sorted(spendings.items()):
        if (left := _Pause.model_validate_json(data).paused_until - now) > 0:
            found.paused[name] = left
    return found


async def _held_up(store: Store, capability: str, now: float) -> HeldUp:
    first = await store.line(groups.held_up(capability), 1)
    longest = max(now - first[0][1], 0) if first else 0
    oldest = await store.line(groups.held_up(capability), COUNTED) if longest > STUCK_AFTER else []
    return HeldUp(longest, [(name, now - at) for name, at in oldest if now - at > STUCK_AFTER])
