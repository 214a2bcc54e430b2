"""What the store keeps of a task, and the words in which workers deal with it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, Required, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config
from pydantic_core import to_json
from typing_extensions import TypedDict

from reach_mq.protocol.codec import explain
from reach_mq.protocol.errors import ConfigError, ReachError
from reach_mq.protocol.messages import ErrorInfo, Reply, Request, Status, Usage, error_reply
from reach_mq.protocol.meta import private, public
from reach_mq.protocol.spaces import whose
from reach_mq.store.parts import (
    Envelope,
    Grouping,
    JournalState,
    ParentLink,
    Parking,
    Place,
    Sent,
    UnconfirmedRelay,
)

Part = Literal["outputs", "waits", "ties"]  # of a journal; see `journal.py`
Key = tuple[str, str]  # a capability, and an idempotency key within it
Variant = list[int]  # see `Request.variant`


class UnreadableRecord(ReachError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            "unreadable_record",
            f"A task's record cannot be read ({reason}). A later reach-mq may have written it: "
            "upgrade this process.",
        )


@dataclass
class Record:
    """One task. Times are seconds since 1970.

    Most tasks use few of its fields, and every rule reads and writes it. So it is no pydantic model, and an
    instance holds only the fields that were set, with any that a later version has written.
    """

    task_id: str
    capability: str
    trace_id: str = ""
    parent_id: str | None = None
    depth: int | None = None  # how many ancestors it has, if it has been parked
    idempotency_key: str | None = None
    space: str | None = None
    submitted: str | None = None  # the digest of the params with which its id was first submitted
    callback_url: str | None = None
    meta: dict[str, str] | None = None  # without its private keys
    private_meta: dict[str, str] | None = field(default=None, repr=False)  # only for a dead letter's replay
    params: dict[str, Any] | None = None  # only with `keep_params`
    updates: bool = False
    status: Status = Status.QUEUED
    created_at: float = 0
    updated_at: float = 0
    deadline: float | None = None
    not_before: float | None = None
    scheduled_at: float | None = None  # the tick of the schedule that has made it
    expires_at: float | None = None

    attempt: int = 1  # the one that runs, or is next
    retries: int = 0  # spent so far; crashes and hand-backs spend none
    crashes: int = 0
    last_error: ErrorInfo | None = None

    # The claim. The task that last ran under a key is its holder: later tasks with that key get its result.
    owner: str | None = None  # the lease of the worker in which the handler runs now
    token: str | None = None  # the fence: only the run that has it may write
    agent: str | None = None
    instance: str | None = None
    params_digest: str | None = None
    step_digest: str | None = None  # of a step's params, which are never a conflict
    step_keys: list[tuple[Variant, str]] | None = None  # see `steps.py`
    repeatable: bool = True
    handed_back: bool = False  # its worker is leaving, so the end of the lease is no crash
    doubt: bool = False  # an unrepeatable effect may have happened
    late: Reply | None = None  # a success that came after the task had ended

    cancelled: bool = False
    reply: Reply | None = None
    dead: bool = False  # whether the ending asks for a dead letter

    # Reasons to keep an ended record. See `retention.py`.
    awaits_message: bool = False  # it was ended from outside, and its message would run it
    last_due: float | None = None  # when the message of a further submit with this id falls due
    kept_for: list[Key] | None = None  # the parents whose next attempt would ask for it again
    kept_with: list[Key] | None = None  # the durable tasks whose journals point to it

    # A task that has nothing to do with parking or durable handlers has none of the following.
    parking: Parking | None = None
    unconfirmed: UnconfirmedRelay | None = None
    journal: JournalState | None = None
    tie: ParentLink | None = None
    news: int | None = None  # counts what has happened that its handler or a relay must look at
    taken_until: float | None = None  # a relay is at work on it
    renew_at: float | None = None  # when its files are next renewed
    stopped: list[str] | None = None  # the durable parents that its unknown outcome has stopped
    settled: bool | None = None  # its outcome was unknown, and is so no longer
    continued_as: str | None = None  # the replay of a durable task that goes on from its journal
    refusal: ErrorInfo | None = None  # it was settled as failed, and later tasks with its key get this
    place: Place | None = None
    sent: Sent | None = None

    watchers: dict[str, bool] | None = None  # each with whether it reads the updates; see `watching.py`

    # Budgets. See `budgets.py`.
    usage: Usage | None = None
    spends: dict[str, float] | None = None  # when each unsettled spend was admitted, by its ticket
    on_budget: str | None = None  # the budget for which its handler waits

    @property
    def key(self) -> str:
        return self.idempotency_key or self.task_id

    @property
    def attempts(self) -> int:
        """How many have begun, while the task has not ended."""
        return self.attempt if self.status in (Status.RUNNING, Status.WAITING) else self.attempt - 1

    @property
    def origin(self) -> str | None:
        """The id under which its journal is, once a durable handler has claimed it."""
        return self.journal.origin if self.journal else None

    @property
    def has_envelope(self) -> bool:
        return bool(self.parking or self.sent or self.unconfirmed)

    @property
    def has_passed_on(self) -> bool:
        return bool(self.journal and self.journal.passed_on)

    def goes_on_from(self, earlier: Record) -> bool:
        """Whether it is the replay of a task with its key, or another try by the same durable parent."""
        parent = self.tie and self.tie.journal
        same_parent = parent and earlier.tie and earlier.tie.journal == parent
        return bool(same_parent) or earlier.continued_as == self.task_id

    @property
    def success(self) -> Reply | None:
        return self.reply if self.reply and self.reply.ok else self.late

    @property
    def end(self) -> End | None:
        return End(self.reply, self.dead, self.doubt, self.awaits_message) if self.reply else None

    def is_overdue(self, now: float) -> bool:
        """Its deadline has passed, and nothing has ended it yet."""
        return bool(not self.reply and self.deadline and self.deadline <= now)

    def end_for(self, request: Request) -> End | None:
        """As `end`. But another tenant's message with this id gets a refusal, and leaves the record alone."""
        # A record that was made only to note a cancel knows no meta.
        comparable = self.meta or self.space or (request.requires and (self.instance or self.submitted))
        if comparable and whose(self) != whose(request):
            message = "This `task_id` was used under another `meta.tenant` or token. Use a new one."
            return End(error_reply(request, Status.REJECTED, "idempotency_conflict", message))
        return self.end

    def copy(self) -> Record:
        return Record.decode(self.encode()) if self.journal or self.tie or self.sent else copy.copy(self)

    def brief(self) -> Record:
        for reply in filter(None, (self.reply, self.late)):
            reply.result = None
        self.params = None
        return self

    def encode(self) -> bytes:
        return _FIELDS.serializer.to_json(vars(self), exclude_none=True)

    @staticmethod
    def decode(data: bytes) -> Record:
        """Raises `UnreadableRecord`."""
        try:
            return _record_with(_FIELDS.validator.validate_json(data))
        except ValidationError as error:
            raise UnreadableRecord(explain(error)) from None

    @staticmethod
    def of(request: Request, now: float) -> Record:
        deadline = request.deadline.timestamp() if request.deadline else None
        if deadline is None and request.timeout_ms is not None:
            deadline = now + request.timeout_ms / 1000
        fields = {
            "task_id": request.task_id,
            "capability": request.capability,
            "trace_id": request.trace_id,
            "parent_id": request.parent_id,
            "idempotency_key": request.idempotency_key,
            "space": request.space,
            "callback_url": request.callback_url,
            "meta": public(request.meta) if request.meta else None,
            "updates": request.updates,
            "status": Status.QUEUED,
            "created_at": min(request.created_at.timestamp(), now) if request.created_at else now,
            "deadline": deadline,
            "not_before": request.not_before.timestamp() if request.not_before else None,
            "scheduled_at": request.scheduled_at.timestamp() if request.scheduled_at else None,
        }
        return _record_with(fields)


