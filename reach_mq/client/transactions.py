"""Puts a task into a caller's transaction, whichever library that is of. None of them is imported here."""

from __future__ import annotations

import asyncio
import inspect
import sys
from collections.abc import Callable, Coroutine, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

from reach_mq.protocol.errors import ConfigError
from reach_mq.store.outbox import LOOK, Insertion

T = TypeVar("T")
SAME_DATABASE = "A task can be in a transaction only on the PostgreSQL database of REACH_STORE_URL."


class UserTransaction(NamedTuple):
    """`run` takes a statement and its one value, and gives the first row."""

    run: Callable[[str, Any], Any]
    is_async: bool

    def insert(self, insertion: Insertion) -> str:
        """Gives the id of the transaction."""
        _check(insertion, *self.run(LOOK, insertion.schema))
        return str(self.run(insertion.insert, insertion.envelope)[0])

    async def insert_async(self, insertion: Insertion) -> str:
        if not self.is_async:
            return self.insert(insertion)  # it belongs to this thread, and takes two quick statements
        _check(insertion, *await self.run(LOOK, insertion.schema))
        return str((await self.run(insertion.insert, insertion.envelope))[0])


class Handover:
    """Stands in on the event loop for a transaction that belongs to a thread, which does the insert itself."""

    async def until_insertion(self, submitting: Coroutine[Any, Any, Any]) -> Insertion | None:
        """None if the submit has needed none, as in a test's fabric."""
        loop = asyncio.get_running_loop()
        self._wanted: asyncio.Future[Insertion] = loop.create_future()
        self._inserted: asyncio.Future[str] = loop.create_future()
        self._submitting = asyncio.create_task(submitting)
        try:
            await asyncio.wait(
                list[asyncio.Future[Any]]([self._wanted, self._submitting]), return_when="FIRST_COMPLETED"
            )
        finally:
            if not self._wanted.done():
                self._submitting.cancel()
        return self._wanted.result() if self._wanted.done() else None

    async def insert_async(self, insertion: Insertion) -> str:
        self._wanted.set_result(insertion)
        return await self._inserted

    async def go_on(self, transaction_id: str | None) -> Any:
        if transaction_id:
            self._inserted.set_result(transaction_id)
        return await self._submitting

    async def give_up(self) -> None:
        self._submitting.cancel()


def submit_from_thread(
    run: Callable[[Coroutine[Any, Any, Any]], Any],
    submit: Callable[..., Coroutine[Any, Any, T]],
    options: Mapping[str, Any],
) -> T:
    """`run` runs a coroutine on the event loop. `submit` makes the one that submits, given the options."""
    if options.get("transaction") is None:
        if "transaction" in options and _is_within_atomic():
            raise ConfigError(
                "`transaction` is None, which is all that `atomic()` gives. Pass `django.db.connection`."
            )
        return cast(T, run(submit(**options)))
    handover = Handover()
    insertion = run(handover.until_insertion(submit(**{**options, "transaction": handover})))
    try:
        transaction_id = insertion and wrap_transaction(options["transaction"], blocking=True).insert(
            insertion
        )
    except BaseException:
        run(handover.give_up())
        raise
    return cast(T, run(handover.go_on(transaction_id)))


def _is_within_atomic() -> bool:
    django = sys.modules.get("django.db")
    return bool(
        django and any(each.in_atomic_block for each in django.connections.all(initialized_only=True))
    )


def _check(
    insertion: Insertion, database: str, may_insert: bool | None, is_read_only: bool, user: str
) -> None:
    if is_read_only:
        raise ConfigError("The transaction is read-only, or is on a standby, so it cannot hold a task.")
    if database != insertion.database:
        raise ConfigError(
            f"The transaction is on another database, `{database.rsplit(' ', 2)[0]}`. {SAME_DATABASE}"
        )
    if not may_insert:
        schema = f'"{insertion.schema}"'
        raise ConfigError(
            f"The transaction's user may not submit tasks. Run `GRANT USAGE ON SCHEMA {schema} TO {user}; "
            f"GRANT INSERT ON {schema}.outbox TO {user}`."
        )


