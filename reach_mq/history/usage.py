"""Adding up what was spent from budgets, and putting it into words."""

from __future__ import annotations

import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Mapping

from reach_mq.protocol.messages import Usage


def add_amounts(total: dict[str, int | float], amounts: Mapping[str, float]) -> None:
    for unit, amount in amounts.items():
        # Sums of prices would otherwise show the errors of binary fractions.
        total[unit] = round(total.get(unit, 0) + amount, 9)


def added_up(usages: Iterable[Usage]) -> Usage:
    total: Usage = {}
    for usage in usages:
        for budget, amounts in usage.items():
            add_amounts(total.setdefault(budget, {}), amounts)
    return total


def by_meta(db: sqlite3.Connection, key: str, since: float) -> dict[str | None, Usage]:
    """What the tasks that were created since then, and have ended, spent. None is for those without the key."""
    sql = """
        SELECT (SELECT value FROM json_each(tasks.meta) WHERE key = ?), budget.key, unit.key, sum(unit.value)
        FROM tasks INDEXED BY spenders, json_each(CAST(usage AS TEXT)) AS budget, json_each(budget.value) AS unit
        WHERE usage IS NOT NULL AND at >= ? GROUP BY 1, 2, 3
    """
    found: dict[str | None, Usage] = defaultdict(dict)
    for value, budget, unit, amount in db.execute(sql, (key, since)):
        add_amounts(found[value].setdefault(budget, {}), {unit: amount})
    return found


def amounts_in_words(amounts: Mapping[str, float]) -> str:
    return ", ".join(
        f"{amount:,.9f}".rstrip("0").rstrip(".") + f" {unit}" for unit, amount in sorted(amounts.items())
    )


def usage_in_words(usage: Usage) -> str:
    return "; ".join(f"{budget}: {amounts_in_words(amounts)}" for budget, amounts in sorted(usage.items()))
