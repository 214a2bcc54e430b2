"""The journal of a fake context: one run that remembers nothing, and in which no time passes."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from reach_mq.agents.journal import Begun, Question, StepOutcome, current_step
from reach_mq.execution.durable.gate import in_a_step, used_twice
from reach_mq.protocol.errors import ConfigError, ReachError, WaitTimeout
from reach_mq.protocol.messages import Reply


class OutcomeUnknown(BaseException):
    """An unrepeatable step may or may not have had its effect. As on a worker, `except Exception` does not see it."""

    def __init__(self, message: str) -> None:
        super().__init__(message)


class FakeJournal:
    def __init__(self, signals: Mapping[str, Any], call: Callable[..., Awaitable[Reply]]) -> None:
        self._signals, self._call = signals, call
        self.steps: dict[str, Any] = {}
        self.sleeps: list[tuple[str, float]] = []
        self.waits: list[tuple[str, Any]] = []
        self.undos: list[tuple[str, Any]] = []
        self.submitted: dict[str, Reply] = {}
        self._names: dict[str, str | None] = {}  # each with the step within which it was used
        self._undo_names: dict[str, str | None] = {}
        self._registered: set[str] = set()  # an undo outlasts the failure of its step
        self._unrepeatable: set[str] = set()
        self._streams: dict[str, Reply] = {}

    def _take(self, name: str, method: str = "step") -> None:
        if method != "step" and (step := current_step.get()):
            raise in_a_step(method, step)
        if name in self._names:
            raise used_twice(name)
        self._names[name] = current_step.get()

    def _release(self, name: str) -> None:
        self._names.pop(name, None)
        self._unrepeatable.discard(name)
        self._undo_names = {each: outer for each, outer in self._undo_names.items() if outer != name}
        for inner in [each for each, outer in self._names.items() if outer == name]:
            self._release(inner)

    async def begin_step(self, name: str, repeatable: bool) -> Begun:
        self._take(name)
        if not repeatable:
            self._unrepeatable.add(name)
        return Begun(name, None)

    async def end_step(self, ticket: str, outcome: StepOutcome) -> None:
        if outcome.kind == "value":
            self.steps[ticket] = outcome.data
        elif outcome.kind == "lost" and ticket in self._unrepeatable:
            raise OutcomeUnknown(outcome.data)
        else:
            self._release(ticket)

    async def sleep(self, name: str, seconds: float) -> None:
        self._take(name, "sleep")
        self.sleeps.append((name, seconds))
        await asyncio.sleep(0)

    async def wait(self, name: str, question: Question) -> Any:
        self._take(name, "wait")
        self.waits.append((name, question.text))
        if name in self._signals:
            return to_jsonable_python(self._signals[name])
        self._release(name)
        if question.timeout is None:
            raise ConfigError(f"The handler waits for `{name}`. Give it: `fake_context(signals={{...}})`.")
        raise WaitTimeout(name)

    async def judge(self, name: str, problem: str | None) -> None:
        if problem:
            raise ReachError("invalid_params", f"The signal does not fit the wait `{name}`: {problem}.")

    async def join(self, task_ids: list[str]) -> list[Reply]:
        if step := current_step.get():
            raise in_a_step("join", step)
        return [self.submitted[task_id] for task_id in task_ids]

    async def open_stream(self, capability: str, params: Any, options: dict[str, Any]) -> str:
        reply = await self._call(capability, params, **options)
        self._streams[reply.task_id] = reply
        return reply.task_id

    async def read_stream(self, stream: str) -> list[Any] | None:
        if not (reply := self._streams.pop(stream, None)) or (result := reply.unwrap()) is None:
            return None
        return list(result) if reply.streamed else [result]

    async def on_failure(self, name: str, capability: str, params: Any) -> None:
        if name in self._undo_names:
            raise used_twice(name)
        self._undo_names[name] = current_step.get()
        if name not in self._registered:
            self._registered.add(name)
            self.undos.append((capability, params))

    async def halt(self, code: str, message: str, unrepeatable_step: str | None) -> None:
        """The error then reaches the test."""

    async def ended(self, failures: list[str] | None) -> None:
        """No later run will ask."""
