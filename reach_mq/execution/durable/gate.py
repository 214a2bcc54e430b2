"""What each thing that a durable handler begins must pass: may the run go on, is the name free, is there room."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from reach_mq.agents.journal import current_step
from reach_mq.execution.durable.book import Book
from reach_mq.protocol.errors import ConfigError
from reach_mq.protocol.messages import ErrorInfo
from reach_mq.store import journal

Name = tuple[str, bool]  # with whether it is an undo's, since that is often named after its step
UNWIND = 0.01  # seconds for the cancel of a handler to reach the steps that it awaits


@dataclass(eq=False, slots=True)
class RunningStep:
    """A step that has begun and not ended."""

    name: str
    ticket: str
    repeatable: bool
    outer: RunningStep | None
    task: asyncio.Task[Any] | None = field(default_factory=asyncio.current_task)
    began: float = field(default_factory=time.monotonic)
    inner_names: list[Name] = field(default_factory=list)


class Gate:
    def __init__(
        self, book: Book, halt: Callable[[ErrorInfo], None], before_refusal: Callable[[], None]
    ) -> None:
        self.book, self._halt, self._before_refusal = book, halt, before_refusal
        self.stopped = False
        self.closed = False  # the handler has ended, and only its running steps may go on
        self.running_steps: dict[str, RunningStep] = {}  # by ticket
        self.activity, self.active_at = 0, time.monotonic()
        self._names: set[Name] = set()
        self._step_ended = asyncio.Event()

    @property
    def within(self) -> RunningStep | None:
        """The step that the calling code belongs to."""
        return self.running_steps.get(current_step.get() or "")

    async def check(self) -> None:
        if self.stopped or (self.closed and not self.within):
            self._before_refusal()
            await asyncio.sleep(0.001)  # a handler that swallows this in a loop must not block the worker
            raise asyncio.CancelledError

    async def enter(self) -> None:
        """The handler begins something, and so goes on from the failures that it has received."""
        await self.check()
        self.note_activity()
        await self.book.catch_up()
        await self.check()

    async def enter_outside_steps(self, method: str) -> None:
        if running := self.within:
            raise in_a_step(method, running.name)
        await self.enter()

    def note_activity(self) -> None:
        self.activity, self.active_at = self.activity + 1, time.monotonic()

    def take(self, name: str, *, undo: bool = False) -> None:
        if (name, undo) in self._names:
            raise used_twice(name)
        self._names.add((name, undo))
        running = self.within
        while running:
            running.inner_names.append((name, undo))
            running = running.outer

    def release(self, name: str, *inner: Name, undo: bool = False) -> None:
        """Free the name, and those used within it, so that a failed step can be tried again."""
        self._names -= {(name, undo), *inner}

    async def need_room(self) -> None:
        book = self.book
        if book.entries + len(self.running_steps) >= journal.MAX_ENTRIES or book.size >= journal.MAX_BYTES:
            self.halt_as_full()
            await self.check()

    def halt_as_full(self) -> None:
        self.halt(
            "too_large",
            f"The journal is full: it holds {journal.MAX_ENTRIES:,} entries and {journal.MAX_BYTES // 2**20} MiB. "
            "Keep large values in a `File`, and hand long work on with `ctx.submit(..., new_path=True)`.",
        )

    def halt(self, code: str, message: str) -> None:
        self._halt(ErrorInfo(code=code, message=message))

    def end_step(self, running: RunningStep) -> None:
        self.running_steps.pop(running.ticket, None)
        self.note_activity()
        self._step_ended.set()

    async def wait_for_steps(self) -> None:
        while self.running_steps:
            self._step_ended.clear()
            await self._step_ended.wait()

    def stop(self) -> None:
        if not self.stopped and self.running_steps:
            self._before_refusal()
            asyncio.get_running_loop().call_later(UNWIND, self._cancel_running_steps)
        self.stopped = True

    def _cancel_running_steps(self) -> None:
        for running in self.running_steps.values():
            if running.task and not running.task.cancelling():
                running.task.cancel()


def in_a_step(method: str, step: str) -> ConfigError:
    return ConfigError(
        f"`ctx.{method}` cannot be used within the step `{step}`, which would have to start over after it. "
        "Call it in the handler, before or after the step."
    )


def used_twice(name: str) -> ConfigError:
    return ConfigError(
        f"This run has used the name `{name}` already, and steps, sleeps and waits share their names. "
        f'Choose another, or in a loop, put the index in the name: `f"{name}-{{index}}"`.'
    )
