"""What follows once an unknown outcome is known. Rules like those of `rules.py`."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from reach_mq.protocol.codec import encode
from reach_mq.protocol.errors import did_you_mean
from reach_mq.protocol.messages import ErrorInfo, Request, Status
from reach_mq.protocol.meta import HIDDEN
from reach_mq.protocol.names import digest, replay_id
from reach_mq.store import endings, family, undoing
from reach_mq.store.journal import REQUEST, STEP, StepEntry
from reach_mq.store.parts import Envelope
from reach_mq.store.records import Ledger, Record, UnreadableRecord
from reach_mq.store.retention import holder_of, rewrite

SETTLED_FAILED = "A person has settled that it did not have its effect, and is not wanted."


@dataclass(slots=True)
class Settled:
    refusal: ErrorInfo | None = None
    new_task_id: str | None = None
    resolved: list[str] = field(default_factory=list)  # the tasks that are no longer in doubt
    undoing: bool = False
    still_unknown: list[str] = field(default_factory=list)  # names that keep the task from going on


def is_unknown(record: Record) -> bool:
    return bool(record.reply and record.reply.error and record.reply.error.code == "outcome_unknown")


def source_of_doubt(ledger: Ledger, record: Record) -> Record | None:
    """For a task that has ended as `outcome_unknown`, the one that must be settled. None if that is done."""
    holder = holder_of(ledger, (record.capability, record.key)) or record
    open_question = holder.doubt or (is_unknown(holder) and not holder.settled and not holder.success)
    return holder if open_question else None


def what_is_unknown(ledger: Ledger, record: Record) -> str:
    """In words: the effect, at or below this task, whose value a person would give."""
    unsure = record.journal.unsure if record.journal else {}
    below = [child for child_id in unsure.values() if child_id and (child := ledger.record(child_id))]
    steps = [
        f"the step `{name}` of `{record.capability}`" for name, child_id in unsure.items() if not child_id
    ]
    found = [*steps, *(what_is_unknown(ledger, child) for child in below)]
    return " or ".join(found[:5]) or f"`{record.capability}`"


def settle(ledger: Ledger, task_id: str, step: str | None, happened: bool, result: Any) -> Settled | None:
    """None if there is no such task."""
    if not (asked := ledger.record(task_id)):
        return None
    # What is unknown under its key by now is another effect, for which this answer was not meant.
    record = source_of_doubt(ledger, asked) if is_unknown(asked) and not asked.settled else None
    if not record or not record.doubt:
        return _nothing_to_settle(asked, record)
    settled = Settled()
    if not record.origin or not record.journal:
        if step:
            return _refused("invalid_config", f"`{record.capability}` has no steps. Leave out --step.")
        _settle_key(record, happened, result)
        go_on(ledger, record, settled)
        return settled
    unsure = record.journal.unsure
    only = next(iter(unsure)) if len(unsure) == 1 else None
    name = step if step in unsure else only
    if name and (child_id := unsure[name]):
        return settle(ledger, child_id, None if name == step else step, happened, result)
    if not name or step not in (None, name):
        return _choose_among(list(unsure), step)
    entry = StepEntry(value=result) if happened else StepEntry(settled_failed=True)
    entry.ended_at = ledger.now
    ledger.put_entry(record.origin, "outputs", STEP + name, encode(entry))
    cross_off(ledger, record, name, settled)
    return settled


def _settle_key(record: Record, happened: bool, result: Any) -> None:
    assert record.reply
    if happened:
        record.late = record.reply.model_copy(
            update={"status": Status.SUCCEEDED, "result": result, "error": None}
        )
    else:
        record.refusal = ErrorInfo(code="settled_failed", message=SETTLED_FAILED)


def _refused(code: str, message: str) -> Settled:
    return Settled(ErrorInfo(code=code, message=message))


def _choose_among(names: list[str], step: str | None) -> Settled:
    known = ", ".join(f"`{name}`" for name in names)
    if step:
        message = f"`{step:.200}` has no unknown outcome.{did_you_mean(step, names)} These have: {known}."
        return _refused("invalid_config", message)
    return _refused("invalid_config", f"Several outcomes are unknown: {known}. Choose one with --step.")


def _nothing_to_settle(asked: Record, source: Record | None) -> Settled:
    if source and source.reply and source.reply.error:
        why = f"The unknown outcome is that of a task below {source.task_id}: {source.reply.error.message}"
    elif not is_unknown(asked):
        why = f"The task's status is {asked.status}, and only an `outcome_unknown` can be settled."
    else:
        why = "Its outcome has been settled already."
        why += f" It went on as {asked.continued_as}." if asked.continued_as else ""
    return _refused("nothing_to_settle", why)


def cross_off(ledger: Ledger, record: Record, name: str, settled: Settled) -> None:
    """One outcome of a durable task is known now. This saves the record."""
    assert record.journal
    del record.journal.unsure[name]
    if record.doubt and not record.journal.unsure:
        go_on(ledger, record, settled)
    else:
        settled.still_unknown += record.journal.unsure
        rewrite(ledger, record)


def go_on(ledger: Ledger, record: Record, settled: Settled) -> None:
    """Nothing of it is unknown any more. It is replayed, unless a parent will do that or it is not wanted."""
    if record.origin:
        stopped_a_parent = bool(_stopped_parents(ledger, record))
        overdue = record.deadline and record.deadline <= ledger.now and not stopped_a_parent
        if record.cancelled or overdue or (record.tie and record.tie.doomed):
            undoing.begin(record)
            settled.undoing |= bool(record.journal and record.journal.undoing)
        elif not stopped_a_parent:
            settled.new_task_id = record.continued_as = _replay(ledger, record)
    lift_doubt(ledger, record, settled)


def forgive(ledger: Ledger, record: Record) -> None:
    """None of its effects has happened, and the caller is about to replay it."""
    child_ids: list[str] = []
    if record.journal:
        child_ids, record.journal.unsure = list(filter(None, record.journal.unsure.values())), {}
    lift_doubt(ledger, record, Settled())
    for child_id in child_ids:
        if child := ledger.record(child_id):
            forgive(ledger, child)


def lift_doubt(ledger: Ledger, record: Record, settled: Settled) -> None:
    """Save it as no longer in doubt, and let the tasks that it has stopped go on."""
    record.doubt = False
    if record.tie or record.stopped or record.journal:  # 0.1.0 may have to read any other record
        record.settled = True
    if record.origin:
        ledger.put_entry(record.task_id, "outputs", REQUEST, None)
    endings.save(ledger, record)
    settled.resolved.append(record.task_id)
    for parent_id, name in _stopped_parents(ledger, record):
        if (parent := ledger.record(parent_id)) and parent.journal and name in parent.journal.unsure:
            if record.journal and record.journal.has_undos:
                parent.journal.settled_children.append(record.task_id)
            cross_off(ledger, parent, name, settled)
    with suppress(UnreadableRecord):
        # A handler that is not durable passes an unknown outcome upwards as a plain failure.
        parent = ledger.record(record.parent_id) if record.parent_id else None
        passed_it_up = parent and is_unknown(parent) and not (parent.origin or parent.doubt or parent.settled)
        if parent and passed_it_up and parent.task_id not in settled.resolved:
            lift_doubt(ledger, parent, settled)


def _stopped_parents(ledger: Ledger, record: Record) -> list[tuple[str, str]]:
    """The id of each, and the name under which it knows this task."""
    parents = filter(None, map(ledger.record, record.stopped or ()))
    return [
        (parent.task_id, name)
        for parent in parents
        for name, source in (parent.journal.unsure.items() if parent.journal else ())
        if source == record.task_id
    ]


def _replay(ledger: Ledger, record: Record) -> str | None:
    if not (stored := ledger.entry(record.task_id, "outputs", REQUEST)):
        return None
    request = replay_of(Envelope.model_validate_json(stored).request, record.task_id, ledger.now)
    if not ledger.record(request.task_id):
        replay = family.create(ledger, Envelope(request=request), "replay", tie=family.tie_for_replay(record))
        replay.renew_at = record.renew_at  # it may be parked in its group for longer than its files are kept
        endings.save(ledger, replay)
    return request.task_id


def replay_of(original: Request, task_id: str, now: float) -> Request:
    """A new task with the same key and trace, and no deadline. `task_id` is that of the original."""
    return Request(
        **original.model_dump(include={"params", "priority", "agent", "updates", "callback_url", "topic"}),
        **original.model_dump(include={"parent_id", "path", "step", "variant", "first_key", "requires"}),
        **original.model_dump(include={"scheduled_at", "space", "called_by"}),
        # A later release may depend on the fields that this one does not know.
        **{name: value for name, value in (original.model_extra or {}).items() if name != HIDDEN},
        meta=original.meta,
        task_id=replay_id(task_id),
        capability=original.capability,
        created_at=datetime.fromtimestamp(now, UTC),
        trace_id=original.trace_id or digest(task_id),
        idempotency_key=original.idempotency_key or task_id,
        replay_of=task_id,
    )
