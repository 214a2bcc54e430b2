"""Schemas as models and their hosts can use them, and the arguments that models send."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

from pydantic_core import from_json

from reach_mq.protocol.json_schema import Schema, alternatives, is_one_of, properties, target, types_of

# Models that each hold several of the next would double at every level, so fewer levels are tried in turn.
MAX_PARTS = 5000
DEPTHS = (16, 8, 4, 2, 1)

_ONE_PART = {"items", "additionalProperties", "contains", "propertyNames", "not", "if", "then", "else"}
_ONE_PART |= {"contentSchema", "unevaluatedItems", "unevaluatedProperties"}
_LISTED_PARTS = {"anyOf", "oneOf", "allOf", "prefixItems"}
_NAMED_PARTS = {"properties", "patternProperties", "dependentSchemas"}
# These serve only references. A discriminator's mapping is made of them.
_FOR_REFERENCES = {"$ref", "$defs", "definitions", "$id", "$anchor", "$schema", "discriminator"}
_SHAPE = {"type", "properties", "required", "additionalProperties", "items", "prefixItems", "anyOf", "allOf"}
_SHAPE |= {"enum", "const", "title", "description"}


class _TooLarge(Exception):
    pass


def standalone(schema: Schema) -> Schema:
    """With each `$ref` replaced by what it names. Where a model holds itself, only its type is given."""
    for depth in DEPTHS:
        with suppress(_TooLarge):
            return _Inliner(schema, depth).inlined(schema, ("#",))
    return _Inliner(schema, 0).inlined(schema, ("#",))


class _Inliner:
    def __init__(self, root: Schema, depth: int) -> None:
        self._target, self._depth, self._parts = cache(partial(target, root=root)), depth, 0

    def inlined(self, part: Schema, above: tuple[str, ...]) -> Schema:
        self._parts += len(above) > 1
        if self._parts > MAX_PARTS:
            raise _TooLarge
        own = {word: value for word, value in part.items() if word not in _FOR_REFERENCES}
        own = _with_parts(own, lambda each: self.inlined(each, above))
        if not isinstance(reference := part.get("$ref"), str):
            return own
        named = self._target(reference)
        if reference in above or len(above) > self._depth:
            return {word: named[word] for word in ("type", "title", "description") if word in named} | own
        return self.inlined(named, (*above, reference)) | own


def shape_of(schema: Schema) -> Schema:
    """Only the types and fields of a `standalone` schema, for a result.

    A host checks a result after the effect has happened, and has other rules for formats, patterns and numbers
    than the worker, which has passed it. To a host, a time without a zone is no `date-time`.
    """
    shape = {word: value for word, value in schema.items() if word in _SHAPE}
    if "oneOf" in schema:  # without their details, two of the choices may fit
        shape["anyOf"] = schema["oneOf"]
    if "patternProperties" in schema:
        shape.pop("additionalProperties", None)
    if "prefixItems" in schema:  # older validators would apply it to the first items too
        shape.pop("items", None)
    return _with_parts(shape, shape_of)


def _with_parts(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """Only what is itself a schema is changed, so not a default, nor a field that is named like a keyword."""

    def changed(part: Any) -> Any:
        return change(part) if isinstance(part, dict) else part

    result = dict(schema)
    for word, value in schema.items():
        if word in _ONE_PART:
            result[word] = changed(value)
        elif word in _LISTED_PARTS and isinstance(value, list):
            result[word] = list(map(changed, value))
        elif word in _NAMED_PARTS and isinstance(value, dict):
            result[word] = {name: changed(part) for name, part in value.items()}
    return result


def decoded(value: Any, schema: Schema) -> Any:
    """Models often send `'{"city": "Oslo"}'` for an object. Such text is read where the schema takes no text."""

    known: dict[int, list[Schema]] = {}

    def forms_of(part: Any) -> list[Schema]:
        if id(part) not in known:
            known[id(part)] = alternatives(part, schema)
        return known[id(part)]

    @cache
    def forms_at(path: tuple[str | None, ...]) -> list[Schema]:
        """None stands for any item of a list."""
        if not path:
            return alternatives(schema, schema)
        parts = [part for form in forms_at(path[:-1]) for part in _parts_within(form, path[-1])]
        # In a recursive union many ways lead to one form, and their number multiplies at each level.
        return list({id(form): form for part in parts for form in forms_of(part)}.values())

    def read(each: Any, path: tuple[str | None, ...]) -> Any:
        if not isinstance(each, str | list | dict):
            return each
        kinds = [types_of(form) for form in forms_at(path)]
        if not kinds or not all(kinds):  # anything may stand here
            return each
        if isinstance(each, str):
            each = _parsed(each, set().union(*kinds))
        if isinstance(each, dict):
            return {name: read(inner, (*path, name)) for name, inner in each.items()}
        return [read(inner, (*path, None)) for inner in each] if isinstance(each, list) else each

    return read(value, ())


def _parts_within(form: Schema, name: str | None) -> list[Any]:
    if ("array" if name is None else "object") not in types_of(form):
        return []
    if "prefixItems" in form or "patternProperties" in form:
        return [None]
    part = form.get("items") if name is None else properties(form).get(name, form.get("additionalProperties"))
    return [] if part is False else [part]


def _parsed(text: str, types: set[str]) -> Any:
    if "string" not in types:
        with suppress(ValueError):
            if is_one_of(value := from_json(text, allow_inf_nan=False), types):
                return value
    return text
