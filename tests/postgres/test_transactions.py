"""A task within the caller's transaction runs if that commits, and never if it rolls back."""

import asyncio
import inspect
import os
import sqlite3
import sys
from contextlib import AsyncExitStack
from types import SimpleNamespace

import psycopg
import pytest
import sqlalchemy
import sqlalchemy.ext.asyncio
import sqlalchemy.orm

from reach_mq import Agent, Client, Context, ReachError, Status, SyncClient, SyncContext, Worker
from reach_mq.protocol.errors import ConfigError
from tests.support import Proxy, eventually
from tests.support.gateway import gateway

KINDS = [
    "psycopg",
    "async psycopg",
    "sqlalchemy connection",
    "sqlalchemy session",
    "async sqlalchemy connection",
    "async sqlalchemy session",
]


async def done(outcome):
    return await outcome if inspect.isawaitable(outcome) else outcome


class Caller:
    """One way of speaking to each library. `transaction` is what is passed to `submit`."""

    def __init__(self, kind, transaction):
        self.kind, self.transaction = kind, transaction

    async def run(self, statement):
        await done(
            self.transaction.execute(sqlalchemy.text(statement) if "sqlalchemy" in self.kind else statement)
        )

    async def commit(self):
        await done(self.transaction.commit())

    async def rollback(self):
        await done(self.transaction.rollback())


@pytest.fixture
async def open_caller(where):
    async def open_caller(kind="psycopg", url=where["store"]):
        engine_url = url.replace("postgresql", "postgresql+psycopg")
        options = {"poolclass": sqlalchemy.NullPool}
        engine = sqlalchemy.create_engine(engine_url, **options)
        async_engine = sqlalchemy.ext.asyncio.create_async_engine(engine_url, **options)
        opening = {
            "psycopg": lambda: psycopg.connect(url, row_factory=psycopg.rows.dict_row),
            "async psycopg": lambda: psycopg.AsyncConnection.connect(url),
            "sqlalchemy connection": engine.connect,
            "sqlalchemy session": lambda: sqlalchemy.orm.Session(engine),
            "async sqlalchemy connection": async_engine.connect,
            "async sqlalchemy session": lambda: sqlalchemy.ext.asyncio.AsyncSession(async_engine),
        }
        transaction = await done(opening[kind]())
        stack.push_async_callback(lambda: done(transaction.close()))
        return Caller(kind, transaction)

    async with AsyncExitStack() as stack:
        yield open_caller


@pytest.fixture
def shop(sql):
    """Its task tells whether the order that it is about can be seen."""
    sql("CREATE TABLE orders (id int PRIMARY KEY)")
    shop = SimpleNamespace(agent=Agent("shop", calls=["*"]), ran=[])

    @shop.agent.capability("confirm", group_by="customer")
    def confirm(order: int, customer: str | None = None) -> bool:
        shop.ran.append(order)
        return bool(sql("SELECT 1 FROM orders WHERE id = %s", order))

    return shop


@pytest.fixture
async def client(shop, where):
    async with Worker(shop.agent, **where), Client(**where) as client:
        yield client


async def place(client, caller, order, customer=None, **options):
    await caller.run(f"INSERT INTO orders VALUES ({order})")
    params = {"order": order, "customer": customer}
    return await client.submit("confirm", params, transaction=caller.transaction, **options)


@pytest.mark.parametrize("kind", KINDS)
async def test_it_runs_after_the_commit_and_not_before(client, shop, open_caller, kind):
    caller, other = await open_caller(kind), await open_caller()
    task = await place(client, caller, 1)
    later = await place(client, other, 2)
    await other.commit()
    assert (await later.result(30)).result is True
    assert (shop.ran, await task.status()) == ([2], Status.QUEUED)

    await caller.commit()
    assert (await task.result(30)).result is True
    assert shop.ran == [2, 1]


