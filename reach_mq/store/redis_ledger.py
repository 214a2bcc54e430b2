"""The rules' ledger on Redis, and the keys in which it keeps things."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, get_args

from reach_mq.protocol.messages import Status
from reach_mq.store.parts import Alert
from reach_mq.store.records import Part, Record

Field = tuple[str, str]  # the key of a hash, and a field of it
Seen = dict[str | Field, bytes | None]


class RedisLedger:
    """Serves reads from `seen`, and notes in `missed` what must be fetched before the rules run again."""

    def __init__(self, prefix: str, seen: Seen, now: float, ttl: float) -> None:
        self.now, self.ttl = now, ttl
        self.alerts: list[Alert] = []
        self.missed: set[str | Field] = set()
        self.commands: list[tuple[Any, ...]] = []
        self._prefix, self._seen = prefix, seen
        self._written: dict[str, bytes] = {}
        self._written_entries: dict[Field, bytes | None] = {}
        self._statuses: dict[str, Status] = {}
        self._lasting: set[str] = set()

    def _get(self, key: str) -> bytes | None:
        key = self._prefix + key
        if key not in self._seen:
            self.missed.add(key)
        return self._written.get(key) or self._seen.get(key)

    def _set(self, key: str, value: bytes, expires_at: float | None = None) -> None:
        self._written[self._prefix + key] = value
        self._do("SET", key, value, *(("PXAT", _milliseconds(expires_at)) if expires_at else ()))

    def _do(self, command: str, key: str, *arguments: Any) -> None:
        self.commands.append((command, self._prefix + key, *arguments))

    def record(self, task_id: str) -> Record | None:
        if not (data := self._get(f"task:{task_id}")):
            return None
        record = Record.decode(data)
        self._statuses[task_id] = record.status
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
        task_id = record.task_id
        if (before := self._statuses.get(task_id)) and before != record.status:
            self._do("ZREM", f"status:{before}", task_id)
        self._statuses[task_id] = record.status
        self._do("ZADD", f"status:{record.status}", self.now, task_id)
        if _lasts(record):
            self._lasting.add(task_id)
            self._do("ZADD", "lasting", record.updated_at, task_id)
        elif task_id in self._lasting:
            self._do("ZREM", "lasting", task_id)

    def holder(self, capability: str, key: str) -> str | None:
        task_id = self._get(f"claim:{capability}:{key}")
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
        return self._get(f"lease:{owner}") is not None

    def next_turn(self, name: str) -> float:
        return float(self._get(f"turn:{name}") or 0)

    def set_next_turn(self, name: str, at: float) -> None:
        self._set(f"turn:{name}", repr(at).encode(), max(at, self.now) + 60)

    def park(self, task_id: str, capability: str, envelope: bytes) -> None:
        self._do("HSET", f"parked:{capability}", task_id, envelope)

    def unpark(self, task_id: str, capability: str) -> None:
        self._do("HDEL", f"parked:{capability}", task_id)

    def mark(self, task_id: str, at: float | None) -> None:
        if at is None:
            self._do("ZREM", "marks", task_id)
        else:
            self._do("ZADD", "marks", at, task_id)

    def entry(self, task_id: str, part: Part, name: str) -> bytes | None:
        field = self._prefix + journal_key(task_id, part), name
        if field in self._written_entries:
            return self._written_entries[field]
        if field not in self._seen:
            self.missed.add(field)
        return self._seen.get(field)

    def put_entry(self, task_id: str, part: Part, name: str, data: bytes | None) -> None:
        key = journal_key(task_id, part)
        self._written_entries[self._prefix + key, name] = data
        if data is None:
            self._do("HDEL", key, name)
        else:
            self._do("HSET", key, name, data)

    def begin_journal(self, task_id: str) -> None:
        """That of an earlier task with this id has expired with its record."""


def journal_key(task_id: str, part: Part) -> str:
    return f"journal:{part}:{task_id}"


def _lasts(record: Record) -> bool:
    return record.reply is not None and record.expires_at is None


def _milliseconds(seconds: float) -> int:
    return int(seconds * 1000)
