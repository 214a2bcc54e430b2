"""The messages of a task: request, updates, reply and dead letter. And what callers get besides."""

from __future__ import annotations

import builtins
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Any, Literal, TypeVar, overload

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field
from pydantic_core import to_json

from reach_mq.protocol.aliases import reader_for
from reach_mq.protocol.errors import ReachError
from reach_mq.protocol.files import current_storage
from reach_mq.protocol.meta import Meta

T = TypeVar("T")

DEFAULT_PRIORITY = 4
MAX_DELAY = 30 * 86400
# Bounded, because arithmetic near the ends of the calendar overflows.
Moment = Annotated[
    AwareDatetime, Field(ge=datetime(1970, 1, 2, tzinfo=UTC), lt=datetime(9000, 1, 1, tzinfo=UTC))
]


def utc_now() -> datetime:
    return datetime.now(UTC)


def new_task_id() -> str:
    # Ids that sort by time keep the store's index writes on one page.
    return f"{time.time_ns() // 1_000_000:012x}{os.urandom(10).hex()}"


def new_trace_id() -> str:
    return os.urandom(16).hex()


class Status(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    RETRYING = "retrying"
    WAITING = "waiting"
    SUCCEEDED = "succeeded"
    REJECTED = "rejected"
    FAILED = "failed"
    TIMEOUT = "timeout"
    CANCELLED = "cancelled"

    @property
    def ended(self) -> bool:
        return self not in (Status.QUEUED, Status.RUNNING, Status.RETRYING, Status.WAITING)


class Model(BaseModel):
    # Most programs use few of the models, so each is built on first use.
    model_config = ConfigDict(defer_build=True)


class Wire(Model):
    version: Literal[1] = 1


# What is stored or sent on keeps the fields of later versions, so that an older process erases none.
_KEEPS_UNKNOWN_FIELDS = ConfigDict(extra="allow")


class Request(Wire):
    """Asks for one task. Every field is optional."""

    model_config = _KEEPS_UNKNOWN_FIELDS

    type: Literal["request"] = "request"
    task_id: str = Field("", max_length=200)
    capability: str = Field("", description="For readers only: the queue decides the capability.")
    params: dict[str, Any] = Field(default_factory=dict)
    meta: Meta | None = Field(
        None, repr=False, description="Inherited by children. Keys that start with `_` are shown nowhere."
    )
    created_at: Moment | None = None
    deadline: Moment | None = None
    timeout_ms: float | None = Field(
        None, ge=0, le=1e12, description="From first receipt, without a deadline."
    )
    not_before: Moment | None = Field(None, description="Set by `delay`.")
    trace_id: str = Field("", max_length=200)
    traceparent: str | None = Field(None, max_length=200, description="The caller's W3C span.")
    tracestate: str | None = Field(None, max_length=2000, description="The W3C state of that span.")
    parent_id: str | None = Field(None, max_length=200)
    attached: bool = Field(False, description="Cancelled when its parent is.")
    step: str | None = Field(None, max_length=500, description="With a step, other params are no conflict.")
    path: list[str] = Field(default_factory=list, description="The capabilities above this task.")
    idempotency_key: str | None = Field(None, max_length=500)
    priority: int = Field(DEFAULT_PRIORITY, ge=0, le=9)
    attempt: int = Field(1, ge=1, le=2**31)
    agent: str | None = Field(None, max_length=101, description="`name` or `name@version`.")
    updates: bool = Field(False, description="Store the updates, and send them to `reply_to`.")
    live: bool = Field(False, description="Send the updates to `reply_to`.")
    batch: bool = Field(False, description="The reader of `reply_to` understands `replies` messages.")
    callback_url: str | None = Field(None, max_length=2000, pattern=r"^https?://\S+$")
    topic: str | None = Field(None, pattern=r"^[A-Za-z0-9_.:-]{1,200}$")
    replay_of: str | None = Field(None, max_length=200)
    requires: list[str] | None = Field(None, description="Features without which no worker may run it.")
    refused_by: list[str] | None = Field(None, description="The releases that could not take its params.")
    parent_recorded: bool | None = Field(None, description="A parent without a record has ended long ago.")
    variant: list[int] | None = Field(
        None,
        description="For each step down to this one, how often its parent has changed its params after a failure. "
        "Leading zeros are left out.",
    )
    first_key: str | None = Field(None, max_length=500, description="Of a step that has got another key.")
    scheduled_at: Moment | None = Field(None, description="The tick of the schedule that has made it.")
    space: str | None = Field(
        None,
        max_length=50,
        description="The token that has sent it, or an ancestor. Its key and group are apart.",
    )
    called_by: str | None = Field(None, max_length=50, description="The agent of its parent.")

    @property
    def key(self) -> str:
        return self.idempotency_key or self.task_id

    @property
    def has_files(self) -> bool:
        return "files" in (self.requires or ())

    def require(self, feature: str) -> None:
        self.requires = sorted({*(self.requires or ()), feature})

    def seconds_left(self, now: Callable[[], float] = time.time) -> float | None:
        return max(self.deadline.timestamp() - now(), 0) if self.deadline else None

    def seconds_until_due(self) -> float:
        return max(self.not_before.timestamp() - time.time(), 0) if self.not_before else 0


class ErrorInfo(Model):
    """Why a task did not succeed."""

    model_config = _KEEPS_UNKNOWN_FIELDS

    code: str
    message: str = ""
    details: dict[str, Any] | None = None


Usage = dict[str, dict[str, int | float]]


def _is_empty(value: object) -> bool:
    return not value


class Reply(Wire):
    """How a task ended."""

    __slots__ = ("_storage",)  # see `with_storage`
    model_config = _KEEPS_UNKNOWN_FIELDS

    type: Literal["reply"] = "reply"
    task_id: str = ""
    trace_id: str = ""
    capability: str = ""
    status: Status
    result: Any = None
    error: ErrorInfo | None = None
    runtime_ms: float = 0
    attempts: int = 0
    agent: str | None = None
    instance: str | None = None
    replayed: bool = False
    chunks: int = Field(0, description="How many chunks the last attempt emitted.")
    streamed: bool = Field(False, description="The result is the list of the chunks.")
    usage: Usage = Field(
        default_factory=dict,
        exclude_if=_is_empty,
        description="What its own attempts spent, by budget and unit.",
    )

    @property
    def ok(self) -> bool:
        return self.status is Status.SUCCEEDED

    @overload
    def unwrap(self, type: None = None) -> Any: ...
    @overload
    def unwrap(self, type: builtins.type[T]) -> T: ...
    def unwrap(self, type: Any = None) -> Any:
        """The result, validated as `type` if one is given. Raises `TaskError` unless the task succeeded."""
        if not self.ok:
            raise TaskError(self)
        if type is None:
            return self.result
        token = current_storage.set(getattr(self, "_storage", None) or current_storage.get())
        try:
            return reader_for(type).validate_json(to_json(self.result))
        finally:
            current_storage.reset(token)


def with_storage(reply: Reply, storage: object) -> Reply:
    """The files that `unwrap` gives will read from the storage of the client that got the reply."""
    object.__setattr__(reply, "_storage", storage)
    return reply


class TaskError(ReachError):
    """A task did not succeed. `reply` has the whole story."""

    def __init__(self, reply: Reply) -> None:
        code, message = (reply.error.code, reply.error.message) if reply.error else (reply.status, "")
        super().__init__(code, message, task_id=reply.task_id)
        self.reply = reply

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


def error_reply(
    request: Request, status: Status, code: str, message: str, details: dict[str, Any] | None = None
) -> Reply:
    return Reply(
        task_id=request.task_id,
        trace_id=request.trace_id,
        capability=request.capability,
        status=status,
        error=ErrorInfo(code=code, message=message, details=details),
    )


def rejection(request: Request, code: str, message: str) -> TaskError:
    """The error for a task that no handler will see."""
    return TaskError(error_reply(request, Status.REJECTED, code, message))


class Replies(Wire):
    """Replies that were ready together, for a request that set `batch`."""

    type: Literal["replies"] = "replies"
    replies: list[Reply]


UpdateKind = Literal["progress", "chunk", "wait", "rewind"]


def _is_none(value: object) -> bool:
    return value is None


class Update(Model):
    """One piece of news from a running task. The data of a `progress` has `fraction` and `message`.

    Only a durable task sends the other two kinds. The data of a `wait` is the wait that has opened, and that of
    a `rewind` is the number of chunks that stand.
    """

    seq: int
    attempt: int
    kind: UpdateKind
    data: Any = None
    durable: bool | None = Field(
        None, exclude_if=_is_none, description="A new attempt voids no chunk; only a `rewind` does."
    )
    step: str | None = Field(None, exclude_if=_is_none, description="The step that emitted the chunk.")


class Updates(Wire):
    """Updates of one task, in order. A message may come twice."""

    type: Literal["updates"] = "updates"
    task_id: str
    updates: list[Update]


class DeadLetter(Wire):
    """A task that needs a person, with the reason and the message that asked for it."""

    type: Literal["dead_letter"] = "dead_letter"
    task_id: str
    trace_id: str = ""
    capability: str = ""
    idempotency_key: str | None = None
    status: Status = Status.FAILED
    error: ErrorInfo
    attempts: int = 0
    dead_at: AwareDatetime | None = None
    body: str = ""
    encoding: Literal["utf-8", "base64"] = "utf-8"


@dataclass(frozen=True)
class Route:
    """Send `text`, the whole message or one part of it, to `capability`. `score` is the fit, from 0 to 1."""

    capability: str
    text: str
    score: float


@dataclass(frozen=True)
class Wait:
    """An open `ctx.wait`. A signal to `task_id` with this `name` answers it, with data that fits `schema`."""

    task_id: str
    name: str
    question: Any
    schema: dict[str, Any] | None
    until: datetime | None
