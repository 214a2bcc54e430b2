"""Where tasks went. The index knows their course; the store has their errors, and the last word on their status."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from reach_mq.admin import recorded
from reach_mq.admin.causes import Causes
from reach_mq.admin.reconciling import Reconciler
from reach_mq.directory.roster import by_version
from reach_mq.fabric.connection import FabricConnection
from reach_mq.history import index, search, traces, versions
from reach_mq.history.events import FLUSH_INTERVAL
from reach_mq.history.figures import Window
from reach_mq.history.follower import Indexer
from reach_mq.history.story import Moment, with_resumptions
from reach_mq.history.traces import DEFAULT_LIMIT, Step, Trace, TracedTask, utc_datetime
from reach_mq.history.usage import added_up
from reach_mq.history.versions import VersionFigures
from reach_mq.protocol.errors import ReachError, Unavailable
from reach_mq.protocol.messages import ErrorInfo, Status
from reach_mq.store.base import Section
from reach_mq.store.records import Query, Record
from reach_mq.store.settling import is_unknown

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
        self.follower = Indexer(fabric.transport, fabric.topology, self.index)
        self._reconciler = Reconciler(self.index, self.records)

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
        read = self.records if self.on else self._stored
        record = (await read([task_id])).get(task_id)
        if story:
            task = _amend(TracedTask.of(story), record)
        elif record:
            task = _from_record(record)
        else:
            raise self._not_found(task_id)
        await self.explain([task])
        return task, with_resumptions(story.moments) if story else [], record

    async def latest_troubles(self, limit: int) -> list[TracedTask]:
        await self._reconcile(search.Search())
        statuses = Status.FAILED, Status.TIMEOUT, Status.REJECTED
        pages = [await self._page(search.Search(status=status, limit=limit)) for status in statuses]
        found = [task for tasks, _ in pages for task in tasks]
        return sorted(found, key=lambda task: task.created_at, reverse=True)[:limit]

    async def page(self, wanted: search.Search) -> tuple[list[TracedTask], tuple[float, str] | None]:
        """The tasks and, if there may be more, the next page's `before`."""
        if wanted.status:
            await self._reconcile(wanted)
        found, last = await self._page(wanted)
        # One whose event is on its way is still filed under its earlier status.
        return [task for task in found if wanted.status in (None, task.status)], last

    async def _reconcile(self, wanted: search.Search) -> None:
        if self.on and self.follower.current:
            await self._reconciler.look(wanted)

    async def _page(self, wanted: search.Search) -> tuple[list[TracedTask], tuple[float, str] | None]:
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
            async with _unless_the_store_is_away():
                records = await (await self.fabric.store()).find(query)
                listed = {task.task_id for task in found}
                found += [_from_record(record) for record in records if record.task_id not in listed]
        return found, (stories[-1].at, stories[-1].task_id) if len(stories) == wanted.limit else None

    async def versions(self, window: Window) -> list[VersionFigures]:
        found = await self.index.read(versions.read, window, time.time())
        return sorted(found, key=lambda each: (each.capability, by_version(each.pool)))

    async def steps(self, run: TracedTask) -> list[Step]:
        found = await self.index.read(traces.steps, run)
        records = await self.records([step.task_id for step in found if not step.status.ended])
        return [s._replace(status=records[s.task_id].status) if s.task_id in records else s for s in found]

    async def graphs(self, names: set[str]) -> dict[str, dict[str, Any]]:
        """Of those capabilities that are workflows. The store remembers them after their workers have gone."""
        described = await self.entries("capabilities") or {}
        return {name: graph for name in names if (graph := described.get(name, {}).get("graph"))}

    async def entries(self, section: Section) -> dict[str, Any] | None:
        """None while the store is away."""
        async with _unless_the_store_is_away():
            return await (await self.fabric.store()).entries(section)
        return None

    async def prune(self) -> None:
        while await self.index.write(index.prune):
            await asyncio.sleep(0.01)  # other writers get their turn

    async def records(self, ids: Sequence[str]) -> dict[str, Record]:
        """Empty while the store is away: history is still worth showing."""
        if ids and self.fabric.has_store:
            async with _unless_the_store_is_away():
                return await self._stored(ids)
        return {}

    async def _stored(self, ids: Sequence[str]) -> dict[str, Record]:
        """As a caller would find them: one that nobody runs has ended at its deadline."""
        store, now = await self.fabric.store(), self.fabric.now()
        found = await store.records(ids)
        overdue = [each for each in found.values() if each.is_overdue(now)]
        reviewed = await asyncio.gather(*(store.review(each.task_id) for each in overdue))
        return found | {each.task_id: each for each in reviewed if each}

    async def explain(self, tasks: Sequence[TracedTask]) -> None:
        """Say what each task that has not ended is waiting for."""
        waiting = [task for task in tasks if not task.status.ended]
        if not waiting or not self.fabric.transport.connected:
            return
        await self.fabric.directory.warmed()
        records = await self.records([task.task_id for task in waiting])
        causes = Causes(self.fabric.directory, records, {task.parent_id for task in waiting})
        if records:
            async with _unless_the_store_is_away():
                await causes.ask(await self.fabric.store())
        for task in waiting:
            task.waiting = causes.of(task)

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


def _amend(task: TracedTask, record: Record | None) -> TracedTask:
    if record is None:
        return task
    if reply := record.reply:
        task.status, task.error, task.replayed = reply.status, _error_of(record), reply.replayed
        if task.ended_at is None:
            task.ended_at, task.runtime_ms = utc_datetime(record.updated_at), reply.runtime_ms or None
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


def _error_of(record: Record) -> ErrorInfo | None:
    """The reply of an unknown outcome stays as it was, and would go on asking for what has been done."""
    assert record.reply
    if not is_unknown(record) or not (record.late or record.refusal or record.settled):
        return record.reply.error
    verdict = "It did have its effect." if record.late else record.refusal.message if record.refusal else ""
    went_on = f" It went on as {record.continued_as}." if record.continued_as else ""
    return ErrorInfo(code="outcome_unknown", message=f"It is no longer in doubt. {verdict}{went_on}".rstrip())


def _from_record(record: Record) -> TracedTask:
    names = ("task_id", "trace_id", "capability", "parent_id", "idempotency_key", "meta")
    fields = {name: getattr(record, name) for name in names}
    return _amend(
        TracedTask(**fields, status=Status.QUEUED, created_at=utc_datetime(record.created_at)), record
    )


@asynccontextmanager
async def _unless_the_store_is_away() -> AsyncIterator[None]:
    with suppress(Unavailable, TimeoutError):
        async with asyncio.timeout(STORE_PATIENCE):
            yield
