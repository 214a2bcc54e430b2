"""Where a task in a transaction meets ids, groups, children, sizes and a client's life."""

import asyncio
from unittest.mock import AsyncMock

import psycopg
import pytest
import sqlalchemy
import sqlalchemy.orm

from reach_mq import Agent, Client, Context, ReachError, Status, SyncClient, Worker
from reach_mq.admin import overview
from reach_mq.client.requests import build_request
from reach_mq.client.staging import Staging
from reach_mq.protocol.errors import ConfigError, Unavailable
from reach_mq.protocol.names import digest
from reach_mq.store import optimistic, outbox
from reach_mq.store.postgres.store import PostgresStore
from reach_mq.store.records import Query
from reach_mq.testing import Fabric, SyncFabric
from tests.integration.rights import connection_to
from tests.postgres import test_transactions
from tests.postgres.test_transactions import place
from tests.support import Proxy, eventually
from tests.support.fleet import echo_agent

shop, client, open_caller = test_transactions.shop, test_transactions.client, test_transactions.open_caller


@pytest.fixture
async def no_worker(shop, where):
    """One has offered the capability, and has gone."""
    async with Worker(shop.agent, **where):
        pass


async def test_another_tenants_id_is_refused(client, open_caller):
    await client.submit("confirm", {"order": 1}, task_id="x", meta={"tenant": "a"})
    transaction = (await open_caller()).transaction
    with pytest.raises(ReachError, match="tenant"):
        await client.submit(
            "confirm", {"order": 1}, task_id="x", meta={"tenant": "b"}, transaction=transaction
        )


async def test_of_two_open_transactions_with_one_id_the_later_is_told(client, shop, open_caller, caplog):
    one, other = await open_caller(), await open_caller()
    first, second = await place(client, one, 1, task_id="x"), await place(client, other, 2, task_id="x")
    await one.commit()
    assert (await first.result(30)).ok
    with pytest.raises(ReachError, match="not been committed"):
        await second.cancel()
    await other.commit()
    for use in (second.result, second.status, second.cancel):
        with pytest.raises(ReachError, match="Use a new one"):
            await use()
    assert shop.ran == [1] and "another has its id" in caplog.text


async def test_the_same_id_again_replaces_a_lost_message(client, where, open_caller):
    params = {"order": 1, "customer": None}
    async with connection_to(where) as fabric:
        request = build_request("confirm", params, limit=1000, task_id="x")
        await (await fabric.store()).enqueue(request, digest(params))
    task = await place(client, caller := await open_caller(), 1, task_id="x")
    await caller.commit()
    assert (await task.result(30)).ok


async def test_a_group_keeps_its_order_while_no_worker_is_live(no_worker, shop, where, open_caller):
    caller = await open_caller()
    async with Client(**where) as client:
        for order in range(0, 10, 2):
            await place(client, caller, order, "ann")
            await caller.commit()
            await client.submit("confirm", {"order": order + 1, "customer": "ann"})
    async with Worker(shop.agent, **where):
        await eventually(lambda: len(shop.ran) == 10)
    assert shop.ran == list(range(10))


async def test_a_commit_between_two_pages_keeps_its_order(no_worker, shop, where, open_caller, monkeypatch):
    caller, bulk = await open_caller(), await open_caller()
    async with Client(**where) as gone:
        await place(gone, caller, 1, "ann")
        for order in range(100, 100 + outbox.PAGE_ROWS):
            await place(gone, bulk, order)
        await place(gone, caller, 2, "ann")
    await bulk.commit()
    remove = outbox.Outbox.remove

    async def remove_and_commit(self, numbers):
        await remove(self, numbers)
        await caller.commit()

    monkeypatch.setattr(outbox.Outbox, "remove", remove_and_commit)
    async with Worker(shop.agent, **where):
        await eventually(lambda: len(shop.ran) == outbox.PAGE_ROWS + 2)
    assert [order for order in shop.ran if order < 100] == [1, 2]


@pytest.mark.parametrize("look", ["queues", "tasks"])
async def test_operators_see_what_a_dead_caller_has_committed(no_worker, where, open_caller, look):
    async with Client(**where) as gone:
        task = await place(gone, caller := await open_caller(), 1, delay=600)
    await caller.commit()
    async with connection_to(where) as fabric:
        if look == "queues":
            assert sum(queue.parked or 0 for queue in await overview.queues(fabric)) == 1
        else:
            assert [each.task_id for each in await overview.tasks(fabric, Query())] == [task.id]


