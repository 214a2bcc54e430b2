"""What a journal holds, and under which names. A store keeps each entry as bytes that it does not read.

A journal has three parts, so that no reader must load the others:
- `outputs`: steps, their failures and chunks, sleeps and signals
- `waits`: each wait, by its name
- `ties`: children, undos, descendants that wait, and the tasks that are parked behind the key

All tasks of one key share the journal of the first, which is their `origin`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field

from reach_mq.protocol.codec import encode
from reach_mq.protocol.messages import Reply
from reach_mq.store.parts import JournalState, Stored
from reach_mq.store.records import Ledger, Part, Record

MAX_ENTRIES = 10_000
MAX_BYTES = 64 * 2**20
OUR_OWN = "reach."  # a step whose name begins so is not shown

# In `outputs`. The request is under the task's own id, and only while a settling may need it.
MESSAGE = "message:"  # of A2A, with the wait that it answers
STEP, FAILURE, CHUNKS, SLEEP, SIGNAL = "step:", "failure:", "chunks:", "sleep:", "signal:"
REQUEST, CHECKPOINT = "request", "checkpoint"
# In `ties`. An undo is there twice: by its number, and as a mark by its name.
CHILD, UNDO, UNDO_NAME, BELOW, BEHIND = "child:", "undo:", "undo-name:", "below:", "behind:"


class StepEntry(Stored):
    ended_at: float = 0  # it comes first, so that `ended_at_in` finds it
    value: Any = None
    settled_failed: bool | None = None
    needs_type: bool | None = None  # the value was a model, and the step named no type


class WaitEntry(Stored):
    timeouts: int = 0  # how many uses of the name have timed out
    timed_out: bool = False  # the latest has
    open: bool = False
    until: float | None = None
    question: Any = None
    data_schema: dict[str, Any] | None = None
    exact: bool = True  # the schema says all that the type checks
    announced_by: str | None = None  # the task whose readers have had its update
    taken: bool = False  # the handler has accepted the signal
    refused: tuple[str, str] | None = None  # the digest of the last data that it would not take, and why


class ChildEntry(Stored):
    task_id: str
    capability: str
    name: str  # for people
    by: str  # the task of this key that last took it for its own
    tries: int = 0
    failure: Reply | None = None  # one that stands
    refused: bool = False  # that failure came before the child had a record
    spent: bool = False  # it failed, and is to be tried again
    restarts: int = 0  # how often a streamed child is known to have taken back chunks; -1 after another try


class Span(Stored):
    """Chunks that one step emitted one after another, as updates of a task."""

    step: str
    task_id: str
    first: int
    last: int


class ChunksEntry(Stored):
    number: int  # among the finished steps that have chunks
    spans: list[Span] = Field(default_factory=list)  # with those of the steps within it


class Checkpoint(Stored):
    """Up to this update every chunk stands, so a run need not read them."""

    task_id: str
    seq: int = 0
    chunks: int = 0
    outside_steps: int = 0
    steps: int = 0  # all steps up to this `ChunksEntry.number` have their chunks among them
    delivered: int = 0  # the last update that is known to have been published
    void_from: int | None = None  # of the chunks outside steps, only this many stand


@dataclass(slots=True)
class Writing:
    """What a run adds to its journal in one transaction."""

    entries: dict[tuple[Part, str], bytes | None] = field(default_factory=dict)
    progress: bool = False  # retries and crashes count from here
    begins: str | None = None  # an unrepeatable step
    unread: bool = False  # that step has ended, but its value does not fit its type
    ends: str | None = None  # one whose outcome is now known
    request: bytes | None = None  # the task's envelope, for the replay that a settling makes

    def put(self, part: Part, name: str, entry: Stored) -> Writing:
        self.entries[part, name] = encode(entry)
        return self


def head_of(ledger: Ledger, record: Record) -> JournalState:
    """The caller saves the record."""
    if record.journal is None:
        ledger.begin_journal(record.task_id)
        record.journal = JournalState()
    return record.journal


def home_of(record: Record) -> str:
    """The id under which its ties are."""
    return record.origin or record.task_id


def wait_entry(ledger: Ledger, origin: str, name: str) -> WaitEntry | None:
    data = ledger.entry(origin, "waits", name)
    return WaitEntry.model_validate_json(data) if data else None


def named(entries: Mapping[str, bytes], prefix: str) -> Iterator[tuple[str, bytes]]:
    """The entries of one kind, without their prefix."""
    return ((name.removeprefix(prefix), data) for name, data in entries.items() if name.startswith(prefix))


def ended_at_in(step_entry: bytes) -> float:
    """It does not parse the step's value, which may be large."""
    found = re.match(rb'\{"ended_at":([\d.]+)', step_entry)
    return float(found[1]) if found else 0


def children_in(ties: Mapping[str, bytes]) -> list[ChildEntry]:
    entries = (ChildEntry.model_validate_json(data) for _, data in named(ties, CHILD))
    return [entry for entry in entries if not entry.refused]
