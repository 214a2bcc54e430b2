"""A trace as a tree of timed tasks."""

from __future__ import annotations

import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from pydantic import Field
from pydantic_core import from_json

from reach_mq.history.index import select, stories
from reach_mq.history.story import ENDINGS, Moment, Story, with_resumptions
from reach_mq.history.usage import added_up
from reach_mq.protocol.messages import ErrorInfo, Model, Status, Usage

DEFAULT_LIMIT = 1000
_DURABLE_KINDS = ("step_finished", "wait_opened", "signalled", "suspended", "resumed")


class Milestone(Model):
    """Something that has happened within a durable task."""

    kind: str = Field(description=f"One of {', '.join(_DURABLE_KINDS)}.")
    at: datetime
    name: str | None = Field(None, description="Of the step, wait or signal, or what the task awaits.")
    status: Status | None = Field(None, description="Of a step, as are `code` and `runtime_ms`.")
    code: str | None = None
    runtime_ms: float | None = None

    @classmethod
    def of(cls, moment: Moment) -> Milestone:
        facts = {name: getattr(moment, name) for name in ("kind", "name", "status", "code")}
        return cls(**facts, at=utc_datetime(moment.at), runtime_ms=moment.amount)

    @property
    def began(self) -> datetime:
        """A step is reported at its end."""
        return self.at - timedelta(milliseconds=self.runtime_ms or 0) if self.status else self.at

    @property
    def label(self) -> str:
        words = {"step_finished": "step", "wait_opened": "wait", "signalled": "signal"}
        if self.kind == "suspended" and self.name:
            return f"suspended for {self.name}"
        return f"{words.get(self.kind, self.kind)} {self.name or ''}".rstrip()


class TracedTask(Model):
    """One task of a trace."""

    task_id: str
    trace_id: str
    capability: str
    status: Status
    parent_id: str | None = None
    depth: int = Field(0, description="How many of its ancestors are listed.")
    step: str | None = None
    idempotency_key: str | None = Field(None, description="Not one that was derived for a child.")
    replay_of: str | None = None
    meta: dict[str, str] | None = None
    created_at: datetime
    started_at: datetime | None = None
    ended_at: datetime | None = None
    queue_ms: float | None = Field(
        None, description="Until the first attempt, or so far. Unknown for a foreign producer."
    )
    runtime_ms: float | None = Field(None, description="Of the last attempt, or so far.")
    attempts: int = 0
    agent: str | None = None
    instance: str | None = None
    replayed: bool = False
    error: ErrorInfo | None = Field(None, description="Why it ended, or why its last attempt did.")
    waiting: str | None = Field(None, description="What a task that has not ended is waiting for.")
    usage: Usage = Field({}, description="What its own attempts have spent, by budget and unit.")
    timeline: list[Milestone] = Field([], description="Of a long one, only its beginning and its end.")

    @classmethod
    def of(cls, story: Story) -> TracedTask:
        task = cls(
            **{name: getattr(story, name) for name in _SHARED},
            idempotency_key=story.key,
            usage=story.usage or {},
            created_at=utc_datetime(story.at),
        )
        starts = [moment for moment in story.moments if moment.kind == "started"]
        ending = next((moment for moment in story.moments if moment.kind in ENDINGS), None)
        for moment in (each for each in story.moments if each.kind != "passed_on"):
            task.attempts = max(task.attempts, moment.attempt or 0)
            task.agent, task.instance = moment.agent or task.agent, moment.instance or task.instance
            if moment.code and moment.kind != "step_finished":
                task.error = ErrorInfo(code=moment.code)
        task.timeline = [Milestone.of(m) for m in with_resumptions(story.moments) if m.kind in _DURABLE_KINDS]
        if starts:
            task.started_at = utc_datetime(starts[0].at)
        if ending:
            task.ended_at, task.replayed = utc_datetime(ending.at), bool(ending.replayed)
            task.runtime_ms = None if ending.replayed else ending.amount
            task.error = ErrorInfo(code=ending.code) if ending.code else None
        elif story.status is Status.RUNNING and starts:
            task.runtime_ms = _since(starts[-1], None)
        if created := next((moment for moment in story.moments if moment.kind == "created"), None):
            task.queue_ms = _since(created, starts[0] if starts else ending)
        return task


