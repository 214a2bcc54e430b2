"""What a worker tells the fabric of its instances, and the operator's settings that it follows."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence

from reach_mq.background import wait
from reach_mq.protocol.control import FEATURES, HEARTBEAT_INTERVAL, Heartbeat
from reach_mq.protocol.errors import ConfigError, Unavailable
from reach_mq.protocol.messages import utc_now
from reach_mq.worker import janitor
from reach_mq.worker.station import Site, Station

# Beats fall on these marks of the clock. Waking a client costs more than a heartbeat, so they should come together.
BEAT_GRID = 0.5


class Presence:
    def __init__(self, site: Site, stations: Sequence[Station]) -> None:
        self._site, self._stations, self._directory = site, stations, site.link.directory
        self._instances: dict[str, list[Station]] = {}
        for station in stations:
            self._instances.setdefault(station.instance, []).append(station)
        self.news = asyncio.Event()

    async def register(self) -> None:
        """Put the names in the store and the queues on the broker. Repeated, since an operator can remove both."""
        store = self._site.store
        names = [(name, s.name) for s in self._stations for name in (s.name, *s.handler.aliases)]
        holders = await store.entries("names")
        for name, capability in names:  # all before any is taken, so that a refused worker leaves none behind
            _check_holder(name, capability, holders.setdefault(name, capability))
        for name, capability in names:
            _check_holder(name, capability, await store.put_new("names", name, capability))
        for station in self._stations:
            await store.put("capabilities", station.name, station.description.model_dump(mode="json"))
        await self.read_settings()
        async with janitor.kept_away(store, [station.lane for station in self._stations]):
            for station in self._stations:
                await self._site.link.transport.declare(station.shared_layout() + station.lane_layout())

    async def read_settings(self) -> None:
        site, store = self._site, self._site.store
        site.weights, site.paused = await store.entries("weights"), await store.entries("paused")
        site.names = await store.entries("names")

    async def keep(self) -> None:
        """Beat every few seconds, and at once when there is news."""
        while True:
            await wait(self.news, HEARTBEAT_INTERVAL - time.time() % BEAT_GRID)
            self.news.clear()
            try:
                await self.beat()
            except Unavailable:
                self.news.set()
                await asyncio.sleep(0.5)

    async def beat(self, to: str = "heartbeat", *, leaving: bool = False) -> None:
        for instance, stations in self._instances.items():
            first = stations[0]
            heartbeat = Heartbeat(
                instance=instance,
                agent=first.pool,
                capabilities={station.name: station.offer() for station in stations},
                healthy=self._site.lease.held and not any(station.stuck for station in stations),
                leaving=leaving,
                standby=first.agent.standby,
                weight=first.weight,
                calls=first.agent.calls,
                store=self._site.store.id,
                features=sorted(FEATURES),
                sent_at=utc_now(),
            )
            await self._directory.announce(heartbeat, to)

    async def describe(self, instance: str, to: str) -> None:
        for station in self._instances.get(instance, ()):
            await self._directory.announce(station.description, to)


def _check_holder(name: str, capability: str, holder: str) -> None:
    """A name that bound two queues would run every task twice."""
    if holder != capability:
        was = "a capability" if holder == name else f"an alias of `{holder}`"
        raise ConfigError(
            f"`{name}` is already {was}. Choose another name, or free it: `reach alias {name} --clear`."
        )
