"""Where tasks went. The index knows their course; the store has their errors, and the last word on their status."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from reach_mq.admin import parked, recorded
from reach_mq.admin.parked import ParkedInfo
from reach_mq.fabric.connection import FabricConnection
from reach_mq.history import index, search, traces
from reach_mq.history.events import FLUSH_INTERVAL
from reach_mq.history.follower import Follower
from reach_mq.history.story import Moment, with_resumptions
from reach_mq.history.traces import DEFAULT_LIMIT, Step, Trace, TracedTask, duration, moment_of
from reach_mq.history.usage import added_up
from reach_mq.protocol.errors import ReachError, Unavailable
from reach_mq.protocol.messages import Status
from reach_mq.store.records import Query, Record

IN_FLIGHT = 2 * FLUSH_INTERVAL  # how long an event may take to reach the index
STORE_PATIENCE = 2


class History:
    """Reads the index as it stands. Whoever wants it current runs `follower`.

    While history is off, traces and searches come from the store.
    """

    def __init__(self, fabric: FabricConnection) -> None:
        self.fabric = fabric
        self.on = fabric.settings.history
        self.index = index.Index.of(fabric.settings)
        if not self.on:
            # A file of its own, for the backlog alone. Events from before history was turned off would mislead.
            self.index = index.Index(self.index.path.with_suffix(".off.db"))
        self.follower = Follower(fabric.transport, fabric.topology, self.index)

    async def trace(self, some_id: str, limit: int = DEFAULT_LIMIT, *, patient: bool = True) -> Trace:
        """By the id of a trace or of one of its tasks. Raises code `task_not_found`.

        If it is missing or has only just changed, a `patient` look gives its events the time to arrive.
        """
        found, settled = await (self._trace if self.on else self._recorded_trace)(some_id, limit)
        if patient and not settled and self.fabric.transport.connected:
            await asyncio.sleep(IN_FLIGHT)
            if not self.follower.following:
                await self.follower.catch_up()
            found, _ = await self._trace(some_id, limit)
        if not found:
            raise self._not_found(some_id)
        await self.explain(found.tasks)
        # What was read of a trace has only the usage of the tasks that it leaves out.
        found.usage = added_up([found.usage, *(task.usage for task in found.tasks)])
        return found

    async def task(self, task_id: str) -> tuple[TracedTask, list[Moment], Record | None]:
        """Raises code `task_not_found`."""
        story = (await self.index.read(index.stories, [task_id])).get(task_id)
        # While history is off, a store that is away must not pass for a task that is missing.
        read = self.records if self.on else (await self.fabric.store()).records
        record = (await read([task_id])).get(task_id)
        if story:
            task = _amend(TracedTask.of(story), record)
        elif record:
            task = _from_record(record)
        else:
            raise self._not_found(task_id)
        await self.explain([task])
        return task, with_resumptions(story.moments) if story else [], record

    async def find(self, wanted: search.Search) -> list[TracedTask]:
        return (await self.page(wanted))[0]

    async def page(self, wanted: search.Search) -> tuple[list[TracedTask], tuple[float, str] | None]:
        """The tasks and, if there may be more, the next page's `before`."""
        if not self.on:
            records = await recorded.search(await self.fabric.store(), wanted)
            last = (records[-1].created_at, records[-1].task_id) if len(records) == wanted.limit else None
            return [_from_record(record) for record in records], last
        stories = await self.index.read(search.find, wanted)
        found = [TracedTask.of(story) for story in stories]
        await self._amend_all(found)
        if wanted.text and not wanted.before and len(found) < wanted.limit and self.fabric.has_store:
            # A producer that was killed takes its last events with it, but it had recorded its tasks.
            query = Query(
                wanted.status, wanted.capability or None, wanted.text, limit=wanted.limit - len(found)
            )
            with suppress(Unavailable, TimeoutError):
                async with asyncio.timeout(STORE_PATIENCE):
                    records = await (await self.fabric.store()).find(query)
                    listed = {task.task_id for task in found}
                    found += [_from_record(record) for record in records if record.task_id not in listed]
        return found, (stories[-1].at, stories[-1].task_id) if len(stories) == wanted.limit else None

    async def steps(self, run: TracedTask) -> list[Step]:
        found = await self.index.read(traces.steps, run)
        records = await self.records([step.task_id for step in found if not step.status.ended])
        return [s._replace(status=records[s.task_id].status) if s.task_id in records else s for s in found]

    async def graphs(self, names: set[str]) -> dict[str, dict[str, Any]]:
        """Of those capabilities that are workflows. The store remembers them after their workers have gone."""
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(STORE_PATIENCE):
                described = await (await self.fabric.store()).entries("capabilities")
                return {name: graph for name in names if (graph := described.get(name, {}).get("graph"))}
        return {}

    async def prune(self) -> None:
        while await self.index.write(index.prune):
            await asyncio.sleep(0.01)  # other writers get their turn

    async def records(self, ids: Sequence[str]) -> dict[str, Record]:
        """Empty while the store is away: history is still worth showing."""
        if ids and self.fabric.has_store:
            with suppress(Unavailable, TimeoutError):
                async with asyncio.timeout(STORE_PATIENCE):
                    return await (await self.fabric.store()).records(ids)
        return {}

    async def explain(self, tasks: Sequence[TracedTask]) -> None:
        """Say what each task that has not ended is waiting for."""
        waiting = [task for task in tasks if not task.status.ended]
        if not waiting or not self.fabric.transport.connected:
            return
        await self.fabric.directory.warmed()
        records = await self.records([task.task_id for task in waiting])
        parents = {task.parent_id for task in waiting}
        reasons = await self._parked(records)
        for task in waiting:
            record, reason = records.get(task.task_id), reasons.get(task.task_id)
            task.waiting = self._why(task, record, reason, task.task_id in parents)

    async def _parked(self, records: dict[str, Record]) -> dict[str, ParkedInfo]:
        """If the store has just gone away, they say all but which tasks they are behind."""
        if records:
            with suppress(Unavailable, TimeoutError):
                async with asyncio.timeout(STORE_PATIENCE):
                    return await parked.explain_all(await self.fabric.store(), records.values())
        return {task_id: info for task_id, record in records.items() if (info := ParkedInfo.of(record))}

    async def _trace(self, some_id: str, limit: int) -> tuple[Trace | None, bool]:
        """The trace, and whether no more events are likely to be on their way."""
        found = await self.index.read(traces.load, some_id, limit)
        if not found and (record := (await self.records([some_id])).get(some_id)):
            found = await self.index.read(traces.load, record.trace_id, limit)
            found = found or Trace(trace_id=record.trace_id, total=0, tasks=[])
            found.tasks, found.total = traces.as_tree([*found.tasks, _from_record(record)]), found.total + 1
            return found, record.updated_at < time.time() - IN_FLIGHT
        if not found:
            return None, False
        records = await self._amend_all(found.tasks)
        times = [record.updated_at for record in records.values()]
        times += [(task.ended_at or task.created_at).timestamp() for task in found.tasks]
        return found, max(times) < time.time() - IN_FLIGHT

    async def _recorded_trace(self, some_id: str, limit: int) -> tuple[Trace | None, bool]:
        records = await recorded.trace(await self.fabric.store(), some_id)
        if not records:
            return None, True
        tasks = traces.as_tree(map(_from_record, records[:limit]))
        usage = added_up(record.usage or {} for record in records[limit:])
        return Trace(
            trace_id=records[0].trace_id, total=len(records), tasks=tasks, usage=usage, note=recorded.LIMITS
        ), True

    def _not_found(self, some_id: str) -> ReachError:
        where = f"the history, which goes back {index.KEEP // 86400} days"
        if not self.on:
            where = (
                "the store. History is off (REACH_HISTORY), so a trace's id is looked for only among the "
                f"{recorded.SCANNED:,} newest tasks"
            )
        return ReachError(
            "task_not_found",
            f"No trace or task `{some_id:.200}` in {where}. "
            "Check the id and REACH_NAMESPACE; `reach tasks --key KEY` finds a task by its key.",
        )

    async def _amend_all(self, tasks: Sequence[TracedTask]) -> dict[str, Record]:
        records = await self.records([task.task_id for task in tasks if task.status is not Status.SUCCEEDED])
        for task in tasks:
            _amend(task, records.get(task.task_id))
        return records

    def _why(
        self, task: TracedTask, record: Record | None, reason: ParkedInfo | None, has_children: bool
    ) -> str:
        directory, now = self.fabric.directory, time.time()
        if task.status is Status.RUNNING:
            if task.instance not in directory.heard:
                return (
                    f"Its instance {task.instance} has gone silent. Another takes over when the lease ends."
                )
            if record and record.on_budget:
                return f"Waiting for the budget `{record.on_budget}`, on {task.instance}."
            return (
                f"Running on {task.instance}{', with children that have not ended' if has_children else ''}."
            )
        if record and record.not_before and record.not_before > now:
            verb = "Runs again" if task.status is Status.RETRYING else "Delayed: it starts"
            return f"{verb} in {duration((record.not_before - now) * 1000)}."
        if reason:
            return str(reason)
        if not record and task.status is Status.WAITING:
            awaited = [each.name for each in task.timeline if each.kind == "suspended" and each.name]
            return f"Waiting for {awaited[-1]}." if awaited else "Waiting."
        name = directory.resolve(task.capability)
        instances = directory.instances(name)
        if task.status is Status.QUEUED and task.agent and instances:  # it is in that pool's lane
            instances = [i for i in instances if f"{i.agent}@{i.version}" == task.agent]
            if not instances:
                return f"It was sent to {task.agent}, which has no live instance."
        states = {instance.state for instance in instances}
        if not instances:
            return f"No live instance offers `{name}`. Start a worker for it."
        if "paused" in states:
            return f"`{name}` is paused. `reach resume {name}` lets it run."
        if states <= {"open", "trial"}:
            return f"The breaker of `{name}` is open on every instance, after repeated errors."
        if "serving" not in states and not (task.agent and "directed" in states):
            return f"No instance of `{name}` takes it: they are {', '.join(sorted(states))}."
        running, slots = sum(i.running for i in instances), sum(i.concurrency for i in instances)
        return f"Waiting for its turn, or for a rate limit: {running} of {slots} slots are taken."


def _amend(task: TracedTask, record: Record | None) -> TracedTask:
    if record is None:
        return task
    if reply := record.reply:
        task.status, task.error, task.replayed = reply.status, reply.error, reply.replayed
        if task.ended_at is None:
            task.ended_at, task.runtime_ms = moment_of(record.updated_at), reply.runtime_ms or None
            task.attempts = reply.attempts
            if task.started_at is None and task.queue_ms is not None:
                task.queue_ms = max(0, (task.ended_at - task.created_at).total_seconds() * 1000)
    elif not task.status.ended:
        task.status, task.error = record.status, record.last_error
        task.attempts = record.attempts
        if task.status is Status.WAITING:
            task.runtime_ms = None
    task.usage = record.usage or task.usage
    task.agent, task.instance = record.agent or task.agent, record.instance or task.instance
    return task


def _from_record(record: Record) -> TracedTask:
    names = ("task_id", "trace_id", "capability", "parent_id", "idempotency_key", "meta")
    fields = {name: getattr(record, name) for name in names}
    return _amend(TracedTask(**fields, status=Status.QUEUED, created_at=moment_of(record.created_at)), record)
