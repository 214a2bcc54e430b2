"""What a durable task has done, waits for and has to undo, as operators see it."""

from __future__ import annotations

import shlex
from typing import Any, Literal

from pydantic import Field

from reach_mq.protocol.json_schema import alternatives, properties
from reach_mq.protocol.messages import ErrorInfo, Model, Status, Wait
from reach_mq.store.base import Store
from reach_mq.store.journal import (
    FAILURE,
    OUR_OWN,
    SIGNAL,
    STEP,
    UNDO,
    UNDO_NAME,
    StepEntry,
    ended_at_in,
    home_of,
    named,
)
from reach_mq.store.parts import Envelope
from reach_mq.store.records import Record
from reach_mq.store.undoing import undo_id

# A journal may hold 64 MiB, and clients ask for a task's info only to learn its status.
SHOWN_BYTES = 256 * 1024


class StepInfo(Model):
    name: str
    state: Literal["succeeded", "failed", "settled_failed", "running", "unknown"] = Field(
        description="Only failures that stand are listed, and only unrepeatable steps while they run."
    )
    value: Any = None
    omitted: bool = Field(False, description="Its value is left out for its size.")
    error: ErrorInfo | None = None


class UndoInfo(Model):
    name: str
    capability: str
    task_id: str | None = Field(None, description="Once it has been called.")
    status: Status | None = None


class UnknownOutcome(Model):
    name: str = Field(description="What `step` takes when it is settled.")
    task_id: str | None = Field(description="The descendant that is in doubt; null for a step.")


class JournalInfo(Model):
    """These are null in lists, and for a task that has no journal."""

    steps: list[StepInfo] | None = Field(
        None, description="As they ended. All tasks with one key share them."
    )
    signals: list[str] | None = Field(None, description="The names of those that it has been sent.")
    unknown_outcomes: list[UnknownOutcome] | None = None
    undos: list[UndoInfo] | None = Field(None, description="In the order in which they would be called.")
    undoing: Literal["stopping", "calling", "done"] | None = Field(
        None, description="First its children are stopped, and then its undos are called."
    )


async def read(store: Store, record: Record) -> JournalInfo:
    if not (head := record.journal):
        return JournalInfo()
    outputs = await store.journal(home_of(record), "outputs")
    signals = sorted(name for name, _ in named(outputs, SIGNAL))
    if not head.origin:
        return JournalInfo(signals=signals)
    unsure = head.unsure if record.doubt else {}
    return JournalInfo(
        steps=_steps(record, outputs),
        signals=signals,
        unknown_outcomes=[UnknownOutcome(name=name, task_id=child or None) for name, child in unsure.items()],
        undos=await _undos(store, record) if head.undos else [],
        undoing=head.undoing,
    )


def _steps(record: Record, outputs: dict[str, bytes]) -> list[StepInfo]:
    assert record.journal
    unsure = record.journal.unsure
    # A failure is stored under its step's name and the number of the use.
    ended = [
        (ended_at_in(data), StepInfo(name=ticket.rpartition("#")[0], state="failed", error=_error_in(data)))
        for ticket, data in named(outputs, FAILURE)
    ]
    room = SHOWN_BYTES
    for name, data in sorted(named(outputs, STEP), key=lambda entry: (len(entry[1]), entry[0])):
        if not name.startswith(OUR_OWN) and name not in unsure:
            room -= len(data)
            ended.append((ended_at_in(data), _finished_step(name, data, has_room=room >= 0)))
    ended.sort(key=lambda each: (each[0], each[1].name))
    return [step for _, step in ended] + [
        StepInfo(name=name, state="unknown" if record.reply else "running")
        for name, child in unsure.items()
        if not child
    ]


def _finished_step(name: str, data: bytes, *, has_room: bool) -> StepInfo:
    entry = StepEntry.model_validate_json(data) if has_room or b'"settled_failed"' in data else None
    if entry and entry.settled_failed:
        return StepInfo(name=name, state="settled_failed")
    if entry and has_room:
        return StepInfo(name=name, state="succeeded", value=entry.value)
    return StepInfo(name=name, state="succeeded", omitted=True)


def _error_in(data: bytes) -> ErrorInfo:
    failure = StepEntry.model_validate_json(data).value
    if "class" in failure:  # a `Fail`
        code, message, _ = failure["raised"]["arguments"]
    else:
        code, message = failure["type"], failure["message"]
    return ErrorInfo(code=str(code), message=str(message)[:1000])


async def _undos(store: Store, record: Record) -> list[UndoInfo]:
    assert record.journal
    head, ties = record.journal, await store.journal(home_of(record), "ties")
    names = {int(number): name for name, number in named(ties, UNDO_NAME)}
    undos: list[UndoInfo] = []
    for number in sorted((each for each in names if each <= head.undos), reverse=True):
        capability = Envelope.model_validate_json(ties[f"{UNDO}{number}"]).request.capability
        task_id = undo_id(record.task_id, number) if len(undos) < head.undos_begun else None
        undos.append(UndoInfo(name=names[number], capability=capability, task_id=task_id))
    called = {undo.task_id: undo for undo in undos if undo.task_id}
    async for page in store.pages(list(called)):
        for found in page:
            called[found.task_id].status = found.status
    return undos


def fields_of(schema: dict[str, Any] | None) -> dict[str, Any]:
    """A wait's schema as that of an object, also if it is only a reference to one or a choice with one."""
    schema = schema or {}
    objects = (form for form in alternatives(schema, schema) if properties(form))
    return next(({**form, "$defs": schema.get("$defs", {})} for form in objects), {})


def answering_command(wait: Wait) -> str:
    """For a shell, with placeholders for the data."""
    fields = fields_of(wait.schema)
    pairs = [f"{name}=VALUE" for name in fields.get("required") or fields.get("properties", ())]
    arguments = [wait.task_id, wait.name, *pairs]
    data = ["--data", "JSON"] if wait.schema and not pairs else []
    if any(each.startswith("-") for each in arguments):
        return shlex.join(["reach", "signal", *data, "--", *arguments])
    return shlex.join(["reach", "signal", *arguments, *data])
