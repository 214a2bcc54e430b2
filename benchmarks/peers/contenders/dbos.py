"""DBOS as its guide sets it up: a name and a system database, with its default pool. It runs within the caller.

Option: `async` for coroutines, where the default is plain functions in threads.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from dbos import DBOS

from benchmarks.peers.common import AT_ONCE, OPTIONS, SETTINGS, STEPS, echo

WORKLOADS = ["steps", "many_steps"]


@DBOS.step()
def step(payload):
    return echo(payload)


@DBOS.workflow()
def workflow(payload):
    for _ in range(STEPS):
        payload = step(payload)
    return payload


@DBOS.step()
async def async_step(payload):
    return echo(payload)


@DBOS.workflow()
async def async_workflow(payload):
    for _ in range(STEPS):
        payload = await async_step(payload)
    return payload


class Client:
    async def start(self):
        DBOS(config={"name": "bench", "system_database_url": SETTINGS["postgres_url"], "log_level": "ERROR"})
        DBOS.launch()
        self.threads = ThreadPoolExecutor(AT_ONCE)

    async def run_steps(self, payload):
        if "async" in OPTIONS:
            return await async_workflow(payload)
        return await asyncio.wrap_future(self.threads.submit(workflow, payload))

    async def close(self):
        DBOS.destroy()
