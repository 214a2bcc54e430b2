"""What does `isolate=True` add to a call, once its process is warm?

    python -m benchmarks.isolation [--calls 2000]

One worker serves the same `def` in a thread and in a child process, and one caller asks each in turn, so that
other load on the machine hits both alike. Broker and store are in memory, since they cost both the same.
"""

import argparse
import asyncio
import os
from statistics import median, quantiles
from time import perf_counter

import psutil

from reach_mq import Agent, SyncContext
from reach_mq.testing import Fabric

WAYS = ("threaded", "isolated")
SHAPES = {
    "20 bytes each way": {"text": "x" * 20},
    "100 kB each way": {"text": "x" * 100_000},
    "with one `progress`": {"text": "x" * 20, "report": True},
}


def echo(text: str, ctx: SyncContext, report: bool = False) -> dict[str, int | str]:
    if report:
        ctx.progress(0.5)
    return {"text": text, "pid": os.getpid()}


async def timed(client, way, params):
    began = perf_counter()
    result = (await client.call(way, params)).unwrap()
    milliseconds = (perf_counter() - began) * 1000
    if result["text"] != params["text"] or (result["pid"] == os.getpid()) != (way == "threaded"):
        raise SystemExit(f"Wrong result from `{way}`.")
    return milliseconds


async def compare(client, params, calls):
    times = {way: [] for way in WAYS}
    for _ in range(calls + 100):
        for way in WAYS:
            times[way].append(await timed(client, way, params))
    return [times[way][100:] for way in WAYS]


async def main(calls):
    agent = Agent("echo")
    for way in WAYS:
        agent.capability(way, isolate=way == "isolated")(echo)
    began = perf_counter()
    async with Fabric(agent) as fabric:
        start = perf_counter() - began
        memory = sum(child.memory_info().rss for child in psutil.Process().children(recursive=True))
        print(f"The start took {start:.2f} s. A process and its keeper have {memory / 2**20:.0f} MiB.\n")
        print("| Call | Threaded, ms | Isolated, ms | Added, ms | Added at p99, ms |\n|---|---|---|---|---|")
        for shape, params in SHAPES.items():
            times = await compare(fabric.client, params, calls)
            threaded, isolated = map(median, times)
            slow_threaded, slow_isolated = (quantiles(each, n=100)[-1] for each in times)
            figures = (threaded, isolated, isolated - threaded, slow_isolated - slow_threaded)
            print(f"| {shape} | {' | '.join(f'{figure:.2f}' for figure in figures)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=2000)
    asyncio.run(main(parser.parse_args().calls))
