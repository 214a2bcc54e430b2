"""Django's `atomic`, in a process of its own, since Django can be set up only once."""

import asyncio
import json
import os
import sys

from reach_mq import Worker
from tests.postgres import test_transactions
from tests.support import eventually

shop = test_transactions.shop

PROGRAM = """
import json, sys
from contextlib import suppress
import django.conf, pytest
from django.db import connection, connections, transaction
from reach_mq import ReachError, SyncClient

django.conf.settings.configure(DATABASES=json.loads(sys.argv[1]))
client = SyncClient()

def place(order, **options):
    connection.cursor().execute("INSERT INTO orders VALUES (%s)", [order])
    return client.submit("confirm", {"order": order}, **{"transaction": connection, **options})

with transaction.atomic():
    tasks = [place(1)]
    with suppress(KeyError), transaction.atomic():
        place(2)
        raise KeyError
    with transaction.atomic():
        tasks.append(place(3, transaction=connections["default"]))
    with pytest.raises(ReachError, match="is on sqlite"):
        place(4, transaction=connections["other"])
with suppress(KeyError), transaction.atomic():
    place(5)
    raise KeyError
with transaction.atomic() as nothing, pytest.raises(ReachError, match="django.db.connection"):
    place(6, transaction=nothing)
assert [task.result(30).result for task in tasks] == [True, True]

with transaction.atomic():
    place(7)
"""


async def test_atomic_blocks_and_their_savepoints(shop, where, postgres, database):
    own = {"NAME": database, "USER": "postgres", "HOST": "127.0.0.1", "PORT": postgres.port}
    databases = {
        "default": {"ENGINE": "django.db.backends.postgresql", **own},
        "other": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"},
    }
    env = os.environ | {"REACH_STORE_URL": where["store"], "REACH_NAMESPACE": where["namespace"]}
    async with Worker(shop.agent, **where):
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-c", PROGRAM, json.dumps(databases), env=env
        )
        assert await process.wait() == 0
        await eventually(lambda: 7 in shop.ran)
    assert sorted(shop.ran) == [1, 3, 7]
