"""The geometry of a workflow's graph, and of who calls whom. Templates draw it, so all text is escaped."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import TopologicalSorter
from typing import Any

from pydantic import BaseModel

from reach_mq.admin.usage import Edge
from reach_mq.history.traces import Milestone, Step, duration
from reach_mq.protocol.messages import Status
from reach_mq.server.console.labels import LINE, wrapped
from reach_mq.server.console.templating import url

BOX_WIDTH, PADDING, GAP, ROW_GAP = 176, 9, 44, 20
STOPPED = "stopped the run"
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


@dataclass
class Box:
    title: str
    text: str
    state: str
    href: str | None
    x: float = 0
    y: float = 0

    @property
    def lines(self) -> list[tuple[str, str]]:
        """Each with its CSS class."""
        parts = ("name", self.title), ("", self.text), ("state", self.state)
        return [(style, line) for style, text in parts for line in wrapped(text, BOX_WIDTH - 2 * PADDING)]


@dataclass
class Graph:
    boxes: list[Box]
    edges: list[tuple[str, str]] = field(default_factory=list)  # the SVG path and the CSS class

    @cached_property
    def box_height(self) -> float:
        return 2 * PADDING + LINE * max(len(box.lines) for box in self.boxes)

    @property
    def width(self) -> float:
        return max(box.x for box in self.boxes) + BOX_WIDTH + 2

    @property
    def height(self) -> float:
        return max(box.y for box in self.boxes) + self.box_height + ROW_GAP

    def place(self, box: Box, x: float, row: float) -> None:
        box.x, box.y = 2 + x, 2 + row * (self.box_height + ROW_GAP)

    def connect(self, source: Box, target: Box, style: str = "", *, detour: bool = False) -> None:
        middle = self.box_height / 2
        x1, y1, x2, y2 = source.x + BOX_WIDTH, source.y + middle, target.x, target.y + middle
        if detour:
            lane = source.y + self.box_height + ROW_GAP / 2  # between two rows, where no box is
            way = f"{_bend(x1, y1, x1 + GAP, lane)}H{x2 - GAP}{_bend(x2 - GAP, lane, x2 - 8, y2)}"
        else:
            way = _bend(x1, y1, x2 - 8, y2)
        self.edges.append((f"M{x1} {y1}{way}h6", style))


class _Node(BaseModel):
    node_id: str
    route_key: str  # empty in a node that waits or sleeps
    wait: str | None = None
    sleep_ms: float | None = None
    waits_for: list[str] = []


def workflow(
    graph: dict[str, Any] | None,
    run: Status | None = None,
    steps: Sequence[Step] = (),
    timeline: Sequence[Milestone] = (),
    stopped_by: object = None,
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
    reached = [name for name in nodes if name in calls or name == stopped_by]
    passed = set().union(*(above[name] for name in reached))
    boxes = {
        name: _box(node, run, calls.get(name, []), timeline, is_passed=name in passed)
        for name, node in nodes.items()
    }
    if not boxes:
        return None
    drawing, rows = Graph(list(boxes.values())), Counter[int]()
    for name, box in boxes.items():
        # Its call may have succeeded, or never have been made, as after `stop_if` or a missing value.
        box.state = STOPPED if name == stopped_by else box.state
    for name, box in boxes.items():
        drawing.place(box, column[name] * (BOX_WIDTH + GAP), rows[column[name]])
        rows[column[name]] += 1
    for name, box in boxes.items():
        for earlier in sorted(waits[name]):
            if not any(earlier in above[other] for other in waits[name]):  # implied by a longer way
                drawing.connect(boxes[earlier], box, detour=column[name] > column[earlier] + 1)
    return drawing


def _box(
    node: _Node, run: Status | None, calls: list[Step], timeline: Sequence[Milestone], *, is_passed: bool
) -> Box:
    if not run:
        idle = ""
    elif is_passed or run is Status.SUCCEEDED:
        idle = "skipped"
    else:
        idle = "not run" if run.ended else "not yet"
    if not node.route_key:
        return Box(node.node_id, _pause_text(node), _pause_state(node, run, idle, timeline), None)
    if not calls:
        return Box(node.node_id, node.route_key, idle, url("capability", name=node.route_key))
    worst = min(calls, key=lambda call: _URGENCY.index(call.status))
    good = sum(call.status is Status.SUCCEEDED for call in calls)
    count = f"{good:,}/{len(calls):,} " if len(calls) > 1 else ""
    return Box(node.node_id, f"{count}{node.route_key}", worst.status, url("task", id=worst.task_id))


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
    left = {edge.caller: Box(edge.caller, "caller", "", None) for edge in edges}
    names = dict.fromkeys(edge.capability for edge in edges)
    right = {name: Box(name, "capability", "", url("capability", name=name)) for name in names}
    if not 0 < len(right) <= 40:
        return None  # a tangle; the table has it all
    drawing, rows = Graph([*left.values(), *right.values()]), max(len(left), len(right))
    for x, side in ((0, left), (560, right)):
        for row, box in enumerate(side.values()):
            drawing.place(box, x, (row + 0.5) * rows / len(side) - 0.5)
    for edge in edges:
        drawing.connect(left[edge.caller], right[edge.capability], edge.kind)
    return drawing


def _bend(x1: float, y1: float, x2: float, y2: float) -> str:
    return f"C{(x1 + x2) / 2} {y1} {(x1 + x2) / 2} {y2} {x2} {y2}"
