"""The live instances, kept so that choosing a target costs the same for ten or a thousand."""

from __future__ import annotations

import hashlib
import random
import re
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import accumulate
from typing import NamedTuple

from reach_mq.background import Clock
from reach_mq.directory.views import Instance
from reach_mq.protocol.control import SILENCE, Heartbeat, Offer, State
from reach_mq.protocol.names import in_pool

DEFAULT_WEIGHT = 100.0
# A failing pool keeps a trickle of work, so that its recovery is noticed.
MIN_SHARE = 0.02
READS_ITS_LANE: tuple[State, ...] = ("serving", "trial", "directed", "standby")


def by_version(pool: str) -> list[tuple[int, str]]:
    """A sort key that puts `a@1.9` before `a@1.10`."""
    return [(int(number or -1), text) for number, text in re.findall(r"(\d+)|(\D+)", pool)]


class Heard(NamedTuple):
    heartbeat: Heartbeat
    clock: float  # monotonic
    at: float  # seconds since 1970


@dataclass
class Pool:
    offers: dict[str, Offer] = field(default_factory=dict)
    states: Counter[State] = field(default_factory=Counter)
    errors: float = 0  # the sum of its serving instances' error rates
    weight: float | None = None

    @property
    def share(self) -> float:
        """Its weight for undirected tasks, scaled down by its recent failures."""
        weight = DEFAULT_WEIGHT if self.weight is None else self.weight
        if not (serving := self.states["serving"]):
            return weight if self.states["trial"] else 0  # without a task, its breaker could never close
        return weight * max(MIN_SHARE, round(1 - self.errors / serving, 2))

    @property
    def reads_lane(self) -> bool:
        return any(self.states[state] for state in READS_ITS_LANE)

    def count(self, offer: Offer, step: int) -> None:
        self.states[offer.state] += step
        if offer.state == "serving":
            self.errors += step * offer.error_rate


class Providers:
    """The pools that offer one capability."""

    def __init__(self) -> None:
        self.pools: dict[str, Pool] = {}
        self.instances = 0
        self.open = 0
        self._tables: dict[str | None, tuple[list[str], list[float]]] = {}

    @property
    def all_breakers_open(self) -> bool:
        return self.open == self.instances

    @property
    def keep_params(self) -> bool:
        """By each pool's latest word. A producer keeps params only if whichever pool runs the task would."""
        return all(next(reversed(pool.offers.values())).keep_params for pool in self.pools.values())

    @property
    def grouped(self) -> bool:
        return any(next(reversed(pool.offers.values())).group_by for pool in self.pools.values())

    def update(self, heartbeat: Heartbeat, offer: Offer | None) -> None:
        pool = self.pools.get(heartbeat.agent) or self.pools.setdefault(heartbeat.agent, Pool())
        earlier = pool.offers.pop(heartbeat.instance, None)
        if offer:
            pool.offers[heartbeat.instance] = offer
        if earlier and offer and earlier.state == offer.state and pool.weight == heartbeat.weight:
            if offer.state == "serving" and earlier.error_rate != offer.error_rate:
                pool.errors += offer.error_rate - earlier.error_rate
                self._tables.clear()
            return  # nearly every heartbeat
        for counted, step in ((earlier, -1), (offer, 1)):
            if counted:
                pool.count(counted, step)
                self.instances += step
                self.open += step * (counted.state == "open")
        if offer:
            pool.weight = heartbeat.weight
        elif not pool.offers:
            del self.pools[heartbeat.agent]
        self._tables.clear()

    def awaited_in_vain(self) -> set[str]:
        """The agents without a live instance to which workers have just seen tasks directed."""
        offers = (offer for pool in self.pools.values() for offer in pool.offers.values())
        return {agent for offer in offers for agent in offer.stranded or () if not self.choose(agent)}

    def choose(self, agent: str | None = None) -> str | None:
        """The pool whose lane takes the next task. None means the shared queue, or that `agent` is not here."""
        if (table := self._tables.get(agent)) is None:
            shares = self._shares(agent)
            table = list(shares), list(accumulate(shares.values()))
            if shares or agent is None:  # callers' typos must not fill the cache
                self._tables[agent] = table
        return random.choices(table[0], cum_weights=table[1])[0] if table[0] else None

    def _shares(self, agent: str | None) -> dict[str, float]:
        pools = {name: pool for name, pool in self.pools.items() if agent is None or in_pool(agent, name)}
        shares = {name: pool.share for name, pool in pools.items() if pool.share}
        if agent is None:
            return shares if any(pool.weight is not None for pool in pools.values()) else {}
        return shares or dict.fromkeys([name for name, pool in pools.items() if pool.reads_lane] or pools, 1)


