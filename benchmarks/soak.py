"""Mixed work at a steady rate for an hour, and the memory of client, worker and gateway meanwhile.

python -m benchmarks.soak [--minutes 60] [--store SQLite]

Records expire after 30 s. The growth is the slope of a line through the samples of the second half.
"""

import argparse
import asyncio
import itertools
import os
import time
from statistics import linear_regression, median

import httpx
import psutil

from benchmarks.rig import MIB, STORES, a_broker, a_rig, print_rows
from reach_mq import Status

ROUNDS_A_SECOND, SAMPLE_EVERY = 15, 5
TEXT = {"text": "x" * 200}


async def one_round(client, http, number):
    """Nine tasks, each by another way."""
    (await client.call("echo", TEXT)).unwrap()
    for _ in range(2):
        (await client.call("echo", TEXT, idempotency_key=f"key-{number}")).unwrap()
    assert len([chunk async for chunk in client.stream("words")]) == 3
    (await client.call("second_try")).unwrap()
    task = await client.submit("approval")
    await task.signal("go")
    (await task.result()).unwrap()
    task = await client.submit("slow", reply=False)
    (await client.task(task.id).result()).unwrap()
    assert (
        await http.post("/v1/tasks?wait=20", json={"capability": "echo", "params": TEXT})
    ).status_code == 200
    accepted = await http.post("/v1/tasks", json={"capability": "words", "updates": True})
    events = await http.get(f"/v1/tasks/{accepted.json()['task_id']}/events")
    assert f'"status":"{Status.SUCCEEDED}"' in events.text


async def soak(rig, seconds):
    worker, (gateway, url) = rig.worker("benchmarks.rig_agent"), rig.gateway()
    pids = {"client": os.getpid(), "worker": worker.pid, "gateway": gateway.pid}
    samples, start = {name: [] for name in pids}, time.monotonic()
    async with (
        rig.client() as client,
        httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as http,
        asyncio.TaskGroup() as rounds,
    ):
        for number in range(seconds * ROUNDS_A_SECOND):
            await asyncio.sleep(start + number / ROUNDS_A_SECOND - time.monotonic())
            rounds.create_task(one_round(client, http, number))
            if number % (ROUNDS_A_SECOND * SAMPLE_EVERY) == 0:
                for name, pid in pids.items():
                    samples[name].append(psutil.Process(pid).memory_info().rss / MIB)
    return samples


def row_of(name, sizes):
    sixth, second_half = max(len(sizes) // 6, 1), sizes[len(sizes) // 2 :]
    minutes = [number * SAMPLE_EVERY / 60 for number in range(len(second_half))]
    sixths = (median(sizes[at : at + sixth]) for at in range(0, 6 * sixth, sixth))
    return {
        "": name,
        "MiB, the median of each sixth of the time": ", ".join(f"{size:.1f}" for size in sixths),
        "MiB a minute": f"{linear_regression(minutes, second_half).slope:+.3f}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=int, default=60)
    parser.add_argument("--store", choices=STORES, default="SQLite")
    options = parser.parse_args()
    if options.minutes < 1:
        parser.error("--minutes must be at least 1")
    os.environ["REACH_RESULT_TTL"] = "30"
    with a_broker() as broker, a_rig(broker, options.store) as rig:
        samples = asyncio.run(soak(rig, 60 * options.minutes))
    print_rows(itertools.starmap(row_of, samples.items()))


if __name__ == "__main__":
    main()
