"""How long a record is kept. These are rules like those of `rules.py`: one transaction each, safe to repeat.

A record goes `ttl` seconds after its task has ended, unless forgetting it could make something run:
its outcome is unknown, its message has yet to come, its handler still runs, or its parent may ask for it again.
Nor does one go that is parked or being undone, and one to which a durable task's journal points.
"""

from __future__ import annotations

from contextlib import suppress

from reach_mq.protocol.messages import MAX_DELAY, Status
from reach_mq.store import watching
from reach_mq.store.records import Key, Ledger, Record, UnreadableRecord, record_if_readable


def rewrite(ledger: Ledger, record: Record) -> None:
    """Save the record with its expiry, and leave `updated_at` as it is."""
    due = max(ledger.now, record.not_before or 0, record.last_due or 0)
    if record.status is Status.QUEUED and not record.parking and not record.sent:
        # Its producer may have died before publishing. If the message does come later, so does a new record.
        record.expires_at = due + max(ledger.ttl, MAX_DELAY)
    elif _is_open(record):
        record.expires_at = None
    elif record.kept_for or record.kept_with or record.owner:
        # Its parent is not read here, so that the ends of many children do not contend for one record.
        record.expires_at = None
        ledger.remind(record.task_id, due + ledger.ttl)
    else:
        record.expires_at = due + ledger.ttl
    if record.watchers:
        watching.tell_of_change(ledger, record)
    ledger.save(record)


def _is_open(record: Record) -> bool:
    """Whether something has yet to happen to it, however long that may take."""
    if not record.reply or record.doubt or record.awaits_message or record.has_envelope:
        return True
    head = record.journal
    return head is not None and (head.chores or head.is_undoing)


def keep_with(record: Record, durable: Record) -> None:
    """Keep the record as long as whichever task holds the key of `durable`. The caller saves it."""
    if (key := (durable.capability, durable.key)) not in (record.kept_with or ()):
        record.kept_with = [*(record.kept_with or ()), key]


def expect_message(ledger: Ledger, record: Record, due: float) -> None:
    """The task's id was submitted again, so a further message is on its way."""
    if not record.reply:
        record.awaits_message = True  # even if this submit is refused, the earlier one's message can come
    if due > max(ledger.now, record.last_due or 0):
        record.last_due = due
    elif record.reply:
        return
    rewrite(ledger, record)


def message_settled(ledger: Ledger, task_id: str) -> None:
    """The message of an ended task has been answered, so its record may now begin to expire."""
    if (record := ledger.record(task_id)) and record.reply and record.awaits_message:
        record.awaits_message = False
        rewrite(ledger, record)


def note_parent(ledger: Ledger, child: Record, parent_id: str) -> None:
    """Mark a child that is about to take its key. The caller saves it."""
    if child.idempotency_key and (parent := record_if_readable(ledger, parent_id)):
        _add_parent(child, (parent.capability, parent.key))


def keep_for_parent(ledger: Ledger, child: Key, parent: Key) -> None:
    """Keep whichever task holds the child's key. It may be another's, or have run on a 0.1.0 worker."""
    with suppress(UnreadableRecord):
        if (holder := holder_of(ledger, child)) and _add_parent(holder, parent):
            rewrite(ledger, holder)


def _add_parent(child: Record, parent: Key) -> bool:
    known = child.kept_for or []
    if parent in known or parent == (child.capability, child.key):
        return False
    child.kept_for = [*known, parent]
    return True


def reconsider(ledger: Ledger, task_id: str) -> None:
    """A record's own time is up. It goes now, unless its handler or a parent still needs it."""
    try:
        record = ledger.record(task_id)
        parents = _parents_that_need(ledger, record) if record else []
        in_a_journal_until = _in_a_journal_until(ledger, record) if record else 0
    except UnreadableRecord:
        ledger.remind(task_id, ledger.now + ledger.ttl)
        return
    if in_a_journal_until > ledger.now:
        ledger.remind(task_id, in_a_journal_until)
        return
    needed = parents or (record and record.owner and ledger.alive(record.owner))
    ledger.remind(task_id, ledger.now + ledger.ttl if needed else None)
    if not record or record.expires_at or _is_open(record):
        return
    if not needed or parents != (record.kept_for or []):
        record.kept_for = parents or None
        record.expires_at = None if needed else ledger.now
        ledger.save(record)


def _in_a_journal_until(ledger: Ledger, record: Record) -> float:
    until = 0.0
    for key in record.kept_with or ():
        if holder := holder_of(ledger, key, besides=record.task_id):
            # A success may itself be kept for its parent. Waiting for that would keep an endless chain for ever.
            since = holder.updated_at if holder.success else ledger.now
            until = max(until, holder.expires_at or since + ledger.ttl)
    return until


def _parents_that_need(ledger: Ledger, child: Record) -> list[Key]:
    if ledger.holder(child.capability, child.key) not in (None, child.task_id):
        return []  # a later task holds its key
    # By key and not by id, because a replay of the parent derives the same keys for its children.
    return [key for key in child.kept_for or () if (parent := holder_of(ledger, key)) and not parent.success]


def holder_of(ledger: Ledger, key: Key, besides: str | None = None) -> Record | None:
    # A key with no entry belongs to the task whose id it is, which saves most tasks a write.
    # So does one whose entry has outlasted its record, as it does until the next pruning.
    for task_id in filter(None, (ledger.holder(*key), key[1])):
        if task_id == besides:
            break
        if holder := ledger.record(task_id):
            return holder if (holder.capability, holder.key) == key and not holder.has_passed_on else None
    return None
