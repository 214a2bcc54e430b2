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
from benchmarks.peers.common import AT_ONCE, OPTIONS, PAYLOAD, SETTINGS, STEPS, WINDOW

THREADS = int(OPTIONS.get("threads", 4))
DRAIN_PATIENCE = 60
LANES = {"seq": 1, "rpc": WINDOW, "fire": WINDOW, "steps": 1, "many_steps": AT_ONCE}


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


def echoes(workload):
    """How often each of its tasks echoes. The figures are per echo, so those of durable runs are per step."""
    return STEPS if "steps" in workload else 1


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
                check(await (client.run_steps if "steps" in workload else client.call)(PAYLOAD))
            times.append(time.perf_counter() - start)
        return times

    lanes = await asyncio.gather(*(lane() for _ in range(LANES[workload])))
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

        self.client, self.is_async = client, hasattr(client, "start")
        self.pool = ThreadPoolExecutor(THREADS)
        self.processes = {"producer": [psutil.Process()]}
        for name, pid in SETTINGS["processes"].items():
            self.processes[name] = [first := psutil.Process(pid), *first.children(recursive=True)]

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
        expected = len(times) * echoes(workload)
        while common.handled() - before < expected:
            if time.monotonic() > deadline:
                raise TimeoutError("the worker did not drain the queue")
            await asyncio.sleep(0.005)
        if common.handled() - before != expected:
            raise AssertionError("a task ran more than once")
        return times

    async def measure(self, workload):
        await self.batch(workload, Budget(2 * WINDOW, 0.3))  # to warm up
        cpu_before, start = self.cpu(), time.perf_counter()
        times = await self.batch(workload, Budget(SETTINGS["tasks"], SETTINGS["seconds"]))
        wall, cpu_after = time.perf_counter() - start, self.cpu()
        count = len(times) * echoes(workload)
        row = {"tasks": len(times), "per_s": count / wall}
        if workload in ("seq", "rpc"):
            cuts = statistics.quantiles(times, n=100, method="inclusive")
            row.update(p50_ms=cuts[49] * 1e3, p99_ms=cuts[98] * 1e3)
        return row | {f"{name}_us": (cpu_after[name] - cpu_before[name]) / count * 1e6 for name in cpu_after}


async def produce(contender, load_ms):
    producer = Producer(contender.Client())
    result = {}
    if worker := producer.processes.get("worker"):
        result["idle"] = {
            "rss_mib": sum(each.memory_info().rss for each in worker) / 2**20,
            "load_ms": load_ms,
        }
    if producer.is_async:
        await producer.client.start()
    for workload in SETTINGS["workloads"]:
        if workload in getattr(contender, "WORKLOADS", ["seq", "rpc", "fire"]):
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
