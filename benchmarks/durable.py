"""What waiting, signals, steps and resuming cost a durable task.

    python -m benchmarks.durable [--tasks 100000] [--only SQLite|Redis]

It starts its own RabbitMQ and Redis, and a fresh `reach worker` for each store. The table is that of
docs/performance.md. Run nothing else meanwhile.
"""

import argparse
import asyncio
import random
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median, quantiles

from benchmarks.durable_agent import SLOTS
from reach_mq import Client, Status
from reach_mq.store.journal import MAX_ENTRIES
from tests.support import Broker, Reach, Redis, eventually

STORES = ("SQLite", "Redis")
WARM_UP, SIGNALS = 500, 200  # tasks
ROUNDS, IN_A_ROUND = 5, 200  # steps or calls
# How many tasks are resumed at each step. The wait takes the last entry of the longest journal.
RESUMPTIONS = {100: 9, 1000: 9, MAX_ENTRIES - 1: 3}
SETTLING = 6  # seconds, for the next heartbeat and for the last events to be sent
PATIENCE = 600
MIB = 2**20


class Bench:
    """Each measurement gives rows of the table, as (label, goal, cell)."""

    def __init__(self, client, store, broker, namespace):
        self.client, self.store, self.broker, self.namespace = client, store, broker, namespace

    async def call(self, capability, **params):
        return (await self.client.call(capability, params, timeout=PATIENCE)).unwrap()

    async def park(self, capability, count, params=None):
        """Submit the tasks, and give their ids once the worker has suspended them all."""
        goal, numbers, ids = await self.store.parked(capability) + count, iter(range(count)), []

        async def submit():
            for _ in numbers:
                ids.append((await self.client.submit(capability, params, reply=False)).id)

        async def all_parked():
            return await self.store.parked(capability) == goal

        await asyncio.gather(*(submit() for _ in range(SLOTS)))
        await eventually(all_parked, PATIENCE + count / 50)
        return ids

    async def resume_ms(self, task_id):
        """From just before the signal to the handler's line after the wait."""
        task = self.client.task(task_id)
        if (status := await task.status()) is not Status.WAITING:
            raise SystemExit(f"{task_id} was to be waiting, but is {status}.")
        start = time.monotonic()
        await task.signal("go")
        return 1e3 * ((await task.result(PATIENCE)).unwrap() - start)

    async def idle(self, seconds):
        """The worker's share of a core, and its MiB."""
        await asyncio.sleep(SETTLING)
        start, (cpu_before, _) = time.monotonic(), await self.call("usage")
        await asyncio.sleep(seconds)
        cpu, memory = await self.call("usage")
        return (cpu - cpu_before) / (time.monotonic() - start), memory / MIB

    async def count_waiting(self, ids):
        counts = [
            sum(record.status is Status.WAITING for record in page) async for page in self.store.pages(ids)
        ]
        return sum(counts)

    async def count_messages(self):
        """Ready or unacked, in every queue but the stream of events."""
        listing = await asyncio.to_thread(
            self.broker.ctl, "list_queues", "--no-table-headers", "name", "type", "messages"
        )
        queues = [line.split("\t") for line in listing.splitlines() if line.startswith(f"{self.namespace}.")]
        if not queues:
            raise SystemExit(f"The broker lists none of the worker's queues:\n{listing}")
        return sum(int(messages) for _, kind, messages in queues if kind != "stream")

    async def waiting(self, count, idle_seconds):
        # Imports, and the memory for a full set of slots, are not the cost of waiting.
        await asyncio.gather(*map(self.resume_ms, await self.park("approve", WARM_UP)))
        cpu_before, memory_before = await self.idle(idle_seconds)
        start = time.monotonic()
        ids = await self.park("approve", count)
        rate = count / (time.monotonic() - start)
        cpu, memory = await self.idle(idle_seconds)
        (instance,) = self.client._backend.fabric.directory.instances("approve")
        rows = [
            ("Tasks waiting", "", f"{await self.count_waiting(ids):,}"),
            ("Submitted and parked, a second", "", f"{rate:,.0f}"),
            ("Messages that they hold", "0", f"{await self.count_messages():,}"),
            ("Slots that they hold", "0", f"{instance.running}"),
            ("Idle worker's share of a core: before, with them", "level", f"{cpu_before:.2%}, {cpu:.2%}"),
            ("Idle worker's MiB: before, with them", "level", f"{memory_before:.1f}, {memory:.1f}"),
        ]
        return rows + await self.signals(random.sample(ids, SIGNALS))

    async def signals(self, ids):
        times = [await self.resume_ms(task_id) for task_id in ids]
        return [
            ("Signal to resumption, median ms", "under 50", f"{median(times):.1f}"),
            ("Signal to resumption, 95th percentile ms", "", f"{quantiles(times, n=20)[-1]:.1f}"),
        ]

    async def steps(self):
        """The four take turns, so that a slow spell of the machine hits them alike."""
        ways = [("steps", {}), ("steps", {"repeatable": False}), ("calls", {}), ("durable_calls", {})]
        rounds = [
            [1e3 * await self.call(capability, count=IN_A_ROUND, **params) for capability, params in ways]
            for _ in range(ROUNDS)
        ]
        step, unrepeatable, call, durable_call = map(median, zip(*rounds, strict=True))
        return [
            ("A step, ms", "", f"{step:.2f}"),
            ("An unrepeatable step, ms", "", f"{unrepeatable:.2f}"),
            ("A `ctx.call`, ms", "", f"{call:.2f}"),
            ("A `ctx.call` in a durable handler, ms", "", f"{durable_call:.2f}"),
            ("A step, to a `ctx.call`", "0.25× or less", f"{step / call:.2f}×"),
            ("A step, to a `ctx.call` in a durable handler", "", f"{step / durable_call:.2f}×"),
        ]

    async def resumptions(self):
        parked = [
            (steps, task_id)
            for steps, tasks in RESUMPTIONS.items()
            for task_id in await self.park("resume", tasks, {"count": steps})
        ]
        random.shuffle(parked)
        times = [(steps, await self.resume_ms(task_id)) for steps, task_id in parked]
        medians = {steps: median(ms for at, ms in times if at == steps) for steps in RESUMPTIONS}
        return [
            *((f"Resuming at step {steps:,}, ms", "", f"{ms:.1f}") for steps, ms in medians.items()),
            ("Resuming at step 1,000, to step 100", "10× or less", f"{medians[1000] / medians[100]:.1f}×"),
        ]


