"""Real servers and processes for tests, private and on loopback."""

from tests.support.forked import ForkedReach
from tests.support.ports import free_port
from tests.support.postgres import PgBouncer, Postgres
from tests.support.processes import Process, Reach
from tests.support.proxy import Proxy
from tests.support.servers import Broker, Cluster, Redis, program
from tests.support.waiting import eventually, eventually_sync

__all__ = [
    "Broker",
    "Cluster",
    "ForkedReach",
    "PgBouncer",
    "Postgres",
    "Process",
    "Proxy",
    "Reach",
    "Redis",
    "eventually",
    "eventually_sync",
    "free_port",
    "program",
]
