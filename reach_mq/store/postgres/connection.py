"""Connections to PostgreSQL, and what their errors mean.

Each statement is a transaction of its own, and none is prepared. So they pass through PgBouncer in transaction mode.
"""

from __future__ import annotations

import asyncio
import os
import re
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_attempts, conninfo_to_dict

from reach_mq.background import in_our_thread
from reach_mq.protocol.errors import ConfigError, ReachError, Unavailable

Row = tuple[Any, ...]
OPTIONS: dict[str, Any] = {"autocommit": True, "prepare_threshold": None}
DEFAULTS = {
    "connect_timeout": 3,
    "target_session_attrs": "read-write",
    "fallback_application_name": "reach-mq",
    "client_encoding": "utf8",
}
PATIENCE = 10.0
READ_ONLY = (
    "is a read-only standby, or set read-only. "
    "REACH_STORE_URL must lead to the primary; it may list several hosts, with commas."
)

NOT_A_URL = (
    "REACH_STORE_URL is not a URL such as postgresql://user:password@host:5432/database. "
    "In a user or a password, write `@` as %40, `/` as %2F, `?` as %3F and `%` as %25."
)


class NotCreated(Unavailable):
    """The store's schema is missing."""


def parameters_in(url: str) -> dict[str, Any]:
    """No message quotes what libpq has made of the URL, since that may be a piece of the password."""
    # With an `@` further on, it would take a piece of the password for the host or the port.
    if re.match(r"\w+://[^@/]*[@/][^?]*@", url):
        raise ConfigError(NOT_A_URL)
    try:
        return {**DEFAULTS, **conninfo_to_dict(url)}
    except psycopg.Error as error:
        unknown = re.search(r'invalid URI query parameter: "(\w+)"', str(error))
        if unknown and "@" not in url.partition("?")[2]:
            raise ConfigError(
                f"REACH_STORE_URL has the parameter `{unknown[1]}`, which libpq does not know. Remove it."
            ) from None
        raise ConfigError(NOT_A_URL) from None


def explain(error: psycopg.Error, store: str, schema: str, user: str, *, starting: bool) -> ReachError | None:
    """None if only the change is at fault. A wrong set-up is refused at the start, and later waited out."""
    text = " ".join(str(error).split())
    if isinstance(error, errors.InvalidSchemaName | errors.UndefinedTable | errors.UndefinedFunction):
        return NotCreated(
            f"{store} has no tables in the schema `{schema}`. Create them with `reach store upgrade`."
        )
    if isinstance(error, errors.ReadOnlySqlTransaction) or "session is read-only" in text:
        return Unavailable(f"{store} {READ_ONLY}")
    if mistake := _mistake(error, text, schema, user):
        return ConfigError(f"{store} {mistake}") if starting else Unavailable(f"{store} {mistake}")
    if isinstance(error, errors.DiskFull):
        return Unavailable(f"{store} is full. Free space on its disk, or lower REACH_RESULT_TTL.")
    if isinstance(
        error, errors.ProgramLimitExceeded | errors.OutOfMemory | psycopg.DataError | psycopg.IntegrityError
    ):
        return None
    return Unavailable(f"{store} is out of reach: {text}")


def _mistake(error: psycopg.Error, text: str, schema: str, user: str) -> str | None:
    if isinstance(error, errors.InsufficientPrivilege):
        return (
            f"refuses this user ({error.diag.message_primary}). Have the owner run `reach store upgrade`, and then "
            f'`GRANT USAGE ON SCHEMA "{schema}" TO "{user}"; '
            f'GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA "{schema}" TO "{user}"; '
            f'GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA "{schema}" TO "{user}"`.'
        )
    if "permission denied for database" in text:
        return f'refuses this user. Have the owner run `GRANT CONNECT ON DATABASE name TO "{user}"`.'
    if re.search(
        r'authentication failed|no password supplied|role ".*" (does not exist|is not permitted)', text
    ):
        return "refuses the user or the password. Check both in REACH_STORE_URL."
    if ('database "' in text and "does not exist" in text) or "no such database" in text:
        return "has no such database. Create it, or mend its name in REACH_STORE_URL."
    if "pg_hba.conf" in text or "certificate" in text:
        return f"refuses the connection: {text}"
    return None


def _hang_up(connection: psycopg.BaseConnection[Any]) -> None:
    """Its statement then fails at once. A cancel request would need the very server that does not answer."""
    with suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(connection.fileno())) as line:
        line.shutdown(socket.SHUT_RDWR)


