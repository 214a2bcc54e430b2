"""`reach tasks --capability X` on 500,000 records and on a tenth, and live calls meanwhile and during pruning.

python -m benchmarks.listing [--records N] [--stores SQLite,Redis,PostgreSQL]

The five tasks that it asks for are the oldest, so the search passes all others.
"""

import argparse
import asyncio
import json
import time
from statistics import median

from benchmarks.rig import STORES, a_broker, a_rig, call_times_ms, print_rows
from reach_mq.protocol.messages import Reply, Status, new_task_id, new_trace_id
from reach_mq.store.records import Query, Record

RARE, BATCH, RUNS = 5, 250, 5


def write(ledger, capability, ids, seconds):
    """A rule. It writes records as a worker leaves them, which expire in that many seconds."""
    for task_id in ids:
        about = {"task_id": task_id, "trace_id": new_trace_id(), "capability": capability}
        where = {"agent": "rig@1", "instance": "rig-machine-12345-abcdef"}
        reply = Reply(**about, **where, status=Status.SUCCEEDED, result="x" * 200, attempts=1)
        times = {"created_at": time.time(), "updated_at": time.time(), "expires_at": time.time() + seconds}
        ledger.save(Record(**about, **where, **times, status=reply.status, reply=reply))


async def fill(store, capability, count, seconds):
    for start in range(0, count, BATCH):
        ids = [new_task_id() for _ in range(min(BATCH, count - start))]
        await store.change(write, capability, ids, seconds)


def list_rare(rig):
    start = time.monotonic()
    done = rig.reach.run("tasks", "--capability", "rare", "--json")
    assert len(json.loads(done.stdout)) == RARE, done
    return time.monotonic() - start


async def measure(rig, count):
    async def calls_during(work):
        work = asyncio.ensure_future(work)
        times = await call_times_ms(call, lambda times: times and work.done())
        return f"{median(times):.1f}, {max(times):.0f}", await work

    async def call():
        (await client.call("echo")).unwrap()

    async def prune(store):
        start = time.monotonic()
        await store.prune()
        return time.monotonic() - start

    async with rig.client() as client:
        store = await client._backend.fabric.store()
        await fill(store, "rare", RARE, 3600)
        with_few = median(list_rare(rig) for _ in range(RUNS))
        await fill(store, "common", count, 3600)
        rig.worker("benchmarks.rig_agent")
        alone, _ = await calls_during(asyncio.sleep(3))
        beside_command, seconds = await calls_during(
            asyncio.to_thread(lambda: [list_rare(rig) for _ in range(RUNS)])
        )
        beside_own_search, _ = await calls_during(store.find(Query(capability="rare")))
        rig.reach.close()
        await fill(store, "old", count, 0.001)
        store.ttl = 0.001  # by which Redis prunes its lists
        rig.worker("benchmarks.rig_agent")
        beside_pruning, pruning = await calls_during(prune(store))
    return {
        "the command, s": f"{median(seconds):.2f}",
        "with only those five": f"{with_few:.2f}",
        "a call's ms, median and worst: alone": alone,
        "beside the command": beside_command,
        "beside a search by its own process": beside_own_search,
        "beside pruning as many": beside_pruning,
        "which takes, s": f"{pruning:.1f}",
    }


def rows(broker, options):
    for store in options.stores:
        for count in (options.records // 10, options.records):
            with a_rig(broker, store) as rig:
                yield {"store": store, "records": f"{count:,}", **asyncio.run(measure(rig, count))}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--records", type=int, default=500_000)
    parser.add_argument("--stores", type=lambda text: text.split(","), default=STORES)
    options = parser.parse_args()
    if unknown := set(options.stores) - set(STORES):
        parser.error(f"there is no `{min(unknown)}`")
    with a_broker() as broker:
        print_rows(rows(broker, options))


if __name__ == "__main__":
    main()
