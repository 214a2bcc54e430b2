"""The children of durable tasks, and the ancestors of tasks that wait. Rules like those of `rules.py`."""

from __future__ import annotations

from contextlib import suppress
from typing import Literal

from reach_mq.protocol.messages import Reply, Request
from reach_mq.protocol.names import digest
from reach_mq.store import endings, groups, parking
from reach_mq.store.journal import BELOW, head_of, home_of
from reach_mq.store.parts import Envelope, ParentLink
from reach_mq.store.records import Ledger, Record, UnreadableRecord
from reach_mq.store.retention import holder_of, keep_with, rewrite


def create(
    ledger: Ledger,
    envelope: Envelope,
    reason: str,
    parent: Record | None = None,
    tie: ParentLink | None = None,
    *,
    takes_it: bool = True,
) -> Record:
    """A task that begins parked. So it is sent in its turn if this commits, whoever dies afterwards."""
    request = envelope.request
    record = Record.of(request, ledger.now)
    record.submitted, record.tie = digest(request.params), tie
    if parent:
        keep_with(record, parent)
        record.renew_at = parent.renew_at
    parked = parking.park(ledger, record, envelope, reason, record.not_before)
    groups.assign(ledger, record, request, groups.grouping_of(ledger, record.capability))
    if not record.not_before and groups.line_up(ledger, record):
        parked.until = parking.WOKEN
        if takes_it:
            parking.send_now(ledger, record)
    return record


def tie_for_replay(original: Record) -> ParentLink:
    """The parent of the original must stop the replay too before it is undone."""
    return ParentLink(journal=original.tie.journal if original.tie else None)


def adopt(child: Record, parent: Record, *, attached: bool = False) -> ParentLink:
    """The child may have been started by an earlier task with the parent's key. The caller saves it."""
    tie = child.tie = child.tie or ParentLink()
    tie.journal, tie.attached = parent.origin, tie.attached or attached
    child.parent_id = parent.task_id
    keep_with(child, parent)
    return tie


def watch(ledger: Ledger, child_id: str, wakes: Literal["end", "run"]) -> Record | None:
    """From now on its parent is told. Until then many children can end without contending for one record."""
    child = ledger.record(child_id)
    if child and child.tie and not child.reply and child.tie.wakes != wakes:
        child.tie.wakes = wakes
        rewrite(ledger, child)
    return child


def note_reply(ledger: Ledger, reply: Reply) -> Record | None:
    """An agent in another language has no store, so its caller records what it has answered."""
    child = ledger.record(reply.task_id)
    if child and not child.reply:
        parking.unpark(ledger, child)  # the answer can be quicker than its relay
        child.reply, child.status = reply, reply.status
        endings.save(ledger, child)
    return child


def answered_by(ledger: Ledger, child_id: str) -> Record | None:
    """The earlier task with its key, whose result it has got."""
    child = ledger.record(child_id)
    return holder_of(ledger, (child.capability, child.key), besides=child_id) if child else None


def link(ledger: Ledger, record: Record, request: Request) -> None:
    """List a task that waits with its ancestors, which must find its waits. The caller saves it."""
    head = head_of(ledger, record)
    if head.above is not None:
        return
    head.above, parent_id = [], record.parent_id
    if request.attached and not record.tie:
        record.tie = ParentLink(attached=True)
    with suppress(UnreadableRecord):
        for _ in request.path:
            if not parent_id or not (ancestor := ledger.record(parent_id)):
                break
            _list_with(ledger, ancestor, record)
            head.above.append(home_of(ancestor))
            parent_id = ancestor.parent_id


def _list_with(ledger: Ledger, ancestor: Record, record: Record) -> None:
    had_journal, head = ancestor.journal is not None, head_of(ledger, ancestor)
    ledger.put_entry(home_of(ancestor), "ties", BELOW + record.task_id, b"{}")
    is_attached = ancestor.task_id == record.parent_id and bool(record.tie and record.tie.attached)
    if not had_journal or ancestor.expires_at or (is_attached and not head.has_attached):
        head.has_attached |= is_attached
        rewrite(ledger, ancestor)


def cancel_if_attached(ledger: Ledger, child_id: str, parent: Record) -> Record | None:
    """Gives the child if its handler must be stopped."""
    child = ledger.record(child_id)
    if not child or child.reply or not child.tie or not child.tie.attached:
        return None
    if child.parent_id != parent.task_id and not (parent.origin and child.tie.journal == parent.origin):
        return None
    endings.cancel(ledger, child, "Its parent task was cancelled.")
    return child if child.owner else None
