"""The rules' ledger on SQLite, and the tables in which it keeps things."""

from __future__ import annotations

import sqlite3
import time
from collections.abc import Sequence
from typing import Any

from reach_mq.store.records import Alert, Part, Record

# Each namespace has its own tables; `$` stands for its name.
SCHEMA = """
CREATE TABLE IF NOT EXISTS "$.tasks" (
    task_id TEXT PRIMARY KEY, capability TEXT NOT NULL, key TEXT, status TEXT NOT NULL,
    created_at REAL NOT NULL, expires_at REAL, record BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS "$.tasks.key" ON "$.tasks" (key) WHERE key IS NOT NULL;
CREATE INDEX IF NOT EXISTS "$.tasks.expiry" ON "$.tasks" (expires_at) WHERE expires_at IS NOT NULL;
CREATE TABLE IF NOT EXISTS "$.claims" (
    capability TEXT, key TEXT, task_id TEXT NOT NULL, PRIMARY KEY (capability, key)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS "$.updates" (task_id TEXT, seq INTEGER, data BLOB NOT NULL, PRIMARY KEY (task_id, seq));
CREATE TABLE IF NOT EXISTS "$.times" (name TEXT PRIMARY KEY, at REAL NOT NULL) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS "$.entries" (section TEXT, name TEXT, value TEXT NOT NULL, PRIMARY KEY (section, name));
"""
# A store that 0.1.0 made lacks these, and 0.1.0 does not mind them.
ADDITIONS = """
CREATE INDEX IF NOT EXISTS "$.tasks.capability" ON "$.tasks" (capability);
CREATE TABLE IF NOT EXISTS "$.reminders" (task_id TEXT PRIMARY KEY, at REAL NOT NULL) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS "$.reminders.at" ON "$.reminders" (at);
CREATE TABLE IF NOT EXISTS "$.envelopes" (task_id TEXT PRIMARY KEY, envelope BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS "$.parked" (
    capability TEXT, why TEXT, task_id TEXT, PRIMARY KEY (capability, why, task_id)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS "$.rows" (
    "table" TEXT, name TEXT, data BLOB NOT NULL, expires_at REAL, PRIMARY KEY ("table", name)) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS "$.rows.expiry" ON "$.rows" (expires_at) WHERE expires_at IS NOT NULL;
CREATE TABLE IF NOT EXISTS "$.lines" (
    line TEXT, member TEXT, rank REAL NOT NULL, PRIMARY KEY (line, member)) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS "$.lines.rank" ON "$.lines" (line, rank);
CREATE TABLE IF NOT EXISTS "$.marks" (task_id TEXT PRIMARY KEY, at REAL NOT NULL) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS "$.marks.at" ON "$.marks" (at);
CREATE TABLE IF NOT EXISTS "$.journal" (
    task_id TEXT, part TEXT, name TEXT, data BLOB NOT NULL, PRIMARY KEY (task_id, part, name));
"""


