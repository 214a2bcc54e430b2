"""What follows from an attempt. Pure: no clock, no chance, no I/O."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from reach_mq.agents.policy import Policy
from reach_mq.agents.reports import business_error, printable, retry_seconds
from reach_mq.agents.results import BadResult
from reach_mq.protocol.errors import Fail, FileGone, Retry
from reach_mq.protocol.messages import ErrorInfo, Reply, Status, TaskError
from reach_mq.store.endings import advice, needs_a_person
from reach_mq.store.records import Again, End, Record, Suspend

# The last three stop only a durable handler.
Interruption = Literal[
    "timeout", "deadline", "cancelled", "shutdown", "fenced", "suspended", "halted", "restarted"
]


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
    never_began: bool = False  # it was still waiting for a process, so it has had no effect
    suspension: Suspend | None = None
    problem: ErrorInfo | None = None  # why it was halted
    on_budget: str | None = None  # for which it was waiting when it was stopped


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

    if outcome.suspension:
        return outcome.suspension
    if outcome.problem:
        return end(Status.FAILED, outcome.problem, doubt=outcome.problem.code == "outcome_unknown")
    if isinstance(error, Fail | TaskError):
        return end(Status.FAILED, business_error(error), dead=False)
    if isinstance(error, BadResult | FileGone):
        # The effect may have happened, so an unrepeatable key must not run again.
        return end(
            Status.FAILED, ErrorInfo(code=error.code, message=error.message), doubt=not policy.repeatable
        )
    if isinstance(error, Retry):
        return retry(_handler_error(error), Status.FAILED, retry_seconds(getattr(error, "after", None)))

    info = _handler_error(error) if error is not None else _interruption(outcome, policy, record)
    if not policy.repeatable and not outcome.never_began:
        return end(Status.FAILED, _unknown(info, record), doubt=True)
    if outcome.kind in ("shutdown", "fenced", "restarted"):
        return Again(starts_over=outcome.reported)
    status = {"raised": Status.FAILED, "cancelled": Status.CANCELLED}.get(outcome.kind, Status.TIMEOUT)
    transient = policy.is_transient(error) if error is not None else outcome.kind == "timeout"
    return retry(info, status) if transient and (policy.durable or not outcome.chunks) else end(status, info)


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
    doing = f"waiting for the budget `{outcome.on_budget}`" if outcome.on_budget else "running"
    where = f"{doing} on {record.instance}"
    code, message = {
        "timeout": ("timeout", f"Attempt {record.attempt} passed its limit of {policy.timeout} s, {where}."),
        "deadline": ("timeout", f"The deadline passed while the task was {where}."),
        "cancelled": ("cancelled", f"The task was cancelled while {where}."),
    }.get(outcome.kind, ("handler_error", f"The task was stopped while {where}."))
    return ErrorInfo(code=code, message=message)


def _handler_error(error: BaseException) -> ErrorInfo:
    """The type and the text. The traceback stays in the worker's log."""
    if isinstance(error, Retry) and error.__cause__ is not None:
        error = error.__cause__
    text = "the handler asked for another attempt" if isinstance(error, Retry) else printable(error, 1000)
    return ErrorInfo(code="handler_error", message=f"{type(error).__name__}: {text}".removesuffix(": "))
