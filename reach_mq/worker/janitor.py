"""Empties the lanes that nobody reads, and deletes those of pools that are gone."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence

from reach_mq.protocol.log import get_logger
from reach_mq.transport.base import Delivery, Message
from reach_mq.worker.station import Site, Station

log = get_logger("reach_mq.worker")

ROUND = 1.0
# Longer than any client can go on choosing the lane of a pool that has fallen silent.
LINGER = 20.0
BATCH = 100


class Janitor:
    def __init__(self, site: Site, stations: Sequence[Station]) -> None:
        self._site, self._stations = site, stations
        self._transport, self._topology = site.link.transport, site.link.topology
        self._unused_since: dict[str, float] = {}  # the lanes that are empty and have no pool

    async def sweep(self) -> None:
        if not self._site.link.directory.warm:
            self._unused_since.clear()
            return
        lanes = await self._site.store.entries("lanes")
        self._unused_since = {lane: since for lane, since in self._unused_since.items() if lane in lanes}
        for lane in lanes:
            if not await self._tend(lane):
                self._unused_since.pop(lane, None)

    async def _tend(self, lane: str) -> bool:
        """Whether the lane is unused."""
        capability, _, pool_name = lane.partition("@")
        providers = self._site.link.directory.providers.get(capability)
        pool = providers.pools.get(pool_name) if providers else None
        served = any(s.name == capability and s.state == "serving" for s in self._stations)
        if pool and (pool.reads_lane or not served):
            return False
        queue = self._topology.lane_queue(capability, pool_name)
        depth = await self._transport.depth(queue)
        if depth and depth.ready and served and await self._our_turn(lane):
            await self._drain(queue, capability)
        if pool or (depth and any(depth)):
            return False
        # The count starts again with every message seen, since another worker may still hold that one.
        unused_for = time.monotonic() - self._unused_since.setdefault(lane, time.monotonic())
        if unused_for >= LINGER and await self._our_turn(lane):
            await self._delete(capability, pool_name)
        return True

    async def _our_turn(self, lane: str) -> bool:
        return bool((await self._site.store.take_turns(f"lane:{lane}", ROUND))[0])

    async def _delete(self, capability: str, pool: str) -> None:
        queue = self._topology.lane_queue(capability, pool)
        if await self._transport.depth(queue):
            # From here on, what the ladder returns for this lane goes to the shared queue.
            await self._transport.unbind(self._topology.lane_binding(capability, pool))
            if any(await self._transport.depth(queue) or ()):
                return
            await self._transport.delete(queue)
        await self._site.store.put("lanes", f"{capability}@{pool}", None)
        log.info("lane deleted", queue=queue)

    async def _drain(self, queue: str, capability: str) -> None:
        """For a round at most: other lanes wait, and the pool may come back."""
        stop_at = time.monotonic() + ROUND
        while await self._move_batch(queue, capability) == BATCH and time.monotonic() < stop_at:
            pass

    async def _move_batch(self, queue: str, capability: str) -> int:
        held: list[Delivery] = []
        try:
            while len(held) < BATCH and (delivery := await self._transport.pull(queue)):
                held.append(delivery)
            return sum(await asyncio.gather(*(self._move(delivery, capability) for delivery in held)))
        finally:
            for delivery in held:
                delivery.requeue()  # unless it was acked

    async def _move(self, delivery: Delivery, capability: str) -> bool:
        """To the shared queue, whose readers run what they may and pass on what is directed elsewhere."""
        m = delivery.message
        moved = Message(self._topology.tasks, capability, m.body, m.priority, m.reply_to, m.correlation_id)
        if routed := await self._site.link.post.publish(moved):
            delivery.ack()
        return routed
