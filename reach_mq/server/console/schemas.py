"""A JSON Schema as a table, and as a first draft of params. Any agent may have written it, so nothing is assumed."""

from __future__ import annotations

from typing import Any, NamedTuple

from pydantic_core import to_json

from reach_mq.directory.views import Capability

_BLANKS: dict[str, Any] = {
    "string": "",
    "integer": 0,
    "number": 0,
    "boolean": False,
    "array": [],
    "object": {},
}


class Field(NamedTuple):
    name: str
    type: str
    required: bool
    default: str | None
    description: str


def fields(schema: dict[str, Any]) -> list[Field]:
    properties, required = schema.get("properties"), schema.get("required")
    return [
        Field(
            name,
            _type(about),
            isinstance(required, list) and name in required,
            to_json(about["default"]).decode() if "default" in about else None,
            str(about.get("description", "")),
        )
        for name, given in (properties.items() if isinstance(properties, dict) else ())
        for about in [given if isinstance(given, dict) else {}]
    ]


def example(capability: Capability) -> str:
    params = {
        field.name: _BLANKS.get(field.type) for field in fields(capability.input_schema) if field.required
    }
    if capability.text_param and capability.examples:
        params[capability.text_param] = capability.examples[0]
    return to_json(params, indent=2).decode()


def _type(about: Any) -> str:
    match about:
        case {"enum": list(values)}:
            return " | ".join(to_json(value).decode() for value in values)
        case {"$ref": str(reference)}:
            return reference.rpartition("/")[2]
        case {"anyOf": list(options)} | {"oneOf": list(options)}:
            return " | ".join(map(_type, options))
        case {"type": list(names)}:
            return " | ".join(map(str, names))
        case {"type": str(name)}:
            return name
    return "any"
