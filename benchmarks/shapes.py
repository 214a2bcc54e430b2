"""Shapes of work that an echo does not show. Each row has a fresh producer and a fresh `reach worker`.

python -m benchmarks.shapes [CASE...] [--size N]

waits     N handlers (5,000) that each wait 2 s, in one worker, six times over: from a backlog, then through `map`
urgent    urgent calls behind a backlog of N (100,000)
map       N / 10 and then N tasks (1,000,000) through `map`, with records that expire after 5 s
payloads  N round trips (5,000), or 400 MB if that is less, each of 1 KB, 100 KB and 4 MB
"""

import argparse
import asyncio
import multiprocessing
import os
import secrets
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager, closing
from pathlib import Path

import psutil

from reach_mq import Agent, Client

SIZES = {"waits": 5000, "urgent": 100_000, "map": 1_000_000, "payloads": 5000}
WAIT, WAVES = 2, 6
WINDOW = 128
MIB = 2**20

agent = Agent("shapes")
waiting = 0


@agent.capability("wait", concurrency=int(os.environ.get("SHAPES_HANDLERS", 1)))
async def wait() -> int:
    global waiting
    waiting += 1
    await asyncio.sleep(WAIT)
    waiting -= 1
    return waiting + 1


@agent.capability("chore")
async def chore() -> None:
    await asyncio.sleep(0.01)


@agent.capability("echo", concurrency=WINDOW)
async def echo(text: str) -> str:
    return text


@asynccontextmanager
async def watching(worker, folder):
    """Gives a growing list of samples: the MiB of the producer, the worker and the store."""
    samples = []

    def sample():
        store = sum(path.stat().st_size for path in folder.glob("store.db*"))
        samples.append(
            [size / MIB for size in (psutil.Process().memory_info().rss, worker.memory_info().rss, store)]
        )

    async def keep():
        while True:
            sample()
            await asyncio.sleep(0.25)

    sampler = asyncio.create_task(keep())
    try:
        yield samples
        sample()
    finally:
        sampler.cancel()


def peaks(samples):
    return [max(column) for column in zip(*samples, strict=True)]


async def latencies_ms(count, call):
    times = []
    for _ in range(count):
        start = time.perf_counter()
        (await call()).unwrap()
        times.append(1e3 * (time.perf_counter() - start))
    return times


@asynccontextmanager
async def paused(client, capability):
    from reach_mq.admin.controls import set_paused  # not at the top, where the worker would load it too

    fabric = client._backend.fabric

    async def pause(is_paused):
        await set_paused(fabric, capability, is_paused)
        state = "paused" if is_paused else "serving"
        await fabric.directory.until(
            lambda: [each.state for each in fabric.directory.instances(capability)] == [state], 30
        )

    await pause(True)
    yield
    await pause(False)


async def build_backlog(client, capability, tasks):
    """Queues them while the capability is paused, then resumes it."""
    numbers, ids = iter(range(tasks)), []

    async def fill():
        for _ in numbers:
            ids.append((await client.submit(capability, reply=False)).id)

    async with paused(client, capability):
        await asyncio.gather(*(fill() for _ in range(WINDOW)))
    return ids


async def waits_mapped(client, samples, handlers):
    items = ({} for _ in range(WAVES * handlers))
    start, ended, most = time.perf_counter(), [], 0
    async for reply in client.map("wait", items, window=handlers + WINDOW, ordered=False):
        most = max(most, reply.unwrap())
        ended.append(time.perf_counter())
    return waits_row("`map`, with replies", handlers, most, start, ended, samples)


async def waits_queued(client, samples, handlers):
    ids = await build_backlog(client, "wait", WAVES * handlers)
    await client.task(ids[-1]).result()
    for task_id in ids:
        await client.task(task_id).result()
    records = (await (await client._backend.fabric.store()).records(ids)).values()
    start = min(record.updated_at - record.reply.runtime_ms / 1000 for record in records)
    most = max(record.reply.unwrap() for record in records)
    return waits_row("a backlog", handlers, most, start, sorted(r.updated_at for r in records), samples)


def waits_row(source, handlers, most, start, ended, samples):
    ideal = handlers / WAIT
    steady = (len(ended) - handlers) / (ended[-1] - ended[handlers - 1])
    return {
        "tasks come from": source,
        "handlers": f"{handlers:,}",
        "most at once": f"{most:,}",
        "a second, after the first wave": f"{steady:,.0f}",
        "of the ideal (target 75%)": f"{steady / ideal:.1%}",
        "of the ideal, with the first wave": f"{len(ended) / (ended[-1] - start) / ideal:.1%}",
        "worker MiB": f"{peaks(samples)[1]:.0f}",
    }


