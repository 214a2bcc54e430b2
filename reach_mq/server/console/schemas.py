"""A JSON Schema as a table, and as a first draft of params. Any agent may have written it, so nothing is assumed."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from pydantic_core import to_json

from reach_mq.directory.views import Capability
from reach_mq.protocol.json_schema import Schema, plain, properties, required, target

MAX_DEPTH, MAX_FIELDS = 5, 300
EACH = None  # in a path: any item of a list
_BLANKS: dict[str, Any] = {"string": "", "integer": 0, "number": 0, "boolean": False}
_LIMITS = {
    "minimum": "at least {}",
    "exclusiveMinimum": "above {}",
    "maximum": "at most {}",
    "exclusiveMaximum": "below {}",
    "multipleOf": "a multiple of {}",
    "minLength": "at least {} characters",
    "maxLength": "at most {} characters",
    "minItems": "at least {} items",
    "maxItems": "at most {} items",
    "pattern": "matching `{}`",
    "format": "as {}",
}
_SAMPLES = {"date": "2030-12-31", "date-time": "2030-12-31T09:30:00Z", "time": "09:30:00"}

Path = tuple[str | None, ...]


class Field(NamedTuple):
    path: Path
    about: Schema  # with its reference followed, and without an option of null
    type: str
    required: bool  # within its object

    @property
    def name(self) -> str:
        return "".join("[]" if part is EACH else f".{part}" for part in self.path).removeprefix(".")

    @property
    def default(self) -> str | None:
        return to_json(self.about["default"]).decode() if "default" in self.about else None

    @property
    def description(self) -> str:
        return str(self.about.get("description", ""))

    @property
    def limits(self) -> str:
        limits = [words.format(self.about[key]) for key, words in _LIMITS.items() if key in self.about]
        sample = _SAMPLES.get(str(self.about.get("format")))
        return ", ".join([*limits, f"such as {sample}"] if sample else limits)


def whole(schema: Schema) -> Field:
    return Field((), plain(schema, schema), _type(schema, schema), True)


def fields(schema: Schema) -> list[Field]:
    """Each is followed by those within it."""
    return list(islice(_below(whole(schema), schema, []), MAX_FIELDS))


def _below(field: Field, root: Schema, above: list[Any]) -> Iterator[Field]:
    about, path = field.about, field.path
    if isinstance(about.get("items"), dict):
        about, path = plain(about["items"], root), (*path, EACH)
    named, needed = properties(about), required(about)
    # A model may hold others of its own kind.
    if len(above) < MAX_DEPTH and not any(named is each for each in above):
        for name, given in named.items():
            yield (inner := Field((*path, name), plain(given, root), _type(given, root), name in needed))
            yield from _below(inner, root, [*above, named])


def example(capability: Capability) -> str:
    objects: dict[Path, dict[str | None, Any]] = {(): {}}
    for field in fields(capability.input_schema):
        if field.required and (parent := objects.get(field.path[:-1])) is not None:
            parent[field.path[-1]] = blank = _blank(field)
            if isinstance(blank, dict):
                objects[field.path] = blank
    if capability.text_param and capability.examples:
        objects[()][capability.text_param] = capability.examples[0]
    return to_json(objects[()], indent=2).decode()


def _blank(field: Field) -> Any:
    match field.about:
        case {"const": value} | {"enum": [value, *_]}:
            return value
        case {"type": "object"}:
            return {}
        case {"type": "array"}:
            return []
    return _BLANKS.get(str(field.about.get("type")))


def _type(about: Any, root: Schema) -> str:
    match about:
        case {"enum": list(values)}:
            return " | ".join(to_json(value).decode() for value in values)
        case {"const": value}:
            return to_json(value).decode()
        case {"$ref": str(reference)}:
            choices = target(reference, root).get("enum")
            return (
                _type({"enum": choices}, root) if isinstance(choices, list) else reference.rpartition("/")[2]
            )
        case {"anyOf": list(options)} | {"oneOf": list(options)}:
            return " | ".join(_type(option, root) for option in options)
        case {"type": "array", "items": dict(items)} if items:
            return f"list of {_type(items, root)}"
        case {"type": list(names)}:
            return " | ".join(map(str, names))
        case {"type": str(name)}:
            return name
    return "any"
