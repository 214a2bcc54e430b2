"""Draws a workflow as a Mermaid flowchart."""

from __future__ import annotations

import re

from reach_mq.manifest.paths import show
from reach_mq.workflows.model import Node, Workflow


def flowchart(workflow: Workflow) -> str:
    """A solid arrow carries data that the node needs; a dotted one only makes it wait."""
    # Node ids are not used as Mermaid's, where `end` and others are keywords.
    ids = {node.node_id: f"n{index}" for index, node in enumerate(workflow.nodes)}
    lines = [f'start(["{_escape(workflow.workflow)}"])']
    for node in workflow.nodes:
        label = "<br/>".join(map(_escape, _label(node)))
        lines.append(ids[node.node_id] + (f'{{{{"{label}"}}}}' if node.condition else f'["{label}"]'))
    for node in workflow.nodes:
        if not node.waits_for:
            lines.append(f"start --> {ids[node.node_id]}")
        for name in sorted(node.waits_for):
            lines.append(f"{ids[name]} {'-->' if name in node.needs else '-.->'} {ids[node.node_id]}")
    return "\n    ".join(["flowchart TD", *lines])


def _label(node: Node) -> list[str]:
    lines = [node.node_id, node.route_key]
    if node.awaited:
        lines[1] = f"wait for {node.awaited.name}"
    if node.sleep_ms is not None:
        lines[1] = f"sleep {node.sleep_ms} ms"
    if node.undo:
        lines.append(f"undone by {node.undo.route_key}")
    if node.for_each:
        lines.append(f"for each of {show(node.for_each.ref or ('a list',))}")
    if node.stop_if:
        lines.append(f"may stop with {node.stop_if.code}")
    if node.on_error == "skip":
        lines.append("skipped on error")
    return lines


def _escape(text: str) -> str:
    return re.sub(r"[^\w .-]", lambda match: f"#{ord(match[0])};", text)
