"""Why a task has not ended, and what would make it go on."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from reach_mq.admin import parked
from reach_mq.admin.parked import ParkedInfo
from reach_mq.directory.directory import Directory
from reach_mq.directory.views import Instance
from reach_mq.history.traces import TracedTask, duration
from reach_mq.protocol.messages import Status
from reach_mq.store import endings
from reach_mq.store.base import Store
from reach_mq.store.records import Record
from reach_mq.store.retention import holder_of


@dataclass
class Causes:
    """What is known of some tasks that have not ended. Without the store, it is only the directory."""

    directory: Directory
    records: dict[str, Record]
    parents: Collection[str | None]  # the ids of those with children that have not ended
    parked: dict[str, ParkedInfo] = field(default_factory=dict)
    holders: dict[str, Record] = field(default_factory=dict)  # the task that runs under each one's key
    paused: Collection[str] = ()

    async def ask(self, store: Store) -> None:
        self.parked = await parked.explain_all(store, self.records.values())
        self.paused = await store.entries("paused")
        keyed = [each for each in self.records.values() if each.idempotency_key and not each.owner]
        holders = await asyncio.gather(
            *(store.change(holder_of, (each.capability, each.key), each.task_id) for each in keyed)
        )
        self.holders = {
            each.task_id: holder
            for each, holder in zip(keyed, holders, strict=True)
            if holder and holder.owner
        }

    def of(self, task: TracedTask) -> str:
        record, now = self.records.get(task.task_id), time.time()
        if task.status is Status.RUNNING:
            return self._running(task, record)
        if record and record.not_before and record.not_before > now:
            verb = "Runs again" if task.status is Status.RETRYING else "Delayed: it starts"
            return f"{verb} in {duration((record.not_before - now) * 1000)}."
        if reason := self.parked.get(task.task_id) or (record and ParkedInfo.of(record)):
            return str(reason)
        if not record and task.status is Status.WAITING:
            awaited = [each.name for each in task.timeline if each.kind == "suspended" and each.name]
            return f"Waiting for {awaited[-1]}." if awaited else "Waiting."
        return self._queued(task)

    def _running(self, task: TracedTask, record: Record | None) -> str:
        if task.instance not in self.directory.heard:
            return self._lost(task, record)
        if record and record.on_budget:
            return f"Waiting for the budget `{record.on_budget}`, on {task.instance}."
        children = ", with children that have not ended" if task.task_id in self.parents else ""
        return f"Running on {task.instance}{children}."

    def _lost(self, task: TracedTask, record: Record | None) -> str:
        said = f"Its instance {task.instance} has gone silent."
        if not record:
            return said
        is_offered = task.capability in self.directory.providers
        start = "" if is_offered else f" No live instance offers `{task.capability}`, so start a worker."
        if not record.repeatable or endings.is_unsure(record):
            return (
                f"{said} It may have had an effect that must not be repeated, so it will not run again: the next "
                f"worker to see it ends it as `outcome_unknown`.{start} Find out whether it had its effect, "
                "and then settle it."
            )
        if record.crashes + 1 >= endings.MAX_CRASHES:
            return f"{said} That is its last allowed crash, so the next worker ends it as `crashed`.{start}"
        return f"{said}{start or ' Another takes over when the lease ends.'}"

    def _queued(self, task: TracedTask) -> str:
        name = self.directory.resolve(task.capability)
        instances = self.directory.instances(name)
        obstacles = []
        if name in self.paused or any(instance.state == "paused" for instance in instances):
            obstacles.append(f"`{name}` is paused. `reach resume {name}` lets it run.")
        if not instances:
            obstacles.append(f"No live instance offers `{name}`. Start a worker for it.")
        elif task.status is Status.QUEUED and task.agent:  # it is in that pool's lane
            instances = [i for i in instances if f"{i.agent}@{i.version}" == task.agent]
            if not instances:
                obstacles.append(f"It was sent to {task.agent}, which has no live instance.")
        if holder := self.holders.get(task.task_id):
            obstacles.append(
                f"The task {holder.task_id} runs under the same key. This one waits for it, and gets its result "
                "if it succeeds."
            )
        return " ".join(obstacles) or self._not_taken(task, name, instances)

    def _not_taken(self, task: TracedTask, name: str, instances: list[Instance]) -> str:
        states = {instance.state for instance in instances}
        if states <= {"open", "trial"}:
            return f"The breaker of `{name}` is open on every instance, after repeated errors."
        if "serving" not in states and not (task.agent and "directed" in states):
            return f"No instance of `{name}` takes it: they are {', '.join(sorted(states))}."
        running, slots = sum(i.running for i in instances), sum(i.concurrency for i in instances)
        if running >= slots:
            return f"Waiting for a slot: {running} of {slots} are taken. More workers or `concurrency` would help."
        if any(self.directory.heard[i.id].heartbeat.capabilities[name].has_rate for i in instances):
            return f"Waiting for its turn under the `rate` of `{name}`."
        if absent := sorted(self.directory.providers[name].awaited_in_vain()):
            return f"Tasks that are directed at `{absent[0]}` wait, since it has no live instance. This may be one."
        return f"Waiting for its turn: at the last heartbeat, {running} of {slots} slots were taken."
