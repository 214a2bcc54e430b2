"""Tries what a task needs, so that a fault in the set-up is named before any task hangs on it."""

from __future__ import annotations

import asyncio
import os

from reach_mq.fabric.connection import FabricConnection
from reach_mq.protocol.errors import ReachError
from reach_mq.topology import Binding, Layout, Queue
from reach_mq.transport.base import Consumer

PATIENCE = 3.0  # seconds for the broker's part. Under an alarm it answers no publisher.


async def check(fabric: FabricConnection) -> None:
    """Raises `ConfigError` for what can never work, and `Unavailable` for what does not work now."""
    await (await fabric.store()).check()
    # Not cancelled when time is up: a channel that is abandoned halfway can close its connection.
    trial = fabric.background.spawn(_first_refusal(fabric))
    await asyncio.wait([trial], timeout=PATIENCE)
    # Without an answer the worker starts, because under a memory alarm its work is needed most.
    if trial.done() and (refusal := trial.result()):
        raise refusal


async def _first_refusal(fabric: FabricConnection) -> ReachError | None:
    """The worker is about to use its own queues anyway. The delay ladder's are needed only later, so one is tried."""
    try:
        await try_queue(fabric, fabric.topology.rung_queue(0))
        await try_exchanges(fabric)
    except ReachError as error:
        return error
    return None


async def try_exchanges(fabric: FabricConnection) -> None:
    """Try to publish to each exchange.

    The ladder's exchanges are left out. Rights go by names, and they have the same names as its queues.
    """
    topology = fabric.topology
    # The default exchange carries replies, dead letters and tasks for one pool.
    for exchange in ("", topology.tasks, topology.results, topology.control):
        await fabric.transport.try_publishing(exchange)


async def try_queue(fabric: FabricConnection, like: str) -> None:
    """Declare, bind and consume a queue whose name begins with `like`, since rights go by names."""
    # It is exclusive, so the broker removes it even if this process is killed.
    name = f"{like}.check-{os.urandom(4).hex()}"
    layout: Layout = [
        Queue(name, {"x-queue-type": "classic"}, exclusive=True),
        Binding(fabric.topology.control, name, name),
    ]
    subscription = await fabric.transport.subscribe(Consumer(lambda: layout, lambda _: None))
    await subscription.cancel()
    await fabric.transport.delete(name)
