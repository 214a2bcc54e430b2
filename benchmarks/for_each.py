"""Does a `for_each` over 10,000 items cost ten times one over 1,000?

    python -m benchmarks.for_each [--rounds 3] [--sizes 1000 10000]

It starts its own RabbitMQ. Each run gets two fresh workers, one for the workflow and one for its node, so
that their peak memory is that run's alone. CPU time is the two workers'; it is steadier than wall time on
a busy machine.
"""

import argparse
import asyncio
import tempfile
from contextlib import closing
from pathlib import Path
from statistics import median
from time import perf_counter

import psutil

from reach_mq import Client
from tests.support import Broker, Reach

NODE = """
from reach_mq import Agent

agent = Agent("numbers")

@agent.capability("square")
async def square(item: int) -> int:
    return item * item
"""
WORKFLOW = """
workflow: squares
nodes:
  - {node_id: each, route_key: square, for_each: payload.items}
"""
COLUMNS = ("wall s", "CPU s", "workflow MiB", "grew by MiB", "node MiB")


async def run(client, size):
    reply = await client.call("squares", {"items": list(range(size))}, timeout=1800)
    if reply.unwrap()["each"] != [item * item for item in range(size)]:
        raise SystemExit(f"Wrong result for {size} items.")


async def measure(where, workers, size):
    def cpu():
        return sum(sum(worker.cpu_times()[:2]) for worker in workers)

    def memory():
        return [worker.memory_info().rss / 2**20 for worker in workers]

    async with Client(**where) as client:
        await run(client, 100)  # imports and connections are not the cost of an item
        before = peaks = memory()
        cpu_before, start = cpu(), perf_counter()
        running = asyncio.create_task(run(client, size))
        while not running.done():
            await asyncio.wait([running], timeout=0.05)
            peaks = list(map(max, peaks, memory()))
        running.result()
        return perf_counter() - start, cpu() - cpu_before, peaks[0], peaks[0] - before[0], peaks[1]


def one_run(broker, folder, size):
    folder.mkdir()
    (folder / "node.py").write_text(NODE)
    (folder / "flow.yaml").write_text(WORKFLOW)
    where = {"url": broker.url, "store": f"sqlite:///{folder / 'store.db'}", "namespace": folder.name}
    env = {"REACH_URL": broker.url, "REACH_STORE_URL": where["store"], "REACH_NAMESPACE": folder.name}
    with closing(Reach(folder, env)) as reach:
        spawned = [reach.spawn("worker", target) for target in ("flow.yaml", "node.py")]
        workers = [psutil.Process(process.wait_for("worker ready").pid) for process in spawned]
        return asyncio.run(measure(where, workers, size))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sizes", type=int, nargs=2, default=[1000, 10_000])
    options = parser.parse_args()
    runs = {size: [] for size in options.sizes}
    with tempfile.TemporaryDirectory() as scratch, Broker(Path(scratch) / "rabbitmq") as broker:
        for number in range(options.rounds):
            for size in runs:
                runs[size].append(one_run(broker, Path(scratch) / f"run-{number}-{size}", size))
    rows = {f"{size:,}": list(map(median, zip(*figures, strict=True))) for size, figures in runs.items()}
    rows["ratio"] = [
        large / small if small else float("nan") for small, large in zip(*rows.values(), strict=True)
    ]
    print(f"{'items':>8}" + "".join(f"{column:>14}" for column in COLUMNS))
    for label, figures in rows.items():
        print(f"{label:>8}" + "".join(f"{figure:14.2f}" for figure in figures))


if __name__ == "__main__":
    main()
