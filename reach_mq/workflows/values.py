"""Conditions and mappings, worked out against a scope: `payload`, `item`, and the nodes that ran."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

from reach_mq.manifest.paths import MISSING, Steps, follow, show
from reach_mq.manifest.reader import spelling
from reach_mq.protocol.errors import Fail
from reach_mq.workflows.model import WHOLE, Condition, Source

Scope = Mapping[str, Any]

ORDERINGS = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}


def holds(condition: Condition, scope: Scope) -> bool:
    ref = condition.ref or ()
    return (
        all(_passes(ref, follow(scope, ref), test, operand) for test, operand in condition.tests.items())
        and all(holds(part, scope) for part in condition.all_)
        and (not condition.any_ or any(holds(part, scope) for part in condition.any_))
        and not (condition.not_ and holds(condition.not_, scope))
    )


def _passes(ref: Steps, value: Any, test: str, operand: Any) -> bool:
    match test:
        case "exists":
            return (value is not MISSING) is operand
        case "equals" | "not_equals":
            return _same(value, operand) == (test == "equals")
        case "in" | "not_in":
            return any(_same(value, word) for word in operand) == (test == "in")
    if value is MISSING or value is None:
        return False
    # Answering "false" here would let the text "5000" slip past `gt: 1000`.
    if isinstance(value, bool) or not isinstance(value, str if isinstance(operand, str) else int | float):
        raise Fail("invalid_value", f"`{test}: {operand!r}` cannot test `{show(ref)}`: it is {kind(value)}.")
    return bool(ORDERINGS[test](value, operand))


def _same(value: Any, written: Any) -> bool:
    """An unquoted `1.10` in a list of words may be the number or the word, so it matches both."""
    if isinstance(value, str):
        return bool(value == spelling(written))
    return bool(value == written) and isinstance(value, bool) == isinstance(written, bool)


def kind(value: Any) -> str:
    kinds = {bool: "a boolean", str: "text", list: "a list", dict: "an object", type(None): "null"}
    return kinds.get(type(value), "a number")


def resolve(source: Source, scope: Scope) -> Any:
    if source.ref is None:
        return source.value
    value = follow(scope, source.ref)
    if value is not MISSING:
        return value
    if source.has_default or source.ref[0] not in scope:
        return source.default  # null, for a skipped node's output
    path = show(source.ref)
    raise Fail(
        "missing_value", f"`{path}` does not exist. If that may be, write `{{ref: {path}, default: ...}}`."
    )


def gather(sources: dict[str, Source], scope: Scope) -> dict[str, Any]:
    """The object that an `input_from` or `output` describes."""
    values = {name: resolve(source, scope) for name, source in sources.items()}
    if WHOLE in sources and (ref := sources[WHOLE].ref):
        return dict(values[WHOLE]) if isinstance(values[WHOLE], dict) else {ref[-1]: values[WHOLE]}
    return values


def translate(value: Any, words: dict[str, Any]) -> Any:
    if isinstance(value, list):
        return [translate(item, words) for item in value]
    return value if isinstance(value, dict) else words.get(spelling(value), value)
