"""What a workflow does next: pure functions of its definition and the results so far."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from reach_mq.manifest.paths import MISSING, follow, keep, mask, show
from reach_mq.manifest.reader import spelling
from reach_mq.protocol.errors import Fail
from reach_mq.protocol.names import digest
from reach_mq.workflows.model import ERRORS, WHOLE, Node, Wait, Workflow
from reach_mq.workflows.values import Scope, gather, holds, kind, resolve, translate

MAX_ITEMS = 50_000
# Each undo is one of the journal's 10,000 entries, and the nodes need some too.
MAX_ITEMS_WITH_UNDO = 8_000
MAX_KEY_LENGTH = 200


@dataclass(frozen=True)
class Call:
    step: str
    params: dict[str, Any]
    idempotency_key: str | None
    undo_params: dict[str, Any] | None = None


@dataclass(frozen=True)
class Results:
    """What is known of a run. `scope` is what paths read: the payload and each node that ran."""

    scope: dict[str, Any]
    ended: frozenset[str] = frozenset()
    errors: dict[str, dict[str, str]] = field(default_factory=dict)

    def skipped(self, node: Node) -> Results:
        return Results(self.scope, self.ended | {node.node_id}, self.errors)

    def succeeded(self, node: Node, output: Any) -> Results:
        """Raises Fail if the node's `stop_if` holds."""
        if node.stop_if and holds(node.stop_if, self.scope | {node.node_id: {"output": output}}):
            raise Fail(node.stop_if.code, node.stop_if.message or "Its `stop_if` holds.")
        scope = self.scope | {node.node_id: {"output": mask(output, node.mask)}}
        return Results(scope, self.ended | {node.node_id}, self.errors)

    def failed(self, node: Node, error: Fail) -> Results:
        """Raises `error` unless the node may be skipped."""
        if node.on_error == "fail":
            raise error
        errors = self.errors | {node.node_id: {"code": error.code, "message": error.message}}
        return Results(self.scope, self.ended | {node.node_id}, errors)


def due(workflow: Workflow, results: Results) -> list[Node]:
    """The nodes that have not ended and wait for no other."""
    ended = results.ended
    return [node for node in workflow.nodes if node.node_id not in ended and node.waits_for <= ended]


def should_run(node: Node, scope: Scope) -> bool:
    return node.needs <= scope.keys() and (node.condition is None or holds(node.condition, scope))


def calls(node: Node, scope: Scope) -> Iterator[Call]:
    """The node's one call or, made as they are needed, one for each element of its `for_each`."""
    undo = undoing(node)
    if node.for_each is None:
        yield Call(node.node_id, _params(node, scope), _key(node, scope), _undo_params(undo, scope))
        return
    items = resolve(node.for_each, scope)
    if not isinstance(items, list):
        raise Fail("invalid_value", f"`for_each` needs a list, and got {kind(items)}.")
    if len(items) > (limit := MAX_ITEMS_WITH_UNDO if undo else MAX_ITEMS):
        raise Fail("too_large", f"`for_each` got {len(items):,} items; the limit is {limit:,}. Split them.")
    key_names_item = any(ref[0] == "item" for ref in node.idempotency_key)
    for index, item in enumerate(items):
        inner = {**scope, "item": item}
        key = _key(node, inner) if key_names_item else _key(node, inner, str(index))
        yield Call(f"{node.node_id}[{index}]", _params(node, inner), key, _undo_params(undo, inner))


def undoing(node: Node) -> Node | None:
    """Its undo, as a node. Without an `input_from` of its own, that gets the params of `node`."""
    if not node.undo:
        return None
    shared = {key: getattr(node, key) for key in ("input_from", "transform", "allow_fields")}
    params = shared if node.undo.input_from is None else {"input_from": node.undo.input_from}
    return Node.model_construct(
        node_id=node.node_id, route_key=node.undo.route_key, for_each=node.for_each, **params
    )


def question(wait: Wait, scope: Scope) -> Any:
    values = {name: resolve(source, scope) for name, source in (wait.question or {}).items()}
    return values.get(WHOLE, values or None)


def result(workflow: Workflow, results: Results) -> dict[str, Any]:
    scope = results.scope
    if workflow.output is None:
        output = {name: scope[name]["output"] for name in workflow.by_id if name in scope}
    else:
        output = gather(workflow.output, scope)
    return output | {ERRORS: results.errors} if results.errors else output


def _params(node: Node, scope: Scope) -> dict[str, Any]:
    params = gather(node.inputs, scope)
    for name in node.transform.keys() & params.keys():
        params[name] = translate(params[name], node.transform[name])
    if node.allow_fields is None:
        return params
    return keep(params, node.allow_fields) if node.allow_fields else {}


def _undo_params(undo: Node | None, scope: Scope) -> dict[str, Any] | None:
    return _params(undo, scope) if undo else None


def _key(node: Node, scope: Scope, *suffix: str) -> str | None:
    if not node.idempotency_key:
        return None
    words = []
    for ref in node.idempotency_key:
        value = follow(scope, ref)
        # A blank part would give unrelated runs one key, and one of them the other's result.
        if value is MISSING or value is None or value == "":
            raise Fail(
                "missing_value", f"`{show(ref)}` is missing or empty, but is part of `idempotency_key`."
            )
        word = digest(value) if isinstance(value, dict | list) else spelling(value)
        words.append(word.replace("%", "%25").replace(":", "%3A"))
    key = ":".join([*words, *suffix])
    return key if len(key.encode()) <= MAX_KEY_LENGTH else digest(key)
