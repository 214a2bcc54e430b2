"""The seam between a durable handler's context and its run. Only plain data crosses it.

On this side values have types and failures are exceptions. The other is in `execution/durable/`, perhaps in
another process, or is a fake.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from reach_mq.protocol.messages import Reply

#: The ticket of the step that this code runs within. A ticket names one use of a step's name.
current_step: ContextVar[str | None] = ContextVar("reach_mq.step", default=None)


@dataclass(slots=True)
class StepOutcome:
    #: A `lost` step has no outcome to keep: it was cancelled, or is unrepeatable and may have had its effect.
    kind: Literal["value", "failure", "lost"]
    data: Any = None  # the value, the failure, or why it is lost
    code: str | None = None  # for events and spans
    needs_type: bool = False  # the value was a model, and the step named no type
    settled: bool = False  # a person has said that it failed
    ended_with: Sequence[str] = ()  # the failures within it that its own comes from, as in `Journal.ended`


class Begun(NamedTuple):
    ticket: str
    recorded: StepOutcome | None  # without one, the step is to run


@dataclass(frozen=True, slots=True)
class Question:
    text: Any
    schema: dict[str, Any] | None
    exact: bool  # the schema says all that the type checks
    timeout: float | None
    in_framework: bool = False  # whose own tasks wait for events meanwhile, which is no work


class Journal(Protocol):
    """Once the run has been stopped, each method raises `CancelledError`."""

    async def begin_step(self, name: str, repeatable: bool) -> Begun: ...
    async def end_step(self, ticket: str, outcome: StepOutcome) -> None: ...
    async def sleep(self, name: str, seconds: float) -> None: ...

    async def wait(self, name: str, question: Question) -> Any:
        """The signal's data, on which `judge` must follow. Raises `WaitTimeout`."""

    async def judge(self, name: str, problem: str | None) -> None:
        """Take the signal, or discard it for this problem so that `wait` can be called again."""

    async def join(self, task_ids: list[str]) -> list[Reply]: ...
    async def open_stream(self, capability: str, params: Any, options: dict[str, Any]) -> str: ...

    async def read_stream(self, stream: str) -> list[Any] | None:
        """The next chunks, or None at the end."""

    async def on_failure(self, name: str, capability: str, params: Any) -> None: ...

    async def halt(self, code: str, message: str, unrepeatable_step: str | None) -> None:
        """End the task with an error that the handler must not go on from."""

    async def ended(self, failures: list[str] | None) -> None:
        """The handler has raised these steps' and children's failures, by ticket or id. None if it returned."""
