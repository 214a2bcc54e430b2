"""What a worker tells the fabric of its instances: their names, their queues and their heartbeats."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Sequence

from reach_mq.background import wait
from reach_mq.directory.directory import Directory
from reach_mq.execution.spending import Budgets
from reach_mq.protocol.control import FEATURES, HEARTBEAT_INTERVAL, Heartbeat, Offer
from reach_mq.protocol.errors import ConfigError, Unavailable
from reach_mq.protocol.log import get_logger
from reach_mq.protocol.messages import utc_now
from reach_mq.store.base import Store
from reach_mq.transport.base import Transport
from reach_mq.worker import janitor
from reach_mq.worker.availability import OperatorSettings
from reach_mq.worker.intake import Intake
from reach_mq.worker.lease import Lease

log = get_logger("reach_mq.worker")

# Waking a client costs more than reading a heartbeat. So all workers send theirs on these marks of the clock.
BEAT_GRID = 0.5
REGISTERED_AGAIN = 50  # capabilities in one round


class Presence:
    def __init__(
        self,
        intakes: Sequence[Intake],
        directory: Directory,
        transport: Transport,
        store: Store,
        lease: Lease,
        operator: OperatorSettings,
        budgets: Budgets,
    ) -> None:
        self._budgets = budgets
        self._intakes, self._directory, self._transport = intakes, directory, transport
        self._in_turn = deque(intakes)
        self._store, self._lease, self._operator = store, lease, operator
        self._by_instance: dict[str, list[Intake]] = {}
        for intake in intakes:
            self._by_instance.setdefault(intake.capability.instance, []).append(intake)
        #: Set it to have the next heartbeat sent at once.
        self.news = asyncio.Event()

    async def register(self) -> None:
        """Put the names in the store and the queues on the broker."""
        await self._register(self._intakes)

    async def register_again(self) -> None:
        """An operator can remove both. Many capabilities take turns at this, but all their lanes are marked."""
        self._in_turn.rotate(REGISTERED_AGAIN)
        in_turn = list(self._in_turn)
        await janitor.mark(self._store, [intake.capability.lane for intake in in_turn[REGISTERED_AGAIN:]])
        await self._register(in_turn[:REGISTERED_AGAIN])

    async def _register(self, intakes: Sequence[Intake]) -> None:
        store, capabilities = self._store, [intake.capability for intake in intakes]
        names = [(name, each.name) for each in capabilities for name in (each.name, *each.handler.aliases)]
        # All names are checked before any is taken, so that a worker that is refused leaves none behind.
        holders = await store.entries("names")
        for name, capability in names:
            _check_holder(name, capability, holders.setdefault(name, capability))
        for name, capability in names:
            _check_holder(name, capability, await store.put_new("names", name, capability))
        for each in capabilities:
            await store.put("capabilities", each.name, each.description.model_dump(mode="json"))
        await self._operator.read(store)
        async with janitor.protected_from_deletion(store, [each.lane for each in capabilities]):
            layouts = [each.availability.shared_layout() for each in intakes]
            layouts += [each.availability.lane_layout() for each in intakes]
            await asyncio.gather(*map(self._transport.declare, layouts))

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
            except Exception:  # as when the broker refuses it until a permission is restored
                log.exception("a heartbeat failed")

    async def beat(self, to: str = "heartbeat", *, leaving: bool = False) -> None:
        for instance, intakes in self._by_instance.items():
            first = intakes[0]
            heartbeat = Heartbeat(
                instance=instance,
                agent=first.capability.pool,
                capabilities={intake.capability.name: _offer(intake, self._budgets) for intake in intakes},
                healthy=self._lease.held and not any(intake.health.stuck for intake in intakes),
                leaving=leaving,
                standby=first.capability.agent.standby,
                weight=first.availability.weight,
                calls=first.capability.agent.calls,
                store=self._store.id,
                features=sorted(FEATURES),
                sent_at=utc_now(),
            )
            await self._directory.announce(heartbeat, to)

    async def describe(self, instance: str, to: str) -> None:
        for intake in self._by_instance.get(instance, ()):
            await self._directory.announce(intake.capability.description, to)


def _offer(intake: Intake, budgets: Budgets) -> Offer:
    health, policy = intake.health, intake.capability.policy
    return Offer(
        digest=intake.capability.description.digest,
        aliases=intake.availability.aliases,
        state=intake.availability.state,
        running=len(intake.slots_taken),
        concurrency=policy.concurrency,
        completed=health.completed,
        latency_ms=None if health.latency_ms is None else round(health.latency_ms, 2),
        error_rate=health.error_rate(),
        keep_params=policy.keep_params or None,
        group_by=policy.group_by,
        per_group=policy.per_group if policy.group_by else None,
        on_budget=budgets.waiting(intake.capability.name) or None,
        has_rate=bool(policy.rate) or None,
        stranded=health.stranded() or None,
    )


def _check_holder(name: str, capability: str, holder: str) -> None:
    """A name that bound two queues would run every task twice."""
    if holder != capability:
        was = "a capability" if holder == name else f"an alias of `{holder}`"
        raise ConfigError(
            f"`{name}` is already {was}. Choose another name, or free it: `reach alias {name} --clear`."
        )