@pytest.mark.parametrize("kind", KINDS)
async def test_it_never_runs_after_a_rollback_or_one_to_a_savepoint(client, shop, open_caller, kind, sql):
    caller = await open_caller(kind)
    lost = [await place(client, caller, 1)]
    await caller.rollback()
    kept = [await place(client, caller, 2)]
    await caller.run("SAVEPOINT here")
    lost.append(await place(client, caller, 3))
    await caller.run("ROLLBACK TO here")
    kept.append(await place(client, caller, 4))
    await caller.commit()

    assert [(await task.result(30)).result for task in kept] == [True, True]
    for task in lost:
        with pytest.raises(ReachError, match="rolled back"):
            await task.result(30)
    assert sorted(shop.ran) == [2, 4]
    await eventually(lambda: not sql("SELECT 1 FROM $.outbox"))


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "async" not in kind])
async def test_from_a_sync_client(client, where, open_caller, kind):
    caller = await open_caller(kind)
    await caller.run("INSERT INTO orders VALUES (1)")

    def order():
        with SyncClient(**where) as blocking:
            task = blocking.submit("confirm", {"order": 1}, transaction=caller.transaction)
            assert task.status() is Status.QUEUED
            caller.transaction.commit()
            return task.result(30).result

    assert await asyncio.to_thread(order) is True


async def test_what_begin_gives_will_do_too(client, open_caller):
    plain, session = (await open_caller()).transaction, (await open_caller("sqlalchemy session")).transaction
    connection = (await open_caller("async sqlalchemy connection")).transaction
    with plain.transaction() as first, plain.cursor() as second, session.begin() as third:
        async with connection.begin() as fourth:
            tasks = [
                await client.submit("confirm", {"order": 1}, transaction=each)
                for each in (first, second, third, fourth)
            ]
    assert all([(await task.result(30)).ok for task in tasks])


