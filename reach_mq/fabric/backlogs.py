"""How long the capabilities' queues are, as far as a relay has lately seen."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from contextlib import suppress

from reach_mq.directory.directory import Directory
from reach_mq.protocol.errors import Unavailable
from reach_mq.topology import Topology
from reach_mq.transport.base import Transport

SENT_BETWEEN_LOOKS = 256
SLOW_RATE = 50  # tasks a second
FRESH, STALE = 1.0, 30.0  # seconds


class Backlogs:
    def __init__(self, transport: Transport, topology: Topology, directory: Directory) -> None:
        self._transport, self._topology, self._directory = transport, topology, directory
        self._seen: dict[str, tuple[float, int]] = {}  # by capability: when, and how many messages were ready
        self._sent: Counter[str] = Counter()
        self._looking = asyncio.Lock()

    async def look(self, capability: str) -> int:
        """Those who ask together share one look. Hundreds would hold up the declarations that share its channel."""
        asked_at = time.monotonic()
        async with self._looking:
            if capability not in self._seen or self._seen[capability][0] <= asked_at:
                ready = await self._count(capability)
                self._seen[capability] = time.monotonic(), ready
        return self._seen[capability][1]

    async def _count(self, capability: str) -> int:
        providers, topology = self._directory.providers.get(capability), self._topology
        lanes = [topology.lane_queue(capability, pool) for pool in (providers.pools if providers else ())]
        depths = [await self._transport.depth(queue) for queue in (topology.shared_queue(capability), *lanes)]
        return sum(depth.ready for depth in depths if depth)

    def not_empty(self) -> list[str]:
        lately = time.monotonic() - FRESH
        return [capability for capability, (at, ready) in self._seen.items() if ready and at > lately]

    async def wait_after_sending(self, capability: str) -> float:
        """The seconds for which a message that has just been sent may well stay in its queue."""
        self._sent[capability] += 1
        if self._sent[capability] % SENT_BETWEEN_LOOKS == 0:
            with suppress(Unavailable):
                await self.look(capability)
        at, ready = self._seen.get(capability, (0, 0))
        return ready / SLOW_RATE if at > time.monotonic() - STALE else 0
