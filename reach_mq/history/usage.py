"""Adding up what was spent from budgets, and putting it into words."""

from __future__ import annotations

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


def amounts_in_words(amounts: Mapping[str, float]) -> str:
    return ", ".join(
        f"{amount:,.9f}".rstrip("0").rstrip(".") + f" {unit}" for unit, amount in sorted(amounts.items())
    )


def usage_in_words(usage: Usage) -> str:
    return "; ".join(f"{budget}: {amounts_in_words(amounts)}" for budget, amounts in sorted(usage.items()))
