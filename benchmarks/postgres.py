"""PostgreSQL beside Redis as the store, and the time from a caller's commit to the start of its task.

    python -m benchmarks.postgres [--tasks 5000] [--rounds 5]

It starts its own servers, and a `reach worker` for each store. The tables are those of docs/performance.md.
Run nothing else meanwhile.
"""

import argparse
import asyncio
import random
import tempfile
import time
from contextlib import AsyncExitStack, ExitStack, closing
from pathlib import Path
from statistics import median, quantiles

import psycopg

from benchmarks.postgres_agent import IN_FLIGHT
from reach_mq import Client
from tests.support import Broker, Postgres, Reach, Redis

TEXT = "x" * 200
SINGLE_CALLS, TRANSACTIONS = 200, 200
# How long a transaction stays open after its submit, in seconds. A caller looks less often at an older one.
HOLDS = (0, 0.2)


async def round_trips_a_second(client, count):
    numbers = iter(range(count))

    async def call_in_turn():
        for _ in numbers:
            if (await client.call("echo", {"text": TEXT}, timeout=60)).unwrap() != TEXT:
                raise SystemExit("The echo gave other text.")

    start = time.monotonic()
    await asyncio.gather(*(call_in_turn() for _ in range(IN_FLIGHT)))
    return count / (time.monotonic() - start)


async def one_call_ms(client):
    times = []
    for _ in range(SINGLE_CALLS):
        start = time.monotonic()
        (await client.call("echo", {"text": TEXT}, timeout=60)).unwrap()
        times.append(1e3 * (time.monotonic() - start))
    return median(times)


async def commit_to_start_ms(client, url, hold):
    """From just before the commit is sent to the handler's first line."""
    times = []
    async with await psycopg.AsyncConnection.connect(url) as connection:
        for _ in range(TRANSACTIONS):
            task = await client.submit("started", transaction=connection)
            await asyncio.sleep(hold * random.uniform(0.5, 1.5))
            start = time.monotonic()
            await connection.commit()
            times.append(1e3 * ((await task.result(60)).unwrap() - start))
    return times


async def measure(places, options):
    async with AsyncExitStack() as stack:
        clients = {name: await stack.enter_async_context(Client(**where)) for name, where in places.items()}
        rates, calls = {name: [] for name in clients}, {name: [] for name in clients}
        for client in clients.values():
            await round_trips_a_second(client, 4 * IN_FLIGHT)
        for _ in range(
            options.rounds
        ):  # They take turns, so that a slow spell of the machine hits them alike.
            for name, client in clients.items():
                rates[name].append(await round_trips_a_second(client, options.tasks))
                calls[name].append(await one_call_ms(client))
        print(
            "| | Round trips a second | PostgreSQL's, to these | One call at a time, median ms |\n|---|---|---|---|"
        )
        for name in clients:
            rate, ours = median(rates[name]), median(rates["PostgreSQL"])
            print(f"| {name} | {rate:,.0f} | {ours / rate:.2f}× | {median(calls[name]):.1f} |")
        print("\n| From commit to start, ms | Median | 95th percentile |\n|---|---|---|")
        for hold in HOLDS:
            times = await commit_to_start_ms(clients["PostgreSQL"], places["PostgreSQL"]["store"], hold)
            when = f"about {1e3 * hold:.0f} ms after" if hold else "right after"
            print(
                f"| The commit comes {when} the submit | {median(times):.1f} | {quantiles(times, n=20)[-1]:.1f} |"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", type=int, default=5000, help="round trips in each round (5,000)")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.tasks < 1 or options.rounds < 1:
        parser.error("--tasks and --rounds must be at least 1")
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        broker = stack.enter_context(Broker(scratch / "rabbitmq").without_management())
        servers = {
            "PostgreSQL": Postgres(scratch / "postgres", {"fsync": "on"}),
            "Redis, `appendfsync always`": Redis(scratch / "always", ["--appendfsync", "always"]),
            "Redis, `appendfsync everysec`": Redis(scratch / "everysec"),
        }
        places = {}
        for number, (name, server) in enumerate(servers.items()):
            store, namespace = stack.enter_context(server).url, f"store{number}"
            (scratch / namespace).mkdir()
            env = {"REACH_URL": broker.url, "REACH_STORE_URL": store, "REACH_NAMESPACE": namespace}
            reach = stack.enter_context(closing(Reach(scratch / namespace, env)))
            reach.spawn("worker", "benchmarks.postgres_agent", "--log-format", "json").wait_for(
                "worker ready"
            )
            places[name] = {"url": broker.url, "store": store, "namespace": namespace}
        asyncio.run(measure(places, options))


if __name__ == "__main__":
    main()
