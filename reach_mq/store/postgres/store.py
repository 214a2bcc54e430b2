"""The store's interface on PostgreSQL. It has up to four connections: for writes, reads, slow reads and its lease."""

from __future__ import annotations

import asyncio
import json
import zlib
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import psycopg
from pydantic_core import to_json

from reach_mq.background import Batcher
from reach_mq.protocol.errors import ConfigError
from reach_mq.protocol.messages import Update
from reach_mq.store.base import Section
from reach_mq.store.optimistic import Cell, OptimisticStore, Snapshot
from reach_mq.store.outbox import Outbox
from reach_mq.store.postgres.connection import (
    BlockingConnection,
    Connection,
    NotCreated,
    Row,
    explain,
    parameters_in,
)
from reach_mq.store.postgres.ledger import MARKS, REMINDERS, PostgresLedger, read_of, update_slot
from reach_mq.store.records import Part, Query, Record, readable

OLDEST_SERVER = 140000
PRUNED_AT_ONCE = 200
PAGE = 100
A_COLUMN_OF_EACH_TABLE = {
    "tasks": "record",
    "cells": "data",
    "lines": "rank",
    "leases": "until",
    "outbox": "envelope",
}


class PostgresStore(OptimisticStore[PostgresLedger]):
    def __init__(self, url: str, namespace: str, ttl: float) -> None:
        super().__init__(url, namespace, ttl)
        self.schema = namespace if namespace == "reach" else f"reach_{namespace}"
        self._quoted = '"{}"'.format(self.schema.replace('"', '""'))
        self._space = zlib.crc32(self.schema.encode()) >> 1  # of its advisory locks
        parameters = parameters_in(url)
        self._writes, self._reads = Connection(parameters), Connection(parameters)
        self._chores, self._lease = Connection(parameters, patience=120), BlockingConnection(parameters)
        self._user, self._is_open = parameters.get("user", "user"), False
        self._lookups = Batcher(self._values, most=PAGE)  # each who waits for a task asks for its record
        self.outbox = Outbox(
            self.schema, self._quoted, lambda sql, *values: self._run(self._reads, sql, *values)
        )

    async def _run(self, connection: Connection, sql: str, *values: Any, is_trial: bool = False) -> list[Row]:
        try:
            return await connection.run(sql.replace("{schema}", self._quoted), values)
        except psycopg.Error as error:
            raise self._explained(error, is_trial) from None

    def _explained(self, error: psycopg.Error, is_trial: bool = False) -> Exception:
        store = f"The store {self.url.partition('?')[0]}"
        return explain(error, store, self.schema, self._user, starting=is_trial or not self._is_open) or error

    async def open(self) -> None:
        sql = "SELECT current_setting('server_version_num')::int, current_setting('transaction_isolation')"
        ((version, isolation),) = await self._run(self._writes, sql)
        if version < OLDEST_SERVER:
            raise ConfigError(
                f"The store is PostgreSQL {version // 10000}, and needs {OLDEST_SERVER // 10000} or later."
            )
        if isolation not in ("read committed", "read uncommitted"):
            # A commit must see what has changed while it waited for its locks.
            raise ConfigError(
                f"The store's transactions are `{isolation}`. Give reach-mq a user of its own, with "
                "`ALTER ROLE user SET default_transaction_isolation = 'read committed'`."
            )
        try:
            await super().open()
        except NotCreated:
            await self._create()
            await super().open()
            self.is_new = True
        self._is_open = True

    async def _create(self) -> None:
        """It is one transaction. Of several that start together, the first creates the tables."""
        script = files(__package__).joinpath("schema.sql").read_text("utf-8")
        exists = "SELECT FROM pg_tables WHERE schemaname = %s AND tablename = 'outbox'"
        if await self._run(self._writes, "SELECT FROM pg_namespace WHERE nspname = %s", self.schema):
            # Even with IF NOT EXISTS, that would need the right to create schemas.
            script = script.replace("CREATE SCHEMA IF NOT EXISTS {schema};", "")
        try:
            await self._run(self._writes, f"SELECT pg_advisory_xact_lock({self._space}, 0); {script}")
        except Exception:
            if not await self._run(self._writes, exists, self.schema):
                raise

    async def close(self) -> None:
        await super().close()
        await asyncio.gather(self._writes.close(), self._reads.close(), self._chores.close())
        self._lease.close()

    def renew(self, owner: str, seconds: float) -> None:
        # It does not wait for the disk or a standby. After a crash or a failover, every lease gets time anyway.
        sql = (
            f"INSERT INTO {self._quoted}.leases SELECT %s, {self._quoted}.now() + %s "
            "FROM set_config('synchronous_commit', 'off', true) "
            "ON CONFLICT (owner) DO UPDATE SET until = excluded.until"
        )
        try:
            self._lease.run(sql, (owner.encode(), float(seconds)), patience=3)
        except psycopg.Error as error:
            raise self._explained(error) from None

    def _ledger(self, snapshot: Snapshot) -> PostgresLedger:
        return PostgresLedger(snapshot, self.ttl)

    async def _fetch(self, cells: list[Cell], lines: dict[str, int]) -> Snapshot:
        reads = [*map(read_of, cells), *(("line", line.encode(), count) for line, count in lines.items())]
        sql = "SELECT * FROM {schema}.fetch(%s::jsonb, {schema}.now())"
        (*_, now), *rows = await self._run(self._writes, sql, _json(reads))
        snapshot = Snapshot(now, dict.fromkeys(cells), {line: (count, {}) for line, count in lines.items()})
        names = list(lines)
        for place, value, number in rows:
            if place < len(cells):
                snapshot.values[cells[place]], snapshot.versions[cells[place]] = value, number
            else:
                snapshot.lines[names[place - len(cells)]][1][value.decode()] = number
        return snapshot

    async def _write_unless_changed(self, ledger: PostgresLedger) -> bool:
        snapshot = ledger.snapshot
        reads = [(*read_of(cell), snapshot.versions.get(cell)) for cell in snapshot.values]
        sql = f"SELECT {{schema}}.commit({self._space}, %s::jsonb, %s::jsonb, %s::jsonb)"
        values = _json(ledger.locks()), _json(reads), _json(ledger.writes())
        ((is_written,),) = await self._run(self._writes, sql, *values)
        return bool(is_written)

    async def _read(self, task_ids: Sequence[str]) -> list[bytes | None]:
        cells: list[Cell] = [("task", task_id) for task_id in task_ids]
        return [await self._lookups.ask(cells[0])] if len(cells) == 1 else await self._values(cells)

    async def _values(self, cells: list[Cell]) -> list[bytes | None]:
        sql = "SELECT place, value FROM {schema}.fetch(%s::jsonb, {schema}.now())"
        rows = await self._run(self._reads, sql, _json([*map(read_of, cells)])) if cells else []
        found: dict[int, bytes] = dict(rows)
        return [found.get(place) for place in range(len(cells))]

    async def find(self, query: Query) -> list[Record]:
        tests: dict[str, list[Any]] = {"coalesce(expires_at, 'infinity') > (SELECT {schema}.now())": []}
        if query.status:
            tests["status = %s"] = [query.status.value]
        if query.capability is not None:
            tests["capability = %s"] = [query.capability.encode()]
        if query.key is not None:
            tests["(key = %s OR (task_id = %s AND key IS NULL))"] = [query.key.encode()] * 2
        if texts := query.texts:
            tests[" AND ".join(["position(%s IN record) > 0"] * len(texts))] = texts
        sql = (
            f"SELECT created_at, task_id, record FROM {{schema}}.tasks WHERE {' AND '.join(tests)} "
            "AND created_at <= %s AND (created_at, task_id) < (%s, %s) ORDER BY created_at DESC, task_id DESC LIMIT %s"
        )
        found: list[Record] = []
        values, before = (
            [value for each in tests.values() for value in each],
            (query.created_before or 1e18, b""),
        )
        while len(found) < query.limit:
            size = min(query.limit - len(found), PAGE)
            rows = await self._run(
                self._chores, sql, *values, float(before[0]), float(before[0]), before[1], size
            )
            found += [record.brief() for record in readable(data for *_, data in rows) if query.takes(record)]
            if len(rows) < size:
                break
            before = rows[-1][0], rows[-1][1]
        return found

    async def updates(self, task_id: str, after: int = 0, limit: int = 1000) -> list[Update]:
        sql = "SELECT data FROM {schema}.cells WHERE scope = %s AND slot > %s ORDER BY slot LIMIT %s"
        start = update_slot(min(after, 2**62)).encode()
        rows = await self._run(self._reads, sql, f"updates:{task_id}".encode(), start, limit)
        return [Update.model_validate_json(data) for (data,) in rows]

    async def last_seq(self, task_id: str) -> int:
        sql = "SELECT slot FROM {schema}.cells WHERE scope = %s ORDER BY slot DESC LIMIT 1"
        rows = await self._run(self._reads, sql, f"updates:{task_id}".encode())
        return int(rows[0][0]) if rows else 0

    async def _scopes(self, *scopes: str) -> list[dict[str, bytes]]:
        sql = "SELECT scope, coalesce(long_name, slot), data FROM {schema}.cells WHERE scope = ANY(%s)"
        found: dict[bytes, dict[str, bytes]] = {scope.encode(): {} for scope in scopes}
        for scope, name, data in await self._run(self._reads, sql, list(found)) if scopes else ():
            found[scope][name.decode()] = data
        return [found[scope.encode()] for scope in scopes]

    async def journal(self, task_id: str, part: Part) -> dict[str, bytes]:
        return (await self._scopes(f"{part}:{task_id}"))[0]

    async def rows(self, *tables: str) -> list[dict[str, bytes]]:
        return await self._scopes(*(f"rows:{table}" for table in tables))

    async def envelopes(self, task_ids: Sequence[str]) -> list[bytes | None]:
        return await self._values([("envelopes", task_id) for task_id in task_ids])

    async def parked_for(self, capability: str, why: str) -> int:
        sql = "SELECT count(*) FROM {schema}.cells WHERE scope = %s"
        return int((await self._run(self._chores, sql, f"parked:{why}:{capability}".encode()))[0][0])

    async def line(self, line: str, limit: int) -> list[tuple[str, float]]:
        return (await self._ranked(line, limit))[1]

    async def _ranked(self, line: str, limit: int) -> tuple[float, list[tuple[str, float]]]:
        sql = "SELECT value, number FROM {schema}.fetch(%s::jsonb, {schema}.now())"
        (_, now), *rows = await self._run(self._reads, sql, _json([("line", line.encode(), limit)]))
        return now, [(member.decode(), rank) for member, rank in rows]

    async def marks(self, limit: int) -> list[tuple[str, float]]:
        now, marks = await self._ranked(MARKS, limit)
        return [(task_id, at - now) for task_id, at in marks]

    async def _reminders_due(self, limit: int) -> list[str]:
        now, reminders = await self._ranked(REMINDERS, limit)
        return [task_id for task_id, at in reminders if at <= now]

    async def entries(self, section: Section) -> dict[str, Any]:
        return {
            name: json.loads(value) for name, value in (await self._scopes(f"entries:{section}"))[0].items()
        }

    async def put(self, section: Section, name: str, value: Any) -> None:
        data = None if value is None else json.dumps(value).encode()

        def put(ledger: PostgresLedger) -> None:
            if ledger.read(f"entries:{section}", name) != data:  # workers repeat theirs all day
                ledger.put(f"entries:{section}", name, data)

        await self.change(put)

    async def put_new(self, section: Section, name: str, value: Any) -> Any:
        def put(ledger: PostgresLedger) -> Any:
            if (stands := ledger.read(f"entries:{section}", name)) is None:
                ledger.put(f"entries:{section}", name, stands := json.dumps(value).encode())
            return json.loads(stands)

        return await self.change(put)

    async def _remove_expired(self) -> None:
        while (await self._run(self._chores, "SELECT {schema}.prune(%s::int)", PRUNED_AT_ONCE))[0][0]:
            pass
        await self._chores.close_if_idle()

    async def now(self) -> float:
        return float((await self._run(self._reads, "SELECT {schema}.now()"))[0][0])

    async def check(self) -> None:
        """Uses each right that tasks need, and writes a cell that the next pruning removes."""
        touches = "; ".join(
            f"DELETE FROM {{schema}}.{table} WHERE false; "
            f"UPDATE {{schema}}.{table} SET {column} = {column} WHERE false; "
            f"INSERT INTO {{schema}}.{table} ({column}) SELECT {column} FROM {{schema}}.{table} WHERE false"
            for table, column in A_COLUMN_OF_EACH_TABLE.items()
        )
        await self._run(self._reads, touches, is_trial=True)
        await self.change(lambda ledger: ledger.set_next_turn("check", 0))

    async def risks(self) -> list[tuple[str, str]]:
        sql = "SELECT name FROM pg_settings WHERE setting = 'off' AND name = ANY(%s)"
        return [RISKS[name] for (name,) in await self._run(self._reads, sql, list(RISKS))]


RISKS = {
    "synchronous_commit": (
        "PostgreSQL has `synchronous_commit=off`, so a crash can lose the last records.",
        "Run `ALTER ROLE user SET synchronous_commit = on` for the user in REACH_STORE_URL.",
    ),
    "fsync": ("PostgreSQL has `fsync=off`, so a power cut can lose or corrupt records.", "Set `fsync = on`."),
    "autovacuum": (
        "PostgreSQL has `autovacuum=off`, so the tables grow without end.",
        "Set `autovacuum = on`.",
    ),
}


def _json(value: Any) -> str:
    return to_json(value, bytes_mode="hex").decode()