def _record_with(fields: dict[str, Any]) -> Record:
    record = object.__new__(Record)
    record.__dict__ = fields
    return record


_TYPES = get_type_hints(Record) | {"task_id": Required[str], "capability": Required[str]}
_STORED = TypedDict("_STORED", _TYPES, total=False)  # type: ignore[misc]
_FIELDS = TypeAdapter(with_config(ConfigDict(extra="allow"))(_STORED))


def readable(stored: Iterable[bytes | None]) -> Iterator[Record]:
    """The records among these that can be read, so that one that cannot hides no other."""
    for data in filter(None, stored):
        with suppress(UnreadableRecord):
            yield Record.decode(data)


@dataclass(slots=True)
class ClaimRequest:
    """A worker asks for the sole right to run a task."""

    owner: str  # the worker's lease
    token: str  # new for each claim, so that the store can refuse the writes of an earlier one
    agent: str
    instance: str
    repeatable: bool = True
    refusal: ErrorInfo | None = None  # reject the task for this, unless it has ended or runs elsewhere
    isolated: bool = False  # the worker runs no `Suspect` of another trace
    may_take_over: bool = True  # false while a lapsed lease may be a live worker's, as after an outage
    too_late: bool = False  # others wait, and this task is not expected to finish by its deadline
    keep_params: bool = False
    durable: bool = False
    grouping: Grouping | None = None
    may_park: bool = False  # behind an ordinary task with its key; a 0.1.0 worker would never wake it
    # The rest is needed if the task is parked.
    reply_to: str | None = None
    correlation_id: str | None = None
    pool: str | None = None
    renew_in: float | None = None


# Whichever step decides what becomes of a task says so with an `End` or an `Again`.


@dataclass(slots=True)
class End:
    """The task is over, and its message is answered with `reply`."""

    reply: Reply
    dead: bool = False  # it needs a person, so it gets a dead letter
    doubt: bool = False  # an unrepeatable effect may have happened
    awaits_message: bool = False  # its record is kept until the store hears that the message was answered


