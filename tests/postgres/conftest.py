"""PostgreSQL as the store. Each test has a database of its own, and a broker in memory unless it is `on_broker`."""

import pytest

from reach_mq.store import store_for


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "postgres":
            item.add_marker("in_memory")


@pytest.fixture
def database(postgres):
    name = postgres.create_database()
    yield name
    postgres.sql(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def where(where, postgres, database):
    return where | {"store": postgres.url_of(database)}


@pytest.fixture
def schema(namespace):
    return f"reach_{namespace}"


@pytest.fixture
def sql(postgres, database, schema):
    """Runs a statement in the test's database, in which `$` stands for the store's schema."""
    return lambda text, *values: postgres.sql(text.replace("$.", f"{schema}."), *values, database=database)


@pytest.fixture
async def connect(where):
    opened = []

    async def connect(url=where["store"], ttl=600):
        opened.append(store := store_for(url, where["namespace"], ttl))
        await store.open()
        store.renew("a", 600)
        return store

    yield connect
    for store in opened:
        await store.close()
