"""The list of all open waits, oldest first. These are parts of rules; the caller saves the record.

A wait leaves the list when its handler has taken its signal, timed out or left it, or when its task ends.
Until then it may have been answered.
"""

from __future__ import annotations

from typing import NamedTuple

from pydantic_core import from_json, to_json

from reach_mq.store.records import Ledger, Record

LINE = "waits"


class Listed(NamedTuple):
    """Enough to choose among waits without reading their records."""

    task_id: str
    name: str
    capability: str
    space: str | None

    @classmethod
    def read(cls, member: str) -> Listed:
        return cls(*from_json(member))


def note(ledger: Ledger, record: Record, name: str, *, is_open: bool) -> bool:
    """Gives whether that is news."""
    head = record.journal
    if not head or is_open == (name in head.asking):
        return False
    head.asking = [*head.asking, name] if is_open else [each for each in head.asking if each != name]
    member = to_json(Listed(record.task_id, name, record.capability, record.space)).decode()
    ledger.line_up(LINE, member, ledger.now if is_open else None)
    return True
