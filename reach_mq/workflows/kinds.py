"""A node calls, waits or sleeps. These are the mistakes in mixing the keys of those, and in undos."""

from __future__ import annotations

import re
from collections.abc import Iterator

from reach_mq.manifest.document import Finding
from reach_mq.manifest.fields import MAX_MILLISECONDS
from reach_mq.manifest.reader import Location
from reach_mq.workflows.model import Node, Workflow

KINDS = ("route_key", "wait", "sleep_ms")
OF_A_CALL = {
    "input_from": "Values for a person to see go in the `question` of a wait.",
    "for_each": "To do that for each element, move this node to a workflow of its own, and call that.",
    "transform": "Remove it.",
    "allow_fields": "Remove it.",
    "idempotency_key": "Remove it.",
    "priority": "Remove it.",
}
OF_A_WAIT = {"question": "question", "schema": "schema_"}
PLACEHOLDER = re.compile(r"\{\s*(payload|[\w-]+\.output)\b[^{}]*\}")
DOTTED_WORDS = re.compile(r"[^\W\d][\w-]*(\.[\w-]+)+")


def errors(workflow: Workflow) -> Iterator[Finding]:
    for index, node in enumerate(workflow.nodes):
        for finding in _of_node(workflow, node):
            yield Finding(("nodes", index, *finding.at), finding.message)
    if workflow.durable is False and (needy := [node for node in workflow.nodes if node.needs_a_journal]):
        message = f"`{needy[0].node_id}` has a `wait`, `sleep_ms` or `undo`, which makes the file durable."
        yield Finding(("durable",), f"{message} Remove `durable: false`.")


def _of_node(workflow: Workflow, node: Node) -> Iterator[Finding]:
    kinds = [key for key in KINDS if getattr(node, key) not in (None, "")]
    if not kinds:
        yield Finding(
            (), "The key `route_key` is missing. A node that calls nothing has `wait` or `sleep_ms`."
        )
    elif len(kinds) > 1:
        fix = "Give each a node of its own, and order those with `after`."
        if kinds == ["wait", "sleep_ms"]:
            fix = "To limit the wait, use `timeout_ms`."
        yield Finding((kinds[1],), f"A node has `{kinds[0]}` or `{kinds[1]}`, not both. {fix}")
    else:
        yield from _misplaced(node, kinds[0])
        yield from _of_signal(workflow, node)


def _misplaced(node: Node, kind: str) -> Iterator[Finding]:
    for key, fix in OF_A_CALL.items():
        if kind != "route_key" and key in node.model_fields_set:
            yield Finding((key,), f"`{key}` is for a call, and a node with `{kind}` makes none. {fix}")
    for key, name in OF_A_WAIT.items():
        if kind != "wait" and name in node.model_fields_set:
            yield Finding((key,), f"`{key}` is for a node with `wait`. Move it to one, or remove it.")
    for key, name in (OF_A_WAIT | {"timeout_ms": "timeout_ms"}).items():
        if node.wait and name in node.model_fields_set & node.wait.model_fields_set:
            yield Finding((key,), f"`{key}` is written both here and under `wait`. Keep one.")
    if kind == "sleep_ms" and node.timeout_ms:
        yield Finding(("timeout_ms",), "A sleep lasts for its `sleep_ms`. Remove `timeout_ms`.")
    if kind == "route_key" and (node.timeout_ms or 0) > MAX_MILLISECONDS:
        yield Finding(("timeout_ms",), f"A call's limit is at most {MAX_MILLISECONDS}, which is 30 days.")


def _of_signal(workflow: Workflow, node: Node) -> Iterator[Finding]:
    if not node.awaited:
        return
    name = node.awaited.name
    if name in workflow.by_id and workflow.by_id[name].sleep_ms is not None:
        yield Finding(("wait",), f"`{name}` is also the id of a node that sleeps. Rename one of the two.")
    before = _earlier(workflow, node)
    for other in workflow.nodes:
        if other is node:
            break
        is_rival = other.awaited and other.awaited.name == name and other.node_id not in before
        if is_rival and node.node_id not in _earlier(workflow, other):
            fix = f"Name another signal, or add `after: {other.node_id}`."
            yield Finding(("wait",), f"`{other.node_id}` may wait for `{name}` at the same time. {fix}")
            break


def _earlier(workflow: Workflow, node: Node) -> set[str]:
    """The nodes that have ended before this one starts."""
    found: set[str] = set()
    left = [node]
    while left:
        names = (left.pop().waits_for & workflow.by_id.keys()) - found
        found |= names
        left += (workflow.by_id[name] for name in names)
    return found


def warnings(node: Node, at: Location) -> Iterator[Finding]:
    for place, question in node.questions():
        for name, source in question.items():
            if isinstance(source.value, str) and (message := _unread_path(source.value)):
                yield Finding((*at, *place, name), message, "warning")
    if node.undo and node.idempotency_key:
        message = (
            "Runs share this call through its `idempotency_key`, so one that fails undoes it for all. "
            "Remove the key, or have the undo leave alone what another run relies on."
        )
        yield Finding((*at, "undo"), message, "warning")


def _unread_path(text: str) -> str | None:
    if found := PLACEHOLDER.search(text):
        return f"`{found[0]}` is not filled in. Write the question as `{{text: ..., amount: <path>}}`."
    if DOTTED_WORDS.fullmatch(text):
        return f"`{text}` is shown as text. A path starts at `payload` or `<node_id>.output`."
    return None
