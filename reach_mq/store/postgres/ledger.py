"""The rules' ledger on PostgreSQL. Its reads and commands are what the functions in `schema.sql` take."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Sequence
from typing import Any, get_args

from reach_mq.store.optimistic import Cell, Rehearsal
from reach_mq.store.records import Part, Record

LONGEST_SLOT = 250
# A server has room for some thousand locks in all, so each stands for many cells.
STRIPES = 1024
MARKS, REMINDERS = "marks", "reminders"


def slot_of(name: str) -> bytes:
    data = name.encode()
    return data if len(data) <= LONGEST_SLOT else b"\xff" + hashlib.sha256(data).digest()


def update_slot(seq: int) -> str:
    return f"{seq:019}"


def read_of(cell: Cell) -> tuple[Any, ...]:
    scope, name = cell
    assert name is not None
    return (scope, name.encode()) if scope in ("task", "lease") else ("cell", scope.encode(), slot_of(name))


class PostgresLedger(Rehearsal):
    def locks(self) -> list[int]:
        """One for each cell that it has read or written, in the order that all keep. A negative one is shared."""
        members = [(line, member) for line, ranks in self.reranked.items() for member in ranks]
        exclusive = set(map(_stripe, [*self.written, *members]))
        shared = {_stripe(cell) for cell in self.snapshot.values if cell[0] != "lease"}
        return [stripe if stripe in exclusive else -stripe for stripe in sorted(exclusive | shared)]

    def writes(self) -> list[tuple[Any, ...]]:
        """Records come first, as they do in pruning, and only the last version of each."""
        records = {command[1]: command for command in self.commands if command[0] == "task"}
        return [*records.values(), *(command for command in self.commands if command[0] != "task")]

    def put(self, scope: str, name: str, data: bytes | None, expires_at: float | None = None) -> None:
        self.written[scope, name], slot = data, slot_of(name)
        if data is None:
            self.commands.append(("drop cell", scope.encode(), slot))
        else:
            long_name = name.encode() if slot.startswith(b"\xff") else None
            self.commands.append(("cell", scope.encode(), slot, long_name, data, expires_at))

    def record(self, task_id: str) -> Record | None:
        data = self.read("task", task_id)
        return Record.decode(data) if data else None

    def save(self, record: Record) -> None:
        if record.updates and not self.read("task", record.task_id):
            # An earlier task with this id may have expired, and not yet have been pruned.
            self.commands.append(("drop scope", f"updates:{record.task_id}".encode()))
        data = self.written["task", record.task_id] = record.encode()
        key = record.idempotency_key.encode() if record.idempotency_key else None
        names = record.task_id.encode(), record.capability.encode(), key
        self.commands.append(
            ("task", *names, record.status.value, record.created_at, record.expires_at, data)
        )

    def holder(self, capability: str, key: str) -> str | None:
        task_id = self.read(f"claims:{capability}", key)
        return task_id.decode() if task_id else None

    def hold(self, record: Record) -> None:
        self.put(f"claims:{record.capability}", record.key, record.task_id.encode())

    def append(self, task_id: str, updates: Sequence[tuple[int, bytes]]) -> None:
        scope = f"updates:{task_id}".encode()
        self.written["updates", task_id] = None  # one lock does for all
        self.commands += [
            ("cell", scope, update_slot(seq).encode(), None, data, None) for seq, data in updates
        ]

    def remind(self, task_id: str, at: float | None) -> None:
        self.line_up(REMINDERS, task_id, at)

    def alive(self, owner: str) -> bool:
        return self.read("lease", owner) is not None

    def next_turn(self, name: str) -> float:
        return float(self.read("turns", name) or 0)

    def set_next_turn(self, name: str, at: float) -> None:
        self.put("turns", name, repr(at).encode(), max(at, self.now) + 60)

    def keep_envelope(self, task_id: str, envelope: bytes | None) -> None:
        self.put("envelopes", task_id, envelope)

    def list_parked(self, task_id: str, capability: str, before: str | None, why: str | None) -> None:
        if before:
            self.put(f"parked:{before}:{capability}", task_id, None)
        if why:
            self.put(f"parked:{why}:{capability}", task_id, b"")

    def mark(self, task_id: str, at: float | None) -> None:
        self.line_up(MARKS, task_id, at)

    def entry(self, task_id: str, part: Part, name: str) -> bytes | None:
        if ("journal", task_id) in self.written and (f"{part}:{task_id}", name) not in self.written:
            return None
        return self.read(f"{part}:{task_id}", name)

    def put_entry(self, task_id: str, part: Part, name: str, data: bytes | None) -> None:
        self.put(f"{part}:{task_id}", name, data)

    def begin_journal(self, task_id: str) -> None:
        # An earlier task with this id may have expired, and not yet have been pruned.
        self.written["journal", task_id] = None
        self.commands += [("drop scope", f"{part}:{task_id}".encode()) for part in get_args(Part)]

    def row(self, table: str, name: str) -> bytes | None:
        return self.read(f"rows:{table}", name)

    def put_row(self, table: str, name: str, data: bytes | None, expires_at: float | None = None) -> None:
        self.put(f"rows:{table}", name, data, expires_at)

    def line_up(self, line: str, member: str, rank: float | None) -> None:
        self.reranked.setdefault(line, {})[member] = rank
        self.commands.append(("drop rank" if rank is None else "rank", line.encode(), member.encode(), rank))


def _stripe(cell: Cell) -> int:
    return zlib.crc32(f"{cell[0]} {cell[1]}".encode()) % STRIPES + 1