class Tables:
    """One namespace's tables on a connection. Inside a transaction, this is the rules' ledger."""

    def __init__(self, connection: sqlite3.Connection, namespace: str, ttl: float) -> None:
        self.connection, self.namespace, self.ttl = connection, namespace, ttl
        self.now = time.time()
        self.alerts: list[Alert] = []
        self._capabilities: dict[str, str] = {}  # of the records that were read, by id

    def run(self, sql: str, *values: Any) -> sqlite3.Cursor:
        return self.connection.execute(sql.replace("$", self.namespace), values)

    def value(self, sql: str, *values: Any) -> Any:
        row = self.run(sql, *values).fetchone()
        return row[0] if row else None

    def stored(self, task_id: str) -> bytes | None:
        sql = 'SELECT record FROM "$.tasks" WHERE task_id = ? AND coalesce(expires_at, 1e18) > ?'
        data: bytes | None = self.value(sql, task_id, self.now)
        return data

    def record(self, task_id: str) -> Record | None:
        if not (data := self.stored(task_id)):
            return None
        record = Record.decode(data)
        self._capabilities[task_id] = record.capability
        return record

    def save(self, record: Record) -> None:
        task_id, changing = record.task_id, (record.status.value, record.expires_at, record.encode())
        if self._capabilities.get(task_id) == record.capability:
            # Naming the other columns would rewrite their indexes.
            sql = 'UPDATE "$.tasks" SET status = ?, expires_at = ?, record = ? WHERE task_id = ?'
            self.run(sql, *changing, task_id)
            return
        expired = 'SELECT expires_at <= ? FROM "$.tasks" WHERE task_id = ?'
        if record.updates and self.value(expired, self.now, task_id):
            # An earlier task with this id has not yet been pruned.
            self.run('DELETE FROM "$.updates" WHERE task_id = ?', task_id)
        self.run(
            'INSERT INTO "$.tasks" (task_id, capability, key, created_at, status, expires_at, record) '
            "VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (task_id) DO UPDATE SET "
            "capability = excluded.capability, key = excluded.key, created_at = excluded.created_at, "
            "status = excluded.status, expires_at = excluded.expires_at, record = excluded.record",
            *(task_id, record.capability, record.idempotency_key, record.created_at, *changing),
        )
        self._capabilities[task_id] = record.capability

    def holder(self, capability: str, key: str) -> str | None:
        sql = 'SELECT task_id FROM "$.claims" WHERE capability = ? AND key = ?'
        task_id: str | None = self.value(sql, capability, key)
        return task_id

    def hold(self, record: Record) -> None:
        self.run('REPLACE INTO "$.claims" VALUES (?, ?, ?)', record.capability, record.key, record.task_id)

    def append(self, task_id: str, updates: Sequence[tuple[int, bytes]]) -> None:
        for seq, data in updates:
            self.run('REPLACE INTO "$.updates" VALUES (?, ?, ?)', task_id, seq, data)

    def remind(self, task_id: str, at: float | None) -> None:
        if at is None:
            self.run('DELETE FROM "$.reminders" WHERE task_id = ?', task_id)
        else:
            self.run('REPLACE INTO "$.reminders" VALUES (?, ?)', task_id, at)

    def alive(self, owner: str) -> bool:
        return self.next_turn(f"lease:{owner}") > self.now

    def next_turn(self, name: str) -> float:
        return float(self.value('SELECT at FROM "$.times" WHERE name = ?', name) or 0)

    def set_next_turn(self, name: str, at: float) -> None:
        self.run('REPLACE INTO "$.times" VALUES (?, ?)', name, at)

    def keep_envelope(self, task_id: str, envelope: bytes | None) -> None:
        if envelope is None:
            self.run('DELETE FROM "$.envelopes" WHERE task_id = ?', task_id)
        else:
            self.run('REPLACE INTO "$.envelopes" VALUES (?, ?)', task_id, envelope)

    def list_parked(self, task_id: str, capability: str, before: str | None, why: str | None) -> None:
        if before:
            self.run(
                'DELETE FROM "$.parked" WHERE (capability, why, task_id) = (?, ?, ?)',
                capability,
                before,
                task_id,
            )
        if why:
            self.run('REPLACE INTO "$.parked" VALUES (?, ?, ?)', capability, why, task_id)

    def mark(self, task_id: str, at: float | None) -> None:
        if at is None:
            self.run('DELETE FROM "$.marks" WHERE task_id = ?', task_id)
        else:
            self.run('REPLACE INTO "$.marks" VALUES (?, ?)', task_id, at)

    def entry(self, task_id: str, part: Part, name: str) -> bytes | None:
        sql = 'SELECT data FROM "$.journal" WHERE task_id = ? AND part = ? AND name = ?'
        data: bytes | None = self.value(sql, task_id, part, name)
        return data

    def put_entry(self, task_id: str, part: Part, name: str, data: bytes | None) -> None:
        if data is None:
            self.run(
                'DELETE FROM "$.journal" WHERE task_id = ? AND part = ? AND name = ?', task_id, part, name
            )
        else:
            self.run('REPLACE INTO "$.journal" VALUES (?, ?, ?, ?)', task_id, part, name, data)

    def begin_journal(self, task_id: str) -> None:
        # An earlier task with this id may have expired, and not yet have been pruned.
        self.run('DELETE FROM "$.journal" WHERE task_id = ?', task_id)

    def row(self, table: str, name: str) -> bytes | None:
        data: bytes | None = self.value(
            'SELECT data FROM "$.rows" WHERE "table" = ? AND name = ?', table, name
        )
        return data

    def put_row(self, table: str, name: str, data: bytes | None, expires_at: float | None = None) -> None:
        if data is None:
            self.run('DELETE FROM "$.rows" WHERE "table" = ? AND name = ?', table, name)
        else:
            self.run('REPLACE INTO "$.rows" VALUES (?, ?, ?, ?)', table, name, data, expires_at)

    def line_up(self, line: str, member: str, rank: float | None) -> None:
        if rank is None:
            self.run('DELETE FROM "$.lines" WHERE line = ? AND member = ?', line, member)
        else:
            self.run('REPLACE INTO "$.lines" VALUES (?, ?, ?)', line, member, rank)

    def first_in_line(self, line: str, count: int) -> list[str]:
        return [member for member, _ in self.ranked(line, count)] if count > 0 else []

    def ranked(self, line: str, count: int) -> list[tuple[str, float]]:
        return self.run(
            'SELECT member, rank FROM "$.lines" WHERE line = ? ORDER BY rank LIMIT ?', line, count
        ).fetchall()
