"""What the benchmarks of waiting, listing, rows and the soak share: servers, a fresh fabric, and a few measures."""

import asyncio
import secrets
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import psutil

from reach_mq import Client
from tests.support import Broker, Postgres, Reach, Redis, free_port

STORES = ("SQLite", "Redis", "PostgreSQL")
MIB = 2**20


class Rig:
    """A namespace and a store of its own, and the processes that work on them."""

    def __init__(self, folder, broker, store_url, server):
        self.folder, self.namespace = folder, f"rig{secrets.token_hex(4)}"
        self.where = {"url": broker.url, "store": store_url, "namespace": self.namespace}
        places = {"REACH_URL": broker.url, "REACH_STORE_URL": store_url, "REACH_NAMESPACE": self.namespace}
        self.reach = Reach(folder, places | {"REACH_HOME": folder})
        self.servers = [each.pid for each in (broker, server) if each]

    def client(self):
        return Client(**self.where)

    def worker(self, target, **env):
        return self.reach.spawn("worker", target, "--log-format", "json", env=env).wait_for(
            "worker ready", 300
        )

    def gateway(self):
        """Gives the process and its URL."""
        port = free_port()
        return self.reach.spawn("serve", "--port", port).wait_for("gateway ready"), f"http://127.0.0.1:{port}"


@contextmanager
def a_broker():
    with tempfile.TemporaryDirectory() as folder, Broker(folder) as broker:
        yield broker


@contextmanager
def a_rig(broker, store="SQLite"):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        kind = {"Redis": Redis, "PostgreSQL": lambda at: Postgres(at, {"fsync": "on"})}.get(store)
        server = kind and stack.enter_context(kind(folder / "server"))
        rig = Rig(folder, broker, server.url if server else f"sqlite:///{folder}/store.db", server)
        stack.callback(broker.delete_namespace, rig.namespace)
        stack.enter_context(closing(rig.reach))
        yield rig


def cpu_seconds(pid, *, with_children=True):
    process = psutil.Process(pid)
    family = [process, *(process.children(recursive=True) if with_children else ())]
    return sum(sum(each.cpu_times()[:2]) for each in family)


async def shares_of_a_core(seconds, *groups):
    """For each list of process ids. This process is counted without those that it has started."""
    own = psutil.Process().pid

    def used():
        return [sum(cpu_seconds(pid, with_children=pid != own) for pid in group) for group in groups]

    before = used()
    await asyncio.sleep(seconds)
    return [(after - earlier) / seconds for earlier, after in zip(before, used(), strict=True)]


async def call_times_ms(call, until):
    """One call every 10 ms or so, until `until(times)` gives true."""
    times = []
    while not until(times):
        start = time.perf_counter()
        await call()
        times.append(1e3 * (time.perf_counter() - start))
        await asyncio.sleep(0.01)
    return times


async def in_lanes(items, work, lanes=128):
    """Gives the results in order."""
    numbered, results = enumerate(items), {}

    async def lane():
        for number, item in numbered:
            results[number] = await work(item)

    await asyncio.gather(*(lane() for _ in range(lanes)))
    return [results[number] for number in sorted(results)]


def print_rows(rows):
    """A Markdown table, of which each row appears as soon as it is measured."""
    for number, row in enumerate(rows):
        if not number:
            print(f"\n| {' | '.join(row)} |\n{'|---' * len(row)}|")
        print(f"| {' | '.join(map(str, row.values()))} |", flush=True)
