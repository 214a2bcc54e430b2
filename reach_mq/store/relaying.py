"""What a relay asks of the store. Rules like those of `rules.py`.

It takes a task whose mark is due, does what the record calls for, and lets it rest. If it dies in between,
the mark falls due again.
"""

from __future__ import annotations

from reach_mq.protocol.messages import ErrorInfo, Status
from reach_mq.store import endings, parking
from reach_mq.store.journal import BEHIND
from reach_mq.store.records import Ledger, Record, UnreadableRecord
from reach_mq.store.retention import rewrite

UNREADABLE_PAUSE = 60.0


def take(ledger: Ledger, task_id: str, may_take_over: bool) -> Record | None:
    """None if it is not due, or if another relay has it."""
    try:
        record = ledger.record(task_id)
    except UnreadableRecord:
        ledger.mark(task_id, ledger.now + UNREADABLE_PAUSE)
        return None
    at = parking.next_look(record) if record else None
    if not record or at is None or at > ledger.now:
        ledger.mark(task_id, at)
        return None
    if record.parking:
        endings.end_if_overdue(ledger, record)
    if record.reply:
        endings.still_runs(ledger, record, may_take_over)
    if record.parking and parking.is_due(record, ledger.now):
        record.parking.until = parking.WOKEN
    record.taken_until = ledger.now + parking.PATIENCE
    ledger.mark(task_id, record.taken_until)
    rewrite(ledger, record)
    return record


def rest(ledger: Ledger, taken: Record, again_in: float | None, renew_in: float | None) -> None:
    """All that `taken` called for is done. With `again_in`, its chores need another look in that many seconds."""
    record = ledger.record(taken.task_id)
    was_sent = parking.is_to_send(taken)
    if not record or record.news != taken.news or not record.taken_until:
        # Whoever has changed it has marked it too.
        if (
            record
            and record.unconfirmed
            and was_sent
            and (taken.unconfirmed or taken).news == record.unconfirmed.news
        ):
            parking.unpark(ledger, record)
            rewrite(ledger, record)
        return
    if was_sent:
        parking.unpark(ledger, record)
    if record.journal and again_in is None:
        record.journal.chores = False
    record.taken_until = None if again_in is None else ledger.now + again_in
    if renew_in is not None:
        record.renew_at = ledger.now + renew_in
    parking.remark(ledger, record)
    rewrite(ledger, record)


def wake_behind(ledger: Ledger, task_id: str, holder_id: str) -> None:
    """The holder of its key has ended."""
    ledger.put_entry(holder_id, "ties", BEHIND + task_id, None)
    record = ledger.record(task_id)
    if record and record.parking and record.parking.reason == "key":
        parking.tell(ledger, record)


def give_up(ledger: Ledger, task_id: str, error: ErrorInfo) -> None:
    """The broker can never take its message."""
    if (record := ledger.record(task_id)) and (record.parking or record.unconfirmed):
        parking.unpark(ledger, record)
        if not record.reply:
            endings.end(ledger, record, Status.REJECTED, error.code, error.message)
        record.awaits_message = False
        rewrite(ledger, record)
