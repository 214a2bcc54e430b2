"""What is particular to PostgreSQL. The contract suite has the rest."""

import asyncio
from collections import Counter
from contextlib import contextmanager

import psycopg
import pytest

from reach_mq import Client, Worker
from reach_mq.protocol.errors import Unavailable
from reach_mq.protocol.messages import ErrorInfo, Status, Update
from reach_mq.store.postgres import connection
from reach_mq.store.records import Again, Query, Record
from tests.contract.test_store import by, success, task
from tests.support import Proxy, eventually
from tests.support.fleet import echo_agent

WAITING_FOR_A_LOCK = (
    "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
)


@pytest.fixture
def holding(where, schema):
    """Keeps the locks of a statement until the block ends."""

    @contextmanager
    def holding(statement):
        with psycopg.connect(where["store"]) as other:
            other.execute(statement.replace("$.", f"{schema}."))
            yield

    return holding


async def test_processes_that_start_together_make_one_store(connect):
    stores = await asyncio.gather(*(connect() for _ in range(6)))
    assert len({store.id for store in stores}) == 1


async def test_of_claims_that_have_all_seen_a_key_without_a_row_one_wins(connect, holding, sql):
    stores = [await connect() for _ in range(4)]
    with holding("LOCK $.tasks IN SHARE MODE"):  # They can read, and none can write.
        claims = asyncio.gather(*(store.claim(task(f"t{n}", "k"), by()) for n, store in enumerate(stores)))
        await eventually(lambda: len(sql(WAITING_FOR_A_LOCK)) == len(stores))
    assert Counter(map(type, await claims)) == {Record: 1, Again: 3}


async def test_a_commit_whose_answer_is_lost_takes_effect_once(connect, where, holding, sql):
    direct = await connect()
    with Proxy(where["store"]) as proxy:
        store = await connect(proxy.url)
        claimed = await store.claim(task("t"), by())
        with holding("LOCK $.tasks IN SHARE MODE"):
            releasing = asyncio.create_task(store.release(claimed, Again(0, ErrorInfo(code="x"))))
            await eventually(lambda: sql(WAITING_FOR_A_LOCK))
            proxy.silence()

        async def is_committed():
            return (await direct.record("t")).status is Status.RETRYING

        await eventually(is_committed)
        proxy.cut()
        proxy.resume()
        record = await releasing
    assert (record.status, record.attempt, record.retries) == (Status.RETRYING, 2, 1)


async def test_a_server_that_falls_silent_is_an_outage_for_all_who_wait(connect, where, monkeypatch):
    monkeypatch.setattr(connection, "PATIENCE", 0.3)
    with Proxy(where["store"]) as proxy:
        store = await connect(proxy.url)
        assert await store.record("t") is None
        proxy.silence()
        answers = await asyncio.gather(*(store.record("t") for _ in range(50)), return_exceptions=True)
        assert set(map(type, answers)) == {Unavailable}
        proxy.resume()
        assert await store.record("t") is None


async def test_a_lease_is_renewed_while_all_other_work_waits(connect, holding, sql):
    store = await connect()
    with holding("LOCK $.tasks, $.cells, $.lines"):
        others = asyncio.gather(store.claim(task("t"), by()), store.record("t"), store.find(Query()))
        await eventually(lambda: len(sql(WAITING_FOR_A_LOCK)) == 3)
        await asyncio.to_thread(store.renew, "new", 600)
        assert sql("SELECT 1 FROM $.leases WHERE owner = 'new'") and not others.done()
    await others


async def test_a_worker_has_at_most_four_connections_and_a_client_two(where, postgres, database):
    async with Client(**where) as client:
        async with Worker(echo_agent(), **where):
            tasks = await asyncio.gather(*(client.submit("echo", {"n": n}) for n in range(300)))
            assert all(reply.ok for reply in await asyncio.gather(*(task.result(60) for task in tasks)))
            assert await client.task(tasks[0].id).status() is Status.SUCCEEDED
            assert len(postgres.connections(database)) <= 4 + 2
        await eventually(lambda: len(postgres.connections(database)) == 2)
    await eventually(lambda: not postgres.connections(database))


async def test_pruning_passes_over_what_is_locked_and_leaves_nothing_else(connect, holding, sql):
    store = await connect(ttl=0.05)

    async def run(task_id, key):
        claimed = await store.claim(task(task_id, key, updates=True), by())
        assert await store.add_updates(task_id, [Update(seq=1, attempt=1, kind="chunk")], claimed.token)
        await store.release(claimed, success())

    await asyncio.gather(*(run(f"t{n}", f"{n}" + "long" * (n % 100)) for n in range(500)))
    await eventually(lambda: not sql("SELECT 1 FROM $.tasks WHERE expires_at > $.now()"))
    with holding("SELECT FROM $.tasks WHERE task_id = 't7' FOR UPDATE"):
        await store.prune()
        assert sql("SELECT task_id FROM $.tasks") == [(b"t7",)]
    await store.prune()
    assert sql("SELECT DISTINCT scope FROM $.cells") == [(b"entries:meta",)]
