"""The parts that a record has only if its task is parked or durable, or is the child of such a task."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, PlainSerializer

from reach_mq.protocol.messages import Model, Request


def _as_stored(text: str) -> str | list[int]:
    data = text.encode(errors="surrogateescape")
    return text if data.decode(errors="replace") == text else list(data)


def _as_text(stored: Any) -> Any:
    return bytes(stored).decode(errors="surrogateescape") if isinstance(stored, list) else stored


#: A property of a message may hold any bytes. JSON cannot, so those that are not UTF-8 are stored as numbers.
Property = Annotated[str, BeforeValidator(_as_text), PlainSerializer(_as_stored, when_used="json")]


class Stored(Model):
    """It keeps the fields of later versions."""

    model_config = ConfigDict(extra="allow")


class Envelope(Stored):
    """A parked task's message."""

    request: Request
    reply_to: Property | None = None
    correlation_id: Property | None = None
    pool: str | None = None  # whose lane it goes to


class Parking(Stored):
    """The task's request is in the store, and it has no message and no slot."""

    # `suspended`, `key` (behind its key's holder), or what it came as: `task`, `child`, `undo`, `replay` or `tick`.
    reason: str
    capability: str
    until: float | None = None  # when it falls due by itself; 0 once it has been woken
    on: list[str] = Field(default_factory=list)  # what it waits for, in words for people
    reader: Property | None = None  # the `reply_to` of its message
    asks: bool = False  # it has an open wait
    listed_as: str | None = None  # see `parking.why_parked`


class UnconfirmedRelay(Stored):
    """A worker has the message of a task that was parked, but its relay has not said that the broker confirmed it.

    A broker delivers before it writes to disk. So until then the envelope stays, and may be sent again.
    """

    news: int | None = None  # the record's `news` at the moment when the relay took the task
    until: float


class JournalState(Stored):
    """What the rules must know of a journal without reading it. See `journal.py`."""

    # The task under whose id the steps are: the first that a durable handler ran under this key.
    # It is None in a task that only has early signals, or descendants that wait.
    origin: str | None = None
    runs: int = 0
    resumed: bool = False  # its latest run goes on from a suspension
    variant: list[int] | None = None  # see `Request.variant`
    early: list[str] = Field(default_factory=list)  # the signals that came before it had an origin
    asking: list[str] = Field(default_factory=list)  # its waits that are listed; see `asking.py`
    signals: int = 0
    signal_bytes: int = 0
    # The effects that may or may not have happened: a step's name with "", or a child's with the task in doubt.
    unsure: dict[str, str] = Field(default_factory=dict)
    unread: str | None = None  # a step that has had its effect, but whose value does not fit its type

    above: list[str] | None = None  # the journals that list this task as a descendant
    has_attached: bool = False  # children that a cancel must reach
    has_behind: bool = False  # tasks that are parked behind its key
    # The latest of those tasks that have a parent. That parent may hold a place in a group.
    children_behind: list[str] | None = None
    # Children whose outcomes were settled, and whose own undos wait for what becomes of this task.
    settled_children: list[str] = Field(default_factory=list)

    undos: int = 0
    undos_begun: int = 0
    undoing: Literal["stopping", "calling", "done"] | None = None  # first its children, and then its undos
    passed_on: bool = False  # a later task with its key has gone on from its journal
    closed: bool = False  # its end has been noted here
    chores: bool = False  # it has ended, and a relay must see to the tasks around it

    @property
    def has_undos(self) -> bool:
        return bool(self.undos or self.settled_children)

    @property
    def is_undoing(self) -> bool:
        return self.undoing in ("stopping", "calling")

    def begin_undoing(self) -> None:
        if self.has_undos and not self.undoing:
            self.undoing, self.chores = "stopping", True


class ParentLink(Stored):
    """How a child is bound to its parent."""

    journal: str | None = None  # the origin of a durable parent
    attached: bool = False  # a cancel of the parent reaches it
    wakes: Literal["end", "run"] | None = None  # the parent is told of its end, or also of each run
    doomed: bool = False  # its parent is being undone, so it is cancelled as soon as it does not run


class Grouping(Stored):
    """How a capability's tasks are grouped, by the worker that has last said so."""

    by: str | None = None
    limit: int = 1


class Place(Stored):
    """A task's standing in its group. See `groups.py`."""

    capability: str
    group: str
    priority: int
    state: Literal["aside", "in_line", "out"] = "aside"
    # Descendants that wait for a person, or for a place in this same group.
    below: list[str] = Field(default_factory=list)
    # `below` has overflowed, so the task gives up its place whenever it awaits a child.
    has_more_below: bool = False


class Sent(Stored):
    """The store keeps the task's envelope although it is not parked, since a lost message would block others."""

    at: float = 0
    check_at: float = 0
    copies: int = 0
