"""Turns the parts of a message into a task's params, or into a signal's data."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from a2a.types import Part
from pydantic import TypeAdapter, ValidationError

from reach_mq.protocol import a2a_parts
from reach_mq.protocol.a2a_parts import JSON, PARAM, Reference, is_file, is_text, text_in
from reach_mq.protocol.errors import ReachError
from reach_mq.protocol.json_schema import (
    Schema,
    plain,
    properties,
    required,
    takes_a_file,
    takes_a_list_of_files,
)
from reach_mq.protocol.tool_schema import decoded

_OUR_FILE = re.compile(r"/v1/files/([0-9a-f]{64})\?size=(\d{1,18})$")
_BOOLEAN = TypeAdapter(bool)


def params_in(parts: Sequence[Part], schema: Schema, text_param: str | None = None) -> dict[str, Any]:
    """Data parts are the params. Text and files go to the params that take them."""
    params: dict[str, Any] = {}
    for data in _data(parts):
        if not isinstance(data, dict):
            raise _invalid('A data part holds params by name, as in {"city": "Oslo"}.')
        params |= data
    params |= _files_by_param(parts, schema)
    if text := text_in(parts):
        params |= _text_by_param(text, schema, text_param, params)
    read: dict[str, Any] = decoded(params, schema)
    return read


def answer_in(parts: Sequence[Part], schema: Schema | None) -> Any:
    root = schema or {}
    data, files = _data(parts), [_file(part) for part in parts if is_file(part)]
    if files and takes_a_list_of_files(root, root):
        return files
    if files and takes_a_file(root, root) and len(files) == 1:
        return files[0]
    if properties(plain(root, root)):
        return params_in(parts, root)
    values = [*data, *files, *filter(None, [text_in(parts)])]
    if len(values) > 1 and root:
        raise _invalid("This wait takes one value. Send it as one text, data part or file.")
    return values if len(values) > 1 else _as_typed(values[0] if values else "", root, root)


def _data(parts: Sequence[Part]) -> list[Any]:
    found = []
    for part in parts:
        if not part.WhichOneof("content"):
            raise _invalid("Each part needs one of `text`, `data`, `raw` and `url`.")
        if not (is_text(part) or is_file(part)):
            found.append(a2a_parts.data_in(part))
            if part.HasField("data") and not a2a_parts.fits_a_data_part(found[-1], int | float):
                raise _invalid(
                    "A data part rounds integers from 2**53 on, and takes 25 levels. "
                    f"Send this JSON as a text part with the `mediaType` {JSON}."
                )
    return found


def _text_by_param(
    text: str, schema: Schema, text_param: str | None, given: dict[str, Any]
) -> dict[str, Any]:
    whole = plain(schema, schema)
    fields, missing = properties(whole), [name for name in required(whole) if name not in given]
    # Many clients can send nothing but text. JSON with just the params' names is no doubt meant as those.
    data = decoded(text, {"type": "object"})
    if isinstance(data, dict) and data and set(missing) <= data.keys() <= fields.keys():
        return data
    name = text_param if text_param and text_param not in given else missing[0] if len(missing) == 1 else None
    if name:
        return {name: _as_typed(text, fields.get(name), schema)}
    if not missing and (given or not fields):
        return {}  # such as "Please book this" beside the params, or "Go" to a skill that has none
    raise ReachError(
        "unsupported_media_type",
        f"No one param takes this text. Send a data part with: {', '.join(missing or fields):.500}.",
    )


def _as_typed(value: Any, part: Any, root: Schema) -> Any:
    """People answer "yes" to a question."""
    if isinstance(value, str) and plain(part, root).get("type") == "boolean":
        try:
            return _BOOLEAN.validate_python(value.strip().rstrip(".!"))
        except ValidationError:
            raise _invalid(
                'This text does not fit. Answer just "yes" or "no", or send a data part.'
            ) from None
    return decoded(value, root) if part is root else value


def _files_by_param(parts: Sequence[Part], schema: Schema) -> dict[str, Any]:
    fields = properties(plain(schema, schema))
    lists = [name for name, field in fields.items() if takes_a_list_of_files(field, schema)]
    names = [name for name, field in fields.items() if name in lists or takes_a_file(field, schema)]
    found: dict[str, Any] = {}
    for part in filter(is_file, parts):
        if not names:
            raise ReachError("unsupported_media_type", "No param takes a file. Send text or a data part.")
        name = part.metadata[PARAM] if PARAM in part.metadata else names[0] if len(names) == 1 else None
        if not isinstance(name, str) or name not in names:
            raise _invalid(f"Give each file's param as `{PARAM}` in its metadata: {', '.join(names)}.")
        if name in lists:
            found.setdefault(name, []).append(_file(part))
        elif name in found:
            raise _invalid(f"`{name}` takes one file.")
        else:
            found[name] = _file(part)
    return found


def _file(part: Part) -> Reference:
    if part.HasField("raw"):
        return a2a_parts.reference_for(part, part.raw)
    if ours := _OUR_FILE.search(part.url):
        return a2a_parts.reference_for(part, digest=ours[1], size=int(ours[2]))
    # Otherwise any caller could read what only the gateway can reach.
    raise _invalid(
        "The gateway fetches no URL. Send the file's bytes as `raw`, or upload it to POST /v1/files "
        "and put the answer into a data part."
    )


def _invalid(message: str) -> ReachError:
    return ReachError("invalid_params", message)