class Roster:
    def __init__(self, clock: Clock = time.monotonic) -> None:
        self._clock = clock
        self.heard: OrderedDict[str, Heard] = OrderedDict()  # the longest silent first
        self.providers: dict[str, Providers] = {}
        self._aliases: dict[str, tuple[str, set[str]]] = {}  # the capability, and the instances that say so

    def hear(self, heartbeat: Heartbeat) -> None:
        offers = {} if heartbeat.leaving else heartbeat.capabilities
        if earlier := self.heard.pop(heartbeat.instance, None):
            self._withdraw(
                earlier.heartbeat, keep=offers if earlier.heartbeat.agent == heartbeat.agent else {}
            )
        for name, offer in offers.items():
            (self.providers.get(name) or self.providers.setdefault(name, Providers())).update(
                heartbeat, offer
            )
            for alias in offer.aliases:
                if self._aliases.get(alias, ("",))[0] != name:
                    self._aliases[alias] = name, set()
                self._aliases[alias][1].add(heartbeat.instance)
        if not heartbeat.leaving:
            self.heard[heartbeat.instance] = Heard(heartbeat, self._clock(), time.time())

    def forget_silent(self) -> None:
        horizon = self._clock() - SILENCE
        while self.heard and next(iter(self.heard.values())).clock < horizon:
            self._withdraw(self.heard.popitem(last=False)[1].heartbeat, keep={})

    def _withdraw(self, heartbeat: Heartbeat, keep: dict[str, Offer]) -> None:
        for name, offer in heartbeat.capabilities.items():
            for alias in offer.aliases:
                if entry := self._aliases.get(alias):
                    entry[1].discard(heartbeat.instance)
                    if not entry[1]:
                        del self._aliases[alias]
            if name not in keep:
                self.providers[name].update(heartbeat, None)
                if not self.providers[name].pools:
                    del self.providers[name]

    def resolve(self, name: str) -> str:
        """The capability for which `name` is a live alias, or else `name`."""
        return self._aliases[name][0] if name in self._aliases else name

    def names(self) -> list[str]:
        return [*self.providers, *self._aliases]

    def aliases(self, capability: str) -> list[str]:
        return sorted(alias for alias, (name, _) in self._aliases.items() if name == capability)

    def below(
        self, pattern: str, key: str, agent: str | None = None, among: Callable[[str], bool] | None = None
    ) -> str | None:
        """A live capability below the pattern. A key keeps its choice while others come and go."""
        prefix = pattern.removesuffix("*")
        names = [name for name in self.providers if name.startswith(prefix) and not name.startswith("reach.")]
        if among:
            names = list(filter(among, names))
        if agent:
            names = [name for name in names if self.providers[name].choose(agent)] or names
        return max(names, key=lambda name: hashlib.blake2s(f"{name} {key}".encode()).digest(), default=None)

    def instances(self, capability: str) -> list[Instance]:
        providers = self.providers.get(capability)
        ids = [instance for pool in providers.pools.values() for instance in pool.offers] if providers else []
        return [_view(self.heard[instance], capability) for instance in sorted(ids)]


def _view(heard: Heard, capability: str) -> Instance:
    heartbeat, offer = heard.heartbeat, heard.heartbeat.capabilities[capability]
    agent, _, version = heartbeat.agent.partition("@")
    return Instance(
        id=heartbeat.instance,
        agent=agent,
        version=version,
        healthy=heartbeat.healthy and offer.state not in ("open", "trial", "stalled", "stopping"),
        weight=heartbeat.weight,
        last_heartbeat=datetime.fromtimestamp(heard.at, UTC),
        **offer.model_dump(exclude={"digest", "aliases"}),
    )
