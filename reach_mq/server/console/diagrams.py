"""The geometry of the diagrams. Templates draw it as SVG, so that all text in them is escaped."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

from pydantic import BaseModel

from reach_mq.admin.usage import Edge
from reach_mq.history.traces import Milestone, Step, TracedTask, duration
from reach_mq.protocol.messages import Status, utc_now
from reach_mq.server.console.pages import url

LANE, ROW, HEAD, MARGIN = 146, 30, 78, 62
BOX_WIDTH, BOX_HEIGHT, GAP, ROW_GAP = 176, 50, 56, 20
# A node of many calls shows the first of these that any of them has.
_URGENCY = [
    "failed",
    "timeout",
    "rejected",
    "retrying",
    "running",
    "waiting",
    "queued",
    "cancelled",
    "succeeded",
]


class Arrow(NamedTuple):
    task: TracedTask
    start: float
    end: float
    y: float
    label: str
    when: str
    returns: bool


@dataclass
class Interaction:
    """A sequence diagram."""

    lanes: list[tuple[float, str, str]]  # x, the capability and its agent
    width: float
    height: float
    arrows: list[Arrow] = field(default_factory=list)
    bars: list[tuple[TracedTask, float, float, float]] = field(default_factory=list)  # x, y and height


class Box(NamedTuple):
    x: float
    y: float
    title: str
    text: str
    state: str
    href: str | None


@dataclass
class Graph:
    boxes: list[Box]
    edges: list[tuple[str, str]]  # the SVG path and the CSS class

    @property
    def width(self) -> float:
        return max(box.x for box in self.boxes) + BOX_WIDTH + 2

    @property
    def height(self) -> float:
        return max(box.y for box in self.boxes) + BOX_HEIGHT + ROW_GAP


class _Node(BaseModel):
    node_id: str
    route_key: str  # empty in a node that waits or sleeps
    wait: str | None = None
    sleep_ms: float | None = None
    waits_for: list[str] = []


def sequence(tasks: Sequence[TracedTask]) -> Interaction:
    """One lifeline for each capability. Each task is an arrow there and, once it has ended, one back."""
    start, by_id = min(task.created_at for task in tasks), {task.task_id: task for task in tasks}
    agents: dict[str | None, str] = {None: ""}
    for task in sorted(tasks, key=lambda task: (task.depth > 0, task.created_at)):
        agents[task.capability] = task.agent or agents.get(task.capability, "")
    x = {name: MARGIN + LANE * (place + 0.5) for place, name in enumerate(agents)}
    lanes = [(x[name], "caller" if name is None else name, agent) for name, agent in agents.items()]
    diagram = Interaction(lanes, MARGIN + LANE * (len(lanes) + 0.5), HEAD + ROW * (2 * len(tasks)) - 10)

    asked: dict[str, datetime] = {}  # never before its parent, whatever the clocks say
    for task in tasks:
        asked[task.task_id] = max(task.created_at, asked.get(task.parent_id or "", start))
    now = utc_now()
    turns = [(asked[task.task_id], False, task.depth, task) for task in tasks]
    turns += [(max(t.ended_at or now, asked[t.task_id]), True, -t.depth, t) for t in tasks]
    top: dict[str, float] = {}
    for row, (at, returns, _, task) in enumerate(sorted(turns, key=lambda turn: turn[:3])):
        parent, y = by_id.get(task.parent_id or ""), HEAD + ROW * row
        caller, own = x[parent.capability if parent else None], x[task.capability]
        when = f"+{duration((at - start).total_seconds() * 1000)}"
        if returns:
            diagram.arrows.append(
                Arrow(task, own, caller, y, _outcome(task), when if task.ended_at else "now", True)
            )
            diagram.bars.append((task, own, top[task.task_id], y - top[task.task_id]))
        else:
            diagram.arrows.append(Arrow(task, caller, own, y, task.step or task.capability, when, False))
            top[task.task_id] = y
    return diagram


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


def workflow(
    graph: dict[str, Any] | None,
    run: Status | None = None,
    steps: Sequence[Step] = (),
    timeline: Sequence[Milestone] = (),
) -> Graph | None:
    """Left to right, each node after all that it waits for. With a run, coloured by what became of its calls."""
    try:
        nodes = {node.node_id: node for node in map(_Node.model_validate, (graph or {})["nodes"])}
        waits = {name: {n for n in node.waits_for if n in nodes} for name, node in nodes.items()}
        order = list(TopologicalSorter(waits).static_order())
    except (KeyError, TypeError, ValueError):  # any agent may describe a graph, and get it wrong
        return None
    above: dict[str, set[str]] = {}
    column: dict[str, int] = {}
    for name in order:
        above[name] = waits[name].union(*(above[earlier] for earlier in waits[name]))
        column[name] = 1 + max((column[earlier] for earlier in waits[name]), default=-1)
    calls = _calls_by_node(nodes, steps)
    passed = set().union(*(above[name] for name in calls))
    boxes, rows = {}, Counter[int]()
    for name, node in nodes.items():
        idle = (
            "skipped"
            if name in passed or run is Status.SUCCEEDED
            else "not run"
            if run and run.ended
            else "not yet"
        )
        if node.route_key:
            state, text, href = _look(node, calls.get(name, []), idle if run else "")
        else:
            state, text, href = _pause_state(node, run, idle, timeline), _pause_text(node), None
        place = 1 + column[name] * (BOX_WIDTH + GAP), 1 + rows[column[name]] * (BOX_HEIGHT + ROW_GAP)
        boxes[name] = Box(*place, name, text, state, href)
        rows[column[name]] += 1
    edges = [
        (_curve(boxes[earlier], boxes[name], detour=column[name] > column[earlier] + 1), "")
        for name in nodes
        for earlier in sorted(waits[name])
        if not any(earlier in above[other] for other in waits[name])  # implied by a longer way
    ]
    return Graph(list(boxes.values()), edges) if boxes else None


def _calls_by_node(nodes: dict[str, _Node], steps: Sequence[Step]) -> dict[str, list[Step]]:
    found: dict[str, list[Step]] = defaultdict(list)
    for step in steps:
        if (name := (step.name or "").partition("[")[0]) in nodes:
            found[name].append(step)
    named = set(found)
    for step in steps:
        if step.name is None:  # a node with a key of its own names no step, so its capability has to tell
            fits = [
                name
                for name, node in nodes.items()
                if node.route_key == step.capability and name not in named
            ]
            if fits:
                found[next((name for name in fits if name not in found), fits[-1])].append(step)
    return found


def _look(node: _Node, calls: list[Step], idle: str) -> tuple[str, str, str | None]:
    """A node's state, its second line and where it leads."""
    if not calls:
        return idle, node.route_key, url("capability", name=node.route_key)
    worst = min(calls, key=lambda call: _URGENCY.index(call.status))
    good = sum(call.status is Status.SUCCEEDED for call in calls)
    count = f"{good:,}/{len(calls):,} " if len(calls) > 1 else ""
    return worst.status, f"{count}{node.route_key}", url("task", id=worst.task_id)


