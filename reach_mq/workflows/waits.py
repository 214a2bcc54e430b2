"""Reads the forms in which people write a wait's signal and its question."""

from __future__ import annotations

import re
from typing import Any

# A question is mostly text. So only what cannot be meant as text is taken for a path.
PATH = re.compile(r"(payload|[\w-]+\.output)([.\[]\S+)?")
DURATION = re.compile(r"[0-9.]+ ?(ms|s|m|h|d|(sec|second|min|minute|hour|day)s?)?")


def as_mapping(written: Any) -> Any:
    """`wait: approval` names its signal. `wait: true` leaves that to the node's id."""
    if written is True or written is None:
        return {}
    if written is False or isinstance(written, list):
        raise ValueError("Name one signal, as in `wait: approval`, or remove `wait`.")
    return written if isinstance(written, dict) else {"name": written}


def check_signal(name: str) -> str:
    if DURATION.fullmatch(name):
        raise ValueError("`wait` names a signal, as in `wait: approval`. To let time pass, use `sleep_ms`.")
    if PATH.fullmatch(name):
        raise ValueError("A signal's name is fixed, and cannot be a path. Write it as in `wait: approval`.")
    if not re.fullmatch(r"\w[\w.:-]{0,199}", name):
        raise ValueError(
            "Name the signal with up to 200 letters, digits and `_-.:`, as in `wait: approval`. "
            "Text for people goes in `question`."
        )
    return name


def is_one_value(question: Any) -> bool:
    return not isinstance(question, dict) or set(question) in ({"ref"}, {"ref", "default"}, {"value"})


def as_source(written: Any) -> Any:
    is_source = isinstance(written, dict) or (isinstance(written, str) and PATH.fullmatch(written))
    return written if is_source else {"value": written}
