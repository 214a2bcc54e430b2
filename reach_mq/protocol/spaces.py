"""A space keeps the ids, keys and groups of one token apart from all others, by a prefix such as `acme~`."""

from __future__ import annotations

from typing import Protocol

from reach_mq.protocol.messages import Request
from reach_mq.protocol.meta import tenant_of
from reach_mq.protocol.names import digest

#: No token's name has it, so one prefix never begins another.
MARK = "~"
LONGEST_ID, LONGEST_KEY = 200, 500  # bytes


class _Task(Protocol):
    space: str | None
    meta: dict[str, str] | None


def whose(task: _Task) -> tuple[str | None, str | None]:
    """Two tasks may share an id or a key only if this is the same."""
    return task.space, tenant_of(task.meta)


def within(space: str | None, name: str, longest: int = LONGEST_KEY) -> str:
    """A name that has the prefix stays as it is, so what came back to a caller can be sent again."""
    if space is None or name.startswith(space + MARK):
        return name
    whole = space + MARK + name
    return whole if len(whole.encode()) <= longest else space + MARK + digest(name)


def as_given(space: str, name: str | None) -> str | None:
    return name and name.removeprefix(space + MARK)


def enter(request: Request, space: str) -> None:
    request.space, request.task_id = space, within(space, request.task_id, LONGEST_ID)
    request.idempotency_key = request.idempotency_key and within(space, request.idempotency_key)
    request.require("spaces")
