"""Empties the lanes that nobody reads, and deletes those of pools that are gone."""

from __future__ import annotations

import time
from collections.abc import Sequence

from reach_mq.protocol.log import get_logger
from reach_mq.transport.base import Message
from reach_mq.worker.station import Site, Station

log = get_logger("reach_mq.worker")

ROUND = 1.0
# Longer than any client can go on choosing the lane of a pool that has fallen silent.
LINGER = 20.0


class Janitor:
    def __init__(self, site: Site, stations: Sequence[Station]) -> None:
        self._site, self._stations = site, stations
        self._transport, self._topology = site.link.transport, site.link.topology
        self._gone_since: dict[str, float] = {}

    async def sweep(self) -> None:
        directory = self._site.link.directory
        served = {station.name for station in self._stations if station.state == "serving"}
        if not directory.warm or not served:
            self._gone_since.clear()
            return
        lanes = await self._site.store.entries("lanes")
        self._gone_since = {lane: since for lane, since in self._gone_since.items() if lane in lanes}
        for lane in lanes:
            capability, _, pool_name = lane.partition("@")
            providers = directory.providers.get(capability)
            pool = providers.pools.get(pool_name) if providers else None
            if pool:
                self._gone_since.pop(lane, None)
            if capability not in served or (pool and pool.reads_lane):
                continue
            gone_for = 0 if pool else time.monotonic() - self._gone_since.setdefault(lane, time.monotonic())
            # One worker at a time, so that none deletes a lane while another holds a message of it.
            if (await self._site.store.take_turns(f"lane:{lane}", ROUND))[0]:
                await self._clear(capability, pool_name, delete=gone_for >= LINGER)

    async def _clear(self, capability: str, pool: str, *, delete: bool) -> None:
        queue = self._topology.lane_queue(capability, pool)
        depth = await self._transport.depth(queue)
        if depth and depth.ready:
            await self._move(queue, capability, depth.ready)
        elif delete and not (depth and depth.consumers):
            if depth:
                # From here on, what the ladder returns for this lane goes to the shared queue.
                await self._transport.unbind(self._topology.lane_binding(capability, pool))
                if any(await self._transport.depth(queue) or ()):
                    return
                await self._transport.delete(queue)
            await self._site.store.put("lanes", f"{capability}@{pool}", None)
            log.info("lane deleted", queue=queue)

    async def _move(self, queue: str, capability: str, count: int) -> None:
        """To the shared queue, whose readers run what they may and pass on what is directed elsewhere."""
        for _ in range(count):
            if not (delivery := await self._transport.pull(queue)):
                return
            try:
                m = delivery.message
                moved = Message(
                    self._topology.tasks, capability, m.body, m.priority, m.reply_to, m.correlation_id
                )
                if not await self._site.link.post.publish(moved):
                    return
                delivery.ack()
            finally:
                delivery.requeue()  # unless it was acked