_SHARED = ("task_id", "trace_id", "capability", "status", "parent_id", "step", "replay_of", "meta")


class Trace(Model):
    """All tasks of one business action."""

    trace_id: str
    total: int = Field(
        description="How many tasks it has. If not all are listed, successes are left out first."
    )
    tasks: list[TracedTask] = Field(description="Each task is followed by its children, oldest first.")
    usage: Usage = Field({}, description="What all its tasks have spent, also those that are not listed.")
    note: str | None = Field(None, description="Says what may be missing, while history is off.")


class Step(NamedTuple):
    task_id: str
    name: str | None
    capability: str
    status: Status


def utc_datetime(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def duration(ms: float | None) -> str:
    if ms is None:
        return "–"
    for size, unit in ((86_400_000, "d"), (3_600_000, "h"), (60_000, "min"), (1000, "s")):
        if ms >= size:
            return f"{ms / size:.1f} {unit}"
    return f"{ms:.0f} ms" if ms >= 10 or ms == 0 else f"{ms:.2g} ms"


def load(db: sqlite3.Connection, some_id: str, limit: int) -> Trace | None:
    """The trace with this id, or the one of the task with this id. Its `usage` lacks the listed tasks'."""
    found = stories(db, [some_id])
    trace_id = found[some_id].trace_id if found else some_id
    clauses = "WHERE trace_id = ? AND trace_id > '' ORDER BY status = 'succeeded', at LIMIT ?"
    found |= {story.task_id: story for story in select(db, clauses, trace_id, limit)}
    newest = found
    while newest:  # whatever is listed brings its ancestors
        parents = stories(
            db, {s.parent_id for s in newest.values() if s.parent_id and s.parent_id not in found}
        )
        newest = {task_id: story for task_id, story in parents.items() if story.trace_id == trace_id}
        found = found | newest
    if not found:
        return None
    (total,) = db.execute(
        "SELECT count(*) FROM tasks WHERE trace_id = ? AND trace_id > ''", (trace_id,)
    ).fetchone()
    spenders = db.execute(
        "SELECT task_id, usage FROM tasks WHERE trace_id = ? AND trace_id > '' AND usage IS NOT NULL",
        (trace_id,),
    )
    left_out = added_up(from_json(usage) for task_id, usage in spenders if task_id not in found)
    tasks = as_tree(map(TracedTask.of, found.values()))
    return Trace(trace_id=trace_id, total=max(total, 1), tasks=tasks, usage=left_out)


def as_tree(tasks: Iterable[TracedTask]) -> list[TracedTask]:
    left = {task.task_id: task for task in sorted(tasks, key=lambda task: task.created_at)}
    children: dict[str | None, list[TracedTask]] = defaultdict(list)
    for task in left.values():
        children[task.parent_id if task.parent_id in left else None].append(task)
    ordered = []
    for root in [*children[None], *left.values()]:  # the second lot only if producers have made a cycle
        stack = [(root, 0)]
        while stack:
            task, depth = stack.pop()
            if left.pop(task.task_id, None):
                task.depth = depth
                ordered.append(task)
                stack += [(child, depth + 1) for child in reversed(children[task.task_id])]
    return ordered


def steps(db: sqlite3.Connection, parent: TracedTask) -> list[Step]:
    """A task's children. Of those that repeat a step, only the latest."""
    rows = db.execute(
        "SELECT task_id, step, capability, status, max(at) FROM tasks WHERE trace_id = ? AND parent_id = ? "
        "GROUP BY coalesce(step, key, task_id) ORDER BY 5",
        (parent.trace_id, parent.task_id),
    )
    return [Step(task_id, step, capability, Status(status)) for task_id, step, capability, status, _ in rows]


def _since(start: Moment, end: Moment | None) -> float:
    return round(max(0, (end.at if end else time.time()) - start.at) * 1000, 3)