async def test_large_rows_are_read_a_few_at_a_time(no_worker, where, connect, open_caller):
    caller, text = await open_caller(), "x" * (outbox.PAGE_BYTES // 2)
    async with Client(**where) as gone:
        tasks = [await place(gone, caller, order, text) for order in range(5)]
    await caller.commit()
    store = await connect()
    assert len(await store.outbox.committed(())) == 2
    async with connection_to(where) as fabric:
        await fabric.staged.drain()
    assert len(await store.records([task.id for task in tasks])) == 5


async def test_large_changes_do_not_share_one_write(connect, monkeypatch):
    store, sizes, write = await connect(), [], PostgresStore._write_unless_changed

    async def measured(self, ledger):
        sizes.append(ledger.size)
        return await write(self, ledger)

    monkeypatch.setattr(optimistic, "LARGEST_SHARED_WRITE", 2500)
    monkeypatch.setattr(PostgresStore, "_write_unless_changed", measured)
    await asyncio.gather(*(store.put("weights", str(n), "x" * 1000) for n in range(8)))
    assert len(sizes) == 4 and len(await store.entries("weights")) == 8


async def test_a_caller_without_a_broker_leaves_its_task_to_the_workers(
    no_worker, where, connect, open_caller, closed_url
):
    client = Client(**where | {"url": closed_url})
    task = await place(client, caller := await open_caller(), 1)
    with pytest.raises(ReachError, match="broker"):
        await place(client, caller, 2, agent="shop")
    await caller.commit()
    await client.close()
    store = await connect()
    [(task_id, due_in)] = await store.marks(5)
    assert task_id == task.id and due_in <= 0


@pytest.mark.on_broker
async def test_a_first_submit_is_like_any_other(where, open_caller):
    agent, transaction = Agent("talker"), (await open_caller()).transaction

    @agent.capability("talk")
    async def talk(ctx: Context) -> None:
        await ctx.emit("hello")

    def first_submit(**options):
        client = SyncClient(**where)
        try:
            task = client.submit("talk", transaction=transaction, **options)
            transaction.commit()
            return [update.data for update in task.updates()]
        finally:
            client.close()

    async with Worker(agent, **where):
        assert await asyncio.to_thread(first_submit) == ["hello"]
        with pytest.raises(ReachError, match="nobody"):
            await asyncio.to_thread(first_submit, agent="nobody")


@pytest.mark.on_broker
async def test_a_silent_broker_does_not_hold_up_the_transaction(client, where, open_caller):
    caller = await open_caller()
    with Proxy(where["url"]) as proxy:
        async with Client(**where | {"url": proxy.url}) as own:
            await own.discover()
            proxy.silence()
            try:
                task = await asyncio.wait_for(place(own, caller, 1), 12)
            finally:
                proxy.resume()
            await caller.commit()
            assert (await task.result(30)).ok


async def test_a_handle_of_a_closed_client_says_so(client, where, open_caller):
    async with Client(**where) as own:
        task = await place(own, await open_caller(), 1)
    with pytest.raises(ConfigError, match="closed"):
        await task.result(30)


@pytest.mark.parametrize("step", [None, "confirm"])
async def test_a_child_that_is_rolled_back_leaves_its_key_to_the_next(shop, where, step):
    @shop.agent.capability("order", backoff=0)
    async def order(ctx: Context) -> None:
        async with await psycopg.AsyncConnection.connect(where["store"]) as connection:
            if ctx.attempt == 1:
                await ctx.submit("confirm", {"order": 0 if step else 1}, step=step, transaction=connection)
                await connection.rollback()
            task = await ctx.submit("confirm", {"order": 1}, step=step, transaction=connection)
        await task.result(30)
        if ctx.attempt == 1:
            raise ConnectionError

    async with Worker(shop.agent, **where), Client(**where) as client:
        assert (await client.call("order")).ok
    assert shop.ran == [1]


async def test_a_session_with_several_engines_is_told_what_to_pass(client):
    with pytest.raises(ConfigError, match=r"session\.connection"):
        await client.submit("confirm", {"order": 1}, transaction=sqlalchemy.orm.Session())


async def test_a_tests_fabric_sends_the_task_at_once_on_any_database():
    def from_a_thread():
        with SyncFabric(echo_agent(), capture=True), SyncClient() as client:
            return client.submit("echo", {"n": 2}, transaction=connection).result(30).result

    with sqlalchemy.create_engine("sqlite://").connect() as connection:
        async with Fabric(echo_agent()) as fabric:
            task = await fabric.client.submit("echo", {"n": 1}, transaction=connection)
            assert (await task.result(30)).result == 1
        assert await asyncio.to_thread(from_a_thread) == 2


@pytest.mark.parametrize("in_transaction", [False, True])
async def test_a_wait_that_begins_while_the_store_is_away_outlasts_that(
    no_worker, shop, where, open_caller, monkeypatch, in_transaction
):
    async def all_updates(task):
        return [update async for update in task.updates()]

    async def counted_read(store, task_ids):
        reads.append(task_ids)
        return await read(store, task_ids)

    caller, read, reads = await open_caller(), PostgresStore._read, []
    with Proxy(where["store"]) as proxy:
        async with Client(**where | {"store": proxy.url}) as client:
            monkeypatch.setattr(Staging, "_listen", AsyncMock(return_value=None))  # as with no broker
            options = {"transaction": caller.transaction} if in_transaction else {}
            task = await client.submit("confirm", {"order": 1}, **options)
            await caller.commit()
            assert await task.status() is Status.QUEUED
            proxy.refuse()
            with pytest.raises(Unavailable):  # for all that this handle knows, the store's URL is wrong
                await client.task(task.id).result()

            monkeypatch.setattr(PostgresStore, "_read", counted_read)
            waits = asyncio.gather(task.result(), all_updates(task))
            await eventually(lambda: waits.done() or reads.count([task.id]) > 4)
            proxy.resume()
            async with Worker(shop.agent, **where):
                reply, _ = await waits
    assert reply.ok