def _is_stale(error: psycopg.Error, connection: psycopg.BaseConnection[Any]) -> bool:
    """After a restart or a failover, only a new connection leads to the primary."""
    return connection.broken or connection.closed or isinstance(error, errors.ReadOnlySqlTransaction)


class Connection:
    """It is opened on use, and runs one statement at a time. Raises `psycopg.Error`."""

    def __init__(self, parameters: dict[str, Any], patience: float | None = None) -> None:
        self._parameters, self._patience = parameters, patience or PATIENCE
        self._connection: psycopg.AsyncConnection[Row] | None = None
        self._turn = asyncio.Lock()
        self._failure: tuple[float, psycopg.Error] | None = None
        self._running: set[asyncio.Task[list[Row]]] = set()

    async def run(self, sql: str, values: Sequence[Any] = ()) -> list[Row]:
        # If its caller were cancelled, psycopg would hold up everyone while it cancels the statement.
        self._running.add(task := asyncio.create_task(self._run_in_turn(sql, values)))
        task.add_done_callback(self._forget)
        return await asyncio.shield(task)

    def _forget(self, task: asyncio.Task[list[Row]]) -> None:
        self._running.discard(task)
        if not task.cancelled():
            task.exception()  # its caller may have gone

    async def _run_in_turn(self, sql: str, values: Sequence[Any]) -> list[Row]:
        asked_at = asyncio.get_running_loop().time()
        async with self._turn:
            if self._failure and self._failure[0] > asked_at:
                raise self._failure[1]  # or each who waited would wait out a timeout of its own
            is_old = self._connection is not None
            try:
                try:
                    return await self._execute(sql, values)
                except psycopg.Error:
                    timed_out = asyncio.get_running_loop().time() - asked_at >= self._patience
                    if self._connection or not is_old or timed_out:
                        raise
                    return await self._execute(sql, values)  # all our statements may be repeated
            except psycopg.Error as error:
                if not self._connection:
                    self._failure = asyncio.get_running_loop().time(), error
                raise

    async def _execute(self, sql: str, values: Sequence[Any]) -> list[Row]:
        connection = self._connection = self._connection or await self._connect()
        timer = asyncio.get_running_loop().call_later(self._patience, _hang_up, connection)
        try:
            cursor = await connection.execute(sql, values or None, binary=bool(values))
            return await cursor.fetchall() if cursor.rownumber is not None else []
        except psycopg.Error as error:
            if _is_stale(error, connection):
                self._connection = None
                await connection.close()
            raise
        finally:
            timer.cancel()

    async def _connect(self) -> psycopg.AsyncConnection[Row]:
        problems = []
        # psycopg would look the hosts up in the loop's default pool, which handlers can fill.
        attempts: list[dict[str, Any]] = await in_our_thread(conninfo_attempts, self._parameters)
        for attempt in attempts:
            try:
                connection: psycopg.AsyncConnection[Row] = await psycopg.AsyncConnection.connect(
                    **attempt, **OPTIONS
                )
                return connection
            except psycopg.OperationalError as error:
                problems.append(str(error))
        raise psycopg.OperationalError("; ".join(problems))

    async def close(self) -> None:
        if self._connection and self._running:
            _hang_up(self._connection)
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        if connection := self._connection:
            self._connection = None
            await connection.close()

    async def close_if_idle(self) -> None:
        if not self._running and (connection := self._connection):
            self._connection = None
            await connection.close()


class BlockingConnection:
    """For the thread that renews a lease, which must never wait behind other work."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        self._parameters = parameters
        self._connection: psycopg.Connection[Row] | None = None
        self._lock = threading.Lock()

    def run(self, sql: str, values: Sequence[Any], patience: float) -> None:
        with self._lock:
            for is_last in (self._connection is None, True):
                connection = self._connection = self._connection or psycopg.connect(
                    **self._parameters, **OPTIONS
                )
                timer = threading.Timer(patience, _hang_up, [connection])
                timer.daemon = True
                timer.start()
                try:
                    connection.execute(sql, values)
                    return
                except psycopg.Error as error:
                    if _is_stale(error, connection):
                        self._connection = None
                        connection.close()
                    if is_last or self._connection:
                        raise
                finally:
                    timer.cancel()

    def close(self) -> None:
        # If the lock is taken, a lease is being renewed after its worker's stop, and still needs the connection.
        if self._lock.acquire(blocking=False):
            if self._connection:
                self._connection.close()
            self._connection = None
            self._lock.release()
