"""Reading a JSON Schema. Any agent may have written it, so a part that makes no sense counts as saying nothing."""

from __future__ import annotations

from typing import Any

from reach_mq.protocol.files import KIND

Schema = dict[str, Any]

MAX_HOPS = 20  # references may go in a circle
JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", str: "string"}


def target(reference: str, root: Schema) -> Schema:
    """The part of `root` that a `$ref` names. Nothing is ever fetched."""
    from referencing import Registry  # slow to import, and many schemas have no reference
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    try:
        found = Registry().resolver_with_root(DRAFT202012.create_resource(root)).lookup(reference).contents
    except (Unresolvable, AttributeError, TypeError, ValueError):
        return {}
    return found if isinstance(found, dict) else {}


def plain(part: Any, root: Schema) -> Schema:
    """The schema behind references and "or null", which is how pydantic writes models and options."""
    for _ in range(MAX_HOPS):
        match part:
            case {"$ref": str(reference), **rest}:
                part = target(reference, root) | rest
            case {"anyOf": [dict(one), {"type": "null"}] | [{"type": "null"}, dict(one)], **rest}:
                part = one | rest
            case {"allOf": [dict(one)], **rest} | {"anyOf": [dict(one)], **rest}:
                part = one | rest
            case dict():
                return part
    return {}


def alternatives(part: Any, root: Schema) -> list[Schema]:
    """The forms that a value may take, with references followed and choices spread out."""
    found: list[Schema] = []
    followed, pending = set(), [part]
    while pending:
        each = pending.pop()
        each = each if isinstance(each, dict) else {}
        choices = [choice for word in ("anyOf", "oneOf", "allOf") for choice in _listed(each.get(word))]
        if isinstance(reference := each.get("$ref"), str):
            if reference not in followed:
                followed.add(reference)
                pending.append(target(reference, root))
        elif not choices or "properties" in each:
            found.append(each)
        pending += reversed(choices)
    return found or [{}]


def types_of(form: Schema) -> set[str]:
    """The JSON types that one of the `alternatives` allows. Empty if it does not say."""
    declared = form.get("type")
    values = [*_listed(form.get("enum")), *([form["const"]] if "const" in form else [])]
    named = {declared} if isinstance(declared, str) else set(map(str, _listed(declared)))
    return named or set(map(type_of, values))


def type_of(value: Any) -> str:
    return JSON_TYPES.get(type(value), "null")


def is_one_of(value: Any, types: set[str]) -> bool:
    kind = type_of(value)
    return kind in types or (kind == "integer" and "number" in types)


def properties(form: Schema) -> Schema:
    found = form.get("properties")
    return found if isinstance(found, dict) else {}


def required(form: Schema) -> list[str]:
    return [name for name in _listed(form.get("required")) if isinstance(name, str)]


def takes_a_file(part: Any, root: Schema) -> bool:
    kinds = [properties(form).get("kind") for form in alternatives(part, root)]
    return any(isinstance(kind, dict) and kind.get("const") == KIND for kind in kinds)


def takes_a_list_of_files(part: Any, root: Schema) -> bool:
    """Whether it may be a list of `File`s."""
    return any(takes_a_file(form.get("items"), root) for form in alternatives(part, root))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
