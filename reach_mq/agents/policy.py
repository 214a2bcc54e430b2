"""A capability's rules for time, retries and load."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from reach_mq.protocol.durations import RATE_EXAMPLES, amount_and_period
from reach_mq.protocol.errors import Relayed, Unavailable
from reach_mq.protocol.messages import MAX_DELAY

MAX_BACKOFF = 300
Delay = Annotated[float, Field(ge=0, le=MAX_DELAY)]


class Policy(BaseModel):
    """`timeout` and `retries` come from the settings unless the capability names them."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    timeout: float | None = Field(None, gt=0)
    retries: int = Field(0, ge=0)
    retry_on: tuple[type[BaseException], ...] | type[BaseException] | Callable[[BaseException], bool] = ()
    backoff: Delay | Annotated[list[Delay], Field(min_length=1)] = 1
    repeatable: bool = True
    concurrency: int = Field(16, ge=1, le=65535)
    rate: str | None = None
    breaker: int | None = Field(10, ge=1)
    preferred: bool = False
    isolate: bool = False
    keep_params: bool = False
    durable: bool = False
    group_by: str | None = Field(None, min_length=1, max_length=200)
    per_group: int = Field(1, ge=1, le=10_000)

    @field_validator("rate")
    @classmethod
    def _is_a_rate(cls, rate: str | None) -> str | None:
        if rate is not None and not amount_and_period(rate):
            raise ValueError(f"write it as {RATE_EXAMPLES}")
        return rate

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.durable and not self.repeatable:
            raise ValueError(
                "a durable handler runs again, so it cannot have `repeatable=False`. "
                "Give that to the step: `ctx.step(name, function, repeatable=False)`"
            )
        if self.per_group != 1 and not self.group_by:
            raise ValueError('`per_group` needs a `group_by`, such as "conversation_id" or "meta.tenant"')
        return self

    def with_defaults(self, timeout: float, retries: int) -> Policy:
        defaults = {"timeout": timeout, "retries": retries}
        return self.model_copy(update={k: v for k, v in defaults.items() if k not in self.model_fields_set})

    @property
    def interval(self) -> float | None:
        """Seconds between two starts, across the fleet."""
        if not (rate := amount_and_period(self.rate)):
            return None
        starts, period = rate
        return period / starts

    def is_transient(self, error: BaseException) -> bool:
        if isinstance(error, Relayed):
            return error.transient  # `retry_on` must see the real exception, so that was judged at the time
        if isinstance(error, ConnectionError | TimeoutError | Unavailable):
            return True
        if isinstance(self.retry_on, tuple | type):
            return isinstance(error, self.retry_on)
        try:
            return bool(self.retry_on(error))
        except Exception:
            return False  # as when it reads an attribute that this error does not have

    def delay(self, retries_spent: int, jitter: float) -> float:
        """`jitter` is from 0 to 1, and adds up to a quarter."""
        if isinstance(self.backoff, list):
            return self.backoff[min(retries_spent, len(self.backoff) - 1)]
        doubled: float = self.backoff * 2 ** min(retries_spent, 40) * (1 + jitter / 4)
        return min(doubled, max(MAX_BACKOFF, self.backoff))
