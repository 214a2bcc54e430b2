"""How much is served under three times the load that the workers can take: `python -m benchmarks.overload`."""

import argparse
import asyncio
import random
import secrets
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from reach_mq import Agent, Client
from tests.support import Broker, Reach

SLOTS, TIMEOUT, LOAD = 16, 2, 3
# By name: the mean run time, and how to draw one.
RUN_TIMES = {
    "fixed": (0.2, lambda: 0.2),
    "uniform": (0.5, lambda: random.uniform(0.1, 0.9)),
    "exponential": (0.2, lambda: random.expovariate(5)),
    "long": (1.5, lambda: 1.5),
}

agent = Agent("overload")


async def work(seconds: float) -> None:
    await asyncio.sleep(seconds)


agent.capability("repeatable", concurrency=SLOTS)(work)
agent.capability("unrepeatable", concurrency=SLOTS, repeatable=False)(work)


async def offer(where, capability, run_times, seconds):
    mean, draw = RUN_TIMES[run_times]
    capacity = round(SLOTS / mean * seconds)
    async with Client(**where) as client:
        began, tasks = time.monotonic(), []
        for n in range(capacity * LOAD):
            await asyncio.sleep(began + n * seconds / (capacity * LOAD) - time.monotonic())
            tasks.append(asyncio.create_task(client.submit(capability, {"seconds": draw()}, expires=TIMEOUT)))
        replies = [await (await task).result() for task in tasks]
    ends = Counter(reply.error.code if reply.error else "succeeded" for reply in replies)
    served, unknown = ends["succeeded"], ends["outcome_unknown"]
    print(
        f"{capability:13} {run_times:12} {len(replies):5} tasks: {served:5} served, {served / capacity:4.0%} "
        f"of capacity; {unknown:4} unknown, {unknown / len(replies):.2%}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20)
    seconds = parser.parse_args().seconds
    with TemporaryDirectory() as scratch, Broker(Path(scratch, "broker")) as broker:
        for run_times in RUN_TIMES:
            where = {
                "url": broker.url,
                "store": f"sqlite:///{scratch}/store.db",
                "namespace": secrets.token_hex(4),
            }
            names = {"url": "REACH_URL", "store": "REACH_STORE_URL", "namespace": "REACH_NAMESPACE"}
            reach = Reach(scratch, {names[name]: value for name, value in where.items()})
            try:
                Path(scratch, "reach-0.log").unlink(missing_ok=True)
                reach.spawn("worker", "benchmarks.overload").wait_for("worker ready")
                for capability in ("repeatable", "unrepeatable"):
                    asyncio.run(offer(where, capability, run_times, seconds))
            finally:
                reach.close()


if __name__ == "__main__":
    main()
