"""Undoing a durable task that did not succeed. Rules like those of `rules.py`.

A relay drives them, and is called back through the task's mark whenever a child or an undo has ended.
"""

from __future__ import annotations

from datetime import UTC, datetime

from reach_mq.protocol.names import digest
from reach_mq.store import endings, family
from reach_mq.store.journal import UNDO
from reach_mq.store.parts import Envelope, ParentLink
from reach_mq.store.records import Ledger, Record
from reach_mq.store.retention import holder_of, rewrite


def begin(record: Record) -> None:
    """For a task whose end was in doubt, and which will not go on. The caller saves it."""
    if record.journal:
        record.journal.begin_undoing()


def is_quiet(child: Record) -> bool:
    """Whether nothing more can come of it, so that its parent's undos may begin."""
    head = child.journal
    has_undos = head and head.has_undos and head.undoing != "done"
    owes_undos = has_undos and not child.success and not child.has_passed_on
    return bool(child.reply) and not (child.owner or child.doubt or owes_undos)


def stop_child(ledger: Ledger, child_id: str, parent: Record, may_take_over: bool) -> Record | None:
    """Stop the child, and the tasks that it stands for. Gives one that is not quiet yet, if any."""
    still_active = []
    for task_id in _tasks_of(ledger, child_id):
        if (task := ledger.record(task_id)) and not is_quiet(task):
            _stop(ledger, task, parent, may_take_over)
            still_active += [] if is_quiet(task) else [task]
    return max(still_active, key=lambda task: bool(task.owner), default=None)


def _tasks_of(ledger: Ledger, child_id: str) -> list[str]:
    """The child, an earlier try that still holds its key, and the replays that have gone on from those."""
    if not (child := ledger.record(child_id)):
        return []
    holder = holder_of(ledger, (child.capability, child.key), besides=child_id)
    found = {child_id: None}
    for first in (child, holder if holder and child.goes_on_from(holder) else None):
        task = first
        while task:
            found[task.task_id] = None
            next_id = task.continued_as
            task = ledger.record(next_id) if next_id and next_id not in found else None
    return list(found)


def _stop(ledger: Ledger, child: Record, parent: Record, may_take_over: bool) -> None:
    """Cancel it unless it runs, and have it tell its parent when it is quiet."""
    endings.still_runs(ledger, child, may_take_over)
    tie = family.adopt(child, parent)
    if child.reply and not child.doubt and not child.success and not child.has_passed_on:
        begin(child)
    # The parent is being looked at now, so this change need not call it again.
    tie.doomed, tie.wakes = True, None
    endings.save(ledger, child)
    tie.wakes = "end"
    rewrite(ledger, child)


def call_next(ledger: Ledger, task_id: str) -> None:
    """Start the latest undo that has not begun, unless the one before it has yet to end."""
    record = ledger.record(task_id)
    if not record or not (head := record.journal) or not head.origin or not head.is_undoing:
        return
    left = head.undos - head.undos_begun
    if head.undos_begun and (last := ledger.record(undo_id(task_id, left + 1))) and not last.reply:
        return
    if not left:
        head.undoing = "done"
        endings.save(ledger, record)
    elif stored := ledger.entry(head.origin, "ties", f"{UNDO}{left}"):
        envelope = Envelope.model_validate_json(stored)
        request = envelope.request
        request.task_id, request.parent_id = undo_id(task_id, left), task_id
        request.trace_id, request.created_at = record.trace_id, datetime.fromtimestamp(ledger.now, UTC)
        tie = ParentLink(journal=head.origin, wakes="end")
        endings.save(ledger, family.create(ledger, envelope, "undo", record, tie))
        head.undoing = "calling"
        head.undos_begun += 1
        rewrite(ledger, record)


def undo_id(task_id: str, number: int) -> str:
    """Undos are numbered from 1, as they were registered."""
    return digest("undo", task_id, number)
