"""reach-mq with its defaults: validation, priority queue, SQLite store, events.

Options: `redis` or `postgres` for the store, `quorum` for the queues, and `cli` for `reach worker` writing JSON
logs to a file. With `postgres` it also runs durable steps.
"""

import os
import sys

import reach_mq
from benchmarks.peers.common import OPTIONS, SETTINGS, STEPS, URL, WINDOW, echo, run

os.environ.update(
    REACH_URL=URL,
    REACH_NAMESPACE=SETTINGS["namespace"],
    REACH_STORE_URL=SETTINGS["redis_url"]
    or SETTINGS["postgres_url"]
    or f"sqlite:///{SETTINGS['scratch']}/store.db",
    REACH_QUEUE_TYPE="quorum" if "quorum" in OPTIONS else "classic",
)
agent = reach_mq.Agent("bench")


@agent.capability("echo", concurrency=WINDOW)
async def task(payload: dict) -> dict:
    return echo(payload)


async def step(payload: dict) -> dict:
    return echo(payload)


async def steps(payload: dict, ctx: reach_mq.Context) -> dict:
    for number in range(STEPS):
        payload = await ctx.step(f"step-{number}", step, payload)
    return payload


if "postgres" in OPTIONS:
    agent.capability("steps", concurrency=WINDOW, durable=True)(steps)
    WORKLOADS = ["seq", "rpc", "fire", "steps", "many_steps"]


def serve():
    if "cli" in OPTIONS:
        os.execv(
            sys.executable, [sys.executable, "-m", "reach_mq", "worker", __name__, "--log-format", "json"]
        )
    run(reach_mq.Worker(agent).run())


class Client:
    async def start(self):
        self.client = await reach_mq.Client().__aenter__()

    async def send(self, payload):
        await self.client.submit("echo", {"payload": payload}, reply=False)

    async def call(self, payload):
        return (await self.client.call("echo", {"payload": payload})).unwrap()

    async def run_steps(self, payload):
        return (await self.client.call("steps", {"payload": payload})).unwrap()

    async def close(self):
        await self.client.close()
