"""What a run of a durable handler writes. Rules like those of `rules.py`.

Each is fenced: it gives None, and writes nothing, once the claim has gone to another run.
"""

from __future__ import annotations

from typing import NamedTuple

from reach_mq.protocol.codec import encode
from reach_mq.protocol.messages import Request, Update
from reach_mq.protocol.names import digest
from reach_mq.store import asking, endings, family, settling, signals, watching
from reach_mq.store.journal import REQUEST, SIGNAL, UNDO, UNDO_NAME, WaitEntry, Writing
from reach_mq.store.parts import Envelope, JournalState
from reach_mq.store.records import Ledger, Record
from reach_mq.store.retention import rewrite


class Claim(NamedTuple):
    task_id: str
    token: str


class _Running(NamedTuple):
    record: Record
    head: JournalState
    origin: str


def _running(ledger: Ledger, claim: Claim, *, even_if_ended: bool = False) -> _Running | None:
    record = ledger.record(claim.task_id)
    if not record or record.token != claim.token or not record.journal or not record.journal.origin:
        return None
    if not even_if_ended and (record.reply or not record.owner):
        return None
    return _Running(record, record.journal, record.journal.origin)


def write(ledger: Ledger, claim: Claim, writing: Writing) -> bool | None:
    if not (running := _running(ledger, claim, even_if_ended=not writing.begins)):
        return None
    record, head, _ = running
    # An unrepeatable step's outcome is worth having however late it comes.
    ends = writing.ends if writing.ends in head.unsure else None
    if not record.owner and not ends:
        return None
    changed = _put(ledger, running, writing)
    if ends:
        settling.cross_off(ledger, record, ends, settling.Settled())
    elif changed:
        rewrite(ledger, record)
    return True


def _put(ledger: Ledger, running: _Running, writing: Writing) -> bool:
    """Gives whether the record has changed. A plain step leaves it as it is."""
    record, head, origin = running
    closes_a_wait = False
    for (part, name), data in writing.entries.items():
        ledger.put_entry(origin, part, name, data)
        if (
            part == "waits"
            and name in head.asking
            and not (data and WaitEntry.model_validate_json(data).open)
        ):
            closes_a_wait = asking.note(ledger, record, name, is_open=False)
    if writing.request:
        ledger.put_entry(record.task_id, "outputs", REQUEST, writing.request)
    if writing.begins:
        head.unsure[writing.begins] = ""
        head.unread = writing.begins if writing.unread else head.unread
    counts_anew = writing.progress and bool(record.retries or record.crashes)
    if counts_anew:
        record.retries = record.crashes = 0
    return bool(closes_a_wait or counts_anew or writing.begins or record.expires_at)


def add_updates(ledger: Ledger, claim: Claim, updates: list[Update]) -> bool | None:
    running = _running(ledger, claim, even_if_ended=True)
    if not running or not running.record.owner:
        return None
    ledger.append(claim.task_id, [(update.seq, encode(update)) for update in updates])
    watching.tell_of_updates(ledger, running.record)
    return True


def add_undo(ledger: Ledger, claim: Claim, name: str, envelope: bytes) -> bool | None:
    if not (running := _running(ledger, claim)):
        return None
    record, head, origin = running
    if not ledger.entry(origin, "ties", UNDO_NAME + name):
        head.undos += 1
        ledger.put_entry(origin, "ties", UNDO_NAME + name, b"%d" % head.undos)
        ledger.put_entry(origin, "ties", f"{UNDO}{head.undos}", envelope)
        rewrite(ledger, record)
    return True


def look_at_wait(
    ledger: Ledger, claim: Claim, request: Request, name: str, wait: WaitEntry, time_is_up: bool
) -> bytes | WaitEntry | None:
    """Open the wait, or look at it again. Gives the signal's data, or else the wait as it now stands."""
    if not (running := _running(ledger, claim)):
        return None
    record, head, origin = running
    found = signals.answer(ledger, origin, name, wait, time_is_up)
    # A signal leaves it listed, because the handler may yet refuse the data.
    if isinstance(found, WaitEntry) and (
        asking.note(ledger, record, name, is_open=found.open) or head.above is None
    ):
        family.link(ledger, record, request)
        rewrite(ledger, record)
        watching.tell_of_wait_below(ledger, head.above or ())
    return found


def discard_signal(ledger: Ledger, claim: Claim, name: str, writing: Writing) -> bool | None:
    if not (running := _running(ledger, claim)):
        return None
    record, head, origin = running
    stored = ledger.entry(origin, "outputs", SIGNAL + name)
    wait = WaitEntry.model_validate_json(writing.entries["waits", name] or b"")
    # If this is a repeat, another signal may have taken the place of the one that was refused.
    if stored and wait.refused and wait.refused[0] == signals.digest_of(stored):
        ledger.put_entry(origin, "outputs", SIGNAL + name, None)
        head.signals, head.signal_bytes = head.signals - 1, head.signal_bytes - len(stored)
    _put(ledger, running, writing)
    rewrite(ledger, record)
    return True


def start_child(
    ledger: Ledger, claim: Claim, writing: Writing, envelope: Envelope, keep_params: bool
) -> Record | bool | None:
    """Journal the child and create it, as one. False if its id is that of another task."""
    if not (running := _running(ledger, claim)):
        return None
    request = envelope.request
    if child := ledger.record(request.task_id):
        if child.capability != request.capability or child.submitted not in (None, digest(request.params)):
            return False
    else:
        child = family.create(ledger, envelope, "child", running.record)
        child.params = request.params if keep_params else None
    _bind(ledger, running, child, request.attached, changed=_put(ledger, running, writing))
    return child


def adopt_child(
    ledger: Ledger, claim: Claim, writing: Writing, child_id: str, attached: bool
) -> Record | bool | None:
    """Take over a child of an earlier task with this key, or attach one. False if it has no record."""
    if not (running := _running(ledger, claim)):
        return None
    if not (child := ledger.record(child_id)):
        return False
    _bind(ledger, running, child, attached, changed=_put(ledger, running, writing))
    return child


def _bind(ledger: Ledger, running: _Running, child: Record, attached: bool, *, changed: bool) -> None:
    record, head, _ = running
    if changed or (attached and not head.has_attached):
        head.has_attached |= attached
        rewrite(ledger, record)
    family.adopt(child, record, attached=attached)
    if child.parking:
        endings.save(ledger, child)
    else:
        rewrite(ledger, child)


def stop_for_child(ledger: Ledger, claim: Claim, writing: Writing, child_id: str, name: str) -> str | None:
    """A child has ended as `outcome_unknown`, and stops its parent. Gives what is unknown; "" once it is settled."""
    if not (running := _running(ledger, claim)):
        return None
    record, head, _ = running
    child = ledger.record(child_id)
    if not child or not (source := settling.source_of_doubt(ledger, child)):
        return ""
    source.stopped = sorted({*(source.stopped or ()), record.task_id})
    rewrite(ledger, source)
    if head.unsure.get(name, source.task_id) != source.task_id:
        name = f"{name} ({child_id})"
    head.unsure[name] = source.task_id
    _put(ledger, running, writing)
    rewrite(ledger, record)
    return settling.what_is_unknown(ledger, source)
