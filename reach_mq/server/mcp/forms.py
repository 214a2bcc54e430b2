"""A wait as a form of MCP, which has only flat fields. A value that no field can hold is typed as JSON."""

from __future__ import annotations

from typing import Any

from reach_mq.agents.secret_defaults import holds_a_secret
from reach_mq.protocol.codec import as_text
from reach_mq.protocol.files import mentions_files
from reach_mq.protocol.json_schema import Schema, plain, properties, required
from reach_mq.protocol.messages import Wait
from reach_mq.protocol.tool_schema import decoded

ONLY_FIELD = "answer"
_FORMATS = ("email", "uri", "date", "date-time")
_WORDS = {
    "string": ("minLength", "maxLength"),
    "integer": ("minimum", "maximum"),
    "number": ("minimum", "maximum"),
    "boolean": (),
}


def fits_a_form(wait: Wait) -> bool:
    """MCP forbids asking for a secret in a form, and has no field for a file."""
    schema = wait.schema or {}
    return not holds_a_secret(schema, schema) and not mentions_files(schema)


def form_for(wait: Wait) -> Schema:
    root = wait.schema or {}
    if not (fields := properties(whole := plain(root, root))):
        fields, whole = {ONLY_FIELD: root or {"type": "string"}}, {"required": [ONLY_FIELD] if root else []}
    flat = {name: _field(plain(part, root)) for name, part in fields.items()}
    return {"type": "object", "properties": flat, "required": required(whole)}


def data_from(wait: Wait, content: dict[str, Any]) -> Any:
    root = wait.schema or {}
    given = {name: value for name, value in content.items() if value is not None}
    return decoded(given if properties(plain(root, root)) else given.get(ONLY_FIELD), root)


def _field(part: Schema) -> Schema:
    labels: Schema = {word: str(part[word]) for word in ("title", "description") if word in part}
    kind, choices = part.get("type"), [part["const"]] if "const" in part else part.get("enum")
    default = {} if part.get("default") is None else {"default": part["default"]}
    if isinstance(choices, list):
        chosen = {word: as_text(value) for word, value in default.items()}
        return {**labels, "type": "string", "enum": list(map(as_text, choices)), **chosen}
    if isinstance(kind, str) and kind in _WORDS:
        limits = {word: part[word] for word in _WORDS[kind] if word in part}
        known_format = {"format": part["format"]} if part.get("format") in _FORMATS else {}
        return {**labels, "type": kind, **limits, **known_format, **default}
    if kind in ("object", "array"):
        labels["description"] = f"{labels.get('description', '')} Write it as a JSON {kind}.".strip()
    return {**labels, "type": "string"}
