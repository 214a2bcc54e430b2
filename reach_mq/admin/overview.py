"""Queues, agents, capabilities and tasks, as operators see them."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import Field

from reach_mq.admin import journals, parked
from reach_mq.admin.journals import JournalInfo
from reach_mq.admin.parked import LATEST_TIME, ParkedCounts, ParkedInfo
from reach_mq.client.signals import open_waits
from reach_mq.client.tracking import BrokerTracker
from reach_mq.directory.views import Capability, Instance
from reach_mq.fabric.connection import FabricConnection
from reach_mq.history.versions import VersionFigures
from reach_mq.protocol.errors import ReachError, did_you_mean
from reach_mq.protocol.messages import ErrorInfo, Model, Status, Usage, Wait
from reach_mq.protocol.names import CALLBACK, callback_id, replay_id
from reach_mq.store.base import Section
from reach_mq.store.records import Query, Record
from reach_mq.topology import RUNGS


class QueueInfo(Model):
    name: str
    kind: Literal["shared", "lane", "dead", "delay"]
    capability: str | None
    ready: int
    consumers: int
    parked: int | None = Field(None, description="With a shared queue: its capability's tasks in the store.")
    parked_for: ParkedCounts | None = Field(None, description="The same, by the reason.")
    on_budget: dict[str, int] | None = Field(
        None, description="With a shared queue: its capability's running tasks that wait, by the budget."
    )


class AgentInfo(Instance):
    """One instance, over all its capabilities. `state` is that of the first that does not serve."""

    capabilities: list[str]
    calls: list[str]
    outcomes: list[VersionFigures] | None = Field(
        None, description="Of its whole pool, by capability, from history. Null while that is off."
    )


class CapabilityInfo(Capability):
    paused: bool = False
    queued: int = 0
    completed: int = 0  # attempts, by the instances that live now


class _RecordInfo(Model):
    task_id: str
    trace_id: str
    capability: str
    status: Status
    idempotency_key: str | None
    parent_id: str | None
    created_at: datetime
    updated_at: datetime
    deadline: datetime | None
    not_before: datetime | None
    attempts: int
    crashes: int
    agent: str | None
    instance: str | None
    last_error: ErrorInfo | None
    space: str | None = Field(None, description="The token that has sent it, or an ancestor.")
    meta: dict[str, str] | None = None
    params: dict[str, Any] | None = None  # with `keep_params`, and not in lists
    result: Any = None
    error: ErrorInfo | None = None
    runtime_ms: float | None = None
    replayed: bool = False
    callback: Status | None = None
    continued_as: str | None = Field(None, description="The replay that goes on from its journal.")
    scheduled_at: datetime | None = Field(None, description="The tick of the schedule that has made it.")
    group: str | None = None
    on_budget: str | None = Field(None, description="The budget for which its handler waits.")
    usage: Usage = Field({}, description="What its own attempts have spent so far, by budget and unit.")
    parked: ParkedInfo | None = None
    waits: list[Wait] | None = Field(
        None, description="With its descendants'. Null in lists, and may be for none."
    )


class TaskInfo(JournalInfo, _RecordInfo):
    """A task's status and, once it has ended, the fields of its reply."""

    @classmethod
    def of(cls, record: Record) -> TaskInfo:
        fields = {name: getattr(record, name) for name in cls.model_fields if hasattr(record, name)}
        for name in ("created_at", "updated_at", "deadline", "not_before", "scheduled_at"):
            fields[name] = fields[name] and datetime.fromtimestamp(min(fields[name], LATEST_TIME), UTC)
        fields["parked"] = ParkedInfo.of(record)
        fields["group"] = record.place.group if record.place else None
        fields["on_budget"] = record.on_budget if record.status is Status.RUNNING else None
        fields |= {name: value for name, value in record.reply or () if name in cls.model_fields}
        # A handler that was cancelled settles its spends after the reply.
        return cls(**fields | {"usage": record.usage or {}})


async def capability_names(fabric: FabricConnection) -> list[str]:
    """Every capability that has had a worker, or without a store those that have one now."""
    if not fabric.has_store:
        await fabric.directory.warmed()
        return sorted(fabric.directory.providers)
    return sorted(set((await (await fabric.store()).entries("names")).values()))


async def _entries(fabric: FabricConnection, section: Section) -> dict[str, Any]:
    return await (await fabric.store()).entries(section) if fabric.has_store else {}


def _lane_queues(fabric: FabricConnection, lanes: dict[str, Any], capability: str) -> list[str]:
    pools = sorted(lane.partition("@")[2] for lane in lanes if lane.startswith(f"{capability}@"))
    return [fabric.topology.lane_queue(capability, pool) for pool in pools]


