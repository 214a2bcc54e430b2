"""Which tasks a capability takes right now, and from which queues."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from reach_mq.directory.directory import Directory
from reach_mq.execution.attempt import Shutdown
from reach_mq.execution.capability import ServedCapability
from reach_mq.execution.health import Health
from reach_mq.execution.running import RunningTasks
from reach_mq.protocol.control import State
from reach_mq.store.base import Store
from reach_mq.topology import Layout, Topology
from reach_mq.worker.lease import Lease
from reach_mq.worker.recycling import Recycling


@dataclass
class OperatorSettings:
    """What `reach weight`, `pause` and `alias` have set, as last read from the store."""

    weights: dict[str, float] = field(default_factory=dict)  # by pool
    paused: dict[str, Any] = field(default_factory=dict)  # by capability
    names: dict[str, str] = field(default_factory=dict)  # the capability that each name stands for
    aliases: dict[str, list[str]] = field(default_factory=dict)  # the same, by capability

    async def read(self, store: Store) -> None:
        self.weights, self.paused = await store.entries("weights"), await store.entries("paused")
        self.names, self.aliases = await store.entries("names"), {}
        for name, capability in self.names.items():
            if name != capability:
                self.aliases.setdefault(capability, []).append(name)


@dataclass(kw_only=True)
class Availability:
    capability: ServedCapability
    health: Health
    operator: OperatorSettings
    lease: Lease
    shutdown: Shutdown
    running: RunningTasks
    directory: Directory
    topology: Topology
    recycling: Recycling | None

    def why_halted(self) -> State | None:
        """Why it takes no task at all, if that is so."""
        if self.shutdown.begun:
            if not self._needed_for_a_child():
                return "stopping"
        elif self.recycling and self.recycling.has_taken_all:
            return "stopping"
        if not self.lease.held or self.health.stuck >= self.capability.policy.concurrency:
            return "stalled"
        if self.capability.name in self.operator.paused:
            return "paused"
        if self.health.breaker_open and not self.health.wants_trial:
            return "open"
        return None

    def why_directed_only(self) -> State | None:
        """Why it takes only directed tasks, if that is so."""
        if self.weight == 0:
            return "directed"
        return "standby" if self.capability.agent.standby and self._others_may_serve() else None

    @property
    def state(self) -> State:
        if self.shutdown.begun:
            return "stopping"
        return (
            self.why_halted()
            or self.why_directed_only()
            or ("trial" if self.health.breaker_open else "serving")
        )

    @property
    def weight(self) -> float | None:
        return self.operator.weights.get(self.capability.pool, self.capability.agent.weight)

    @property
    def aliases(self) -> list[str]:
        stored = self.operator.aliases.get(self.capability.name, ())
        return sorted({*self.capability.handler.aliases, *stored})

    def queues(self) -> dict[str, Callable[[], Layout]]:
        """The queues that it reads unless it is halted, each with its layout."""
        name, pool = self.capability.name, self.capability.pool
        queues: dict[str, Callable[[], Layout]] = {self.topology.lane_queue(name, pool): self.lane_layout}
        if not self.why_directed_only():
            queues[self.topology.shared_queue(name)] = self.shared_layout
        return queues

    def shared_layout(self) -> Layout:
        name = self.capability.name
        bindings = [self.topology.name_binding(alias, name) for alias in self.aliases]
        return [*self.topology.base(), *self.topology.capability(name), *bindings]

    def lane_layout(self) -> Layout:
        return [*self.topology.base(), *self.topology.lane(self.capability.name, self.capability.pool)]

    def _needed_for_a_child(self) -> bool:
        """A handler here may wait for a child that no other worker would run during the grace period."""
        if self.shutdown.out_of_time or not self.running.awaits_unstarted_child(self.capability.name):
            return False
        return not self._others_may_serve()

    def _others_may_serve(self) -> bool:
        if not self.directory.warm:
            return True  # they may not have been heard yet
        providers = self.directory.providers.get(self.capability.name)
        for pool in providers.pools.values() if providers else ():
            for instance, offer in pool.offers.items():
                heartbeat = self.directory.heard[instance].heartbeat
                if offer.state == "serving" and heartbeat.healthy and not heartbeat.standby:
                    return True
        return False
