"""Steps and waits as a durable handler has them: with its own functions, types and exceptions."""

from __future__ import annotations

import asyncio
import inspect
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, TypeVar

from pydantic_core import to_json

from reach_mq.agents import step_values
from reach_mq.agents.journal import Journal, Question, StepOutcome, current_step
from reach_mq.agents.place import current_place
from reach_mq.agents.policy import Policy
from reach_mq.agents.results import BadResult
from reach_mq.client.requests import MAX_TIMEOUT, check_seconds
from reach_mq.client.sync import Bridge
from reach_mq.history import spans
from reach_mq.protocol.aliases import reader_for
from reach_mq.protocol.codec import OVERHEAD_BYTES, plain
from reach_mq.protocol.errors import ConfigError, Fail, ReachError, Retry
from reach_mq.protocol.files import references
from reach_mq.protocol.given_schema import GivenSchema
from reach_mq.protocol.messages import TaskError
from reach_mq.protocol.names import check_step_name

T = TypeVar("T")
InThread = Callable[[Callable[[], Any]], Awaitable[Any]]


@dataclass(slots=True)
class _Step:
    name: str
    kind: Any  # the type of its value, if it has one
    repeatable: bool
    ticket: str = ""
    recorded: StepOutcome | None = None


class Steps:
    """The steps, sleeps and waits of one run of a durable handler."""

    def __init__(self, journal: Journal, policy: Policy, limit: int, in_thread: InThread) -> None:
        self.journal, self._policy, self._limit, self._in_thread = journal, policy, limit, in_thread
        self._failures: dict[int, tuple[Exception, str]] = {}  # by the id of what the handler got
        self._late: set[asyncio.Task[Any]] = set()
        self._uses = Counter[str]()
        self.notes: dict[object, Any] = {}  # what a framework's integration keeps for this run

    def numbered(self, name: str) -> str:
        """For a step of our own that may come several times in a run."""
        self._uses[name] += 1
        return f"{name}.{self._uses[name]}"

    async def around(self, handler: Awaitable[T]) -> T:
        """Await the handler, and tell the journal how it has ended."""
        try:
            result = await handler
        except Exception as error:
            await self.journal.ended(self._failures_in(error))
            raise
        finally:
            self._failures.clear()
        await self.journal.ended(None)
        return result

    async def step(self, name: str, work: partial[Any], kind: Any, repeatable: bool) -> Any:
        step = await self._begin(name, work, kind, repeatable)
        if step.recorded:
            return await self._replay(step, step.recorded)
        within, outer = current_step.set(step.ticket), current_place.get()
        current_place.set(outer and outer.within(name, on_loop=_is_async(work)))
        try:
            with spans.stepping(name) as span:
                if _is_async(work):
                    return await self._conclude(step, _called(work), span)
                return await self._run_in_thread(step, work, span)
        finally:
            current_step.reset(within)
            current_place.set(outer)

    def step_here(self, bridge: Bridge, name: str, work: partial[Any], kind: Any, repeatable: bool) -> Any:
        """For a `def` handler, in whose own thread a `def` step runs."""
        if _is_async(work):
            return bridge.run(self.step(name, work, kind, repeatable))
        step = bridge.run(self._begin(name, work, kind, repeatable))
        if step.recorded:
            return bridge.run(self._replay(step, step.recorded))
        within = current_step.set(step.ticket)
        try:
            with spans.stepping(name) as span:
                return bridge.run(self._conclude(step, _outcome_of(work), span))
        finally:
            current_step.reset(within)

    async def sleep(self, name: str, seconds: float) -> None:
        check_step_name(name, "a sleep")
        # A time that is worked out from the clock may just have passed.
        seconds = max(seconds, 0) if isinstance(seconds, int | float) else seconds
        if not isinstance(seconds, int | float) or not seconds <= MAX_TIMEOUT:
            raise ConfigError(
                f"A sleep is a number of seconds up to {MAX_TIMEOUT:,}, not {seconds!r:.60}. "
                "To wait for a signal, use `ctx.wait`."
            )
        await self.journal.sleep(name, seconds)

    async def wait(
        self, name: str, kind: Any, timeout: float | None, question: Any, *, in_framework: bool = False
    ) -> Any:
        check_step_name(name, "a wait")
        check_seconds("The `timeout` of a wait", timeout, MAX_TIMEOUT)
        try:
            text = plain(question, what="question", code="invalid_config", limit=OVERHEAD_BYTES)
        except ReachError as error:
            raise ConfigError(error.message) from None
        if any("unsent" in reference for reference in references(text)):
            raise ConfigError(
                f"The question of `{name}` has a `File` that is too large for it. Ask with a link."
            )
        given = GivenSchema(kind, "type") if isinstance(kind, dict) else None
        schema, exact = (kind, True) if given or kind is None else step_values.schema_of(kind)
        while True:
            value = data = await self.journal.wait(name, Question(text, schema, exact, timeout, in_framework))
            problem = given.problem(data) if given else None
            if kind is not None and not given:
                try:
                    value = reader_for(kind).validate_json(to_json(data))
                except Exception as error:
                    problem = step_values.misfit(error)
            await self.journal.judge(name, problem)
            if not problem:
                return value

    async def _begin(self, name: str, work: partial[Any], kind: Any, repeatable: bool) -> _Step:
        step = _Step(name, step_values.type_of_step(name, work, kind), repeatable)
        if not repeatable:
            step_values.check_arguments(name, work)
        step.ticket, step.recorded = await self.journal.begin_step(name, repeatable)
        return step

    async def _replay(self, step: _Step, recorded: StepOutcome) -> Any:
        if recorded.settled:
            raise self._received(step, Fail("settled_failed", recorded.data))
        if recorded.kind == "failure":
            raise self._received(step, step_values.failure_from(step.name, recorded.data))
        try:
            return step_values.read_back(step.name, recorded.data, step.kind, needs_type=recorded.needs_type)
        except BadResult as error:
            await self._halt(step, error)

    async def _run_in_thread(self, step: _Step, work: partial[Any], span: Any) -> Any:
        thread = asyncio.ensure_future(self._in_thread(partial(_outcome_of, work)))
        try:
            outcome = await asyncio.shield(thread)
        except asyncio.CancelledError:
            # A thread cannot be stopped. So the step goes on, and its outcome is still of use.
            self._late.add(late := asyncio.create_task(self._conclude_late(step, thread)))
            late.add_done_callback(self._late.discard)
            raise
        except Exception as error:  # no thread could be started
            outcome = _Outcome(None, error)
        return await self._conclude(step, outcome, span)

    async def _conclude_late(self, step: _Step, thread: Awaitable[_Outcome]) -> None:
        outcome = await thread
        if inspect.iscoroutine(outcome.value):
            outcome.value.close()
            outcome = _Outcome(None, asyncio.CancelledError())
        with suppress(Exception):
            await self._conclude(step, outcome, None)

    async def _conclude(self, step: _Step, work: Awaitable[Any], span: Any) -> Any:
        """Record how the step ends, and give the handler what every later run will get."""
        try:
            value = await work
            while inspect.iscoroutine(value) or asyncio.isfuture(value):  # as from a lambda or a decorator
                value = await value
            data = await step_values.as_data(step.name, value, self._limit)
        except BaseException as error:
            spans.mark(span, type(error).__name__)
            await self._fail(step, error)
        outcome = StepOutcome("value", data, needs_type=not step.kind and step_values.holds_a_model(value))
        try:
            value = step_values.read_back(step.name, data, step.kind, needs_type=outcome.needs_type)
        except BadResult as error:
            if step.repeatable:
                await self._fail(step, error)
            await self.journal.end_step(step.ticket, outcome)
            await self._halt(step, error)
        await self.journal.end_step(step.ticket, outcome)
        return value

    async def _fail(self, step: _Step, error: BaseException) -> NoReturn:
        had_no_effect = isinstance(error, Fail | Retry)
        code = str(getattr(error, "code", "") if isinstance(error, Fail) else "") or type(error).__name__
        if not isinstance(error, Exception) or not (step.repeatable or had_no_effect):
            why = step_values.why_lost(step.name, error)
            await self.journal.end_step(step.ticket, StepOutcome("lost", why, code))
            raise error
        data = step_values.failure_data(error, self._policy)
        ended_with = self._failures_in(error)
        await self.journal.end_step(step.ticket, StepOutcome("failure", data, code, ended_with=ended_with))
        raise self._received(step, step_values.failure_from(step.name, data, error))

    async def _halt(self, step: _Step, error: BadResult) -> NoReturn:
        """The step has had its effect, so the handler must not take the error for its failure."""
        await self.journal.halt(error.code, error.message, None if step.repeatable else step.name)
        raise error

    def _received(self, step: _Step, error: Exception) -> Exception:
        # One exception object may be raised by several steps. It is the last that the handler ends with.
        self._failures[id(error)] = error, step.ticket
        return error

    def _failures_in(self, error: BaseException) -> list[str]:
        found = []
        for each in _with_causes(error):
            if id(each) in self._failures:
                _, ticket = self._failures[id(each)]
                found.append(ticket)
            if isinstance(each, TaskError):
                found.append(each.reply.task_id)
        return found


def _with_causes(error: BaseException) -> Iterator[BaseException]:
    """Not its context: what fails within an `except` block is another failure than the one that was caught."""
    stack, seen = [error], set()
    while stack:
        if id(each := stack.pop()) not in seen:
            seen.add(id(each))
            yield each
            stack += filter(None, [each.__cause__])
            stack += each.exceptions if isinstance(each, BaseExceptionGroup) else ()


@dataclass(slots=True)
class _Outcome:
    """How a `def` has ended. Awaiting it gives its value, or raises."""

    value: Any
    error: BaseException | None = None

    def __await__(self) -> Any:
        yield from ()
        if self.error:
            raise self.error
        return self.value


def _outcome_of(work: Callable[[], Any]) -> _Outcome:
    try:
        return _Outcome(work())
    except BaseException as error:
        return _Outcome(None, error)


async def _called(work: Callable[[], Awaitable[Any]]) -> Any:
    return await work()


def _is_async(work: partial[Any]) -> bool:
    return inspect.iscoroutinefunction(work) or inspect.iscoroutinefunction(type(work.func).__call__)