DIES_AFTER_ITS_COMMIT = """
import os, psycopg
from reach_mq import SyncClient

connection = psycopg.connect(os.environ["REACH_STORE_URL"])
connection.execute("INSERT INTO orders VALUES (1)")
SyncClient().submit("confirm", {"order": 1}, task_id="mine", transaction=connection)
os.kill(os.getpid(), 9) if os.environ["DIES"] == "before" else connection.commit()
os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize("dies", ["before", "after"])
async def test_a_caller_that_dies_around_its_commit_with_no_broker(client, shop, where, open_caller, dies):
    env = {"REACH_STORE_URL": where["store"], "REACH_NAMESPACE": where["namespace"], "DIES": dies}
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", DIES_AFTER_ITS_COMMIT, env=os.environ | env
    )
    assert await process.wait() == -9
    if dies == "after":
        await eventually(lambda: shop.ran)  # by the worker's sweep, since nobody has asked for it
        assert (await client.task("mine").result(30)).result is True
    else:
        with pytest.raises(ReachError, match="No task `mine`"):
            await client.task("mine").status()


@pytest.mark.on_broker
async def test_the_broker_is_lost_before_the_submit(client, where, open_caller):
    caller = await open_caller()
    with Proxy(where["url"]) as proxy:
        async with Client(**where | {"url": proxy.url}) as cut_off:
            assert (await cut_off.call("confirm", {"order": 0})).ok
            proxy.refuse()
            await eventually(lambda: not cut_off._backend.fabric.transport.connected)
            task = await place(cut_off, caller, 1)
            await caller.commit()
            assert (await task.result(60)).result is True


async def test_keys_groups_and_delays_apply_after_the_commit(client, shop, open_caller):
    caller = await open_caller()
    delayed = await place(client, caller, 0, delay=600)
    in_order = [await place(client, caller, order, "ann") for order in range(1, 9)]
    twins = [
        await client.submit("confirm", {"order": 9}, idempotency_key="k", transaction=caller.transaction)
        for _ in range(2)
    ]
    await caller.commit()
    replies = [await task.result(30) for task in (*in_order, *twins)]
    assert [order for order in shop.ran if order != 9] == list(range(1, 9))
    assert shop.ran.count(9) == sum(reply.replayed for reply in replies) == 1
    assert await delayed.cancel() is Status.CANCELLED


@pytest.mark.parametrize("send", ["submit", "call"])
async def test_what_is_sent_just_after_a_commit_joins_its_group_behind_it(client, shop, open_caller, send):
    caller = await open_caller()
    for order in range(0, 20, 2):
        last = await place(client, caller, order, "ann")
        await caller.commit()
        await getattr(client, send)("confirm", {"order": order + 1, "customer": "ann"})
    await last.result(30)
    await eventually(lambda: len(shop.ran) == 20)
    assert shop.ran == list(range(20))


async def test_another_process_knows_the_task_as_soon_as_it_is_committed(shop, where, open_caller):
    async with Worker(shop.agent, **where):
        pass
    caller = await open_caller()
    async with Client(**where) as gone:
        task = await place(gone, caller, 1)
        with pytest.raises(ReachError, match="not been committed"):
            await task.cancel()
    await caller.commit()
    async with Client(**where) as other:
        assert await other.task(task.id).cancel() is Status.CANCELLED


async def test_handlers_submit_within_their_own_transactions(shop, where):
    @shop.agent.capability("order")
    def order(ctx: SyncContext) -> bool:
        with psycopg.connect(where["store"]) as connection:
            connection.execute("INSERT INTO orders VALUES (1)")
            task = ctx.submit("confirm", {"order": 1}, transaction=connection)
        return task.result(30).unwrap()

    @shop.agent.capability("order.async", backoff=0)
    async def order_async(ctx: Context) -> bool:
        async with await psycopg.AsyncConnection.connect(where["store"]) as connection:
            await connection.execute("INSERT INTO orders VALUES (2)")
            task = await ctx.submit("confirm", {"order": 2}, transaction=connection)
            if ctx.attempt == 1:
                raise ConnectionError
        return (await task.result(30)).unwrap()

    async with Worker(shop.agent, **where), Client(**where) as client:
        assert [(await client.call(name)).result for name in ("order", "order.async")] == [True, True]
    assert shop.ran == [1, 2]


async def refused(client, caller, words, kind=ConfigError, capability="confirm", **options):
    with pytest.raises(kind, match=words):
        await client.submit(capability, {"order": 1}, transaction=caller.transaction, **options)
    await caller.run("SELECT 1")  # It was not aborted.
    await caller.commit()


async def test_a_refusal_leaves_the_transaction_as_it_was(
    client, shop, postgres, database, open_caller, sql, schema
):
    await refused(client, await open_caller(url=postgres.url), "another database, `postgres`")
    await refused(client, await open_caller(), "Did you mean `confirm`", ReachError, "confrim")
    await (await client.submit("confirm", {"order": 7}, task_id="used")).result(30)
    await refused(client, await open_caller(), "Use a new one", ReachError, task_id="used")
    read_only = await open_caller()
    await read_only.run("SET TRANSACTION READ ONLY")
    await refused(client, read_only, "read-only")

    user = postgres.create_user()
    without_rights = await open_caller(url=postgres.url_of(database, f"{user}:secret"))
    await refused(client, without_rights, "GRANT INSERT")
    assert shop.ran == [7] and not sql("SELECT 1 FROM $.outbox")
    sql(f"GRANT USAGE ON SCHEMA {schema} TO {user}; GRANT INSERT ON $.outbox TO {user}")
    task = await client.submit("confirm", {"order": 1}, transaction=without_rights.transaction)
    await without_rights.commit()
    assert (await task.result(30)).ok


async def test_another_store_or_library_is_refused(shop, where, open_caller, tmp_path):
    caller, on_sqlite = await open_caller(), where | {"store": f"sqlite:///{tmp_path / 'other.db'}"}
    async with Worker(shop.agent, **on_sqlite), Client(**on_sqlite) as client:
        await refused(client, caller, "it is sqlite. Nothing was queued")
    async with gateway(where) as served, Client(served.url) as client:
        await refused(client, caller, "not one of the gateway")
    async with Client(**where) as client:
        engine = sqlalchemy.create_engine("sqlite://")
        others = {
            sqlite3: "not a `builtins.module`",
            engine: "not a `sqlalchemy",
            engine.connect(): "is on sqlite",
        }
        for other, words in others.items():
            with pytest.raises(ConfigError, match=words):
                await client.submit("confirm", {"order": 1}, transaction=other)
    with SyncClient(**where) as blocking, pytest.raises(ConfigError, match="is async"):
        blocking.submit("confirm", {"order": 1}, transaction=(await open_caller("async psycopg")).transaction)
    assert shop.ran == []


async def test_a_row_that_cannot_be_read_holds_up_no_other(client, open_caller, sql):
    sql("INSERT INTO $.outbox (envelope) VALUES ('not json')")
    caller = await open_caller()
    task = await place(client, caller, 1)
    await caller.commit()
    assert (await task.result(30)).ok
    await eventually(lambda: sql("SELECT envelope FROM $.outbox") == [(b"not json",)])
