"""What it costs while nothing happens, and how soon those who wait hear of an end. Each at its size and a tenth.

python -m benchmarks.waiting [CASE...] [--stores SQLite,Redis,PostgreSQL]

results       5,000 `result()` waits for running tasks, by a client that has not submitted them
readers       500 readers of server-sent events at a gateway, each of a running task
duplicates    500 tasks behind the key of one that runs
capabilities  a worker with 300 capabilities: its start, and its share of a core when idle
"""

import argparse
import asyncio
import os
import time
from statistics import median

import httpx

from benchmarks.rig import STORES, a_broker, a_rig, call_times_ms, in_lanes, print_rows, shares_of_a_core
from reach_mq import Reply
from tests.support import eventually

SIZES = {"results": 5000, "readers": 500, "duplicates": 500, "capabilities": 300}
AGENT = "benchmarks.rig_agent"
# The measure spans the chores that a worker does every 15 s.
SETTLING, MEASURED = 5, 30
CALLS, SINGLE_ENDS = 200, 20


async def start_holding(rig, count):
    async with rig.client() as client:

        async def submit(gate):
            return (await client.submit("hold", {"gate": gate}, updates=True, reply=False)).id

        async def all_run():
            return (await client.call("holding")).unwrap() == count

        ids = await in_lanes(range(count), submit)
        await eventually(all_run, timeout=120)
    return ids


async def measure_waiting(rig, client, call, start_waits, waiter, others, gates):
    """`start_waits` gives a future for each wait, with the time from its task's end to its own."""
    alone = await call_times_ms(call, lambda times: len(times) == CALLS)
    (before,) = await shares_of_a_core(MEASURED / 2, [waiter, *others, *rig.servers])
    waits = await start_waits()
    await asyncio.sleep(SETTLING)
    own, rest = await shares_of_a_core(MEASURED, [waiter], [*others, *rig.servers])
    beside = await call_times_ms(call, lambda times: len(times) == CALLS)
    single = []
    for gate in range(min(SINGLE_ENDS, gates - 1)):
        await client.call("open", {"first": gate, "count": 1})
        single.append(1e3 * await waits[gate])
    start = time.monotonic()
    await client.call("open", {"first": 0, "count": gates})
    await asyncio.gather(*waits)
    return {
        "the waiting process, of a core": f"{own:.1%}",
        "all processes and servers: before, with them": f"{before:.1%}, {own + rest:.1%}",
        "another call, median ms: before, with them": f"{median(alone):.1f}, {median(beside):.1f}",
        "at worst": f"{max(alone):.0f}, {max(beside):.0f}",
        "one is woken, median ms": f"{median(single):.1f}" if single else "",
        "all have ended, s": f"{time.monotonic() - start:.2f}",
    }


async def late_by(task):
    ended = (await task.result()).unwrap()
    return time.monotonic() - ended


async def echo_through(client):
    (await client.call("echo")).unwrap()


async def results(rig, count):
    worker = rig.worker(AGENT, RIG_SLOTS=count)
    ids = await start_holding(rig, count)

    async def start_waits():
        return [asyncio.create_task(late_by(client.task(task_id))) for task_id in ids]

    async with rig.client() as client:
        return await measure_waiting(
            rig, client, lambda: echo_through(client), start_waits, os.getpid(), [worker.pid], count
        )


async def readers(rig, count):
    worker, (gateway, url) = rig.worker(AGENT, RIG_SLOTS=count), rig.gateway()
    ids, reading = await start_holding(rig, count), set()

    async def read(task_id):
        own = httpx.AsyncClient(verify=False, trust_env=False, timeout=None)
        async with own, own.stream("GET", f"{url}/v1/tasks/{task_id}/events") as response:
            async for line in response.aiter_lines():
                reading.add(task_id)
                if '"type":"reply"' in line:
                    return time.monotonic() - Reply.model_validate_json(line.removeprefix("data:")).unwrap()
        raise AssertionError("A stream has ended without a reply.")

    async def start_waits():
        waits = [asyncio.create_task(read(task_id)) for task_id in ids]
        await eventually(lambda: len(reading) == count, timeout=120)
        return waits

    async def call():
        response = await http.post("/v1/tasks", params={"wait": 20}, json={"capability": "echo"})
        assert response.status_code == 200, response.text

    async with rig.client() as client, httpx.AsyncClient(base_url=url, trust_env=False) as http:
        return await measure_waiting(rig, client, call, start_waits, gateway.pid, [worker.pid], count)


async def duplicates(rig, count):
    worker = rig.worker(AGENT)

    def submit(_):
        return client.submit("hold", {"gate": 0}, idempotency_key="one")

    async def start_waits():
        return [asyncio.create_task(late_by(task)) for task in await in_lanes(range(count + 1), submit)]

    async with rig.client() as client:
        return await measure_waiting(
            rig, client, lambda: echo_through(client), start_waits, worker.pid, [os.getpid()], 1
        )


async def capabilities(rig, count):
    starts = []
    for _ in range(2):
        for earlier in rig.reach.spawned:
            earlier.terminate()
            earlier.wait()
        start = time.monotonic()
        worker = rig.worker(AGENT, RIG_CAPABILITIES=count)
        starts.append(f"{time.monotonic() - start:.1f}")
    await asyncio.sleep(SETTLING)
    own, servers = await shares_of_a_core(MEASURED, [worker.pid], rig.servers)
    return {
        "seconds to start: the first time, again": ", ".join(starts),
        "idle worker, of a core": f"{own:.1%}",
        "broker and store": f"{servers:.1%}",
    }


def rows_of(broker, case, stores):
    for store in stores:
        for size in (SIZES[case] // 10, SIZES[case]):
            with a_rig(broker, store) as rig:
                yield {"store": store, case: f"{size:,}", **asyncio.run(globals()[case](rig, size))}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: all")
    parser.add_argument("--stores", type=lambda text: text.split(","), default=STORES)
    options = parser.parse_args()
    if unknown := (set(options.cases) - SIZES.keys()) | (set(options.stores) - set(STORES)):
        parser.error(f"there is no `{min(unknown)}`")
    with a_broker() as broker:
        for case in options.cases or SIZES:
            print_rows(rows_of(broker, case, options.stores))


if __name__ == "__main__":
    main()
