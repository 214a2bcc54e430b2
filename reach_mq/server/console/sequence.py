"""The geometry of a trace's sequence diagram and of its timed bars. Templates draw it, so all text is escaped."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from reach_mq.history.traces import TracedTask, duration
from reach_mq.protocol.messages import utc_now
from reach_mq.server.console.labels import LINE, wrapped

LANE, GAP, MARGIN = 168, 16, 72


class Lane(NamedTuple):
    x: float
    name: list[str]
    agent: list[str]


class Arrow(NamedTuple):
    task: TracedTask
    start: float
    end: float
    y: float
    label: list[str]  # its last line stands on the arrow
    when: str
    returns: bool


@dataclass
class Interaction:
    lanes: list[Lane]
    head: float  # the height of the lanes' boxes
    height: float = 0
    arrows: list[Arrow] = field(default_factory=list)
    bars: list[tuple[TracedTask, float, float, float]] = field(default_factory=list)  # x, y and height

    @property
    def width(self) -> float:
        return self.lanes[-1].x + LANE


def draw(tasks: Sequence[TracedTask], replays: Container[str] = ()) -> Interaction:
    """One lifeline for each capability. Each task is an arrow there and, once it has ended, one back."""
    start, by_id = min(task.created_at for task in tasks), {task.task_id: task for task in tasks}
    lanes = _lanes(tasks)
    diagram = Interaction(
        list(lanes.values()), GAP + LINE * max(len(e.name + e.agent) for e in lanes.values())
    )
    top: dict[str, float] = {}
    y = diagram.head + 4
    for at, returns, task in _turns(tasks, start):
        parent = by_id.get(task.parent_id or "")
        caller, own = lanes[parent.capability if parent else None].x, lanes[task.capability].x
        asked = f"{'replay: ' if task.task_id in replays else ''}{task.step or task.capability}"
        # The label of one that has not returned stands to the right of its lifeline.
        room = LANE if returns and not task.status.ended else max(abs(own - caller), LANE)
        label = wrapped(_outcome(task) if returns else asked, room - 2 * GAP)
        y += GAP + LINE * len(label)
        when = f"+{duration((at - start).total_seconds() * 1000)}"
        if returns:
            diagram.arrows.append(Arrow(task, own, caller, y, label, when if task.ended_at else "now", True))
            diagram.bars.append((task, own, top[task.task_id], y - top[task.task_id]))
        else:
            diagram.arrows.append(Arrow(task, caller, own, y, label, when, False))
            top[task.task_id] = y
    diagram.height = y + GAP
    return diagram


def _lanes(tasks: Sequence[TracedTask]) -> dict[str | None, Lane]:
    agents: dict[str | None, str] = {None: ""}
    for task in sorted(tasks, key=lambda task: (task.depth > 0, task.created_at)):
        agents[task.capability] = task.agent or agents.get(task.capability, "")
    return {
        name: Lane(
            MARGIN + LANE * (place + 0.5), wrapped(name or "caller", LANE - GAP), wrapped(agent, LANE - GAP)
        )
        for place, (name, agent) in enumerate(agents.items())
    }


def _turns(tasks: Sequence[TracedTask], start: datetime) -> list[tuple[datetime, bool, TracedTask]]:
    """When each task was asked for, and when it returned."""
    asked: dict[str, datetime] = {}  # never before its parent, whatever the clocks say
    for task in tasks:
        asked[task.task_id] = max(task.created_at, asked.get(task.parent_id or "", start))
    now = utc_now()
    turns = [(asked[task.task_id], False, task.depth, task) for task in tasks]
    turns += [(max(t.ended_at or now, asked[t.task_id]), True, -t.depth, t) for t in tasks]
    return [(at, returns, task) for at, returns, _, task in sorted(turns, key=lambda turn: turn[:3])]


def _outcome(task: TracedTask) -> str:
    attempts = f", {task.attempts} attempts" if task.attempts > 1 else ""
    if not task.status.ended:
        return f"{task.status}…{attempts}"
    if task.error:
        return f"{task.error.code:.40}{attempts}"
    return "from an earlier run" if task.replayed else f"{duration(task.runtime_ms)}{attempts}"


def waterfall(tasks: Sequence[TracedTask]) -> dict[str, tuple[float, float, float]]:
    """When each task was created, started and ended, in percent of the whole trace."""
    now = utc_now()
    start = min(task.created_at for task in tasks)
    whole = max(((task.ended_at or now) - start).total_seconds() for task in tasks) or 1
    found = {}
    for task in tasks:
        end = task.ended_at or now
        a, b, c = (
            round(99 * (at - start).total_seconds() / whole, 2)
            for at in (task.created_at, task.started_at or end, end)
        )
        found[task.task_id] = a, max(a, b), max(a, b, c)
    return found
