"""Paths into JSON values: following one, hiding what it names, keeping only what it names."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Final

from pydantic import PlainValidator

from reach_mq.manifest.reader import MAX_NESTING, spelling

Steps = tuple[str, ...]

MISSING: Final = object()
MASK = "***"


def split(text: Any) -> Steps:
    """`cards[0].number` and `cards.0.number` are the same three steps."""
    text = spelling(text)
    if not isinstance(text, str):
        raise ValueError("Expected a path, such as `payload.order_id`.")
    if separator := re.search("[,，、]", text):
        raise ValueError(f"A path cannot hold `{separator[0]}`. Write several as [a, b], with plain commas.")
    steps = tuple(re.sub(r"\[([0-9]+|\*)\]", r".\1", text).split("."))
    if not all(steps) or len(steps) > MAX_NESTING:
        raise ValueError(f"`{text:.100}` is not a path. Join 1 to {MAX_NESTING} keys or indexes with dots.")
    return steps


def _split_reference(text: Any) -> Steps:
    if not isinstance(text, str):
        raise ValueError("Expected a path, such as `payload.order_id`. Write a constant as `{value: ...}`.")
    steps = split(text)
    if "*" in steps:
        raise ValueError("`*` works only in `mask` and `allow_fields`. To visit each element use `for_each`.")
    return steps


FieldPath = Annotated[Steps, PlainValidator(split)]
Reference = Annotated[Steps, PlainValidator(_split_reference)]


def show(steps: Steps) -> str:
    return ".".join(steps)


def is_index(step: str) -> bool:
    return step.isascii() and step.isdigit() and len(step) < 10


def follow(value: Any, steps: Steps) -> Any:
    """What stands at `steps`, or MISSING. Only keys and indexes are followed, never attributes."""
    for step in steps:
        if isinstance(value, Mapping) and step in value:
            value = value[step]
        elif isinstance(value, list) and is_index(step) and int(step) < len(value):
            value = value[int(step)]
        else:
            return MISSING
    return value


def mask(value: Any, paths: Sequence[Steps]) -> Any:
    """A copy of `value` with `***` at each of `paths`."""
    if () in paths:
        return MASK
    if paths and isinstance(value, dict):
        return {key: mask(inner, _below_key(paths, key)) for key, inner in value.items()}
    if paths and isinstance(value, list):
        return [mask(inner, _below_index(paths, index)) for index, inner in enumerate(value)]
    return value


def keep(value: Any, paths: Sequence[Steps]) -> Any:
    """A copy of `value` that holds nothing but `paths`; MISSING if they cannot lead into it."""
    if () in paths:
        return value
    if paths and isinstance(value, dict):
        fields = ((key, keep(inner, _below_key(paths, key))) for key, inner in value.items())
        return {key: inner for key, inner in fields if inner is not MISSING}
    if paths and isinstance(value, list):
        items = (keep(inner, _below_index(paths, index)) for index, inner in enumerate(value))
        return [inner for inner in items if inner is not MISSING]
    return MISSING


def _below_key(paths: Sequence[Steps], key: str) -> list[Steps]:
    return [path[1:] for path in paths if path[0] in (key, "*")]


def _below_index(paths: Sequence[Steps], index: int) -> list[Steps]:
    # A key that meets a list applies to each element, so that a forgotten `*` leaks nothing.
    passing = [path for path in paths if path[0] != "*" and not is_index(path[0])]
    return passing + _below_key(paths, str(index))
