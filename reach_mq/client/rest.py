"""The bodies that the gateway and its client exchange."""

from __future__ import annotations

from typing import Any

from pydantic import ConfigDict, Field, model_validator

from reach_mq.client.requests import MAX_TIMEOUT
from reach_mq.protocol.errors import did_you_mean
from reach_mq.protocol.messages import DEFAULT_PRIORITY, MAX_DELAY, ErrorInfo, Model, Reply, Status
from reach_mq.protocol.meta import Meta


class Order(Model):
    """What a caller sends. A misspelt field is refused, because ignoring it would change what happens."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, defer_build=False)

    @model_validator(mode="before")
    @classmethod
    def _name_the_unknown(cls, data: Any) -> Any:
        for name in data if isinstance(data, dict) else ():
            if name not in cls.model_fields:
                hint = did_you_mean(name, cls.model_fields) or f" Known: {', '.join(cls.model_fields)}."
                raise ValueError(f"Unknown field `{name:.60}`.{hint}")
        return data


class Submission(Order):
    """A task, with the options of `Client.submit`. Times are in seconds."""

    capability: str = Field(max_length=200, examples=["text.summarize"])
    params: dict[str, Any] | None = None
    meta: Meta | None = Field(None, repr=False, description="Strings that the task and its children carry.")
    expires: float | None = Field(None, ge=0, le=MAX_TIMEOUT, description="A deadline, after `delay`.")
    delay: float | None = Field(None, ge=0, le=MAX_DELAY)
    callback_url: str | None = Field(None, max_length=2000, pattern=r"^https?://\S+$")
    topic: str | None = Field(None, pattern=r"^[A-Za-z0-9_.:-]{1,200}$")
    updates: bool = Field(True, description="Store progress and chunks, for `/events`.")
    reply: bool = Field(True, description="With false, `wait` polls the store for the reply.")
    priority: int = Field(DEFAULT_PRIORITY, ge=0, le=9)
    idempotency_key: str | None = Field(None, min_length=1, max_length=500)
    trace_id: str | None = Field(None, max_length=200)
    agent: str | None = Field(None, max_length=101, description="`name` or `name@version`.")
    require_agent: bool = False
    fail_fast: bool = Field(False, description="Refuse with `circuit_open` while every breaker is open.")
    task_id: str | None = Field(None, max_length=200, description="The same id again is the same task.")


class Accepted(Model):
    """A task that is recorded, and has not ended within the wait."""

    task_id: str
    trace_id: str
    status: Status


class Problem(Model):
    """The body of every answer with a status of 400 or above."""

    error: ErrorInfo
    task_id: str | None = None
    idempotency_key: str | None = Field(None, description="With `unconfirmed`: submit again with this key.")
    reply: Reply | None = Field(None, description="The reply of a task that was rejected.")