async def queues(fabric: FabricConnection) -> list[QueueInfo]:
    if fabric.has_store:
        await fabric.staged.drain()  # with no worker up, nobody else would count what callers have committed
    topology = fabric.topology
    lanes, delaying = await _entries(fabric, "lanes"), await _entries(fabric, "delaying")
    wanted: list[tuple[str, Any, str | None]] = []
    for name in await capability_names(fabric):
        wanted.append((topology.shared_queue(name), "shared", name))
        wanted += [(lane, "lane", name) for lane in _lane_queues(fabric, lanes, name)]
        wanted.append((topology.dead_queue(name), "dead", name))
        if name in delaying:
            wanted.append((topology.due_queue(name), "delay", None))
    wanted.append((topology.dead_fallback, "dead", None))
    wanted += [(topology.rung_queue(rung), "delay", None) for rung in range(RUNGS)]
    found = [
        QueueInfo(name=name, kind=kind, capability=capability, ready=depth.ready, consumers=depth.consumers)
        for name, kind, capability in wanted
        if (depth := await fabric.transport.depth(name))
    ]
    for queue in found:
        if queue.kind == "shared" and queue.capability:
            queue.on_budget = on_budget(fabric, queue.capability)
            if fabric.has_store:
                queue.parked_for = await parked.counts(await fabric.store(), queue.capability)
                queue.parked = queue.parked_for.total
    return found


def on_budget(fabric: FabricConnection, capability: str) -> dict[str, int]:
    """How many of its running tasks wait for each budget, by the heartbeats that have been heard."""
    providers = fabric.directory.providers.get(capability)
    waiting: Counter[str] = Counter()
    for pool in providers.pools.values() if providers else ():
        for offer in pool.offers.values():
            waiting.update(offer.on_budget or {})
    return dict(waiting)


async def agents(fabric: FabricConnection, figures: list[VersionFigures] | None = None) -> list[AgentInfo]:
    directory = fabric.directory
    await directory.warmed_unless_cut_off()
    views: dict[str, list[Instance]] = {}
    for name in directory.providers:
        for instance in directory.instances(name):
            views.setdefault(instance.id, []).append(instance)
    found = []
    for instance_id, parts in sorted(views.items()):
        heartbeat, completed = directory.heard[instance_id].heartbeat, sum(part.completed for part in parts)
        totals = {
            "healthy": all(part.healthy for part in parts),
            "state": next((part.state for part in parts if part.state != "serving"), "serving"),
            "running": sum(part.running for part in parts),
            "concurrency": sum(part.concurrency for part in parts),
            "completed": completed,
            "latency_ms": sum((p.latency_ms or 0) * p.completed for p in parts) / completed
            if completed
            else None,
            "error_rate": max(part.error_rate for part in parts),
        }
        names = sorted(heartbeat.capabilities)
        found.append(AgentInfo(**dict(parts[0]) | totals, capabilities=names, calls=heartbeat.calls))
        if figures is not None:
            found[-1].outcomes = [each for each in figures if each.pool == heartbeat.agent]
    return found


async def capabilities(fabric: FabricConnection, prefix: str = "") -> list[CapabilityInfo]:
    """The live ones, and those that the store remembers."""
    live = {capability.name: capability for capability in await fabric.directory.capabilities(prefix)}
    stored, names, paused, lanes = [
        await _entries(fabric, section) for section in ("capabilities", "names", "paused", "lanes")
    ]
    found = []
    for name in sorted({*live, *(name for name in stored if name.startswith(prefix.removesuffix("*")))}):
        info = CapabilityInfo(**dict(live.get(name) or stored[name]), paused=name in paused)
        info.aliases = sorted(
            {*info.aliases, *(alias for alias, target in names.items() if target == name != alias)}
        )
        info.completed = sum(instance.completed for instance in info.instances)
        for queue in (fabric.topology.shared_queue(name), *_lane_queues(fabric, lanes, name)):
            info.queued += depth.ready if (depth := await fabric.transport.depth(queue)) else 0
        found.append(info)
    return found


async def capability(fabric: FabricConnection, name: str) -> Capability:
    """While the broker is away, it is as last known. Raises code `capability_not_found`."""
    directory, stored = fabric.directory, await _entries(fabric, "capabilities")
    live = await directory.capabilities(name) if fabric.transport.connected else []
    found = next((each for each in live if each.name == name), None)
    if not found and name not in stored:
        hint = did_you_mean(name, await capability_names(fabric))
        raise ReachError("capability_not_found", f"No worker has offered `{name:.120}`.{hint}")
    found = found or Capability(**stored[name], instances=directory.instances(name))
    names = await _entries(fabric, "names")
    found.aliases = sorted({*found.aliases, *(alias for alias in names if names[alias] == name != alias)})
    return found


async def tasks(fabric: FabricConnection, query: Query) -> list[TaskInfo]:
    await fabric.staged.drain()
    store = await fabric.store()
    found = await store.find(query)
    # A task that was sent to an alias is recorded under that, until a worker takes it.
    meant = query.capability and (await store.entries("names")).get(query.capability)
    if meant and meant != query.capability:
        found += await store.find(replace(query, capability=meant))
        latest = {record.task_id: record for record in found}  # one may have been taken between the reads
        found = sorted(latest.values(), key=lambda record: -record.created_at)
    return [TaskInfo.of(record) for record in found[: query.limit]]


async def task(fabric: FabricConnection, task_id: str) -> TaskInfo:
    """Raises code `task_not_found`."""
    record = await BrokerTracker(fabric, task_id).record()
    store = await fabric.store()
    info = TaskInfo.of(record).model_copy(update=dict(await journals.read(store, record)))
    info.waits = await open_waits(store, record) if record.journal else None
    info.parked = await parked.explain(store, record)
    if record.callback_url and record.capability != CALLBACK:
        latest, info.callback = callback_id(task_id), Status.QUEUED
        while callback := (await store.records([latest])).get(latest):
            latest, info.callback = replay_id(latest), callback.status
    return info