def _pause_text(node: _Node) -> str:
    return f"signal {node.wait}" if node.wait else f"sleep {duration(node.sleep_ms)}"


def _pause_state(node: _Node, run: Status | None, idle: str, timeline: Sequence[Milestone]) -> str:
    """Of a node that waits or sleeps. It has no task, so only its run's own events tell of it."""
    if not run:
        return ""
    if node.wait:
        kinds = {each.kind for each in timeline if each.name == node.wait}
        if "signalled" in kinds:
            return "answered"
        if "wait_opened" not in kinds:
            return idle
        return "waiting" if idle == "not yet" else "no answer"
    awaited = [(each.name or "").split(", ") for each in timeline if each.kind == "suspended"]
    sleeps = [f"sleep {node.node_id}" in names for names in awaited]
    if any(sleeps):
        return "waiting" if sleeps[-1] and run is Status.WAITING else "slept"
    return "" if idle == "skipped" else idle  # a short sleep leaves no event


def call_map(edges: Sequence[Edge]) -> Graph | None:
    """Agents on the left, and what they call on the right."""
    pitch = BOX_HEIGHT + 10
    callers = list(dict.fromkeys(edge.caller for edge in edges))
    called = list(dict.fromkeys(edge.capability for edge in edges))
    if not 0 < len(called) <= 40:
        return None  # a tangle; the table has it all
    rows = max(len(callers), len(called))
    left = {
        name: Box(1, 1 + pitch * ((row + 0.5) * rows / len(callers) - 0.5), name, "caller", "", None)
        for row, name in enumerate(callers)
    }
    right = {
        name: Box(
            560,
            1 + pitch * ((row + 0.5) * rows / len(called) - 0.5),
            name,
            "capability",
            "",
            url("capability", name=name),
        )
        for row, name in enumerate(called)
    }
    lines = [(_curve(left[edge.caller], right[edge.capability]), edge.kind) for edge in edges]
    return Graph([*left.values(), *right.values()], lines)


def _curve(source: Box, target: Box, *, detour: bool = False) -> str:
    x1, y1, x2, y2 = source.x + BOX_WIDTH, source.y + BOX_HEIGHT / 2, target.x, target.y + BOX_HEIGHT / 2
    if not detour:
        return f"M{x1} {y1}{_bend(x1, y1, x2 - 8, y2)}h6"
    lane = source.y + BOX_HEIGHT + ROW_GAP / 2  # between two rows, where no box is
    return f"M{x1} {y1}{_bend(x1, y1, x1 + GAP, lane)}H{x2 - GAP}{_bend(x2 - GAP, lane, x2 - 8, y2)}h6"


def _bend(x1: float, y1: float, x2: float, y2: float) -> str:
    return f"C{(x1 + x2) / 2} {y1} {(x1 + x2) / 2} {y2} {x2} {y2}"
