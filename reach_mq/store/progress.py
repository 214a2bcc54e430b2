"""A task's latest progress messages, for its timeline. They may quote params, so events must not hold them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pydantic_core import from_json, to_json

from reach_mq.store.base import Store
from reach_mq.store.records import Ledger

KEPT = 30
LONGEST = 200  # characters
_ROW = "latest"


class Note(NamedTuple):
    at: float
    attempt: int
    fraction: float | None
    message: str


def add(ledger: Ledger, task_id: str, notes: Sequence[Note]) -> None:
    """A rule. A durable handler says again what it said before it was suspended, and that is left out."""
    known = _decode(ledger.row(_table(task_id), _ROW))
    said = {note[1:] for note in known}
    if news := [note for note in notes if note[1:] not in said]:
        ledger.put_row(_table(task_id), _ROW, to_json([*known, *news][-KEPT:]), ledger.now + ledger.ttl)


async def read(store: Store, task_id: str) -> list[Note]:
    (rows,) = await store.rows(_table(task_id))
    return _decode(rows.get(_ROW))


def _table(task_id: str) -> str:
    return f"progress:{task_id}"


def _decode(data: bytes | None) -> list[Note]:
    return [Note(*fields) for fields in from_json(data)] if data else []
