"""Budgets: what has been admitted within each limit's period, and the accounts. Rules like those of `rules.py`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pydantic import Field
from pydantic_core import from_json, to_json

from reach_mq.protocol.codec import encode
from reach_mq.protocol.messages import Status
from reach_mq.protocol.meta import tenant_of
from reach_mq.store.parts import Stored
from reach_mq.store.records import Ledger, Record
from reach_mq.store.retention import rewrite

Amounts = Mapping[str, float]
BUDGETS = "budgets"
BUCKETS = 200  # in a period
MINUTE, HOUR, DAY = 60, 3600, 86400
#: For how long the accounts of each minute and of each hour are kept.
ACCOUNTS = {MINUTE: 2 * DAY, HOUR: 92 * DAY}


class Limit(NamedTuple):
    amount: float
    period: float

    @property
    def travel(self) -> float:
        """A provider counts a call from when it arrives. That is taken to be within this long of its admission."""
        return max(0.5, self.period / 20)


class Quota(NamedTuple):
    name: str
    limits: Mapping[str, Limit]  # by unit


class Ask(NamedTuple):
    task_id: str
    ticket: str
    amounts: Amounts
    waited: float = 0


class Starved(Stored):
    """The ask that has waited longest. Others leave room for it, or small ones could keep it out for good."""

    ticket: str
    amounts: dict[str, float]
    since: float
    until: float


class Spending(Stored):
    limits: dict[str, Limit] = Field(default_factory=dict)  # the latest that a worker has applied
    # For each unit and period, the amount in each bucket, by its number since 1970.
    windows: dict[str, dict[int, float]] = Field(default_factory=dict)
    paused_until: float = 0
    starved: Starved | None = None

    def window(self, unit: str, limit: Limit, now: float) -> dict[int, float]:
        name, oldest = f"{unit}/{limit.period:.10g}", _bucket(now, limit) - BUCKETS
        self.windows[name] = {
            at: used for at, used in self.windows.get(name, {}).items() if at >= oldest and used
        }
        return self.windows[name]


def admit(ledger: Ledger, quota: Quota, asks: Sequence[Ask]) -> tuple[int, float]:
    """Admit them in order, as far as they fit. Gives how many did, and the seconds until the next will."""
    spending, now = _load(ledger, quota.name), ledger.now
    windows = {unit: spending.window(unit, limit, now) for unit, limit in quota.limits.items()}
    admitted, pause, starved = 0, 0.0, spending.starved
    for ask in asks:
        record = ledger.record(ask.task_id)
        if not record or ask.ticket not in (record.spends or ()):
            if (pause := _time_until_room(spending, quota, windows, ask, now)) > 0:
                break
            for unit, limit in quota.limits.items():
                _add(windows[unit], _bucket(now + limit.travel, limit), ask.amounts.get(unit, 0))
            if record:
                record.spends, record.on_budget = {**(record.spends or {}), ask.ticket: now}, None
                _account(ledger, record, quota.name, ask.amounts, now)
        admitted += 1
    if admitted or spending.starved is not starved:
        spending.limits = dict(quota.limits)
        ledger.put_row(BUDGETS, quota.name, encode(spending))
    return admitted, pause


def _time_until_room(
    spending: Spending, quota: Quota, windows: dict[str, dict[int, float]], ask: Ask, now: float
) -> float:
    starved, since = spending.starved, now - ask.waited
    must_yield = starved and starved.until > now and starved.ticket != ask.ticket and starved.since < since
    pause = spending.paused_until - now
    for unit, limit in quota.limits.items():
        reserved = starved.amounts.get(unit, 0) if starved and must_yield else 0
        excess = sum(windows[unit].values()) + ask.amounts.get(unit, 0) + reserved - limit.amount
        for bucket, used in sorted(windows[unit].items()) if excess > 1e-9 else ():
            pause = max(pause, (bucket + BUCKETS + 0.001) * limit.period / BUCKETS - now)
            if (excess := excess - used) <= 1e-9:
                break
        if starved and reserved and excess > 1e-9:  # even an empty window has no room for both
            pause = max(pause, starved.until - now)
    if not must_yield and pause <= 0:
        spending.starved = None
    elif not must_yield:
        _note_if_starved(spending, quota, ask, now)
    return pause


def _note_if_starved(spending: Spending, quota: Quota, ask: Ask, now: float) -> None:
    """Others leave room for an estimate that has waited two periods. The note lapses soon, in case its worker dies."""
    shortest = min((limit.period for limit in quota.limits.values()), default=math.inf)
    noted = spending.starved
    is_noted = noted and noted.ticket == ask.ticket and noted.until > now + 1
    if ask.waited > 2 * shortest and not is_noted:
        since = now - ask.waited
        spending.starved = Starved(ticket=ask.ticket, amounts=dict(ask.amounts), since=since, until=now + 2)


def settle(ledger: Ledger, quota: Quota, ask: Ask, spent: Amounts) -> None:
    """Put what was really spent in the place of the estimate."""
    record = ledger.record(ask.task_id)
    if not record or not record.spends or ask.ticket not in record.spends:
        return
    admitted_at, spending, now = record.spends.pop(ask.ticket), _load(ledger, quota.name), ledger.now
    for unit, limit in quota.limits.items():
        window, estimate, amount = (
            spending.window(unit, limit, now),
            ask.amounts.get(unit, 0),
            spent.get(unit, 0),
        )
        _add(window, _bucket(admitted_at + limit.travel, limit), -estimate)
        _add(window, _bucket(min(now, admitted_at + limit.travel), limit), min(amount, estimate))
        _add(window, _bucket(now, limit), max(amount - estimate, 0))
    if quota.limits:
        ledger.put_row(BUDGETS, quota.name, encode(spending))
    record.spends = record.spends or None
    difference = {unit: spent.get(unit, 0) - ask.amounts.get(unit, 0) for unit in {**ask.amounts, **spent}}
    _account(ledger, record, quota.name, difference, admitted_at)


def pause(ledger: Ledger, name: str, seconds: float) -> None:
    spending = _load(ledger, name)
    spending.paused_until = max(spending.paused_until, ledger.now + seconds)
    ledger.put_row(BUDGETS, name, encode(spending))


def note_waiting(ledger: Ledger, task_id: str, token: str, name: str | None) -> None:
    """A note is written beside the run that has this token, so it may come when that run is over."""
    record = ledger.record(task_id)
    if record and record.status is Status.RUNNING and record.token == token and record.on_budget != name:
        record.on_budget = name
        rewrite(ledger, record)


def accounts_between(since: float, now: float) -> Iterator[tuple[float, str]]:
    """The tables that cover that time, each with its start. A row's name is a budget, a capability and a tenant."""
    since = max(since, now - ACCOUNTS[HOUR] + DAY)
    size = MINUTE if since > now - ACCOUNTS[MINUTE] + HOUR else HOUR
    start = int(since // size * size)
    while start <= now:
        size = MINUTE if start % HOUR else HOUR
        yield start, f"usage:{size}:{start}"
        start += size


def _account(ledger: Ledger, record: Record, budget: str, amounts: Amounts, at: float) -> None:
    usage = record.usage or {}
    record.usage = {**usage, budget: _sum(usage.get(budget, {}), amounts)}
    if record.reply:  # it was ended from outside, and its handler has only now left the block
        record.reply.usage = record.usage
    rewrite(ledger, record)
    name = to_json([budget, record.capability, tenant_of(record.meta)]).decode()
    for size, kept in ACCOUNTS.items() if any(amounts.values()) else ():
        start = int(at // size * size)
        table = f"usage:{size}:{start}"
        total = _sum(from_json(ledger.row(table, name) or b"{}"), amounts)
        ledger.put_row(table, name, to_json(total), start + kept)


def _sum(one: Amounts, other: Amounts) -> dict[str, float]:
    # Sums of prices would otherwise show the errors of binary fractions.
    return {unit: round(one.get(unit, 0) + other.get(unit, 0), 9) for unit in {**one, **other}}


def _bucket(at: float, limit: Limit) -> int:
    """It counts until a period after its end."""
    return math.ceil(at * BUCKETS / limit.period)


def _add(window: dict[int, float], bucket: int, amount: float) -> None:
    window[bucket] = max(round(window.get(bucket, 0) + amount, 9), 0)


def _load(ledger: Ledger, name: str) -> Spending:
    data = ledger.row(BUDGETS, name)
    return Spending.model_validate_json(data) if data else Spending()
