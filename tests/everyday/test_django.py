"""The Django recipe, in a real worker on a real PostgreSQL."""

from contextlib import contextmanager

import psycopg
import pytest

from reach_mq import SyncClient
from tests.support import eventually_sync
from tests.support.django_site import create_site

PERSISTENT = {"CONN_MAX_AGE": None, "CONN_HEALTH_CHECKS": True}
PARAMS = {"order.confirm": {"order_id": 1}, "order.count": {}}
both_handlers = pytest.mark.parametrize("capability", PARAMS, ids=["def", "async def"])
both_settings = pytest.mark.parametrize("settings", [{}, PERSISTENT], ids=["default", "persistent"])

# An idle worker may not collect garbage for hours, so no connection may depend on that.
WORKER = """
import gc
from reach_mq.execution import threads
from shop_agent import agent

gc.disable()
threads.IDLE_SECONDS = {idle_seconds}
"""


class Shop:
    def __init__(self, postgres, reach, client):
        self.postgres, self.reach, self.client = postgres, reach, client

    def open(self, settings, idle_seconds=600):
        self.database = create_site(self.reach.folder, self.postgres, **settings)
        self.postgres.sql("INSERT INTO shop_order VALUES (1, false)", database=self.database)
        (self.reach.folder / "tuned.py").write_text(WORKER.format(idle_seconds=idle_seconds))
        self.worker = self.reach.spawn("worker", "tuned.py").wait_for("worker ready")

    def connections(self):
        return self.postgres.connections(self.database)

    def call(self, capability):
        return self.client.call(capability, PARAMS[capability], timeout=60)

    @contextmanager
    def in_mid_query(self, capability, count):
        """Gives tasks that each wait for a lock on a connection of their own, and those connections."""
        waiting = "SELECT pid FROM pg_stat_activity WHERE datname = %s AND wait_event_type = 'Lock'"
        with psycopg.connect(self.postgres.url_of(self.database)) as locker:
            locker.execute("LOCK TABLE shop_order")
            tasks = [self.client.submit(capability, PARAMS[capability]) for _ in range(count)]
            eventually_sync(lambda: len(self.postgres.sql(waiting, self.database)) == count)
            yield tasks, [pid for (pid,) in self.postgres.sql(waiting, self.database)]

    def run_at_once(self, capability, count):
        with self.in_mid_query(capability, count) as (tasks, pids):
            pass
        assert [task.result(60).unwrap() for task in tasks] == [1] * count
        return set(pids)


@pytest.fixture
def shop(postgres, reach, where):
    with SyncClient(**where) as client:
        yield Shop(postgres, reach, client)


@both_handlers
@both_settings
def test_a_dropped_connection_fails_only_the_task_that_is_using_it(shop, capability, settings):
    shop.open(settings)
    with shop.in_mid_query(capability, 1) as ([task], [pid]):
        shop.postgres.sql("SELECT pg_terminate_backend(%s)", pid)
        assert "OperationalError" in task.result(60).error.message
    assert [shop.call(capability).error for _ in range(5)] == [None] * 5


@both_handlers
def test_no_task_fails_when_connections_are_dropped_between_tasks(shop, capability):
    shop.open(PERSISTENT)
    shop.run_at_once(capability, 8)
    shop.postgres.drop_connections(shop.database)
    shop.run_at_once(capability, 8)


def test_without_health_checks_a_kept_connection_fails_one_task(shop):
    shop.open({"CONN_MAX_AGE": None})
    assert shop.call("order.confirm").ok
    assert shop.postgres.drop_connections(shop.database) == 1
    assert [shop.call("order.confirm").ok for _ in range(4)] == [False, True, True, True]


def test_a_busy_thread_keeps_its_persistent_connection(shop):
    shop.open(PERSISTENT)
    assert shop.run_at_once("order.confirm", 4) == shop.run_at_once("order.confirm", 4)


@pytest.mark.parametrize(
    ("capability", "settings", "idle_seconds"),
    [("order.confirm", {}, 600), ("order.confirm", PERSISTENT, 0.5), ("order.count", PERSISTENT, 600)],
    ids=["def", "persistent def", "persistent async def"],
)
def test_an_idle_worker_holds_no_connection(shop, capability, settings, idle_seconds):
    shop.open(settings, idle_seconds)
    shop.run_at_once(capability, 16)
    eventually_sync(lambda: not shop.connections())
    assert shop.call(capability).ok
    assert "Traceback" not in shop.worker.output


def test_a_task_that_is_cancelled_in_mid_query_leaves_no_connection(shop):
    shop.open(PERSISTENT)
    with shop.in_mid_query("order.count", 1) as ([task], _):
        task.cancel()
        assert task.result(60).status == "cancelled"
    eventually_sync(lambda: not shop.connections())
