"""What follows from an attempt. Pure: no clock, no chance, no I/O."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from reach_mq.agents.policy import Policy
from reach_mq.agents.results import BadResult
from reach_mq.protocol.codec import ENVELOPE, plain
from reach_mq.protocol.errors import Fail, FileGone, ReachError, Retry, redact
from reach_mq.protocol.messages import MAX_DELAY, ErrorInfo, Reply, Status, TaskError
from reach_mq.store.records import Again, End, Record
from reach_mq.store.rules import advice, needs_a_person

Interruption = Literal["timeout", "deadline", "cancelled", "shutdown", "fenced"]


@dataclass(slots=True)
class Outcome:
    """How an attempt ended."""

    kind: Literal["returned", "raised"] | Interruption
    result: Any = None
    error: BaseException | None = None
    runtime_ms: float = 0
    chunks: int = 0
    streamed: bool = False
    reported: bool = False  # it sent updates
    lingering: bool = False  # it was told to stop and still runs, or has left a thread running
    wait_cut_short: bool = False  # the worker's shutdown ended the wait for that work early


def ungrouped(error: BaseException, policy: Policy) -> BaseException:
    """The first error of a `TaskGroup`, if it can speak for all of them."""
    # In an unrepeatable handler, one branch's `Fail` or `Retry` cannot vouch that the others had no effect.
    if not isinstance(error, BaseExceptionGroup) or not policy.repeatable:
        return error
    errors = [ungrouped(member, policy) for member in error.exceptions]
    alike = all(isinstance(e, Fail | TaskError) for e in errors) or all(map(policy.is_transient, errors))
    return errors[0] if alike or len(errors) == 1 else error


def decide(
    outcome: Outcome, policy: Policy, record: Record, *, now: float, jitter: float, pace: float = 1
) -> End | Again:
    if outcome.kind == "returned":
        return End(reply_for(outcome, record, Status.SUCCEEDED))
    error = outcome.error

    def end(status: Status, info: ErrorInfo | None = None, *, doubt: bool = False, dead: bool = True) -> End:
        reply = reply_for(outcome, record, status, info)
        return End(reply, dead and needs_a_person(status, record.deadline), doubt)

    def retry(info: ErrorInfo, status: Status, after: float | None = None) -> End | Again:
        refuses_to_stop = outcome.lingering and not outcome.wait_cut_short
        if record.retries >= policy.retries or refuses_to_stop:
            return end(status, info)
        delay = pace * (policy.delay(record.retries, jitter) if after is None else after)
        if record.deadline and now + delay >= record.deadline:
            message = f"The deadline leaves no time for another attempt. The last ended with: {info.message}"
            return end(Status.TIMEOUT, ErrorInfo(code="timeout", message=message))
        return Again(delay, info)

    if isinstance(error, Fail | TaskError):
        return end(Status.FAILED, _business_error(error), dead=False)
    if isinstance(error, BadResult | FileGone):
        # The effect may have happened, so an unrepeatable key must not run again.
        return end(
            Status.FAILED, ErrorInfo(code=error.code, message=error.message), doubt=not policy.repeatable
        )
    if isinstance(error, Retry):
        return retry(_handler_error(error), Status.FAILED, _seconds(getattr(error, "after", None)))

    info = _handler_error(error) if error is not None else _interruption(outcome, policy, record)
    if not policy.repeatable:
        return end(Status.FAILED, _unknown(info, record), doubt=True)
    if outcome.kind in ("shutdown", "fenced"):
        return Again(starts_over=outcome.reported)
    status = {"raised": Status.FAILED, "cancelled": Status.CANCELLED}.get(outcome.kind, Status.TIMEOUT)
    transient = policy.is_transient(error) if error is not None else outcome.kind == "timeout"
    return retry(info, status) if transient and not outcome.chunks else end(status, info)


def after_our_error(error: ErrorInfo, record: Record, *, started: bool) -> End:
    """The end of a claimed task that reach-mq itself could not see through. It never runs again unasked."""
    doubt = started and not record.repeatable
    reply = reply_for(Outcome("raised"), record, Status.FAILED, _unknown(error, record) if doubt else error)
    return End(reply, dead=True, doubt=doubt)


def _unknown(cause: ErrorInfo, record: Record) -> ErrorInfo:
    message = f"{cause.message.rstrip('.')}. It may or may not have had its effect. {advice(record.task_id)}"
    return ErrorInfo(code="outcome_unknown", message=message)


def reply_for(outcome: Outcome, record: Record, status: Status, error: ErrorInfo | None = None) -> Reply:
    return Reply(
        task_id=record.task_id,
        trace_id=record.trace_id,
        capability=record.capability,
        status=status,
        result=outcome.result,
        error=error,
        runtime_ms=outcome.runtime_ms,
        attempts=record.attempt,
        agent=record.agent,
        instance=record.instance,
        chunks=outcome.chunks,
        streamed=outcome.streamed,
    )


def _interruption(outcome: Outcome, policy: Policy, record: Record) -> ErrorInfo:
    where = f"running on {record.instance}"
    code, message = {
        "timeout": ("timeout", f"Attempt {record.attempt} passed its limit of {policy.timeout} s, {where}."),
        "deadline": ("timeout", f"The deadline passed while the task was {where}."),
        "cancelled": ("cancelled", f"The task was cancelled while {where}."),
    }.get(outcome.kind, ("handler_error", f"The task was stopped while {where}."))
    return ErrorInfo(code=code, message=message)


def _business_error(error: Fail | TaskError) -> ErrorInfo:
    if isinstance(error, TaskError):
        details = error.reply.error.details if error.reply.error else None
        return ErrorInfo(code=error.code, message=error.message, details=details)
    # A subclass may never call `Fail.__init__`, as when it is a dataclass.
    code, message = getattr(error, "code", type(error).__name__), getattr(error, "message", "")
    try:
        details = plain(
            getattr(error, "details", None), what="details", code="invalid_result", limit=ENVELOPE // 2
        )
    except ReachError as problem:  # the failure stands, whatever its details are
        details = {"omitted": problem.message}
    if details is not None and not isinstance(details, dict):
        details = {"value": details}
    return ErrorInfo(code=_text(code, 200), message=_text(message, 4000), details=details)


def _handler_error(error: BaseException) -> ErrorInfo:
    """The type and the text. The traceback stays in the worker's log."""
    if isinstance(error, Retry) and error.__cause__ is not None:
        error = error.__cause__
    text = "the handler asked for another attempt" if isinstance(error, Retry) else _text(error, 1000)
    return ErrorInfo(code="handler_error", message=f"{type(error).__name__}: {text}".removesuffix(": "))


def _text(value: object, length: int) -> str:
    try:
        return redact(str(value)[: length * 2])[:length].encode(errors="replace").decode()
    except BaseException:  # `__str__` is the handler's code too
        return "(unprintable)"


def _seconds(after: Any) -> float | None:
    """Servers send Retry-After as text. What is no number of seconds leaves it to the backoff."""
    try:
        seconds = float(after.total_seconds() if hasattr(after, "total_seconds") else after)
    except (TypeError, ValueError, OverflowError):
        return None
    return min(max(0.0, seconds), MAX_DELAY)
