"""Who waits in a group or for a budget, and how full each budget is."""

from __future__ import annotations

import asyncio
from typing import NamedTuple

from reach_mq.protocol.messages import Status
from reach_mq.store import budgets, groups
from reach_mq.store.base import Store
from reach_mq.store.groups import Group
from reach_mq.store.parts import Grouping
from reach_mq.store.records import Query, Record

LISTED = 20  # of a capability's groups
NAMED = 3  # of a group's line
RUNNING_READ = 500


class Line(NamedTuple):
    name: str
    group: Group
    first: list[str]


class Grouped(NamedTuple):
    capability: str
    grouping: Grouping
    lines: list[Line]  # the one that has stood longest first
    has_more: bool


class Gauge(NamedTuple):
    unit: str
    limit: budgets.Limit
    used: float


class BudgetState(NamedTuple):
    name: str
    gauges: list[Gauge]
    paused_for: float  # seconds


async def grouped(store: Store) -> list[Grouped]:
    (groupings,) = await store.rows(groups.GROUPINGS)
    found = []
    for capability, data in sorted(groupings.items()):
        names = [name for name, _ in await store.line(groups.held_up(capability), LISTED + 1)]
        lines = await asyncio.gather(*(_line(store, capability, name) for name in names[:LISTED]))
        if (grouping := Grouping.model_validate_json(data)).by or lines:
            found.append(Grouped(capability, grouping, lines, len(names) > LISTED))
    return found


async def _line(store: Store, capability: str, name: str) -> Line:
    group = await store.change(groups.read_group, capability, name)
    return Line(
        name, group, [task_id for task_id, _ in await store.line(groups.line_of(capability, name), NAMED)]
    )


async def budget_states(store: Store) -> list[BudgetState]:
    (stored,), now = await store.rows(budgets.BUDGETS), await store.now()
    found = []
    for name, data in sorted(stored.items()):
        spending = budgets.Spending.model_validate_json(data)
        gauges = [
            Gauge(unit, limit, sum(spending.window(unit, limit, now).values()))
            for unit, limit in sorted(spending.limits.items())
        ]
        found.append(BudgetState(name, gauges, max(spending.paused_until - now, 0)))
    return found


async def on_budgets(store: Store) -> list[Record]:
    """Those of the newest running tasks whose handlers wait for a budget."""
    return [
        record for record in await store.find(Query(Status.RUNNING, limit=RUNNING_READ)) if record.on_budget
    ]
