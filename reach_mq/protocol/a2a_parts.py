"""Between JSON values and the parts of A2A's messages and artifacts. It needs the `[a2a]` extra."""

from __future__ import annotations

import base64
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import UnionType
from typing import Any

from a2a.types import Part
from google.protobuf.json_format import MessageToDict, ParseDict
from pydantic_core import from_json, to_json

from reach_mq.protocol.files import KIND

JSON = "application/json"
# The numbers of a data part are doubles, and protobuf reads only so many levels.
EXACT_INTEGERS, MAX_NESTING = 2**53, 25
#: In a file part's metadata: the param, or the key of the result, that holds the file.
PARAM = "param"

Reference = dict[str, Any]


def parts_for(value: Any, url_of: Callable[[Reference], str] | None = None) -> list[Part]:
    """Text is a text part, and other JSON a data part. Its files follow it, each as a part of its own."""
    files: list[Part] = []

    def without_files(node: Any, param: str | None) -> Any:
        if _is_file(node):
            files.append(_file_part(node, param, url_of))
            return {"filename": files[-1].filename, "mediaType": files[-1].media_type}
        if isinstance(node, dict):
            return {key: without_files(inner, param or key) for key, inner in node.items()}
        return [without_files(inner, param) for inner in node] if isinstance(node, list) else node

    rest = without_files(value, None)
    if isinstance(rest, str):
        return [Part(text=rest)]
    return files if _is_file(value) else [data_part(rest), *files]


def data_part(data: Any) -> Part:
    """What a data part would change travels as JSON text."""
    if not fits_a_data_part(data):
        return Part(text=to_json(data).decode(), media_type=JSON)
    return ParseDict({"data": data, "mediaType": JSON}, Part())


def fits_a_data_part(data: Any, integers: type | UnionType = int, depth: int = 0) -> bool:
    """In what has come out of one, a float may have been an integer."""
    if isinstance(data, dict | list):
        inner = data.values() if isinstance(data, dict) else data
        return depth < MAX_NESTING and all(fits_a_data_part(each, integers, depth + 1) for each in inner)
    is_integer = isinstance(data, integers)
    return not is_integer or abs(data) < EXACT_INTEGERS


def _is_file(node: Any) -> bool:
    return isinstance(node, dict) and node.get("kind") == KIND and bool(node.keys() & {"data", "digest"})


def _file_part(file: Reference, param: str | None, url_of: Callable[[Reference], str] | None) -> Part:
    part = Part(filename=file.get("name") or "", media_type=file.get("content_type") or "")
    if file.get("data") is None and url_of:
        part.url = url_of(file)
    else:
        part.raw = base64.b64decode(file["data"])
    if param:
        part.metadata[PARAM] = param
    return part


def is_text(part: Part) -> bool:
    return part.HasField("text") and part.media_type != JSON


def is_file(part: Part) -> bool:
    return part.HasField("raw") or part.HasField("url")


def text_in(parts: Iterable[Part], between: str = "\n") -> str:
    return between.join(part.text for part in parts if is_text(part))


def data_in(part: Part) -> Any:
    """Of a part that is neither text nor a file. JSON text that cannot be read stays text."""
    if not part.HasField("text"):
        return MessageToDict(part.data)
    with suppress(ValueError):
        return from_json(part.text, allow_inf_nan=False)
    return part.text


def reference_for(part: Part, content: bytes | None = None, **stored: Any) -> Reference:
    """A file with the part's name and type. Some agents give a path, of which only the last piece is kept."""
    name = part.filename.replace("\\", "/").rpartition("/")[2]
    inline = {} if content is None else {"data": base64.b64encode(content).decode()}
    return {"kind": KIND, "name": name or None, "content_type": part.media_type or None, **inline, **stored}
