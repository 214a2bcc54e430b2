"""Servers as they are really set up. What keeps tasks from running is named, with its fix."""

import asyncio
import re

import psycopg
import pytest

from reach_mq import Client, Status, Worker
from reach_mq.admin import overview
from reach_mq.admin.doctor import examine
from reach_mq.protocol.errors import ConfigError, Unavailable
from reach_mq.store.records import Query
from tests.integration.rights import connection_to, errors
from tests.support import PgBouncer, Postgres, eventually, free_port
from tests.support.durable_shop import durable_shop, suspend_soon, suspended
from tests.support.fleet import echo_agent
from tests.support.processes import ROOT


async def refusal_of_a_worker(where, kind=ConfigError):
    with pytest.raises(kind) as refusal:
        async with Worker(echo_agent(), **where):
            pass
    return refusal.value.message


async def everything_works(where, monkeypatch):
    suspend_soon(monkeypatch)
    agents = durable_shop().agent, echo_agent()
    async with Worker(*agents, **where), Client(**where) as client, connection_to(where) as fabric:
        replies = await asyncio.gather(*(client.call("echo", {"n": n}) for n in range(50)))
        assert [reply.result for reply in replies] == list(range(50))
        parent = await suspended(await client.submit("parent", {"child": "talk"}, idempotency_key="k"))
        [wait] = await eventually(parent.waits)
        await client.task(wait.task_id).signal(wait.name, "bye")
        assert (await parent.result(60)).ok
        async with await psycopg.AsyncConnection.connect(where["store"]) as connection:
            in_a_transaction = await client.submit("echo", {"n": 1}, transaction=connection)
        assert (await in_a_transaction.result(60)).ok
        assert len(await overview.tasks(fabric, Query(key="k", status=Status.SUCCEEDED))) == 1
        await (await fabric.store()).prune()
        assert not [finding for finding in await examine(fabric) if finding.level == "error"]


async def test_behind_pgbouncer_in_transaction_mode(where, postgres, database, tmp_path, monkeypatch):
    with PgBouncer(tmp_path, postgres) as bouncer:
        await everything_works(where | {"store": bouncer.url_of(database)}, monkeypatch)
        assert len(postgres.connections(database)) <= 2


def documented_grants(schema, user):
    page = (ROOT / "docs/how-to/postgres.md").read_text()
    grants = re.findall(r"^GRANT .* TO app;", page, re.MULTILINE)
    return [grant.replace("reach", schema).replace("TO app", f"TO {user}") for grant in grants]


async def test_a_user_who_cannot_create_tables(
    where, postgres, database, schema, sql, offline_reach, monkeypatch
):
    user = postgres.create_user()
    users = where | {"store": postgres.url_of(database, f"{user}:secret")}
    assert "reach store upgrade" in await refusal_of_a_worker(users)

    owners = {"REACH_STORE_URL": where["store"], "REACH_NAMESPACE": where["namespace"]}
    done = await asyncio.to_thread(offline_reach.run, "store", "upgrade", env=owners)
    assert done.returncode == 0, done.stderr
    assert "is upgraded" in done.stderr
    sql(f"REVOKE EXECUTE ON ALL FUNCTIONS IN SCHEMA {schema} FROM PUBLIC")
    for grant in documented_grants(schema, user):
        assert f'TO "{user}"' in await refusal_of_a_worker(users)
        [finding] = await errors(users)
        assert finding.fix.startswith("Have the owner") and "GRANT" in finding.fix
        sql(grant)
    await everything_works(users, monkeypatch)


async def test_a_user_who_owns_only_an_empty_schema(where, postgres, database, schema, sql):
    user = postgres.create_user()
    sql(f"CREATE SCHEMA {schema} AUTHORIZATION {user}")
    where = where | {"store": postgres.url_of(database, f"{user}:secret")}
    async with Worker(echo_agent(), **where), Client(**where) as client:
        assert (await client.call("echo", {"n": 1})).ok


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("postgresql://{user}:hunter2@127.0.0.1:{port}/{database}", "the password"),
        ("postgresql://{user}@127.0.0.1:{port}/{database}?password=hunter2", "the password"),
        ("postgresql://{user}:hunter2@127.0.0.1:{closed},127.0.0.1:{port}/{database}", "the password"),
        ("postgresql://nobody:hunter2@127.0.0.1:{port}/{database}", "the user"),
        ("postgresql://{user}@127.0.0.1:{port}/{database}", "the password"),
        ("postgresql://postgres:hunter2@127.0.0.1:{port}/missing", "no such database"),
        ("postgresql://postgres:hunter2%zz@127.0.0.1:{port}/{database}", "is not a URL"),
        ("postgresql://postgres:hunter2@127.0.0.1:{port}/{database}?pool=5", "`pool`"),
        ("postgresql://postgres:a@hunter2@127.0.0.1:{port}/{database}", "%40"),
        ("postgresql://postgres:hunter2/a@127.0.0.1:{port}/{database}", "%2F"),
        ("postgresql://postgres:a/b?hunter2=c@127.0.0.1:{port}/{database}", "%3F"),
    ],
)
async def test_a_wrong_url_is_named_without_its_password(where, postgres, database, url, words):
    url = url.format(user=postgres.create_user(), port=postgres.port, database=database, closed=free_port())
    [finding] = await errors(where | {"store": url})
    for text in (f"{finding.message} {finding.fix}", await refusal_of_a_worker(where | {"store": url})):
        assert words in text and "hunter2" not in text


