"""How quickly do the console's pages and `reach trace` open with 1,000,000 tasks in history?

    python -m benchmarks.history [--tasks 1000000] [--rounds 5]

It starts its own RabbitMQ, a worker and a gateway, and times everything twice: over 1,000 tasks, and over
all. The tasks are made-up events on the real stream, spread over six days and 40 capabilities, in traces of
four. Last, it moves the horizon to check that old history is pruned.
"""

import argparse
import asyncio
import os
import random
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

import httpx
import psutil
from pydantic_core import to_json

from reach_mq.admin.traces import History
from reach_mq.fabric.connection import FabricConnection
from reach_mq.history import index
from reach_mq.settings import Settings
from reach_mq.transport.base import Message
from tests.support import Broker, Reach
from tests.support.gateway import spawn_gateway

SMALL = 1000
SPAN = 6 * 86400
AGENT = """
from reach_mq import Agent

agent = Agent("shop", calls=["shop.*"])
for number in range(40):
    @agent.capability(f"shop.step{number}")
    async def step() -> None: ...
"""
PAGES = {
    "overview": "/",
    "overview, 7 days": "/?window=7d",
    "agents": "/console/agents",
    "capabilities, 7 days": "/console/capabilities?window=7d",
    "capability, 7 days": "/console/capability?name=shop.step0&window=7d",
    "tasks": "/console/tasks",
    "tasks by status": "/console/tasks?status=failed",
    "tasks by capability": "/console/tasks?capability=shop.step7",
    "tasks by key": "/console/tasks?q=order-0000400",
    "tasks by part of a key": "/console/tasks?q=0000400",
    "task": f"/console/task?id={400:032x}",
    "trace": f"/console/trace?id={400:032x}",
    "calls": "/console/calls",
    "dead letters": "/console/dead",
}


def trace_events(first, at):
    """A task with a key, and its three children."""
    trace_id = random.randbytes(16).hex()
    for number in range(first, first + 4):
        about = {"task_id": f"{number:032x}", "trace_id": trace_id}
        if number == first:
            about |= {"capability": "shop.step0", "idempotency_key": f"order-{number:07}"}
        else:
            about |= {"capability": f"shop.step{random.randrange(1, 40)}", "caller": "shop.step0"}
            about |= {"parent_id": f"{first:032x}", "idempotency_key": random.randbytes(16).hex()}
        ran = {**about, "attempt": 1, "agent": "shop@0"}
        ending = (
            {"status": "failed", "code": "handler_error"} if number % 101 == 0 else {"status": "succeeded"}
        )
        yield {"kind": "created", "at": at, **about}
        yield {"kind": "started", "at": at + 0.01, **ran, "instance": "shop-1"}
        yield {"kind": "finished", "at": at + 0.1, **ran, **ending, "runtime_ms": random.lognormvariate(4, 1)}


async def publish(fabric, start, stop, total):
    began = time.time() - SPAN
    for batch in range(start, stop, 332):
        firsts = range(batch, min(batch + 332, stop), 4)
        events = [event for first in firsts for event in trace_events(first, began + SPAN * first / total)]
        await fabric.transport.publish(Message("", fabric.topology.events, to_json({"events": events})))


async def count(history):
    return await history.index.read(lambda db: db.execute("SELECT count(*) FROM tasks").fetchone()[0])


async def timed(rounds, work, cpu):
    """The median wall time and the mean CPU time, in milliseconds."""
    await work()
    walls, before = [], cpu()
    for _ in range(rounds):
        start = time.perf_counter()
        await work()
        walls.append(time.perf_counter() - start)
    return 1000 * median(walls), 1000 * (cpu() - before) / rounds


async def measure(reach, gateway, history, rounds):
    process, found = psutil.Process(gateway.pid), {}

    async def command(*arguments):
        (await asyncio.to_thread(reach.run, *arguments)).check_returncode()

    async def in_process():
        await history.follower.catch_up()
        await history.prune()
        if len((await history.trace(f"{400:032x}")).tasks) != 4:
            raise SystemExit("The trace is not whole.")

    async with httpx.AsyncClient(base_url=gateway.url, trust_env=False, timeout=60) as http:
        for name, path in PAGES.items():

            async def get(path=path):
                (await http.get(path)).raise_for_status()

            found[name] = await timed(rounds, get, lambda: sum(process.cpu_times()[:2]))
    found["reach trace, once connected"] = await timed(rounds, in_process, time.process_time)
    for name, arguments in (("reach trace", ("trace", f"{400:032x}")), ("reach --help", ("--help",))):
        found[name] = await timed(rounds, lambda a=arguments: command(*a), lambda: sum(os.times()[2:4]))
    return found


async def run(reach, settings, options):
    reach.spawn("worker", "shop.py").wait_for("worker ready")
    gateway = await spawn_gateway(reach)
    process, columns = psutil.Process(gateway.pid), []
    async with FabricConnection(settings) as fabric:
        history = History(fabric)
        for start, stop in ((0, SMALL), (SMALL, options.tasks)):
            wall, cpu = time.perf_counter(), sum(process.cpu_times()[:2])
            await publish(fabric, start, stop, options.tasks)
            while not await history.index.read(index.stories, [f"{stop - 1:032x}"]):
                await asyncio.sleep(0.5)
            wall, cpu = time.perf_counter() - wall, sum(process.cpu_times()[:2]) - cpu
            columns.append(await measure(reach, gateway, history, options.rounds))
        size, memory = history.index.path.stat().st_size / 2**20, process.memory_info().rss / 2**20
        print(
            f"Indexed {await count(history):,} tasks in {wall:.0f} s, with {cpu:.0f} s of the gateway's CPU."
        )
        print(f"The file has {size:.0f} MiB, and the gateway holds {memory:.0f} MiB.\n")
        print(f"{'ms':<28}{f'{SMALL:,} tasks':>14}{'CPU':>6}{f'{options.tasks:,} tasks':>18}{'CPU':>6}")
        for name in columns[0]:
            print(
                "{:<28}{:14.0f}{:6.0f}{:18.0f}{:6.0f}".format(name, *columns[0][name], *columns[1][name]),
                flush=True,
            )
        index.KEEP, wall = SPAN * 0.95, time.perf_counter()
        await history.prune()
        left = await count(history)
        print(
            f"\nWith the oldest 5% past the horizon, {left:,} are left after {time.perf_counter() - wall:.0f} s."
        )
        if not 0.94 < left / options.tasks < 0.951:
            raise SystemExit("That is not what pruning should leave.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    random.seed(0)
    with tempfile.TemporaryDirectory() as scratch, Broker(Path(scratch) / "rabbitmq") as broker:
        folder = Path(scratch)
        (folder / "shop.py").write_text(AGENT)
        where = {
            "url": broker.url,
            "home": scratch,
            "store_url": f"sqlite:///{folder}/store.db",
            "namespace": "bench",
        }
        with closing(
            Reach(folder, {f"REACH_{name.upper()}": value for name, value in where.items()})
        ) as reach:
            asyncio.run(run(reach, Settings.load(**where), options))


if __name__ == "__main__":
    main()
