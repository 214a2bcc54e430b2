"""Whether two pools can share a capability's callers, as far as types and fields tell."""

from __future__ import annotations

from typing import Any

from reach_mq.protocol.control import Description
from reach_mq.protocol.json_schema import Schema, alternatives, properties, required, types_of


def incompatibility(old: Description, new: Description) -> str | None:
    """What a caller that was written for `old` would trip over in `new`."""
    params = _Comparison(old.input_schema, new.input_schema, results=False)
    results = _Comparison(old.output_schema, new.output_schema, results=True)
    return params.problem(*params.roots, "params") or results.problem(*results.roots, "result")


class _Comparison:
    def __init__(self, old: Schema, new: Schema, *, results: bool) -> None:
        self.roots = old, new
        self._results = results
        self._seen: set[tuple[int, int]] = set()  # a model may contain itself

    def problem(self, old: Any, new: Any, path: str) -> str | None:
        olds, news = _by_type(old, self.roots[0]), _by_type(new, self.roots[1])
        if not olds or not news:
            return None
        given, taken = (news, olds) if self._results else (olds, news)
        if given.keys() - taken.keys() - ({"integer"} if "number" in taken else set()):
            return f"`{path}` is {' or '.join(olds)} in one and {' or '.join(news)} in the other"
        problems = (self._within(olds[kind], news[kind], path) for kind in olds if kind in news)
        return next(filter(None, problems), None)

    def _within(self, old: Schema, new: Schema, path: str) -> str | None:
        if (id(old), id(new)) in self._seen:
            return None
        self._seen.add((id(old), id(new)))
        old_fields, new_fields = properties(old), properties(new)
        was_required, now_required = set(required(old)), set(required(new))
        if self._results:
            if "properties" in new and (lost := was_required - new_fields.keys()):
                return f"only one gives `{path}.{min(lost)}`"
        elif added := now_required - was_required:
            return f"only one requires `{path}.{min(added)}`"
        elif new.get("additionalProperties") is False and (lost := old_fields.keys() - new_fields.keys()):
            return f"only one takes `{path}.{min(lost)}`"
        parts = [(old_fields[name], new_fields.get(name), f"{path}.{name}") for name in old_fields]
        parts.append((old.get("items"), new.get("items"), f"{path}[]"))
        return next(filter(None, (self.problem(*part) for part in parts)), None)


def _by_type(schema: Any, root: Schema) -> dict[str, Schema]:
    """The JSON types that a schema allows, each with its part of the schema. Empty if it does not say."""
    found: dict[str, Schema] = {}
    for option in alternatives(schema, root):
        if not (kinds := types_of({"type": option.get("type")})):
            return {}
        for kind in sorted(kinds):
            found[kind] = {} if kind in found else option  # one of several models cannot be told apart
    return found
