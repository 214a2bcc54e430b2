"""Reads YAML or JSON into plain data, and remembers where each value stands.

YAML 1.1 reads `no` as false, `007` as 7 and `12:30` as 750. Here an unquoted scalar is a number only if JSON
would say so, and keys are always text.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from typing import Any

import yaml

MAX_BYTES = 2**20
MAX_VALUES = 100_000
MAX_NESTING = 40

Location = tuple[str | int, ...]
Position = tuple[int, int]

_TOO_DEEP = f"Values are nested deeper than the limit of {MAX_NESTING}."
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,99})(?P<fraction>(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)")
_CONSTANTS = {
    spell(word): value
    for word, value in {"true": True, "false": False, "null": None, "~": None, "": None}.items()
    for spell in (str.lower, str.title, str.upper)
}
_BACKSLASH_OR_SURROGATES = re.compile(r"\\\\|(\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})", re.IGNORECASE)
_SLIPS = {
    r"\b(cron|every): +(@|\*(?!\w))": 'Quote the expression, as in `cron: "*/5 * * * *"` or `cron: "@daily"`.',
    r"^```": "Remove the Markdown fence.",
    r"^\s*//": "`//` starts no comment here.",
    r",\s*[]}]": "Remove the comma before the closing bracket.",
    r"^[ -]*\w+：": "After a key write `: `, not the full-width `：`.",
    r":[\xa0\u3000]": "After `:` write a plain space, not a no-break or wide one.",
    r"^ *[\t\xa0\u3000](?!\s*[\"{}\]])": "Indent with plain spaces, not tabs or wide spaces.",
}


class Unreadable(Exception):
    def __init__(self, message: str, position: Position) -> None:
        super().__init__(message)
        self.position = position


class Spelled(float):
    """A number that remembers how it was written, because `1.10` may turn out to be a version."""

    text: str


def spelling(value: Any) -> Any:
    """A number or boolean as the word that was written. Anything else is returned as it is."""
    if isinstance(value, Spelled):
        return value.text
    return json.dumps(value) if isinstance(value, int | float) else value


def parse(text: str, *, is_json: bool = False) -> tuple[Any, dict[Location, Position]]:
    """The data in `text`, and the line and column of each value in it."""
    if is_json:
        text = _json_as_yaml(text)
    builder = _Builder(_expand_aliases(yaml.parse(text, _LOADER)))
    try:
        return builder.document(), builder.positions
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line, column = (mark.line, mark.column) if mark else (0, 0)
        raise Unreadable(_explain(error, text.split("\n")[: line + 1]), (line + 1, column + 1)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, text.find(chr(error.character)))
        message = f"The control character U+{error.character:04X} is not allowed. Remove it."
        raise Unreadable(message, (line + 1, 1)) from None


def _explain(error: yaml.MarkedYAMLError, lines: list[str]) -> str:
    if "nesting depth" in str(error.problem):  # the parser looks ahead, and may meet its own limit first
        return _TOO_DEEP
    message = f"This is not valid YAML: {error.problem}"
    if error.context and error.context_mark:
        message += f" ({error.context} from line {error.context_mark.line + 1})"
    return f"{message}.{_likely_cause(lines)}"


def _likely_cause(lines: list[str]) -> str:
    """`lines` end with the one that the parser stopped at. It is not quoted, as it may hold a secret."""
    nearby = "\n".join(lines[-2:])
    return next((f" {fix}" for sign, fix in _SLIPS.items() if re.search(sign, nearby, re.MULTILINE)), "")


def _json_as_yaml(text: str) -> str:
    """JSON is YAML, which gives positions, but for tabs and for emoji escaped as two halves."""
    try:
        json.loads(text, parse_int=str)
    except json.JSONDecodeError as error:
        cause = _likely_cause(text[: error.pos + 3].split("\n"))
        raise Unreadable(
            f"This is not valid JSON: {error.msg}.{cause}", (error.lineno, error.colno)
        ) from None
    except RecursionError:
        pass  # the builder refuses it, with a position
    return _BACKSLASH_OR_SURROGATES.sub(
        lambda match: json.loads(f'"{match[1]}"') if match[1] else match[0], text.replace("\t", " ")
    )


def _position(event: Any) -> Position:
    return event.start_mark.line + 1, event.start_mark.column + 1


def _expand_aliases(events: Iterator[Any]) -> Iterator[Any]:
    """Replay the events of its anchor for each alias, so that the limits count what the file expands to."""
    seen: list[Any] = []
    anchors: dict[str | None, slice] = {}
    unclosed: list[tuple[str | None, int]] = []
    characters = 0
    for event in events:
        batch = [event]
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                message = f"No finished `&{event.anchor}` stands above. Quote text that starts with `*`."
                raise Unreadable(message, _position(event))
            batch = seen[anchors[event.anchor]]
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = slice(len(seen), len(seen) + 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, len(seen)))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unclosed.pop()
            anchors[anchor] = slice(start, len(seen) + 1)
        elif not isinstance(event, yaml.StreamEndEvent):
            continue
        seen += batch
        characters += sum(len(getattr(one, "value", "")) for one in batch)
        if len(seen) > MAX_VALUES or characters > MAX_BYTES:
            limit = f"{MAX_VALUES:,} values or {MAX_BYTES // 2**20} MiB"
            message = f"The file is too large: with its aliases expanded it passes the limit of {limit}."
            raise Unreadable(message, _position(event))
        yield from batch


class _Builder:
    def __init__(self, events: Iterator[Any]) -> None:
        self.events = events
        self.positions: dict[Location, Position] = {}

    def document(self) -> Any:
        first = next(self.events)
        if isinstance(first, yaml.StreamEndEvent):
            return None
        data = self.value(first, ())
        for event in self.until(yaml.StreamEndEvent):
            if getattr(event, "value", None) != "":  # a `---` at the very end is harmless
                raise Unreadable("A second document starts here. Give each its own file.", _position(event))
        return data

    def until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := next(self.events), end):
            yield event

    def value(self, event: Any, at: Location) -> Any:
        self.positions.setdefault(at, _position(event))
        if len(at) > MAX_NESTING:
            raise Unreadable(_TOO_DEEP, _position(event))
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            message = f"The tag `{event.tag}` is not supported. Quote text that starts with `!`."
            raise Unreadable(message, _position(event))
        if isinstance(event, yaml.MappingStartEvent):
            return self.mapping(at)
        if isinstance(event, yaml.SequenceStartEvent):
            items = enumerate(self.until(yaml.SequenceEndEvent))
            return [self.value(item, (*at, index)) for index, item in items]
        return event.value if event.style or event.tag else _unquoted(event.value)

    def mapping(self, at: Location) -> dict[str, Any]:
        data: dict[str, Any] = {}
        for key in self.until(yaml.MappingEndEvent):
            if not isinstance(key, yaml.ScalarEvent):
                raise Unreadable("A key must be text. Quote a value that holds `{` or `[`.", _position(key))
            here = (*at, key.value)
            if key.value in data:
                message = f"Duplicate key `{key.value}`: line {self.positions[here][0]} has it too. Keep one."
                raise Unreadable(message, _position(key))
            self.positions[here] = _position(key)
            data[key.value] = self.value(next(self.events), here)
        merged = data.pop("<<", [])
        for defaults in merged if isinstance(merged, list) else [merged]:
            if not isinstance(defaults, dict):
                raise Unreadable("`<<` merges mappings only.", self.positions[(*at, "<<")])
            data = defaults | data
        return data


def _unquoted(text: str) -> Any:
    number = _NUMBER.fullmatch(text)
    if not number or not math.isfinite(float(text)):
        return _CONSTANTS.get(text, text)
    if not number["fraction"]:
        return int(text)
    spelled = Spelled(text)
    spelled.text = text
    return spelled
