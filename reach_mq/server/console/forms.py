"""A form for a JSON Schema, and the data in such a form.

Each input's name says its kind and its place in the data. So a form can be read after its wait has closed.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json, to_json

from reach_mq.protocol.errors import ConfigError
from reach_mq.server.console import schemas
from reach_mq.server.console.schemas import Field, Path

DAMAGED = "This form is damaged. Reload the page, and send it again."


class Input(NamedTuple):
    widget: Literal["object", "text", "number", "choice", "json"]
    field: Field
    choices: tuple[tuple[str, str], ...] = ()  # each as JSON, and as it is shown

    @property
    def name(self) -> str:
        kind = self.widget if self.widget in ("text", "number") else "json"
        return f"{kind}:{to_json(self.field.path).decode()}"


def inputs(schema: dict[str, Any] | None) -> list[Input]:
    """What has no input of its own kind, such as a list or an optional object, is typed as JSON."""
    whole = schemas.whole(schema or {})._replace(required=bool(schema))
    found: list[Input] = []
    opened: set[Path] = set()
    every = [whole, *schemas.fields(schema or {})]
    has_listed_fields = {field.path[:-1] for field in every[1:]}
    for field in every:
        if field.path and field.path[:-1] not in opened:
            continue
        if field.required and field.path in has_listed_fields:
            opened.add(field.path)
            found.append(Input("object", field))
        else:
            found.append(_input_for(field))
    return found


def _input_for(field: Field) -> Input:
    match field.about:
        case {"enum": list(values)}:
            choices = ((to_json(each).decode(), each if isinstance(each, str) else None) for each in values)
            return Input("choice", field, tuple((data, shown or data) for data, shown in choices))
        case {"type": "boolean"}:
            return Input("choice", field, (("true", "Yes"), ("false", "No")))
        case {"type": "integer" | "number"}:
            return Input("number", field)
        case {"type": "string"}:
            return Input("text", field)
    return Input("json", field)


def data_in(form: Iterable[tuple[str, Any]]) -> Any:
    """Empty inputs are left out. None if nothing was filled in."""
    top: dict[str, Any] = {"data": None}
    for name, text in form:
        kind, _, place = name.partition(":")
        if kind not in ("text", "number", "json") or not isinstance(text, str) or not text.strip():
            continue
        try:
            path = ["data", *from_json(place)]
            parent = top
            for part in path[:-1]:
                parent = parent[part]
            parent[path[-1]] = None
        except (ValueError, TypeError, LookupError):
            raise ConfigError(DAMAGED) from None
        parent[path[-1]] = _value(kind, text, ".".join(map(str, path[1:])) or "the answer")
    return top["data"]


def _value(kind: str, text: str, name: str) -> Any:
    if kind == "text":
        return text.strip().replace("\r\n", "\n")  # a browser sends each line break so, whatever was typed
    if kind == "json":
        return json_in(text, f"`{name:.100}` is", blank=None)
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    raise ConfigError(f"`{name:.100}` is not a number. Write it as in 1250 or 12.5, without commas.")


def json_in(text: str, subject: str, *, blank: Any) -> Any:
    try:
        text = text.removeprefix("\ufeff").strip()
        return from_json(text, allow_inf_nan=False) if text else blank
    except ValueError as error:
        hint = 'Write it as in {"text": "hello"}, ["a", "b"] or "hello", with straight double quotes.'
        raise ConfigError(f"{subject} not JSON: {error}. {hint}") from None
