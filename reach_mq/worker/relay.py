"""Moves a capability's tasks from the end of the delay ladder to their queue.

The broker does so by itself a moment later. But if that queue is full, the broker tries again only after
three minutes, whereas a worker hears the refusal and lets the task come round again.
"""

from __future__ import annotations

import asyncio
from functools import partial

from reach_mq.background import retry_while_unavailable
from reach_mq.fabric.connection import FabricConnection
from reach_mq.protocol.errors import ConfigError
from reach_mq.topology import SHARED_QUEUE
from reach_mq.transport.base import Consumer, Delivery, Subscription

# What does not fit in these is left to the broker. Tasks that were delayed together fall due together.
PREFETCH = 5000
HELD_BYTES = 64 * 2**20
MOVES_AT_ONCE = 64


class Relay:
    def __init__(self, fabric: FabricConnection) -> None:
        self._transport, self._topology, self._publisher = fabric.transport, fabric.topology, fabric.publisher
        self._directory, self._background = fabric.directory, fabric.background
        self._capabilities: set[str] = set()
        self._subscriptions: dict[str, Subscription] = {}
        self._moves: dict[asyncio.Task[None], Delivery] = {}
        self._held_bytes = 0
        self._moving = asyncio.Semaphore(MOVES_AT_ONCE)
        self._adjusting = asyncio.Lock()

    async def serve(self, capability: str) -> None:
        self._capabilities.add(capability)
        await self.adjust()

    async def close(self) -> None:
        self._capabilities.clear()
        await self.adjust()

    async def adjust(self) -> None:
        """Take due tasks only while we can move them. Under an alarm the broker still can, and we cannot."""
        async with self._adjusting:
            blocked = await self._transport.blocked()
            wanted = set() if blocked or self._held_bytes > HELD_BYTES else set(self._capabilities)
            for capability in self._subscriptions.keys() - wanted:
                await self._subscriptions.pop(capability).cancel()
            for capability in wanted - self._subscriptions.keys():
                await self._subscribe(capability)
            if blocked:
                # Those that we have sent already will arrive a second time, and the store knows them by their id.
                for move, delivery in self._moves.items():
                    delivery.reject()
                    move.cancel()

    async def _subscribe(self, capability: str) -> None:
        consumer = Consumer(
            lambda: self._topology.base() + self._topology.due(capability),
            partial(self._accept, capability),
            PREFETCH,
        )
        try:
            self._subscriptions[capability] = await self._transport.subscribe(consumer)
        except ConfigError:
            self._capabilities.discard(capability)  # otherwise every later adjustment would fail too
            raise

    def _accept(self, capability: str, delivery: Delivery) -> None:
        move = self._background.spawn(self._move(capability, delivery))
        self._moves[move] = delivery
        move.add_done_callback(self._ended)
        before, self._held_bytes = self._held_bytes, self._held_bytes + len(delivery.message.body)
        if before <= HELD_BYTES < self._held_bytes:
            self._background.spawn(self.adjust())

    def _ended(self, move: asyncio.Task[None]) -> None:
        delivery = self._moves.pop(move)
        self._held_bytes -= len(delivery.message.body)
        delivery.requeue()  # unless it is settled

    async def _move(self, capability: str, delivery: Delivery) -> None:
        due = delivery.message
        message = self._publisher.copy_of(due, capability)
        async with self._moving:
            if delivery.held:
                pool = self._topology.pool_in(due.headers or {})
                pools = [pool if pool and self._lane_is_in_use(capability, pool) else SHARED_QUEUE]
                forward = partial(self._publisher.forward, message, pools=pools)
                await retry_while_unavailable(forward, as_long_as=lambda: delivery.held)
                delivery.ack()

    def _lane_is_in_use(self, capability: str, pool: str) -> bool:
        directory = self._directory
        pools = providers.pools if (providers := directory.providers.get(capability)) else {}
        if pool not in pools:
            return not directory.warm
        # A task stays in an unread lane while nobody reads the shared queue either. Its pool may be one that
        # takes only directed tasks, and would never find it there.
        return pools[pool].reads_lane or not any(each.states["serving"] for each in pools.values())
