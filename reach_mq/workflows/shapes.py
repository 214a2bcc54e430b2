"""What a JSON Schema says about the value at a path. Where it says nothing, anything fits."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from reach_mq.manifest.paths import MISSING, Steps, is_index
from reach_mq.manifest.schemas import JsonSchema, misfit
from reach_mq.protocol import json_schema
from reach_mq.protocol.errors import did_you_mean


class NoSuchField(Exception):
    pass


@dataclass(frozen=True)
class Shape:
    """A part of a schema. `element` stands in for `items` where the list is that of a `for_each`."""

    schema: JsonSchema
    root: JsonSchema
    element: Shape | None = None

    @classmethod
    def of(cls, schema: JsonSchema | None) -> Shape:
        return cls(schema or {}, schema or {})

    def listed(self) -> Shape:
        return Shape({"type": "array"}, {}, self)

    @property
    def plain(self) -> JsonSchema:
        return json_schema.plain(self.schema, self.root)

    @property
    def types(self) -> set[str]:
        """The types but null that the value may have; empty if any."""
        written = self.plain.get("type", [])
        return ({written} if isinstance(written, str) else set(written)) - {"null"}

    @property
    def fields(self) -> dict[str, Shape]:
        return {name: Shape(part, self.root) for name, part in self.plain.get("properties", {}).items()}

    @property
    def required(self) -> list[str]:
        return list(self.plain.get("required", ()))

    @property
    def lists_all_fields(self) -> bool:
        """Whether a field that is not listed is taken for a mistake."""
        more = self.plain.get("additionalProperties", MISSING)
        open_ended = self.plain.keys() & {"patternProperties", "allOf", "anyOf", "oneOf"}
        return not open_ended and (more is False or (more is MISSING and bool(self.fields)))

    @property
    def refuses_other_fields(self) -> bool:
        return self.lists_all_fields and "additionalProperties" in self.plain

    def at(self, steps: Steps, *, through_lists: bool = False) -> Shape:
        """Raises NoSuchField. With `through_lists`, a key that meets a list applies to its elements."""
        shape = self
        for step in steps:
            if through_lists and shape.types == {"array"} and step != "*" and not is_index(step):
                shape = shape._step("0")
            shape = shape._step(step)
        return shape

    def _step(self, step: str) -> Shape:
        if self.types == {"array"}:
            if step != "*" and not is_index(step):
                raise NoSuchField(f"a list has no field `{step}`. Give an index, or use `for_each`.")
            items = None if "prefixItems" in self.plain else self.plain.get("items")
            return self.element or (Shape(items, self.root) if isinstance(items, dict) else ANYTHING)
        if self.types and not self.types & {"object", "array"}:
            raise NoSuchField(f"a value of type {self} has no field `{step}`.")
        if step not in self.fields and step != "*" and self.lists_all_fields:
            hint = did_you_mean(step, self.fields) or f" Known: {', '.join(self.fields) or 'none'}."
            raise NoSuchField(f"there is no field `{step}`.{hint}")
        return self.fields.get(step, ANYTHING)

    def may_fit(self, other: Shape) -> bool:
        mine, theirs = ({"number" if it == "integer" else it for it in one.types} for one in (self, other))
        return not mine or not theirs or bool(mine & theirs)

    def misfit(self, value: Any) -> str | None:
        return misfit(value, self.schema, self.root)

    def __str__(self) -> str:
        return " or ".join(sorted(self.types))


ANYTHING = Shape.of(None)
