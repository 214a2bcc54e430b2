"""A quota that several capabilities share, and the block in which a handler spends of it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, MutableMapping
from decimal import Decimal
from difflib import get_close_matches
from functools import lru_cache
from numbers import Real
from typing import TYPE_CHECKING, Any, Protocol

from reach_mq.agents.reports import retry_seconds, seconds_until
from reach_mq.client.sync import Bridge
from reach_mq.protocol.durations import RATE_EXAMPLES, amount_and_period
from reach_mq.protocol.errors import ConfigError, Fail
from reach_mq.protocol.log import get_logger
from reach_mq.store.budgets import Limit, Quota

log = get_logger("reach_mq.worker")

_NAME = re.compile(r"[\w.:/-]{1,100}")
MAX_UNITS = 32
USUAL_PAUSE = 1.0  # seconds, for a provider that names none
MAX_AMOUNT = 10**15  # sums of such amounts stay finite, and whole ones exact


class Budget:
    """`Budget("openai", requests="600/min", tokens="200000/min")`. All with one name are one, across the fleet."""

    def __init__(self, name: str, /, **limits: str | None) -> None:
        self.name = _checked("A budget's name", name)
        self.limits = {unit: text for unit, text in limits.items() if text is not None}
        parsed = {_checked("A unit", unit): _limit(name, unit, text) for unit, text in self.limits.items()}
        self._quota, self._units = Quota(name, parsed), frozenset(["requests", *limits])

    def __repr__(self) -> str:
        return f"Budget({', '.join([repr(self.name), *(f'{unit}={text!r}' for unit, text in self.limits.items())])})"


def _checked(what: str, name: object) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ConfigError(f"{what} has 1 to 100 letters, digits and `_.:/-`, not {name!r:.60}.")
    return name


def _limit(budget: str, unit: str, text: object) -> Limit:
    if not (rate := amount_and_period(text)):
        raise ConfigError(
            f"The limit for `{unit}` of the budget `{budget}` is {text!r:.60}. Write it as {RATE_EXAMPLES}."
        )
    return Limit(*rate)


@lru_cache(maxsize=256)
def _warn_once_if_misspelt(unit: str, limited: tuple[str, ...]) -> None:
    """Units are free names, so it cannot be refused. But it would escape the limit that was meant."""
    if meant := get_close_matches(unit.lower(), limited, n=1, cutoff=0.82):
        log.warning(
            f"the unit `{unit}` has no limit. Did you mean `{meant[0]}`? If not, give the budget `{unit}=None`."
        )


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
        if unit not in self._amounts:
            raise KeyError(f"Nothing of `{unit}` is spent yet. Give `ctx.spend` an estimate, which may be 0.")
        return self._amounts[unit]

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            raise AttributeError(f'An amount is set as in `spent["{name}"] = ...`.')
        super().__setattr__(name, value)

    def __setitem__(self, unit: str, amount: Any) -> None:
        if (number := _amount(amount)) is None:
            raise ConfigError(f"An amount of `{unit}` is a number from 0 up to 1e15, not {amount!r:.60}.")
        if unit not in self._amounts and len(self._amounts) >= MAX_UNITS:
            raise ConfigError(f"One `ctx.spend` has at most {MAX_UNITS} units.")
        self._amounts[_checked("A unit", unit)] = int(number) if number.is_integer() else number
        if unit not in self._budget._units:
            _warn_once_if_misspelt(unit, tuple(self._budget.limits))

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
        number = USUAL_PAUSE if seconds is None else retry_seconds(seconds)
        if number is None and (number := retry_seconds(seconds_until(str(seconds)))) is None:
            raise ConfigError(f"`pause` takes seconds, or a Retry-After header's value, not {seconds!r:.60}.")
        await self._spender.pause(self._quota.name, number)


class Spent(_Amounts):
    """The amount of each unit: at first the estimate. What it holds at the end of the block is what counts."""

    async def __aenter__(self) -> Spent:
        await self._admit()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._settle()

    async def pause(self, seconds: float | str | None) -> None:
        """Hold the budget for the whole fleet, as after a 429."""
        await self._pause(seconds)

    if not TYPE_CHECKING:  # so that a type checker still finds these mistakes

        def _misused(self, *_):
            raise TypeError("In an `async def`, write `async with ctx.spend(...) as spent:`.")

        __enter__ = __exit__ = __await__ = _misused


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

    def pause(self, seconds: float | str | None) -> None:
        self._bridge.run(self._pause(seconds))
