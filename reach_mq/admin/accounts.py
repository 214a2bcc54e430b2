"""What has been spent from budgets, by the store's accounts."""

from __future__ import annotations

from collections import defaultdict
from datetime import datetime
from typing import Literal

from pydantic import Field
from pydantic_core import from_json

from reach_mq.fabric.connection import FabricConnection
from reach_mq.history.traces import utc_datetime
from reach_mq.history.usage import add_amounts
from reach_mq.protocol.durations import seconds_in
from reach_mq.protocol.errors import ConfigError, ReachError, did_you_mean
from reach_mq.protocol.messages import Model
from reach_mq.store import budgets
from reach_mq.store.base import Store

By = Literal["tenant", "capability", "budget"]
TABLES_AT_ONCE = 24  # each may have a row for every tenant


class Account(Model):
    name: str | None = Field(description="The tenant, capability or budget. Null for tasks with no tenant.")
    budget: str
    amounts: dict[str, int | float] = Field(description="By unit. An open spend counts with its estimate.")


class UsageReport(Model):
    by: By
    since: datetime = Field(description="Where the accounts that were read begin: on a whole minute or hour.")
    until: datetime
    accounts: list[Account] = Field(description="By name. Different budgets are never added together.")
    note: str | None = Field(None, description="Says so if the accounts do not go back as far as was asked.")


async def report(fabric: FabricConnection, by: By, since: str, budget: str | None = None) -> UsageReport:
    """`since` is an age, such as `1d`. Raises code `budget_not_found`."""
    if (age := seconds_in(since)) is None:
        raise ConfigError(f"`since` takes seconds, or an age such as 10m, 2h, 1d or 4w, not `{since:.40}`.")
    store = await fabric.store()
    await store.require_upgrade("budgets")
    now = await store.now()
    starts, tables = zip(*budgets.accounts_between(now - age, now), strict=True)
    accounts = await _add_up(store, tables, by, budget)
    if budget is not None and not accounts:
        await _require_budget(store, budget)
    found = UsageReport(by=by, since=utc_datetime(starts[0]), until=utc_datetime(now), accounts=accounts)
    if starts[0] > now - age:
        days = (now - starts[0]) // budgets.DAY
        found.note = f"The accounts go back only {days:.0f} days, so older use is missing."
    return found


async def _add_up(store: Store, tables: tuple[str, ...], by: By, only: str | None) -> list[Account]:
    totals: defaultdict[tuple[str | None, str], dict[str, int | float]] = defaultdict(dict)
    for start in range(0, len(tables), TABLES_AT_ONCE):
        for rows in await store.rows(*tables[start : start + TABLES_AT_ONCE]):
            for key, amounts in rows.items():
                names = dict(zip(("budget", "capability", "tenant"), from_json(key), strict=True))
                if only in (None, names["budget"]):
                    add_amounts(totals[names[by], names["budget"]], from_json(amounts))
    accounts = [Account(name=name, budget=budget, amounts=each) for (name, budget), each in totals.items()]
    return sorted(accounts, key=lambda account: (account.name is None, account.name, account.budget))


async def _require_budget(store: Store, name: str) -> None:
    """A slip in its name must not read as if nothing had been spent."""
    (known,) = await store.rows(budgets.BUDGETS)
    if name not in known:
        hint = did_you_mean(name, known) or " `reach usage` lists those that are in use."
        raise ReachError(
            "budget_not_found", f"Nothing has ever been spent from a budget `{name:.200}`.{hint}"
        )
