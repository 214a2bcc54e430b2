"""The store for one machine.

Statements run on the event loop: they take microseconds, less than the hop to a thread would.
A statement that meets another process's lock fails at once, and is tried again after a pause.
"""

from __future__ import annotations

import asyncio
import json
import os
import random
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from reach_mq.protocol.errors import ConfigError, Unavailable
from reach_mq.protocol.messages import Update
from reach_mq.store.base import Change, Section, Store
from reach_mq.store.records import Part, Query, Record, readable
from reach_mq.store.sqlite_tables import ADDITIONS, SCHEMA, Tables

T = TypeVar("T")
BUSY_TIMEOUT = 5
SLICE = 500  # the rows that a search reads at once
PRUNED_AT_ONCE = 100


class _Busy(Unavailable):
    """Another process is writing."""


class Database:
    """A connection that is opened on use, shared by threads, and never carried across a fork."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.lock = threading.RLock()
        #: `reach_mq.testing` replaces it, to give the rules another time.
        self.tables: Callable[[sqlite3.Connection, str, float], Tables] = Tables
        self._connection: sqlite3.Connection | None = None
        if path != ":memory:":
            _files.add(self)

    def connection(self) -> sqlite3.Connection:
        if self._connection is None:
            connection = sqlite3.connect(self.path, timeout=0, isolation_level=None, check_same_thread=False)
            try:
                # Without `fullfsync`, macOS leaves what is synced in the drive's cache.
                connection.executescript(
                    "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL; PRAGMA fullfsync=ON"
                )
            except sqlite3.Error:
                connection.close()
                raise
            self._connection = connection
        return self._connection

    def close(self) -> None:
        with self.lock:
            if self._connection:
                self._connection.close()
                self._connection = None


_files: weakref.WeakSet[Database] = weakref.WeakSet()
_forking: list[Database] = []


def _before_fork() -> None:
    # A child that inherits a connection believes that it holds the parent's locks, and corrupts the file.
    for database in list(_files):
        database.lock.acquire()
        _forking.append(database)
        database.close()


def _after_fork() -> None:
    while _forking:
        _forking.pop().lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


class SqliteStore(Store):
    def __init__(self, url: str, namespace: str, ttl: float) -> None:
        super().__init__(url, namespace, ttl)
        self._database = self._locate(url)

    def _locate(self, url: str) -> Database:
        if not url.startswith("sqlite:///") or url.endswith(("/", ":memory:")):
            raise ConfigError(
                "A SQLite store is sqlite:/// and a file's path, as in sqlite:////var/reach/store.db."
            )
        return Database(str(Path(url.removeprefix("sqlite:///")).expanduser().absolute()))

    async def open(self) -> None:
        if self._database.path != ":memory:":
            path = Path(self._database.path)
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                if not path.exists():
                    path.touch(mode=0o600)  # results are private
            except OSError as error:
                raise Unavailable(f"Cannot create the store {path}: {error}. Set REACH_STORE_URL.") from None

        def create(tables: Tables) -> None:
            # A newer schema is left as it is, for `open` to refuse.
            if not tables.value("SELECT 1 FROM sqlite_master WHERE name = '$.entries'"):
                for statement in SCHEMA.split(";"):
                    tables.run(statement)

        await self._use(create, write=True)
        await super().open()
        await self._use(lambda tables: [tables.run(each) for each in ADDITIONS.split(";")], write=True)

    async def close(self) -> None:
        await super().close()
        if self._database.path != ":memory:":
            self._database.close()

    def _try(self, work: Callable[[Tables], T], *, write: bool = False, durable: bool = False) -> T:
        try:
            with self._database.lock:
                connection = self._database.connection()
                if not write:
                    return work(self._database.tables(connection, self.namespace, self.ttl))
                if durable:
                    connection.execute("PRAGMA synchronous=FULL")
                try:
                    with connection:
                        connection.execute("BEGIN IMMEDIATE")
                        return work(self._database.tables(connection, self.namespace, self.ttl))
                finally:
                    if durable:
                        connection.execute("PRAGMA synchronous=NORMAL")
        except (sqlite3.DataError, sqlite3.IntegrityError):
            raise  # the fault of one change, which no waiting will mend
        except sqlite3.DatabaseError as error:
            name = getattr(error, "sqlite_errorname", "")
            kind = _Busy if name.startswith("SQLITE_BUSY") else Unavailable
            fix = " Free space on its disk, or lower REACH_RESULT_TTL." if name == "SQLITE_FULL" else ""
            raise kind(f"The store {self._database.path} cannot be used: {error}.{fix}") from None

    async def _use(self, work: Callable[[Tables], T], *, write: bool = False, durable: bool = False) -> T:
        began = time.monotonic()
        while True:
            try:
                return self._try(work, write=write, durable=durable)
            except _Busy:
                waited = time.monotonic() - began
                if waited > BUSY_TIMEOUT:
                    raise
                await asyncio.sleep(random.uniform(0, min(0.001 + waited / 4, 0.02)))

    def renew(self, owner: str, seconds: float) -> None:
        for tries_left in reversed(range(200)):
            try:
                return self._try(lambda tables: tables.set_next_turn(f"lease:{owner}", tables.now + seconds))
            except _Busy:
                if not tries_left:
                    raise
                time.sleep(0.005)
        return None

    async def _commit(self, changes: Sequence[Change], *, durable: bool) -> list[Any]:
        return await self._use(lambda tables: self._apply(tables, changes), write=True, durable=durable)

    async def _read(self, task_ids: Sequence[str]) -> list[bytes | None]:
        return await self._use(lambda tables: [tables.stored(task_id) for task_id in task_ids])

    async def find(self, query: Query) -> list[Record]:
        tests = {
            "status = ?": query.status and query.status.value,
            "capability = ?": query.capability,
            "created_at < ?": query.created_before,
        }
        where: dict[str, list[Any]] = {test: [value] for test, value in tests.items() if value is not None}
        if query.key is not None:
            where["(key = ? OR (task_id = ? AND key IS NULL))"] = [query.key, query.key]
        if texts := query.texts:
            where[" AND ".join(["instr(record, ?)"] * len(texts))] = texts
        where["coalesce(expires_at, 1e18) > ?"] = [await self.now()]
        where["rowid > ? AND rowid <= ?"] = []
        sql = f'SELECT record FROM "$.tasks" WHERE {" AND ".join(where)} ORDER BY rowid DESC'
        values = [value for group in where.values() for value in group]
        found: list[Record] = []

        def read(tables: Tables, last: int) -> list[Record]:
            with closing(tables.run(sql, *values, last - step, last)) as rows:
                taken = filter(query.takes, readable(data for (data,) in rows))
                return [record.brief() for record in islice(taken, query.limit - len(found))]

        # A search goes in slices, and other work goes on between them. A key has few tasks, and an index.
        last = await self._last_row(2**62, query.capability)
        step = SLICE if query.key is None else last
        while last and len(found) < query.limit:
            found += await self._use(partial(read, last=last))
            await asyncio.sleep(0)
            last = await self._last_row(last - step, query.capability)
        return found

    async def _last_row(self, up_to: int, capability: str | None) -> int:
        sql, values = 'SELECT max(rowid) FROM "$.tasks" WHERE rowid <= ?', list[Any]([up_to])
        if capability is not None:
            sql, values = f"{sql} AND capability = ?", [up_to, capability]
        return int(await self._use(lambda tables: tables.value(sql, *values)) or 0)

    async def updates(self, task_id: str, after: int = 0, limit: int = 1000) -> list[Update]:
        sql = 'SELECT data FROM "$.updates" WHERE task_id = ? AND seq > ? ORDER BY seq LIMIT ?'
        rows = await self._use(lambda tables: tables.run(sql, task_id, min(after, 2**62), limit).fetchall())
        return [Update.model_validate_json(data) for (data,) in rows]

    async def last_seq(self, task_id: str) -> int:
        sql = 'SELECT max(seq) FROM "$.updates" WHERE task_id = ?'
        return int(await self._use(lambda tables: tables.value(sql, task_id)) or 0)

    async def journal(self, task_id: str, part: Part) -> dict[str, bytes]:
        sql = 'SELECT name, data FROM "$.journal" WHERE task_id = ? AND part = ?'
        return await self._use(lambda tables: dict(tables.run(sql, task_id, part).fetchall()))

    async def envelopes(self, task_ids: Sequence[str]) -> list[bytes | None]:
        sql = 'SELECT envelope FROM "$.envelopes" WHERE task_id = ?'
        return await self._use(lambda tables: [tables.value(sql, task_id) for task_id in task_ids])

    async def parked_for(self, capability: str, why: str) -> int:
        sql = 'SELECT count(*) FROM "$.parked" WHERE capability = ? AND why = ?'
        return int(await self._use(lambda tables: tables.value(sql, capability, why)))

    async def rows(self, *tables: str) -> list[dict[str, bytes]]:
        sql = 'SELECT name, data FROM "$.rows" WHERE "table" = ?'
        return await self._use(lambda each: [dict(each.run(sql, table).fetchall()) for table in tables])

    async def line(self, line: str, limit: int) -> list[tuple[str, float]]:
        return await self._use(lambda tables: tables.ranked(line, limit))

    async def marks(self, limit: int) -> list[tuple[str, float]]:
        sql = 'SELECT task_id, at - ? FROM "$.marks" ORDER BY at LIMIT ?'
        return await self._use(lambda tables: tables.run(sql, tables.now, limit).fetchall())

    async def entries(self, section: Section) -> dict[str, Any]:
        sql = 'SELECT name, value FROM "$.entries" WHERE section = ?'
        rows = await self._use(lambda tables: tables.run(sql, section).fetchall())
        return {name: json.loads(value) for name, value in rows}

    async def put(self, section: Section, name: str, value: Any) -> None:
        if value is None:
            await self._use(
                lambda t: t.run('DELETE FROM "$.entries" WHERE section = ? AND name = ?', section, name)
            )
        else:
            text = json.dumps(value)
            await self._use(lambda t: t.run('REPLACE INTO "$.entries" VALUES (?, ?, ?)', section, name, text))

    async def put_new(self, section: Section, name: str, value: Any) -> Any:
        def put(tables: Tables) -> Any:
            tables.run('INSERT OR IGNORE INTO "$.entries" VALUES (?, ?, ?)', section, name, json.dumps(value))
            return tables.value('SELECT value FROM "$.entries" WHERE section = ? AND name = ?', section, name)

        return json.loads(await self._use(put, write=True))

    async def _reminders_due(self, limit: int) -> list[str]:
        sql = 'SELECT task_id FROM "$.reminders" WHERE at <= ? LIMIT ?'
        return await self._use(lambda tables: [task_id for (task_id,) in tables.run(sql, tables.now, limit)])

    async def _remove_expired(self) -> None:
        def some(tables: Tables) -> int:
            tables.run('DELETE FROM "$.times" WHERE at < ?', time.time() - 60)
            tables.run('DELETE FROM "$.rows" WHERE expires_at <= ?', tables.now)
            sql = 'SELECT task_id, capability, coalesce(key, task_id) FROM "$.tasks" WHERE expires_at <= ? LIMIT ?'
            rows = tables.run(sql, tables.now, PRUNED_AT_ONCE).fetchall()
            for task_id, capability, key in rows:
                tables.run('DELETE FROM "$.tasks" WHERE task_id = ?', task_id)
                tables.run('DELETE FROM "$.updates" WHERE task_id = ?', task_id)
                tables.run('DELETE FROM "$.journal" WHERE task_id = ?', task_id)
                tables.run(
                    'DELETE FROM "$.claims" WHERE capability = ? AND key = ? AND task_id = ?',
                    capability,
                    key,
                    task_id,
                )
            return len(rows)

        began = time.monotonic()
        while await self._use(some, write=True):
            # Tasks get the lock and the loop for most of the time. If several prune, each waits and so slows down.
            await asyncio.sleep(min(2 * (time.monotonic() - began), 0.1))
            began = time.monotonic()

    async def now(self) -> float:
        return await self._use(lambda tables: tables.now)

    async def check(self) -> None:
        def write(tables: Tables) -> None:
            # Larger than a page, because a full file still has room within the pages that it has.
            name = os.urandom(8).hex()
            tables.run("INSERT INTO \"$.entries\" VALUES ('check', ?, ?)", name, "x" * 16384)
            tables.run("DELETE FROM \"$.entries\" WHERE section = 'check' AND name = ?", name)

        await self._use(write, write=True)

    async def risks(self) -> list[tuple[str, str]]:
        return []


DATABASES: dict[str, Database] = {}


class MemoryStore(SqliteStore):
    """For `memory://name`: the same tables, kept in this process."""

    def _locate(self, url: str) -> Database:
        return DATABASES.setdefault(url.rstrip("/"), Database(":memory:"))