def wrap_transaction(transaction: Any, *, blocking: bool) -> UserTransaction:
    """`blocking` says that this is no event loop's thread. Nothing is sent."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(transaction).__mro__}
    if "sqlalchemy" in libraries:
        caller = _sqlalchemy(transaction)
    elif "django" in libraries:
        caller = _django(transaction, blocking)
    elif "psycopg" in libraries:
        caller = _psycopg(transaction)
    else:
        raise _unfit(transaction)
    if caller.is_async and blocking:
        raise ConfigError("This transaction is async. Submit with `Client` or `Context`, and await that.")
    return caller


def _unfit(transaction: object) -> ConfigError:
    kind = f"{type(transaction).__module__}.{type(transaction).__qualname__}"
    return ConfigError(
        "`transaction` takes a connection of psycopg 3, a session or a connection of SQLAlchemy, or "
        f"`django.db.connection`, and not a `{kind}`. {SAME_DATABASE}"
    )


def _psycopg(transaction: Any) -> UserTransaction:
    psycopg = sys.modules["psycopg"]
    # A cursor and a `Transaction` both name theirs.
    connection = getattr(transaction, "connection", transaction)
    # The caller's own factories may make other rows, or want other placeholders.
    options = {"row_factory": psycopg.rows.tuple_row}

    def run(sql: str, value: Any) -> Any:
        with psycopg.Cursor(connection, **options) as cursor:
            return cursor.execute(sql.replace("{}", "%s"), [value], prepare=False).fetchone()

    async def run_async(sql: str, value: Any) -> Any:
        async with psycopg.AsyncCursor(connection, **options) as cursor:
            return await (await cursor.execute(sql.replace("{}", "%s"), [value], prepare=False)).fetchone()

    if isinstance(connection, psycopg.AsyncConnection):
        return UserTransaction(run_async, True)
    if isinstance(connection, psycopg.Connection):
        return UserTransaction(run, False)
    raise _unfit(transaction)


def _sqlalchemy(transaction: Any) -> UserTransaction:
    target = transaction
    if not hasattr(target, "execute"):  # what `begin` gives
        target = getattr(transaction, "session", None) or getattr(transaction, "connection", None)
    if not hasattr(target, "execute"):
        raise _unfit(transaction)
    try:
        _need_postgres((target.get_bind() if hasattr(target, "get_bind") else target).dialect.name)
    except sys.modules["sqlalchemy"].exc.UnboundExecutionError:
        raise ConfigError(
            'This session has no single engine. Pass `session.connection(bind_arguments={"mapper": Order})`.'
        ) from None
    execute = partial(_execute, target)

    async def run_async(sql: str, value: Any) -> Any:
        return (await execute(sql, value)).one()

    if inspect.iscoroutinefunction(target.execute):
        return UserTransaction(run_async, True)
    return UserTransaction(lambda sql, value: execute(sql, value).one(), False)


def _execute(target: Any, sql: str, value: Any) -> Any:
    return target.execute(sys.modules["sqlalchemy"].text(sql.replace("{}", ":value")), {"value": value})


def _django(connection: Any, blocking: bool) -> UserTransaction:
    if not blocking:
        raise ConfigError(
            "Django's transactions are not async. Submit with a `SyncClient`, within the `atomic` block."
        )
    if not hasattr(connection, "vendor"):
        raise _unfit(connection)
    _need_postgres(connection.vendor)

    def run(sql: str, value: Any) -> Any:
        with connection.cursor() as cursor:
            cursor.execute(sql.replace("{}", "%s"), [value])
            return cursor.fetchone()

    return UserTransaction(run, False)


def _need_postgres(kind: str) -> None:
    if kind != "postgresql":
        raise ConfigError(f"The transaction is on {kind}. {SAME_DATABASE}")