@pytest.mark.parametrize("scheme", ["postgres", "postgresql+psycopg", "postgresql+asyncpg"])
async def test_urls_as_hosts_and_sqlalchemy_write_them(where, connect, scheme):
    assert (await connect(where["store"].replace("postgresql", scheme))).id == (await connect()).id


async def test_a_server_that_does_not_answer_is_an_outage(where):
    where = where | {"store": f"postgresql://postgres@127.0.0.1:{free_port()}/postgres"}
    assert "out of reach" in await refusal_of_a_worker(where, Unavailable)


async def test_a_full_server_is_an_outage_and_a_closed_database_a_mistake(where, postgres, database):
    user = postgres.create_user()
    where = where | {"store": postgres.url_of(database, f"{user}:secret")}
    postgres.sql(f"ALTER USER {user} CONNECTION LIMIT 0")
    assert "too many connections" in await refusal_of_a_worker(where, Unavailable)
    postgres.sql(f"ALTER USER {user} CONNECTION LIMIT -1; REVOKE CONNECT ON DATABASE {database} FROM PUBLIC")
    assert "GRANT CONNECT" in await refusal_of_a_worker(where)


async def test_a_database_without_an_encoding(where, postgres, database):
    postgres.sql(f"DROP DATABASE {database}")
    postgres.sql(f"CREATE DATABASE {database} ENCODING SQL_ASCII LOCALE 'C' TEMPLATE template0")
    async with Worker(echo_agent(), **where), Client(**where) as client:
        assert (await client.call("echo", {"n": 1}, idempotency_key="订单")).ok


async def test_a_changed_password_is_an_outage_also_beside_a_check(connect, postgres, database):
    user = postgres.create_user()
    postgres.sql(f"GRANT CREATE ON DATABASE {database} TO {user}")
    store = await connect(postgres.url_of(database, f"{user}:secret"))
    postgres.sql(f"ALTER USER {user} PASSWORD 'other'")
    postgres.drop_connections(database)
    for _ in range(5):
        *_, failure = await asyncio.gather(store.check(), store.record("t"), return_exceptions=True)
        assert type(failure) is Unavailable
        failure, *_ = await asyncio.gather(
            store.put("weights", "a", 1), store.check(), return_exceptions=True
        )
        assert type(failure) is Unavailable


async def test_synchronous_commit_off_is_a_warning(where, postgres, database):
    async def warnings():
        async with connection_to(where) as fabric:
            return [each for each in await examine(fabric) if "synchronous_commit=off" in each.message]

    assert not await warnings()
    postgres.sql(f"ALTER DATABASE {database} SET synchronous_commit = off")
    [warning] = await warnings()
    assert warning.level == "warning" and "synchronous_commit = on" in warning.fix


async def test_a_stricter_isolation_level_is_refused(where, postgres, database):
    postgres.sql(f"ALTER DATABASE {database} SET default_transaction_isolation = serializable")
    assert "read committed" in await refusal_of_a_worker(where)


@pytest.mark.slow
async def test_a_standby_is_named_and_takes_over_once_it_is_promoted(where, tmp_path):
    with Postgres(tmp_path / "one") as primary, Postgres(tmp_path / "two", standby_of=primary) as standby:
        primary.wait_for_its_standby()
        both = where | {
            "store": f"postgresql://postgres@127.0.0.1:{standby.port},127.0.0.1:{primary.port}/postgres"
        }
        async with Worker(echo_agent(), **both), Client(**both) as client:
            first = await client.call("echo", {"n": 1}, idempotency_key="k")
            alone = where | {"store": standby.url}
            assert "read-only standby" in await refusal_of_a_worker(alone, Unavailable)
            with pytest.raises(Unavailable, match="read-only standby"):
                await errors(alone)

            await asyncio.to_thread(primary.kill)
            await asyncio.to_thread(standby.promote)
            again = await client.call("echo", {"n": 1}, idempotency_key="k", timeout=60)
    assert (first.ok, first.replayed, again.replayed) == (True, False, True)
