"""How much each capability is used, and who calls whom."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Literal

from reach_mq.admin.traces import History
from reach_mq.history import figures
from reach_mq.history.figures import Sample, Window
from reach_mq.protocol.names import ROUTE, matches

DOMINANT = 0.7
RARE = 0.01


@dataclass
class Use:
    name: str
    description: str
    instances: int
    sample: Sample
    share: float
    flag: Literal["dominant", "rare", "unused"] | None


@dataclass
class Edge:
    """An agent and a capability. A 0.1.0 worker does not name its agent, and may go by its capability's name."""

    caller: str
    capability: str
    allowed: bool = False
    observed: int = 0
    refused: Counter[str] = field(default_factory=Counter)  # by the guard's code
    through: set[str] = field(default_factory=set)  # the agent's capabilities that called

    @property
    def kind(self) -> str:
        return "refused" if self.refused else "observed" if self.observed else "allowed"


async def report(history: History, window: Window) -> list[Use]:
    """The busiest first. Built-in capabilities are listed, but are no part of the traffic."""
    fabric = history.fabric
    await fabric.directory.warmed_unless_cut_off()
    described = await (await fabric.store()).entries("capabilities")
    samples = await history.index.read(figures.usage, window, time.time())
    names = {*described, *fabric.directory.providers}
    own = {name for name in names if not name.startswith("reach.")}
    traffic = sum(samples[name].tasks for name in own if name in samples)
    found = []
    for name in sorted(names):
        providers, sample = fabric.directory.providers.get(name), samples.get(name, Sample())
        share = sample.tasks / traffic if traffic and name in own else 0
        use = Use(
            name,
            described.get(name, {}).get("description", ""),
            providers.instances if providers else 0,
            sample,
            share,
            None,
        )
        if traffic and name in own:
            # Among 200 capabilities an even share is below 1%, and is no news.
            rare = share < min(RARE, 0.1 / len(own))
            use.flag = "dominant" if share > DOMINANT else "unused" if not share else "rare" if rare else None
        found.append(use)
    return sorted(found, key=lambda use: -use.sample.tasks)


async def calls(history: History) -> list[Edge]:
    """What live agents' `calls` allow, beside what the last week has seen."""
    directory = history.fabric.directory
    await directory.warmed_unless_cut_off()
    edges: dict[tuple[str, str], Edge] = {}
    patterns: dict[str, set[str]] = defaultdict(set)
    offered_by: dict[str, set[str]] = defaultdict(set)

    def edge(caller: str, capability: str) -> Edge:
        return edges.setdefault((caller, capability), Edge(caller, capability))

    for heard in directory.heard.values():
        agent = heard.heartbeat.agent.partition("@")[0]
        patterns[agent].update(heard.heartbeat.calls)
        for name in heard.heartbeat.capabilities:
            offered_by[name].add(agent)
    for agent, allowed in patterns.items():
        for pattern in allowed:
            names = [
                name for name in directory.names() if matches(pattern, name) and not name.startswith("reach.")
            ]
            for name in names or [pattern]:
                edge(agent, directory.resolve(name)).allowed = True
    for call in await history.index.read(figures.calls):
        if call.capability.startswith("reach.") and call.capability != ROUTE:
            continue  # the worker sends a callback, not the agent
        agents = offered_by[call.caller]
        seen = edge(
            call.agent or (min(agents) if len(agents) == 1 else call.caller),
            directory.resolve(call.capability),
        )
        seen.through.add(call.caller)
        seen.allowed |= call.capability == ROUTE
        if call.refusal:
            seen.refused[call.refusal] += call.tasks
        else:
            seen.observed += call.tasks
    return [edges[key] for key in sorted(edges)]
