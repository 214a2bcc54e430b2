"""What a relay asks of the store. Rules like those of `rules.py`.

It takes a task whose mark is due, does what the record calls for, and lets it rest. If it dies in between,
the mark falls due again.
"""

from __future__ import annotations

import math
from collections.abc import Container

from reach_mq.protocol.messages import ErrorInfo, Status
from reach_mq.store import endings, groups, parking
from reach_mq.store.journal import BEHIND
from reach_mq.store.parts import Sent
from reach_mq.store.records import Ledger, Record, UnreadableRecord
from reach_mq.store.retention import rewrite

UNREADABLE_PAUSE = 60.0
LONGEST_CHECK = 120.0
# A message may be in a queue that has others too. After this many seconds, doubling, it is sent again even so.
BEHIND_A_BACKLOG = 300.0


def take(ledger: Ledger, task_id: str, may_take_over: bool, backlogged: Container[str] = ()) -> Record | None:
    """None if there is nothing to do, or if another relay has it. `backlogged` are capabilities with long queues."""
    try:
        record = ledger.record(task_id)
    except UnreadableRecord:
        ledger.mark(task_id, ledger.now + UNREADABLE_PAUSE)
        return None
    if record and parking.holds_up_others(record):
        endings.still_runs(ledger, record, may_take_over)
    at = parking.mark_of(record, ledger.now) if record else None
    if not record or at is None or at > ledger.now:
        ledger.mark(task_id, at)
        return None
    if record.reply or record.sent:
        endings.still_runs(ledger, record, may_take_over)
    if record.parking or (record.sent and not record.owner):
        endings.end_if_overdue(ledger, record)
    if record.parking and parking.is_due(record, ledger.now):
        record.parking.until = parking.WOKEN if record.reply or groups.line_up(ledger, record) else None
    elif record.sent and not (
        record.parking or record.unconfirmed or (record.journal and record.journal.chores)
    ):
        is_queued = record.capability in backlogged and not is_surely_lost(record, ledger.now)
        if record.owner or is_queued or _silence(record, ledger.now) < _patience(record.sent):
            ledger.mark(task_id, min(_next_check(record, ledger.now), _deadline_if_idle(record)))
            return None
    record.taken_until = ledger.now + parking.RELAY_TIMEOUT
    parking.update_mark(ledger, record)
    rewrite(ledger, record)
    return record


def may_be_lost(record: Record, now: float) -> bool:
    """Whether a task that is out has shown no sign of life for so long that an empty queue means its loss."""
    is_idle = not (record.parking or record.owner or record.reply)
    return bool(record.sent and is_idle and _silence(record, now) >= _patience(record.sent))


def is_surely_lost(record: Record, now: float) -> bool:
    return bool(record.sent and _silence(record, now) >= _patience(record.sent, BEHIND_A_BACKLOG))


def _patience(sent: Sent, first: float | None = None) -> float:
    return (first or parking.FIRST_CHECK) * 2.0 ** min(sent.copies, 8)


def _silence(record: Record, now: float) -> float:
    return now - max(record.sent.at if record.sent else 0, record.updated_at, record.not_before or 0)


def _next_check(record: Record, now: float) -> float:
    pause = min(max(_silence(record, now), parking.FIRST_CHECK), LONGEST_CHECK)
    return max(now, record.not_before or 0) + pause


def _deadline_if_idle(record: Record) -> float:
    return math.inf if record.owner or record.reply else record.deadline or math.inf


def rest(
    ledger: Ledger,
    taken: Record,
    again_in: float | None,
    renew_in: float | None,
    sent_again: bool = False,
    queued_for: float = 0,
) -> None:
    """All that `taken` called for is done. With `again_in`, its chores need another look in that many seconds.

    A message that is `queued_for` long is first looked for later, or many groups would each cost several looks.
    """
    record = ledger.record(taken.task_id)
    was_sent = parking.was_due_when_taken(taken)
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
        if record.sent:
            record.sent.check_at = max(record.sent.check_at, ledger.now + min(queued_for, LONGEST_CHECK))
    elif record.sent and not record.parking:
        if sent_again:
            record.sent.at, record.sent.copies = ledger.now, record.sent.copies + 1
        record.sent.check_at = _next_check(record, ledger.now)
    if record.journal and again_in is None:
        record.journal.chores = False
    record.taken_until = None if again_in is None else ledger.now + again_in
    if renew_in is not None:
        record.renew_at = ledger.now + renew_in
    parking.update_mark(ledger, record)
    rewrite(ledger, record)


def stop_watching(ledger: Ledger, task_id: str) -> None:
    """An agent without the store may have taken its message. Then no end is recorded, so nothing may wait for one."""
    record = ledger.record(task_id)
    if record and record.sent and not (record.parking or record.unconfirmed or record.instance):
        groups.step_aside(ledger, record)
        record.place = record.sent = None
        ledger.keep_envelope(task_id, None)
        parking.update_mark(ledger, record)
        rewrite(ledger, record)


def wake_behind(ledger: Ledger, task_id: str, holder_id: str) -> None:
    """The holder of its key has ended, or has let go of the key."""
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
