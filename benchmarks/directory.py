"""What the directory costs a client, in CPU time, as the fleet grows.

python -m benchmarks.directory [--instances 10 100 1000] [--seconds 15] [--clock-error 0.005]

Another process sends the heartbeats of simulated instances through a private RabbitMQ, timed as workers
time theirs. `--clock-error 0.25` spreads them evenly, which is the worst case.
They form 20 weighted pools, and each offers three of ten capabilities.
"""

import argparse
import asyncio
import multiprocessing
import random
import tempfile
import time

from reach_mq.client.routing import Routing
from reach_mq.fabric.connection import FabricConnection
from reach_mq.protocol.codec import encode
from reach_mq.protocol.control import HEARTBEAT_INTERVAL, Heartbeat, Offer
from reach_mq.protocol.messages import Request, utc_now
from reach_mq.settings import Settings
from reach_mq.topology import Topology
from reach_mq.transport import transport_for
from reach_mq.transport.base import Message, Transport
from reach_mq.worker.presence import BEAT_GRID
from tests.support import Broker, eventually

CHOICES = 20_000
TARGETS = {"by weight": ("text.c0", None), "directed": ("text.c0", "agent0"), "by pattern": ("text.*", None)}


def heartbeat(number: int) -> Heartbeat:
    offers = {
        f"text.c{(number + step) % 10}": Offer(
            digest="d" * 32,
            running=random.randrange(16),
            concurrency=16,
            completed=random.randrange(10**6),
            latency_ms=round(random.uniform(10, 900), 2),
            error_rate=round(random.uniform(0, 0.05), 3),
        )
        for step in range(3)
    }
    pool = f"agent{number % 10}@{number // 10 % 2}"
    return Heartbeat(
        instance=f"agent-host-{number}",
        agent=pool,
        capabilities=offers,
        weight=50,
        store="s" * 32,
        sent_at=utc_now(),
    )


def simulate(url: str, namespace: str, instances: int, clock_error: float) -> None:
    async def beat(transport: Transport, number: int) -> None:
        offset = random.uniform(-clock_error, clock_error)
        await asyncio.sleep(random.uniform(0, HEARTBEAT_INTERVAL))
        while True:
            body = encode(heartbeat(number))
            await transport.publish(Message(Topology(namespace).control, "heartbeat", body, persistent=False))
            await asyncio.sleep(HEARTBEAT_INTERVAL - (time.time() + offset) % BEAT_GRID)

    async def fleet() -> None:
        transport = transport_for([url], "simulated fleet")
        await transport.open()
        await asyncio.gather(*(beat(transport, number) for number in range(instances)))

    asyncio.run(fleet())


async def choosing_us(routing: Routing, capability: str, agent: str | None) -> float:
    requests = [Request(task_id=str(n), capability=capability, agent=agent) for n in range(CHOICES)]
    start = time.process_time()
    pools = [await routing.choose_pool(request, require_agent=False, fail_fast=True) for request in requests]
    spent = time.process_time() - start
    assert all(pools)
    return spent / CHOICES * 1e6


async def measure(url: str, instances: int, seconds: float, clock_error: float) -> list[str]:
    namespace = f"fleet{instances}"
    fleet = multiprocessing.get_context("spawn").Process(
        target=simulate, args=(url, namespace, instances, clock_error)
    )
    async with FabricConnection(Settings.load(url=url, namespace=namespace)) as fabric:
        fleet.start()
        try:
            await eventually(lambda: len(fabric.directory.heard) == instances, timeout=60)
            cpu, start = time.process_time(), time.monotonic()
            await asyncio.sleep(seconds)
            following = (time.process_time() - cpu) / (time.monotonic() - start)
            # On a busy machine the simulation falls behind, and fewer heartbeats would flatter the figure.
            lately = sum(
                time.monotonic() - h.clock < HEARTBEAT_INTERVAL for h in fabric.directory.heard.values()
            )
            choosing = [await choosing_us(Routing(fabric), *target) for target in TARGETS.values()]
        finally:
            fleet.kill()
            fleet.join()
    return [
        str(instances),
        f"{lately / HEARTBEAT_INTERVAL:.0f}",
        f"{following:.1%}",
        *(f"{us:.1f}" for us in choosing),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--instances", type=int, nargs="+", default=[10, 100, 1000])
    parser.add_argument("--seconds", type=float, default=15, help="how long to follow the heartbeats")
    parser.add_argument(
        "--clock-error", type=float, default=0.005, help="the most that a clock is off, in seconds"
    )
    options = parser.parse_args()
    columns = [
        "instances",
        "heartbeats/s",
        "following them, of a core",
        *(f"choosing {how}, µs" for how in TARGETS),
    ]
    print("|", " | ".join(columns), "|")
    print("|---" * len(columns) + "|")
    with tempfile.TemporaryDirectory() as folder, Broker(folder) as broker:
        for instances in options.instances:
            print(
                "|",
                " | ".join(asyncio.run(measure(broker.url, instances, options.seconds, options.clock_error))),
                "|",
                flush=True,
            )


if __name__ == "__main__":
    main()
