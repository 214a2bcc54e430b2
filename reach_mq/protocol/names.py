"""The rules for names, and the ids that are derived from other values."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable
from typing import Any

from reach_mq.protocol.errors import ConfigError

CALLBACK = "reach.callback"
ROUTE = "reach.route"

_CANONICAL = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False)
_CAPABILITY = re.compile(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*")
# Both parts of a pool go into a queue's name, which has 255 bytes and which pamqp limits to ASCII.
POOL_PART = r"[A-Za-z0-9_.+-]{1,50}"
POOL = f"^{POOL_PART}@{POOL_PART}$"


def is_capability(name: object) -> bool:
    return isinstance(name, str) and len(name) <= 100 and _CAPABILITY.fullmatch(name) is not None


def is_pattern(name: str) -> bool:
    return name == "*" or (name.endswith(".*") and is_capability(name[:-2]))


def matches(pattern: str, name: str) -> bool:
    """Whether `name` is `pattern` itself or, for `text.*`, lies below it."""
    return name.startswith(pattern[:-1]) if pattern.endswith("*") else name == pattern


def check_capability(name: str, *, reserved: bool = False) -> str:
    if not is_capability(name):
        raise ConfigError(
            f"{name!r:.120} is not a capability name. Use lower-case letters, digits, `_` and `-`, "
            "in segments joined by dots and at most 100 characters, as in `text.summarize`."
        )
    if name.startswith("reach.") and not reserved:
        raise ConfigError(f"`{name}` cannot be used: names below `reach.` are reserved.")
    return name


def check_patterns(option: str, patterns: Iterable[str]) -> None:
    for pattern in patterns:
        if not (is_capability(pattern) or is_pattern(pattern)):
            raise ConfigError(
                f"{option} takes a capability or a pattern such as `text.*`, not `{pattern:.100}`. "
                "Repeat the option for several."
            )


def check_pool_part(what: str, value: str) -> str:
    if not isinstance(value, str) or not re.fullmatch(POOL_PART, value):
        raise ConfigError(
            f"{value!r:.80} is not an agent's {what}. Use a string of 1 to 50 ASCII letters, digits and `_.+-`."
        )
    return value


def check_step_name(name: object, what: str, hint: str = " The name comes first.") -> str:
    """`what` is a step, a sleep, a wait, a signal, an undo or a schedule."""
    if not isinstance(name, str) or not 0 < len(name) <= 200 or not name.isprintable():
        raise ConfigError(f"The name of {what} is one line of 1 to 200 characters, not {name!r:.80}.{hint}")
    return name


def in_pool(wanted: str, pool: str) -> bool:
    """Whether `name` or `name@version` means this pool."""
    return wanted == pool or wanted == pool.partition("@")[0]


def digest(*parts: Any) -> str:
    """A stable 128-bit hash of JSON values. It is stored, so it may never change."""
    return hashlib.sha256(_CANONICAL.encode(parts).encode()).hexdigest()[:32]


def replay_id(task_id: str) -> str:
    return digest("replay", task_id)


def callback_id(task_id: str) -> str:
    return digest(CALLBACK, task_id)
