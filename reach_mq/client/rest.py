"""The bodies that the gateway and its client exchange."""

from __future__ import annotations

from pydantic import Field

from reach_mq.protocol.messages import ErrorInfo, Model, Reply


class Problem(Model):
    """The body of every answer with a status of 400 or above."""

    error: ErrorInfo
    task_id: str | None = None
    idempotency_key: str | None = Field(None, description="With `unconfirmed`: submit again with this key.")
    reply: Reply | None = Field(None, description="The reply of a task that was rejected.")