@dataclass(slots=True)
class Again:
    """The task is not over, so its message must come again. A bare `Again()` hands it back to its queue."""

    delay: float = 0
    error: ErrorInfo | None = None  # why the attempt failed; without an error, no retry is spent
    starts_over: bool = False  # readers of its updates must see a new attempt
    # A copy goes to the lane of the first of these pools that has room. `SHARED_QUEUE` may be among them.
    pools: Sequence[str | None] = ()
    ahead: bool = False  # the copy passes any backlog, because the task has already had its turn
    deadline: float | None = None  # the record's, if the store has said that the task must wait


class Suspect(Again):
    """Workers have died while they ran this task, so the store grants only an `isolated` claim."""


class Parked(Again):
    """The store has the task's request, so its message is only acked."""


@dataclass(slots=True)
class Suspend(Again):
    """The handler has nothing to do. It is to be parked for `seconds`, or until the store has news for it."""

    envelope: Envelope | None = None
    seconds: float | None = None
    on: Sequence[str] = ()
    news: int | None = None  # the record's, when the handler last looked
    asks: bool = False  # it has an open wait
    awaits_children: bool = False
    awaits_own_group: bool = False  # one of those is in its own group


@dataclass(slots=True)
class Query:
    status: Status | None = None
    capability: str | None = None
    key: str | None = None
    created_before: float | None = None
    limit: int = 100
    meta: dict[str, str] = field(default_factory=dict)
    group: str | None = None
    sent_by: str | None = None  # a token, whose tasks' children do not count
    only: Callable[[Record], bool] | None = None

    def __post_init__(self) -> None:
        if private(self.meta):
            raise ConfigError(
                "Keys of meta that start with `_` are not kept, so no task can be found by one."
            )

    @property
    def texts(self) -> list[bytes]:
        """What a stored record must hold. The same text may stand in a result, so `takes` has the last word."""
        pairs = [*self.meta.items(), ("group", self.group), ("space", self.sent_by)]
        return [to_json({key: value})[1:-1] for key, value in pairs if value is not None]

    def takes(self, record: Record) -> bool:
        return (
            self.status in (None, record.status)
            and self.capability in (None, record.capability)
            and self.key in (None, record.key)
            and self.group in (None, record.place and record.place.group)
            and (self.sent_by is None or (record.space == self.sent_by and not record.parent_id))
            and self.meta.items() <= (record.meta or {}).items()
            and (self.created_before is None or record.created_at < self.created_before)
            and (self.only is None or self.only(record))
        )


class Alert(NamedTuple):
    """What a transaction asks of its process, once it is committed."""

    task_id: str
    due_in: float = 0  # seconds until the task is to be relayed
    to_nudge: str | None = None  # or else the process that must be told to look at the store
    taken: Record | None = None  # the transaction has taken it for this process, which need only send it


class Ledger(Protocol):
    """One transaction, as a store offers it to the rules. It may be run more than once."""

    now: float  # by the store's clock
    ttl: float
    alerts: list[Alert]  # a rule adds to it

    def record(self, task_id: str) -> Record | None: ...
    def save(self, record: Record) -> None: ...
    def holder(self, capability: str, key: str) -> str | None: ...
    def hold(self, record: Record) -> None: ...
    def append(self, task_id: str, updates: Sequence[tuple[int, bytes]]) -> None: ...
    def remind(self, task_id: str, at: float | None) -> None: ...
    def alive(self, owner: str) -> bool: ...
    def next_turn(self, name: str) -> float: ...
    def set_next_turn(self, name: str, at: float) -> None: ...

    # Parked tasks. A mark says when a relay must look at a task.
    def keep_envelope(self, task_id: str, envelope: bytes | None) -> None: ...
    def list_parked(self, task_id: str, capability: str, before: str | None, why: str | None) -> None: ...
    def mark(self, task_id: str, at: float | None) -> None: ...

    # A journal goes when the record with its id does. Save a record that expires after its journal, not before.
    def entry(self, task_id: str, part: Part, name: str) -> bytes | None: ...
    def put_entry(self, task_id: str, part: Part, name: str, data: bytes | None) -> None: ...
    def begin_journal(self, task_id: str) -> None: ...

    # Groups, budgets and schedules are rows of named tables. All rows of a table that expires have one expiry.
    def row(self, table: str, name: str) -> bytes | None: ...
    def put_row(self, table: str, name: str, data: bytes | None, expires_at: float | None = None) -> None: ...

    # A line is ordered by rank. A commit does not check lines for conflicts, so a rule that reads one must also
    # read a row that changes whenever the line does.
    def line_up(self, line: str, member: str, rank: float | None) -> None: ...
    def first_in_line(self, line: str, count: int) -> list[str]: ...


def record_if_readable(ledger: Ledger, task_id: str) -> Record | None:
    """For a rule about another task, which a damaged record must not affect."""
    try:
        return ledger.record(task_id)
    except UnreadableRecord:
        return None