async def measure(where, broker, options):
    async with Client(**where) as client:
        await client.discover()
        bench = Bench(client, await client._backend.fabric.store(), broker, where["namespace"])
        rows = await bench.waiting(options.tasks, options.idle)
        return rows + await bench.steps() + await bench.resumptions()


def one_store(name, broker, folder, options):
    folder.mkdir()
    with ExitStack() as stack:
        store = f"sqlite:///{folder / 'store.db'}"
        if name == "Redis":
            store = stack.enter_context(Redis(folder / "redis")).url
        env = {"REACH_URL": broker.url, "REACH_STORE_URL": store, "REACH_NAMESPACE": folder.name}
        reach = stack.enter_context(closing(Reach(folder, env)))
        reach.spawn("worker", "benchmarks.durable_agent", "--log-format", "json").wait_for("worker ready")
        where = {"url": broker.url, "store": store, "namespace": folder.name}
        return asyncio.run(measure(where, broker, options))


def print_table(columns):
    """`columns` has the rows of each store, by its name."""
    print(f"| | Goal | {' | '.join(columns)} |\n{'|---' * (2 + len(columns))}|")
    for row in zip(*columns.values(), strict=True):
        label, goal, _ = row[0]
        print(f"| {label} |{f' {goal}' if goal else ''} | {' | '.join(cell for *_, cell in row)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", type=int, default=100_000, help="how many wait (100,000)")
    # The default is the interval of the worker's rarest look at the store.
    parser.add_argument(
        "--idle", type=float, default=30, help="seconds for which the idle worker is watched (30)"
    )
    parser.add_argument("--only", choices=STORES, help="one of the stores")
    options = parser.parse_args()
    if options.tasks < SIGNALS:
        parser.error(f"--tasks must be at least {SIGNALS}, since so many are signalled")
    if options.idle <= 0:
        parser.error("--idle must be above 0")
    columns = {}
    with (
        tempfile.TemporaryDirectory() as scratch,
        Broker(Path(scratch, "rabbitmq")).without_management() as broker,
    ):
        for name in [options.only] if options.only else STORES:
            start = time.monotonic()
            columns[name] = one_store(name, broker, Path(scratch, name.lower()), options)
            print(f"{name} took {time.monotonic() - start:.0f} s.", file=sys.stderr)
    print_table(columns)


if __name__ == "__main__":
    main()
