"""Mistakes that show in a workflow alone: names, references, cycles, and what may be skipped."""

from __future__ import annotations

from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import islice

from reach_mq.manifest.document import MAX_PROBLEMS, Finding
from reach_mq.manifest.paths import Steps, is_index, show
from reach_mq.manifest.reader import Location
from reach_mq.protocol.errors import did_you_mean
from reach_mq.workflows import kinds
from reach_mq.workflows.model import WHOLE, Node, Use, Workflow


def errors(workflow: Workflow) -> list[Finding]:
    """What keeps the workflow from running."""
    return list(islice(_errors(workflow), MAX_PROBLEMS))


def find_cycle(graph: dict[str, frozenset[str]]) -> list[str]:
    """A path along the edges of `graph` that ends where it began, if there is one."""
    try:
        TopologicalSorter({name: sorted(edges) for name, edges in graph.items()}).prepare()
    except CycleError as error:
        return list(reversed(error.args[1]))
    return []


def _errors(workflow: Workflow) -> Iterator[Finding]:
    yield from kinds.errors(workflow)
    indexes: dict[str, int] = {}
    for index, node in enumerate(workflow.nodes):
        if indexes.setdefault(node.node_id, index) != index:
            yield Finding(("nodes", index, "node_id"), f"Two nodes are named `{node.node_id}`. Rename one.")
        yield from _node_errors(workflow, node, ("nodes", index))
    for owner, use in workflow.uses():
        if message := _dangling(workflow, owner, use):
            yield Finding(use.at, message)
    first, *rest = (workflow.group_by or "").split(".")
    if first in workflow.by_id and rest[:1] == ["output"]:
        message = "A run is grouped before any node runs. Name a value in the payload, or `meta.tenant`."
        yield Finding(("group_by",), message)
    if cycle := find_cycle({node.node_id: node.waits_for for node in workflow.nodes}):
        message = (
            f"A cycle, in which each node waits for the next: {' → '.join(cycle)}. Remove one reference."
        )
        yield Finding(("nodes", indexes[cycle[0]]), message)


def _node_errors(workflow: Workflow, node: Node, at: Location) -> Iterator[Finding]:
    if node.route_key == workflow.workflow:
        yield Finding((*at, "route_key"), "A workflow cannot call itself. To repeat a call, use `for_each`.")
    if node.undo and node.undo.route_key == workflow.workflow:
        yield Finding(
            (*at, "undo", "route_key"), "A workflow cannot be its own undo. Name another capability."
        )
    for index, name in enumerate(node.after):
        if name not in workflow.by_id:
            yield Finding((*at, "after", index), f"No node `{name}`.{did_you_mean(name, workflow.by_id)}")
    for index, ref in enumerate(node.idempotency_key):
        if _is_masked(workflow, ref):
            message = f"`{show(ref)}` is masked, so all runs would share one key. Use another field."
            yield Finding((*at, "idempotency_key", index), message)
    if WHOLE not in node.inputs:
        for name in (name for name in node.transform if name not in node.inputs):
            message = f"`input_from` has no parameter `{name}`.{did_you_mean(name, node.inputs)}"
            yield Finding((*at, "transform", name), message)


def _dangling(workflow: Workflow, node: Node | None, use: Use) -> str | None:
    root = use.ref[0]
    if root == "payload":
        return None
    if root == "item":
        if node and node.for_each and use.at[2] in ("input_from", "idempotency_key", "undo"):
            return None
        return (
            "`item` exists only in the `input_from`, `idempotency_key` and `undo` of a node with `for_each`."
        )
    if node and root == node.node_id and use.at[2] == "undo":
        return (
            f"An undo is registered before its node runs, so `{root}` has no output yet. Give the node "
            "and its undo the same id, from `payload` or an earlier node, by which the undo finds the effect."
        )
    if root not in workflow.by_id:
        hint = did_you_mean(root, ["payload", "item", *workflow.by_id])
        advice = " A path starts at `payload` or `<node_id>.output`; a constant is `{value: ...}`."
        return f"No node `{root}`.{hint or advice}"
    if use.ref[1:2] != ("output",):
        return f"A node's result is under `{root}.output`, not `{show(use.ref[:2])}`."
    return None


def _is_masked(workflow: Workflow, ref: Steps) -> bool:
    def keys(steps: Steps) -> Steps:
        return tuple(step for step in steps if not is_index(step))

    def covers(path: Steps, steps: Steps) -> bool:
        return len(path) <= len(steps) and all(
            one in ("*", two) for one, two in zip(path, steps, strict=False)
        )

    masks = workflow.by_id[ref[0]].mask if ref[0] in workflow.by_id else []
    return any(covers(path, ref[2:]) or covers(path, keys(ref[2:])) for path in masks)


def warnings(workflow: Workflow) -> Iterator[Finding]:
    """What a workflow without errors does that its author may not expect."""
    skippable = _skippable(workflow)
    for index, node in enumerate(workflow.nodes):
        yield from kinds.warnings(node, ("nodes", index))
        yield from _condition_warnings(workflow, node, index, skippable)
        for position, (name, *_) in enumerate(node.allow_fields or ()):
            if name != "*" and WHOLE not in node.inputs and name not in node.inputs:
                message = f"`input_from` has no parameter `{name}`.{did_you_mean(name, node.inputs)}"
                yield Finding(("nodes", index, "allow_fields", position), message, "warning")
    for owner, use in workflow.uses():
        if owner is None and use.needed and use.ref[0] in skippable:
            message = (
                f"`{use.ref[0]}` may be skipped, and then this is null. If you expect that, give a `default`."
            )
            yield Finding(use.at, message, "warning")


def _condition_warnings(workflow: Workflow, node: Node, index: int, skippable: set[str]) -> Iterator[Finding]:
    tested_to_exist = {ref[0] for _, ref, condition in node.tested() if "exists" in condition.tests}
    certain = {node.node_id, *node.needs, *tested_to_exist}
    for within_node, ref, condition in node.tested():
        at = ("nodes", index, *within_node)
        if ref[0] in skippable - certain:
            message = f"`{ref[0]}` may be skipped, and then `{show(ref)}` does not exist."
            yield Finding(at, f"{message} If you expect that, add an `exists` test.", "warning")
        elif _is_masked(workflow, ref) and ref[0] != node.node_id:
            yield Finding(at, f"`{show(ref)}` is masked, so this tests the text `***`.", "warning")
        for word in (word for word in condition.in_ + condition.not_in if "，" in str(word)):
            yield Finding(at, f"`{word}` is one word. Separate words with `,`, not `，`.", "warning")


def _skippable(workflow: Workflow) -> set[str]:
    skippable: set[str] = set()
    for name in TopologicalSorter({node.node_id: node.needs for node in workflow.nodes}).static_order():
        node = workflow.by_id[name]
        if node.condition or node.on_error == "skip" or node.needs & skippable:
            skippable.add(name)
    return skippable
