"""Signals and the waits that they answer. Rules like those of `rules.py`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json, to_json

from reach_mq.protocol.codec import encode
from reach_mq.protocol.messages import ErrorInfo, Status
from reach_mq.protocol.names import digest
from reach_mq.protocol.spaces import whose
from reach_mq.store import parking
from reach_mq.store.journal import (
    MAX_BYTES,
    MAX_ENTRIES,
    MESSAGE,
    SIGNAL,
    WaitEntry,
    head_of,
    home_of,
    wait_entry,
)
from reach_mq.store.records import Ledger, Record
from reach_mq.store.retention import holder_of, rewrite


@dataclass(slots=True)
class Signalled:
    """What became of a signal. It was kept unless there is a `refusal` or a schema `to_check`."""

    record: Record
    refusal: ErrorInfo | None = None
    to_check: dict[str, Any] | None = None  # the sender must hold the data against it, and come again
    new: bool = False
    verdict_at: str | None = None  # the journal in which the handler will say whether it takes the data


def signal(
    ledger: Ledger, task_id: str, name: str, data: bytes, checked: dict[str, Any] | None
) -> Signalled | None:
    """`checked` is the schema that the data is known to fit. None if there is no such task."""
    if not (record := ledger.record(task_id)):
        return None
    receiver = answering_for(ledger, record)
    home = home_of(receiver)

    def refused(code: str, message: str) -> Signalled:
        return Signalled(record, ErrorInfo(code=code, message=message))

    if earlier := _kept(ledger, receiver, name) or _kept(ledger, record, name):
        if digest_of(earlier) == digest_of(data):
            return Signalled(record)
        return refused("already_answered", f"`{name}` has been answered with other data, and that stands.")
    wait = wait_entry(ledger, home, name) if receiver.origin else None
    if wait and _has_timed_out(wait, ledger.now):
        return refused("wait_timeout", f"The wait `{name}` has timed out, and that stands.")
    if record.reply:
        went_on = f" It went on as {record.continued_as}." if record.continued_as else ""
        return refused(
            "task_ended", f"The task has ended as {record.status}, so it takes no signal.{went_on}"
        )
    if record.instance and not receiver.origin:
        message = f"`{record.capability}` is not durable, so it waits for no signal. Give it `durable=True`."
        return refused("not_durable", message)
    if wait and wait.open and wait.data_schema not in (None, checked):
        return Signalled(record, to_check=wait.data_schema)
    head = head_of(ledger, receiver)
    if head.signals >= MAX_ENTRIES or head.signal_bytes + len(data) > MAX_BYTES:
        message = f"A task keeps {MAX_ENTRIES:,} signals and {MAX_BYTES // 2**20} MiB of them. Send a `File`."
        return refused("too_large", message)
    _keep(ledger, receiver, name, data, wait)
    if receiver.reply:
        _keep(ledger, record, name, data, None)  # the holder may have expired by the time that it is claimed
    awaits_verdict = wait and wait.open and not wait.exact
    return Signalled(record, new=True, verdict_at=home if awaits_verdict else None)


def digest_of(data: bytes) -> str:
    """The same for the same data, in whatever order its keys are."""
    return digest(from_json(data))


def answering_for(ledger: Ledger, record: Record) -> Record:
    """The task whose waits count for this one: itself, or the durable holder of its key."""
    is_behind = record.parking and record.parking.reason == "key"
    is_vetted = is_behind or (record.reply and record.reply.replayed)
    if is_vetted or (record.status is Status.QUEUED and record.idempotency_key):
        holder = holder_of(ledger, (record.capability, record.key), besides=record.task_id)
        if holder and holder.origin and (is_vetted or _will_share_its_journal(record, holder)):
            return holder
    return record


def _will_share_its_journal(record: Record, holder: Record) -> bool:
    """Only if that is certain. A signal to a task with other params or another tenant must not reach it."""
    was_behind = record.journal and record.journal.above is not None
    same_params = record.submitted and record.submitted == holder.params_digest
    is_the_same = was_behind or same_params or record.goes_on_from(holder)
    return bool(is_the_same) and whose(record) == whose(holder)


def _kept(ledger: Ledger, record: Record, name: str) -> bytes | None:
    return ledger.entry(home_of(record), "outputs", SIGNAL + name) if record.journal else None


def pass_on(ledger: Ledger, record: Record, receiver: Record) -> None:
    """Give the task's early signals to the journal of `receiver`, which may be itself. The caller saves it."""
    if not record.journal:
        return
    names, record.journal.early = record.journal.early, []
    if (home := home_of(receiver)) == record.task_id:
        return
    for name in names:
        data = ledger.entry(record.task_id, "outputs", SIGNAL + name)
        answered, wait = ledger.entry(home, "outputs", SIGNAL + name), wait_entry(ledger, home, name)
        ledger.put_entry(record.task_id, "outputs", SIGNAL + name, None)
        if data and not answered and not (wait and _has_timed_out(wait, ledger.now)):
            _keep(ledger, receiver, name, data, wait)


