"""Parking a task, and saying when a relay must look at it. These are parts of rules; the caller saves.

A task has at most one mark, which follows from its record. So a sweep reads one index, however many are parked.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence

from reach_mq.protocol.codec import encode
from reach_mq.store.parts import Envelope, Parking, Sent, UnconfirmedRelay
from reach_mq.store.records import Alert, Ledger, Record, record_if_readable
from reach_mq.store.retention import rewrite

WOKEN = 0.0
RELAY_TIMEOUT = 5.0  # seconds for which a task that was taken is left to its relay
FIRST_CHECK = 10.0  # seconds after which a message that others depend on is first looked for
HOLDER_CHECK = 5.0  # seconds between two looks at whether a run that others are parked behind still lives
REASONS = ("suspended", "key", "group", "due")  # what `why_parked` gives; the last is delayed, or being sent


def park(
    ledger: Ledger,
    record: Record,
    envelope: Envelope,
    reason: str,
    until: float | None = None,
    on: Sequence[str] = (),
) -> Parking:
    unpark(ledger, record)
    record.parking = Parking(
        reason=reason, capability=record.capability, until=until, on=list(on), reader=envelope.reply_to
    )
    record.depth = len(envelope.request.path) or None
    ledger.keep_envelope(record.task_id, encode(envelope))
    count_news(record)
    return record.parking


def unpark(ledger: Ledger, record: Record, unconfirmed: UnconfirmedRelay | None = None) -> None:
    if not record.parking and not record.unconfirmed:
        return
    if parking := record.parking:
        ledger.list_parked(record.task_id, parking.capability, parking.listed_as, None)
        record.sent = record.sent and just_sent(ledger)
    record.parking, record.unconfirmed, record.taken_until = None, unconfirmed, None
    if not record.has_envelope:
        ledger.keep_envelope(record.task_id, None)
    update_mark(ledger, record)


def just_sent(ledger: Ledger) -> Sent:
    return Sent(at=ledger.now, check_at=ledger.now + FIRST_CHECK)


def why_parked(record: Record) -> str | None:
    if not record.parking:
        return None
    if record.place and record.place.state == "in_line":
        return "group"
    return record.parking.reason if record.parking.reason in ("suspended", "key") else "due"


def send_now(ledger: Ledger, record: Record) -> None:
    """Wake it, and take it for this process at once, which saves its relay a write."""
    assert record.parking
    record.parking.until = WOKEN
    count_news(record)
    record.taken_until = ledger.now + RELAY_TIMEOUT
    taken = copy.copy(record)
    taken.parking = record.parking.model_copy()
    ledger.alerts.append(Alert(record.task_id, taken=taken))


def hand_over(ledger: Ledger, record: Record) -> None:
    """Its message has reached a worker before its relay could unpark it."""
    unpark(ledger, record, UnconfirmedRelay(news=record.news, until=ledger.now + RELAY_TIMEOUT))


def was_due_when_taken(taken: Record) -> bool:
    """Whether its message was due at the moment when a relay took it."""
    assert taken.taken_until
    if taken.unconfirmed:
        return taken.unconfirmed.until <= taken.taken_until - RELAY_TIMEOUT
    return taken.parking is not None and taken.parking.until == WOKEN


def is_due(record: Record, now: float) -> bool:
    """Whether a parked task is to have its message again."""
    times = (record.parking.until, record.deadline) if record.parking else ()
    return any(at is not None and at <= now for at in times)


def count_news(record: Record) -> None:
    """What a relay has read of it no longer holds, so that relay must not clear its mark."""
    record.news, record.taken_until = (record.news or 0) + 1, None


def next_look(record: Record) -> float | None:
    times: list[float | None] = []
    if record.parking:
        times += [record.parking.until, record.deadline, record.renew_at]
    elif record.sent:
        times += [record.sent.check_at, None if record.owner or record.reply else record.deadline]
    if record.unconfirmed:
        times.append(record.unconfirmed.until)
    if record.journal and record.journal.chores:
        times.append(WOKEN)
    elif record.journal and (record.doubt or record.journal.is_undoing):
        times.append(record.renew_at)
    at = min((each for each in times if each is not None), default=None)
    return None if at is None else max(at, record.taken_until or 0)


def holds_up_others(record: Record) -> bool:
    """Whether it is an ordinary run with duplicates parked behind it. Its message may never come again."""
    return bool(record.owner and record.journal and record.journal.has_behind and not record.origin)


def mark_of(record: Record, now: float) -> float | None:
    at = next_look(record)
    if holds_up_others(record) and (at is None or at > now + HOLDER_CHECK):
        return now + HOLDER_CHECK
    return at


def update_mark(ledger: Ledger, record: Record) -> None:
    if (parking := record.parking) and parking.listed_as != (why := why_parked(record)):
        ledger.list_parked(record.task_id, parking.capability, parking.listed_as, why)
        parking.listed_as = why
    at = mark_of(record, ledger.now)
    # Those that are woken are marked with the time, so that a sweep takes them in order.
    ledger.mark(record.task_id, None if at is None else at or ledger.now)
    if at is not None:
        ledger.alerts.append(Alert(record.task_id, at - ledger.now))


def tell(ledger: Ledger, record: Record) -> None:
    """Something has happened that the task may be waiting for. This saves the record."""
    head = record.journal
    if record.reply:
        if not head or not head.is_undoing:
            return
        head.chores = True
    elif record.parking:
        record.parking.until = WOKEN
    elif record.owner:
        ledger.alerts.append(Alert(record.task_id, to_nudge=record.owner))
    count_news(record)
    update_mark(ledger, record)
    rewrite(ledger, record)


def tell_parent(ledger: Ledger, child: Record) -> None:
    if child.parent_id and (parent := record_if_readable(ledger, child.parent_id)):
        tell(ledger, parent)
