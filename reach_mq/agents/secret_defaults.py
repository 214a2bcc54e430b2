"""Keeps secrets out of the schemas, which every caller can read."""

from __future__ import annotations

from typing import Any

from pydantic_core import to_json

from reach_mq.protocol.json_schema import Schema, target

_STARS = b"**********"  # as pydantic writes a secret


def without_secret_defaults(schema: dict[str, Any]) -> dict[str, Any]:
    """A default goes if it holds a secret, or is plain text for a type that does, which pydantic would show."""
    definitions = schema.get("$defs", {})
    for owner in (schema, *definitions.values()):
        for field in (*owner.get("properties", {}).values(), *owner.get("prefixItems", ())):
            default = field.get("default") if isinstance(field, dict) else None
            if default and (_STARS in to_json(default) or holds_a_secret(field, schema)):
                del field["default"]
    return schema


def holds_a_secret(field: Schema, root: Schema) -> bool:
    followed, stack = set(), list[Any]([field])
    while stack:
        node = stack.pop()
        if isinstance(node, list):
            stack += node
        elif isinstance(node, dict):
            if node.get("format") == "password":
                return True
            stack += node.values()
            if isinstance(reference := node.get("$ref"), str) and reference not in followed:
                followed.add(reference)
                stack.append(target(reference, root))
    return False
