"""The rules' ledger on Redis, and the keys in which it keeps things."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, get_args

from reach_mq.protocol.messages import Status
from reach_mq.store.optimistic import Rehearsal, Snapshot
from reach_mq.store.records import Part, Record

# Tasks of these are also listed by capability. They are also those whose lists are pruned by age.
PILING_UP = frozenset({Status.QUEUED, *(status for status in Status if status.ended)})
IN_USE = "indexes"  # the keys of those lists by capability that are not empty, for pruning to find


class RedisLedger(Rehearsal):
    def __init__(self, prefix: str, snapshot: Snapshot, ttl: float) -> None:
        super().__init__(snapshot, ttl)
        self._prefix = prefix
        self._listed: dict[str, list[str]] = {}  # the indexes in which each record stands
        self._lasting: set[str] = set()
        self._noted: set[str] = set()

    def _set(self, key: str, value: bytes, expires_at: float | None = None) -> None:
        self.written[key, None] = value
        self._do("SET", key, value, *(("PXAT", _milliseconds(expires_at)) if expires_at else ()))

    def _do(self, command: str, key: str, *arguments: Any) -> None:
        self.commands.append((command, self._prefix + key, *arguments))

    def record(self, task_id: str) -> Record | None:
        if not (data := self.read(f"task:{task_id}")):
            return None
        record = Record.decode(data)
        self._listed[task_id] = _indexes_of(record)
        if _lasts(record):
            self._lasting.add(task_id)
        return record

    def save(self, record: Record) -> None:
        task_id = record.task_id
        self._set(f"task:{task_id}", record.encode(), record.expires_at)
        self._index(record)
        companions = [f"updates:{task_id}"] if record.updates else []
        if record.journal:
            companions += [journal_key(task_id, part) for part in get_args(Part)]
        if record.idempotency_key:
            companions.append(f"key:{record.key}")
            self._do("SADD", f"key:{record.key}", task_id)
        if record.status is not Status.QUEUED and self.holder(record.capability, record.key) == task_id:
            companions.append(f"claim:{record.capability}:{record.key}")
        for key in companions:
            if record.expires_at:
                self._do("PEXPIREAT", key, _milliseconds(record.expires_at))
            else:
                self._do("PERSIST", key)

    def _index(self, record: Record) -> None:
        """The sets by status are pruned by age, so an ended record that does not expire is listed apart too."""
        task_id, indexes = record.task_id, _indexes_of(record)
        for index in self._listed.get(task_id, ()):
            if index not in indexes:
                self._do("ZREM", index, task_id)
        self._listed[task_id] = indexes
        for index in indexes:
            self._do("ZADD", index, self.now, task_id)
        for index in set(indexes[1:]) - self._noted:
            self._noted.add(index)
            self._do("ZADD", IN_USE, 0, self._prefix + index)
        if _lasts(record):
            self._lasting.add(task_id)
            self._do("ZADD", "lasting", record.updated_at, task_id)
        elif task_id in self._lasting:
            self._do("ZREM", "lasting", task_id)

    def holder(self, capability: str, key: str) -> str | None:
        task_id = self.read(f"claim:{capability}:{key}")
        return task_id.decode() if task_id else None

    def hold(self, record: Record) -> None:
        self._set(f"claim:{record.capability}:{record.key}", record.task_id.encode())

    def append(self, task_id: str, updates: Sequence[tuple[int, bytes]]) -> None:
        for seq, data in updates:
            self._do("HSET", f"updates:{task_id}", seq, data)

    def remind(self, task_id: str, at: float | None) -> None:
        if at is None:
            self._do("ZREM", "reminders", task_id)
        else:
            self._do("ZADD", "reminders", at, task_id)

    def alive(self, owner: str) -> bool:
        return self.read(f"lease:{owner}") is not None

    def next_turn(self, name: str) -> float:
        return float(self.read(f"turn:{name}") or 0)

    def set_next_turn(self, name: str, at: float) -> None:
        self._set(f"turn:{name}", repr(at).encode(), max(at, self.now) + 60)

    def keep_envelope(self, task_id: str, envelope: bytes | None) -> None:
        if envelope is None:
            self._do("HDEL", "envelopes", task_id)
        else:
            self._do("HSET", "envelopes", task_id, envelope)

    def list_parked(self, task_id: str, capability: str, before: str | None, why: str | None) -> None:
        if before:
            self._do("HDEL", f"parked:{before}:{capability}", task_id)
        if why:
            self._do("HSET", f"parked:{why}:{capability}", task_id, "")

    def mark(self, task_id: str, at: float | None) -> None:
        if at is None:
            self._do("ZREM", "marks", task_id)
        else:
            self._do("ZADD", "marks", at, task_id)

    def entry(self, task_id: str, part: Part, name: str) -> bytes | None:
        return self.read(journal_key(task_id, part), name)

    def put_entry(self, task_id: str, part: Part, name: str, data: bytes | None) -> None:
        self._set_field(journal_key(task_id, part), name, data)

    def row(self, table: str, name: str) -> bytes | None:
        return self.read(f"rows:{table}", name)

    def put_row(self, table: str, name: str, data: bytes | None, expires_at: float | None = None) -> None:
        self._set_field(f"rows:{table}", name, data)
        if expires_at:
            self._do("PEXPIREAT", f"rows:{table}", _milliseconds(expires_at))

    def _set_field(self, key: str, name: str, data: bytes | None) -> None:
        self.written[key, name] = data
        if data is None:
            self._do("HDEL", key, name)
        else:
            self._do("HSET", key, name, data)

    def line_up(self, line: str, member: str, rank: float | None) -> None:
        self.reranked.setdefault(line, {})[member] = rank
        if rank is None:
            self._do("ZREM", f"line:{line}", member)
        else:
            self._do("ZADD", f"line:{line}", rank, member)

    def begin_journal(self, task_id: str) -> None:
        """That of an earlier task with this id has expired with its record."""


def index_key(status: Status, capability: str | None = None) -> str:
    return f"status:{status}" if capability is None else f"status:{status}:{capability}"


def _indexes_of(record: Record) -> list[str]:
    by_status = index_key(record.status)
    return (
        [by_status, index_key(record.status, record.capability)]
        if record.status in PILING_UP
        else [by_status]
    )


def journal_key(task_id: str, part: Part) -> str:
    return f"journal:{part}:{task_id}"


def _lasts(record: Record) -> bool:
    return record.reply is not None and record.expires_at is None


def _milliseconds(seconds: float) -> str:
    """As text, since a script may write a large number with an exponent."""
    return str(int(seconds * 1000))
