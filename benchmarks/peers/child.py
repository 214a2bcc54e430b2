"""One side of a trial, in the peers' environment: python -m benchmarks.peers.child worker|producer CONTENDER."""

import asyncio
import importlib
import inspect
import json
import statistics
import sys
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

from benchmarks.peers import common
from benchmarks.peers.common import OPTIONS, PAYLOAD, SETTINGS, WINDOW

THREADS = int(OPTIONS.get("threads", 4))
DRAIN_PATIENCE = 60


class Budget:
    """An iterator that all lanes share, across threads too. It ends after `tasks` items or `seconds`."""

    def __init__(self, tasks, seconds):
        self.numbers, self.deadline = iter(range(tasks)), time.perf_counter() + seconds

    def __iter__(self):
        return self

    def __next__(self):
        if time.perf_counter() > self.deadline:
            raise StopIteration
        return next(self.numbers)


def check(reply):
    if reply != PAYLOAD:
        raise AssertionError(f"wrong reply: {reply!r}")


async def drive_async(client, workload, budget):
    async def lane():
        times = []
        for _ in budget:
            start = time.perf_counter()
            if workload == "fire":
                await client.send(PAYLOAD)
            else:
                check(await client.call(PAYLOAD))
            times.append(time.perf_counter() - start)
        return times

    lanes = await asyncio.gather(*(lane() for _ in range(1 if workload == "seq" else WINDOW)))
    return [each for times in lanes for each in times]


def drive_blocking(client, workload, budget, pool):
    """A blocking publish waits for its confirm, so several threads share the window."""
    lanes, depth = (1, 1) if workload == "seq" else (THREADS, WINDOW // THREADS)
    submit = client.send if workload == "fire" else client.call

    def lane(_):
        times, pending = [], deque()

        def collect():
            start, wait = pending.popleft()
            if wait:
                check(wait())
            times.append(time.perf_counter() - start)

        for _ in budget:
            pending.append((time.perf_counter(), submit(PAYLOAD)))
            if len(pending) >= depth:
                collect()
        while pending:
            collect()
        return times

    results = [lane(0)] if lanes == 1 else pool.map(lane, range(lanes))
    return [each for times in results for each in times]


class Producer:
    def __init__(self, client):
        import psutil  # not at the top, where it would count towards the worker's memory

        self.client, self.is_async = client, inspect.iscoroutinefunction(client.send)
        self.pool = ThreadPoolExecutor(THREADS)
        worker = psutil.Process(SETTINGS["worker_pid"])
        self.processes = {
            "producer": [psutil.Process()],
            "worker": [worker, *worker.children(recursive=True)],
            **{name: [psutil.Process(pid)] for name, pid in SETTINGS["servers"].items()},
        }

    def cpu(self):
        return {name: sum(sum(p.cpu_times()[:2]) for p in group) for name, group in self.processes.items()}

    async def batch(self, workload, budget):
        """Each task's time at the producer, once the worker has run them all."""
        before = common.handled()
        if self.is_async:
            times = await drive_async(self.client, workload, budget)
        else:
            times = drive_blocking(self.client, workload, budget, self.pool)
        deadline = time.monotonic() + DRAIN_PATIENCE
        while common.handled() - before < len(times):
            if time.monotonic() > deadline:
                raise TimeoutError("the worker did not drain the queue")
            await asyncio.sleep(0.005)
        if common.handled() - before != len(times):
            raise AssertionError("a task ran more than once")
        return times

    async def measure(self, workload):
        await self.batch(workload, Budget(2 * WINDOW, 0.3))  # to warm up
        cpu_before, start = self.cpu(), time.perf_counter()
        times = await self.batch(workload, Budget(SETTINGS["tasks"], SETTINGS["seconds"]))
        wall, cpu_after = time.perf_counter() - start, self.cpu()
        row = {"tasks": len(times), "per_s": len(times) / wall}
        if workload != "fire":
            cuts = statistics.quantiles(times, n=100, method="inclusive")
            row.update(p50_ms=cuts[49] * 1e3, p99_ms=cuts[98] * 1e3)
        return row | {
            f"{name}_us": (cpu_after[name] - cpu_before[name]) / len(times) * 1e6 for name in cpu_after
        }


async def produce(contender, load_ms):
    producer = Producer(contender.Client())
    rss = sum(process.memory_info().rss for process in producer.processes["worker"])
    result = {"idle": {"rss_mib": rss / 2**20, "load_ms": load_ms}}
    if producer.is_async:
        await producer.client.start()
    for workload in SETTINGS["workloads"]:
        if workload in getattr(contender, "WORKLOADS", [workload]):
            result[workload] = await producer.measure(workload)
    print(json.dumps(result), flush=True)
    if producer.is_async:
        await producer.client.close()


def main():
    role, name = sys.argv[1:]
    start = time.perf_counter()
    contender = importlib.import_module(f"benchmarks.peers.contenders.{name}")
    load_ms = (time.perf_counter() - start) * 1e3
    if role == "producer":
        common.run(produce(contender, load_ms))
    elif inspect.iscoroutinefunction(contender.serve):
        common.run(contender.serve())
    else:
        contender.serve()


if __name__ == "__main__":
    main()
