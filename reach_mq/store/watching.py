"""The processes that wait for a task without being its caller. Rules, and parts of rules.

A record lists them, and whoever changes it then nudges them through the broker. See `fabric/watches.py`.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from reach_mq.store.records import Alert, Ledger, Record, UnreadableRecord

# A process that has gone stays listed until the task ends, so the earliest make room for later ones.
MOST_WATCHERS = 32


def watch(ledger: Ledger, task_id: str, process: str, with_updates: bool) -> None:
    record = ledger.record(task_id)
    if not record or record.reply:
        return
    watchers = record.watchers or {}
    if process not in watchers or (with_updates and not watchers[process]):
        record.watchers = dict([*watchers.items(), (process, with_updates)][-MOST_WATCHERS:])
        ledger.save(record)


def tell_of_change(ledger: Ledger, record: Record) -> None:
    """The caller saves it."""
    _nudge(ledger, record, record.watchers or ())
    if record.reply:
        record.watchers = None


def tell_of_wait_below(ledger: Ledger, ancestors: Iterable[str]) -> None:
    """A task's waits include those of its descendants."""
    with suppress(UnreadableRecord):
        for ancestor in filter(None, map(ledger.record, ancestors)):
            _nudge(ledger, ancestor, ancestor.watchers or ())


def tell_of_updates(ledger: Ledger, record: Record) -> None:
    readers = [process for process, with_updates in (record.watchers or {}).items() if with_updates]
    _nudge(ledger, record, readers)


def _nudge(ledger: Ledger, record: Record, processes: Iterable[str]) -> None:
    ledger.alerts += [Alert(record.task_id, to_nudge=process) for process in processes]
