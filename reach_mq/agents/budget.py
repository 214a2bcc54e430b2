"""A quota that several capabilities share, and the block in which a handler spends of it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, MutableMapping
from decimal import Decimal
from numbers import Real
from typing import Any, Protocol

from reach_mq.agents.reports import retry_seconds
from reach_mq.client.sync import Bridge
from reach_mq.protocol.errors import ConfigError, Fail
from reach_mq.store.budgets import Limit, Quota

_LIMIT = re.compile(r"\s*(\d[\d_]*(?:\.\d+)?)\s*/\s*(\d*)\s*(s|min|h|d)\s*")
_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86400}
_NAME = re.compile(r"[\w.:/-]{1,100}")
MAX_UNITS = 32
MAX_AMOUNT = 10**15  # sums of such amounts stay finite, and whole ones exact


class Budget:
    """`Budget("openai", requests="600/min", tokens="200000/min")`. All with one name are one, across the fleet."""

    def __init__(self, name: str, /, **limits: str | None) -> None:
        self.name = _checked("A budget's name", name)
        self.limits = {unit: text for unit, text in limits.items() if text is not None}
        parsed = {_checked("A unit", unit): _limit(name, unit, text) for unit, text in self.limits.items()}
        self._quota = Quota(name, parsed)

    def __repr__(self) -> str:
        return f"Budget({', '.join([repr(self.name), *(f'{unit}={text!r}' for unit, text in self.limits.items())])})"


def _checked(what: str, name: object) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ConfigError(f"{what} has 1 to 100 letters, digits and `_.:/-`, not {name!r:.60}.")
    return name


def _limit(budget: str, unit: str, text: object) -> Limit:
    found = _LIMIT.fullmatch(text) if isinstance(text, str) else None
    limit = (
        Limit(float(found[1].replace("_", "")), int(found[2] or 1) * _SECONDS[found[3]]) if found else None
    )
    if not limit or not all(limit):
        raise ConfigError(
            f"The limit for `{unit}` of the budget `{budget}` is {text!r:.60}. "
            'Write it as "10/s", "600/min", "1000/h", "50000/d" or "100/10s".'
        )
    return limit


def _amount(given: object) -> float | None:
    if isinstance(given, bool) or not isinstance(given, Real | Decimal):
        return None
    try:
        number = float(given)
    except (OverflowError, ValueError):
        return None
    return number if 0 <= number <= MAX_AMOUNT else None


class Spender(Protocol):
    """The attempt's side. Only plain data crosses it."""

    async def admit(self, quota: Quota, estimate: dict[str, float]) -> str:
        """Wait until it fits. Gives the ticket with which it must be settled."""

    async def settle(self, ticket: str, spent: dict[str, float]) -> None: ...
    async def pause(self, budget: str, seconds: float) -> None: ...


class _Amounts(MutableMapping[str, float]):
    def __init__(self, spender: Spender, budget: Budget, estimate: Mapping[str, Any]) -> None:
        if not isinstance(budget, Budget):
            raise ConfigError(
                '`ctx.spend` takes a budget first, such as `Budget("openai", requests="600/min")`.'
            )
        self._spender, self._budget, self._quota = spender, budget, budget._quota
        self._amounts: dict[str, float] = {"requests": 1}
        self._ticket: str | None = None
        self.update(estimate)
        self._refuse_if_too_large()

    def _refuse_if_too_large(self) -> None:
        budget = self._budget
        for unit, limit in self._quota.limits.items():
            if self.get(unit, 0) > limit.amount:
                message = f"An estimate of {self[unit]:,} {unit} can never fit the budget `{budget.name}`"
                raise Fail(
                    "too_large", f"{message}, of {budget.limits[unit]}. Split the work, or raise the limit."
                )

    def __getitem__(self, unit: str) -> float:
        return self._amounts[unit]

    def __setitem__(self, unit: str, amount: Any) -> None:
        if (number := _amount(amount)) is None:
            raise ConfigError(f"An amount of `{unit}` is a number from 0 up to 1e15, not {amount!r:.60}.")
        if unit not in self._amounts and len(self._amounts) >= MAX_UNITS:
            raise ConfigError(f"One `ctx.spend` has at most {MAX_UNITS} units.")
        self._amounts[_checked("A unit", unit)] = int(number) if number.is_integer() else number

    def __delitem__(self, unit: str) -> None:
        del self._amounts[unit]

    def __iter__(self) -> Iterator[str]:
        return iter(self._amounts)

    def __len__(self) -> int:
        return len(self._amounts)

    def __repr__(self) -> str:
        return f"Spent({self._amounts})"

    async def _admit(self) -> None:
        self._refuse_if_too_large()  # the estimate may have been changed since it was made
        self._ticket = await self._spender.admit(self._quota, dict(self))

    async def _settle(self) -> None:
        assert self._ticket
        await self._spender.settle(self._ticket, dict(self))

    async def _pause(self, seconds: Any) -> None:
        if (number := retry_seconds(seconds)) is None:
            raise ConfigError(f"`pause` takes seconds, as a number or as text, not {seconds!r:.60}.")
        await self._spender.pause(self._quota.name, number)


class Spent(_Amounts):
    """The amount of each unit: at first the estimate. What it holds at the end of the block is what counts."""

    async def __aenter__(self) -> Spent:
        await self._admit()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._settle()

    async def pause(self, seconds: float | str) -> None:
        """Hold the budget for the whole fleet, as after a 429."""
        await self._pause(seconds)


class SyncSpent(_Amounts):
    """`Spent`, blocking."""

    def __init__(self, bridge: Bridge, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._bridge = bridge

    def __enter__(self) -> SyncSpent:
        self._bridge.run(self._admit())
        return self

    def __exit__(self, *_: object) -> None:
        self._bridge.run(self._settle())

    def pause(self, seconds: float | str) -> None:
        self._bridge.run(self._pause(seconds))
