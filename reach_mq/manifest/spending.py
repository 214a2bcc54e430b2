"""Spends on a budget for a function, an HTTP service or a workflow, none of which knows of it."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from reach_mq.agents.budget import Budget, Spent
from reach_mq.agents.context import Context
from reach_mq.agents.results import Chunks
from reach_mq.manifest.endpoint import TooManyRequests, retry_after
from reach_mq.manifest.paths import MISSING, Steps, follow, show
from reach_mq.manifest.sharing import Spend
from reach_mq.store.journal import OUR_OWN


@dataclass(frozen=True)
class Meter:
    budget: Budget
    spend: Spend
    durable: bool

    async def __call__(self, ctx: Context, run: Callable[[], Awaitable[Any]]) -> Any:
        if self.durable:
            # It runs again after each wait. As a step, the estimate is spent only on the first run.
            await ctx.step(f"{OUR_OWN}spend", self._spend_estimate, ctx)
            return await run()
        async with ctx.spend(self.budget, **self.spend.estimate) as spent:
            if ctx.cancelled:  # a `def` could no longer be stopped once it has its thread
                raise asyncio.CancelledError
            try:
                result = await run()
            except Exception as error:
                if refusal := _refusal_behind(error):
                    await _back_off(spent, refusal)
                raise
            self._settle(ctx, spent, result)
            return result

    async def _spend_estimate(self, ctx: Context) -> None:
        async with ctx.spend(self.budget, **self.spend.estimate):
            pass

    def _settle(self, ctx: Context, spent: Spent, result: Any) -> None:
        for unit, paths in self.spend.settle.items():
            amounts = [_amount_at(result, path) for path in paths]
            if None in amounts:
                # The work is done and paid for, so this must not fail the task.
                ctx.log.warning(
                    "the result has no amount where `settle` says, so the estimate counts",
                    budget=self.budget.name,
                    unit=unit,
                    path=show(paths[amounts.index(None)]),
                )
            else:
                spent[unit] = sum(filter(None, amounts))


def _amount_at(result: Any, path: Steps) -> float | None:
    """A stream has its usage in one of its last chunks. Some services send numbers as text."""
    found = (follow(each, path) for each in (reversed(result) if isinstance(result, Chunks) else [result]))
    value: Any = next((each for each in found if each is not MISSING and each is not None), None)
    try:
        return None if isinstance(value, bool) or not 0 <= float(value) < math.inf else float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _refusal_behind(error: BaseException) -> TooManyRequests | None:
    """The errors of httpx, requests and the models' SDKs all have a `response`."""
    if isinstance(error, TooManyRequests):
        return error
    for each in (error, error.__cause__):
        response: Any = getattr(each, "response", None)
        if getattr(response, "status_code", None) == 429:
            return TooManyRequests(retry_after(str(getattr(response, "headers", {}).get("Retry-After", ""))))
    return None


async def _back_off(spent: Spent, refusal: TooManyRequests) -> None:
    """A refused request counts, but has used nothing else."""
    spent.update(dict.fromkeys(spent.keys() - {"requests"}, 0))
    if refusal.after:
        await spent.pause(refusal.after)
