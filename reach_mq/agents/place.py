"""Where in a handler the running code is. It is for a framework's code, to which no `ctx` can be passed."""

from __future__ import annotations

import asyncio
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False, slots=True)
class Place:
    """One run of a handler, or one use of a step within it."""

    scope: Any  # from which a `Context` is made
    task: asyncio.Task[Any] | None  # in which it began; None for a thread
    step: str = ""
    notes: dict[str, Any] = field(default_factory=dict)  # they last as long as it does

    def within(self, step: str, *, on_loop: bool) -> Place:
        task = asyncio.current_task() if on_loop else None
        return Place(self.scope, task, step)


current_place: ContextVar[Place | None] = ContextVar("reach_mq.place", default=None)