def _keep(ledger: Ledger, receiver: Record, name: str, data: bytes, wait: WaitEntry | None) -> None:
    head = head_of(ledger, receiver)
    ledger.put_entry(home_of(receiver), "outputs", SIGNAL + name, data)
    head.signals += 1
    head.signal_bytes += len(data)
    if not head.origin:
        head.early.append(name)
    if wait and wait.open and not receiver.reply:
        parking.tell(ledger, receiver)
    else:
        rewrite(ledger, receiver)


def _has_timed_out(wait: WaitEntry, now: float) -> bool:
    return wait.timed_out or (wait.until is not None and wait.until <= now)


def tied_to(ledger: Ledger, task_id: str, message: str) -> str | None:
    """The wait that a message over A2A was first meant for."""
    record = ledger.record(task_id)
    tied = ledger.entry(home_of(record), "outputs", MESSAGE + message) if record and record.journal else None
    return from_json(tied) if tied else None


def tie(ledger: Ledger, task_id: str, message: str, wait: str) -> str:
    """Gives the wait that stands for the message. It counts as a signal, so that a journal stays bounded."""
    if (earlier := tied_to(ledger, task_id, message)) or not (record := ledger.record(task_id)):
        return earlier or wait
    if (head := head_of(ledger, record)).signals < MAX_ENTRIES:
        ledger.put_entry(home_of(record), "outputs", MESSAGE + message, to_json(wait))
        head.signals += 1
        rewrite(ledger, record)
    return wait


def look(ledger: Ledger, origin: str, name: str) -> tuple[WaitEntry | None, bool]:
    """The wait, and whether a signal for it is kept."""
    return wait_entry(ledger, origin, name), ledger.entry(origin, "outputs", SIGNAL + name) is not None


def unanswered(ledger: Ledger, origin: str, names: list[str]) -> dict[str, WaitEntry]:
    """Those of these waits that a signal could still answer."""
    looks = {name: look(ledger, origin, name) for name in names}
    return {
        name: wait
        for name, (wait, answered) in looks.items()
        if wait and wait.open and not answered and not _has_timed_out(wait, ledger.now)
    }


def answer(ledger: Ledger, origin: str, name: str, wait: WaitEntry, time_is_up: bool) -> bytes | WaitEntry:
    """For a run: the signal's data, or else the wait as it now stands. This is where one of the two wins."""
    data = ledger.entry(origin, "outputs", SIGNAL + name)
    if data is None and time_is_up:
        wait = WaitEntry(timeouts=wait.timeouts + 1, timed_out=True)
    if data is None and (stored := encode(wait)) != ledger.entry(origin, "waits", name):
        ledger.put_entry(origin, "waits", name, stored)
    return wait if data is None else data
