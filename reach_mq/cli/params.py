"""Params from the command line: `KEY=VALUE`, `--params` and `--each`."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json

from reach_mq.protocol.errors import ConfigError
from reach_mq.protocol.json_schema import (
    alternatives,
    is_one_of,
    takes_a_file,
    takes_a_list_of_files,
    types_of,
)

if TYPE_CHECKING:
    from reach_mq.files.file import File


def from_option(source: str | None) -> dict[str, Any]:
    """`--params`: JSON, `@file`, or `-` for standard input."""
    return {} if source is None else _object(*_read(source, "--params"))


def any_json(source: str, option: str) -> Any:
    """As `from_option`, for a value of any type."""
    return _json(*_read(source, option), """Write a value such as true, '"text"' or '{"n": 3}'""")


def _read(source: str, option: str) -> tuple[bytes, str]:
    """The bytes, and what to call them in an error."""
    if source == "-":
        return sys.stdin.buffer.read(), "Standard input"
    if not source.startswith("@"):
        return source.encode(errors="surrogateescape"), option
    try:
        return Path(source[1:]).expanduser().read_bytes(), source[1:]
    except OSError as error:
        raise ConfigError(f"Cannot read {source[1:]}: {error.strerror}.") from None


def from_lines(path: Path) -> Iterator[dict[str, Any]]:
    """`--each`: one object a line. Blank lines are skipped."""
    try:
        with path.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    yield _object(line.encode(), f"{path}, line {number},")
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8. Save it as UTF-8.") from None


def _json(data: bytes, source: str, advice: str) -> Any:
    try:
        return from_json(data.decode("utf-8-sig"), allow_inf_nan=False)
    except UnicodeDecodeError:
        raise ConfigError(f"{source} is not UTF-8. Save it as UTF-8.") from None
    except ValueError as error:
        raise ConfigError(f"{source} is not JSON: {error}. {advice}, without comments or NaN.") from None


def _object(data: bytes, source: str) -> dict[str, Any]:
    value = _json(data, source, 'Write one object, as in {"n": 3}')
    if not isinstance(value, dict):
        raise ConfigError(f'{source} must be a JSON object of params, as in {{"n": 3}}.')
    return value


def split_pairs(pairs: Sequence[str], option: str = "--params") -> dict[str, str]:
    found: dict[str, str] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not key or not equals:
            raise ConfigError(
                f"`{pair:.80}` is not KEY=VALUE. Quote a value with spaces, and pass JSON with {option}."
            )
        if key in found:
            raise ConfigError(f'`{key}` is given twice. For a list, write {key}=\'["a", "b"]\'.')
        found[key] = text
    return found


def meta_from(pairs: Sequence[str] | None) -> dict[str, str]:
    """`--meta`. The messages quote no value, since it may be a credential."""
    found = [pair.partition("=") for pair in pairs or ()]
    if not all(key and equals for key, equals, _ in found):
        raise ConfigError("--meta takes KEY=VALUE, as in --meta tenant=acme.")
    if len(meta := {key: value for key, _, value in found}) < len(found):
        raise ConfigError("--meta has the same key twice.")
    return meta


def typed(texts: dict[str, str], schema: dict[str, Any]) -> dict[str, Any]:
    """Each value as the schema has it. Where the schema is silent, valid JSON is JSON and the rest is text."""
    specs = schema.get("properties", {})
    return {key: _value(text, _types(specs.get(key), schema)) for key, text in texts.items()}


def _value(text: str, types: set[str]) -> Any:
    if "file" in types and text.startswith("@"):
        return _file(text[1:])
    value = _convert(text, types)
    if "files" in types and text.startswith("@"):
        return [_file(text[1:])]
    if "files" in types and isinstance(value, list):
        return [_file(each[1:]) if isinstance(each, str) and each.startswith("@") else each for each in value]
    return value


def _file(path: str) -> File:
    from reach_mq.files.file import File

    try:
        return File.from_path(path)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None


def _convert(text: str, types: set[str]) -> Any:
    if text == "null" and "null" in types:
        return None
    if types and types <= {"string", "null"}:
        return text
    with suppress(ValueError):
        value = from_json(text.lower() if "boolean" in types else text, allow_inf_nan=False)
        if "string" not in types or is_one_of(value, types - {"string"}):
            return value if not isinstance(value, str | list | dict) else from_json(text)
    if types & {"integer", "number"} and "string" not in types:
        with suppress(ValueError):
            return int(text)  # as in 007
    return text


def _types(spec: Any, root: dict[str, Any]) -> set[str]:
    """Beside the types of JSON, `file` and `files` stand for a `File` and for a list of them."""
    found = set().union(*map(types_of, alternatives(spec, root)))
    found |= {"file"} if takes_a_file(spec, root) else set()
    return found | ({"files"} if takes_a_list_of_files(spec, root) else set())