async def urgent(client, _samples, backlog):
    fabric = client._backend.fabric
    alone = await latencies_ms(20, lambda: client.call("chore", priority=9))
    await build_backlog(client, "chore", backlog)
    behind = await latencies_ms(20, lambda: client.call("chore", priority=9))
    left = await fabric.transport.depth(fabric.topology.shared_queue("chore"))
    return {
        "backlog of 10 ms tasks": f"{backlog:,}",
        "still queued after 20 urgent calls": f"{left.ready:,}",
        "median ms": f"{statistics.median(behind):.1f}",
        "worst ms": f"{max(behind):.1f}",
        "median ms with no backlog": f"{statistics.median(alone):.1f}",
    }


async def mapped(client, samples, tasks):
    start = time.perf_counter()
    async for reply in client.map("echo", ({"text": f"{n:0200}"} for n in range(tasks))):
        reply.unwrap()
    seconds = time.perf_counter() - start
    halfway, end = peaks(samples[: len(samples) // 2 + 1]), peaks(samples)
    row = {"tasks": f"{tasks:,}", "seconds": f"{seconds:.1f}", "µs a task": f"{seconds / tasks * 1e6:.0f}"}
    for name, early, late in zip(("producer", "worker", "store"), halfway, end, strict=True):
        row[f"{name} MiB, peak by halfway / by the end"] = f"{early:.0f} / {late:.0f}"
    return row


async def payloads(client, samples, most, size):
    params = {"text": secrets.token_hex(size // 2)}
    count, window = min(most, 400_000_000 // size), min(WINDOW, 32_000_000 // size)
    alone = await latencies_ms(min(count, 20), lambda: client.call("echo", params))
    start = time.perf_counter()
    async for reply in client.map("echo", (params for _ in range(count)), window=window):
        assert reply.unwrap() == params["text"]
    rate = count / (time.perf_counter() - start)
    return {
        "bytes each way": f"{size:,}",
        "one at a time, median ms": f"{statistics.median(alone):.1f}",
        "in flight": str(window),
        "round trips a second": f"{rate:,.0f}",
        "MB a second each way": f"{rate * size / 1e6:.1f}",
        "producer / worker MiB": "{:.0f} / {:.0f}".format(*peaks(samples)),
    }


def rows_of(case, size):
    """Each row's function, and its arguments."""
    return {
        "waits": [(waits_queued, size), (waits_mapped, size)],
        "urgent": [(urgent, size)],
        "map": [(mapped, max(1, size // 10)), (mapped, size)],
        "payloads": [(payloads, size, each) for each in (1000, 100_000, 4_000_000)],
    }[case]


def produce(environment, worker_pid, folder, function, *arguments):
    async def work():
        async with Client() as client, watching(psutil.Process(worker_pid), folder) as samples:
            await client.discover()
            return await function(client, samples, *arguments)

    os.environ.update(environment)
    return asyncio.run(work())


def measure(broker, function, size, *arguments):
    from tests.support import Reach

    namespace = f"shapes{secrets.token_hex(4)}"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        environment = {
            "REACH_URL": broker.url,
            "REACH_NAMESPACE": namespace,
            "REACH_STORE_URL": f"sqlite:///{folder / 'store.db'}",
            **({"REACH_RESULT_TTL": "5"} if function is mapped else {}),
            **({"SHAPES_HANDLERS": str(size)} if function in (waits_queued, waits_mapped) else {}),
        }
        with (
            closing(Reach(folder, environment)) as reach,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as producer,
        ):
            worker = reach.spawn("worker", "benchmarks.shapes", "--log-format", "json").wait_for(
                "worker ready"
            )
            row = producer.submit(
                produce, environment, worker.pid, folder, function, size, *arguments
            ).result()
    broker.delete_namespace(namespace)
    return row


def main():
    from tests.support import (
        Broker,  # not at the top, where it would count towards the memory that is measured
    )

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: all")
    parser.add_argument("--size", type=int, metavar="N")
    options = parser.parse_args()
    if unknown := set(options.cases) - SIZES.keys():
        parser.error(f"there is no case `{min(unknown)}`; choose from {', '.join(SIZES)}")
    if options.size is not None and options.size < 1:
        parser.error("--size must be at least 1")
    with tempfile.TemporaryDirectory() as folder, Broker(folder) as broker:
        for case in options.cases or SIZES:
            for number, plan in enumerate(rows_of(case, options.size or SIZES[case])):
                row = measure(broker, *plan)
                if not number:
                    print(f"\n| {' | '.join(row)} |\n{'|---' * len(row)}|")
                print(f"| {' | '.join(row.values())} |", flush=True)


if __name__ == "__main__":
    main()
