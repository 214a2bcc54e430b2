"""The events on the stream. They never hold params, results or error messages, which may quote either."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from reach_mq.protocol.messages import Model, Status, Usage, Wire
from reach_mq.protocol.meta import Meta

Kind = Literal[
    "created",
    "routed",
    "passed_on",
    "started",
    "progress",
    "retrying",
    "step_finished",
    "wait_opened",
    "signalled",
    "suspended",
    "finished",
    "tick_skipped",
    "refused",
    "callback_delivered",
    "breaker_opened",
    "breaker_closed",
    "alert",
    "operated",
]


class Event(Model):
    """One thing that happened. Readers skip kinds that they do not know."""

    kind: Kind
    at: float = Field(description="Seconds since 1970, by the sender's clock.")
    capability: str = ""
    task_id: str | None = None
    trace_id: str | None = None
    parent_id: str | None = None
    caller: str | None = Field(None, description="The parent's capability.")
    called_by: str | None = Field(None, description="The parent's agent.")
    step: str | None = None
    name: str | None = Field(
        None,
        description="Of a step, wait, signal or schedule, what a suspended task awaits, or what was done to a task.",
    )
    idempotency_key: str | None = None
    replay_of: str | None = None
    meta: Meta | None = Field(None, description="Without the keys that start with `_`.")
    attempt: int | None = None
    agent: str | None = None
    instance: str | None = None
    status: Status | None = None
    code: str | None = Field(None, description="The error's code, or the alert's name.")
    replayed: bool | None = None
    resumed: bool | None = Field(None, description="This start goes on from a suspension.")
    runtime_ms: float | None = None
    delay_ms: float | None = None
    fraction: float | None = None
    usage: Usage | None = None
    detail: str | None = Field(None, description="What an alert saw, or which setting was changed.")
    by: str | None = Field(None, description="The name of the token that has done it.")
    graph: str | None = Field(None, description="The digest of the graph with which a workflow starts.")


class Events(Wire):
    """A batch of events from one process."""

    type: Literal["events"] = "events"
    events: list[Event]
