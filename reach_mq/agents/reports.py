"""What a handler reports besides its result: its progress and its errors, made fit to be sent."""

from __future__ import annotations

from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from reach_mq.agents.policy import Policy
from reach_mq.agents.results import sendable
from reach_mq.protocol.codec import OVERHEAD_BYTES, plain
from reach_mq.protocol.errors import Fail, ReachError, redact
from reach_mq.protocol.messages import MAX_DELAY, ErrorInfo, TaskError


def progress_data(fraction: float | None, message: str | None, limit: int) -> Any:
    if isinstance(fraction, str):
        raise TypeError("`progress` takes a fraction first. For text alone, write `progress(message=...)`.")
    return sendable({"fraction": fraction and float(fraction), "message": message}, "progress", limit)


#: The attribute of an exception that stands for another.
COUNTS_AS = "_counts_as"


def ungrouped(error: BaseException, policy: Policy) -> BaseException:
    """What the error counts as: a step's cause, or a `TaskGroup`'s first if that can speak for all of them."""
    if cause := vars(error).get(COUNTS_AS):
        return ungrouped(cause, policy)
    # In an unrepeatable handler, one branch's `Fail` or `Retry` cannot vouch that the others had no effect.
    if not isinstance(error, BaseExceptionGroup) or not policy.repeatable:
        return error
    errors = [ungrouped(member, policy) for member in error.exceptions]
    alike = all(isinstance(e, Fail | TaskError) for e in errors) or all(map(policy.is_transient, errors))
    return errors[0] if alike or len(errors) == 1 else error


def business_error(error: Fail | TaskError) -> ErrorInfo:
    if isinstance(error, TaskError):
        details = error.reply.error.details if error.reply.error else None
        return ErrorInfo(code=error.code, message=error.message, details=details)
    # A subclass may never call `Fail.__init__`, as when it is a dataclass.
    code, message = getattr(error, "code", type(error).__name__), getattr(error, "message", "")
    try:
        details = plain(
            getattr(error, "details", None), what="details", code="invalid_result", limit=OVERHEAD_BYTES // 2
        )
    except ReachError as problem:  # the failure stands, whatever its details are
        details = {"omitted": problem.message}
    if details is not None and not isinstance(details, dict):
        details = {"value": details}
    return ErrorInfo(code=printable(code, 200), message=printable(message, 4000), details=details)


def printable(value: object, length: int) -> str:
    try:
        return redact(str(value)[: length * 2])[:length].encode(errors="replace").decode()
    except BaseException:  # `__str__` is the handler's code too
        return "(unprintable)"


def seconds_until(http_date: str) -> float | None:
    try:
        moment = parsedate_to_datetime(http_date)
    except (ValueError, OverflowError):
        return None
    return max((moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)).total_seconds(), 0)


def retry_seconds(after: Any) -> float | None:
    """Servers send Retry-After as text. What is no number of seconds leaves it to the backoff."""
    try:
        seconds = float(after.total_seconds() if hasattr(after, "total_seconds") else after)
    except (TypeError, ValueError, OverflowError):
        return None
    return min(max(0.0, seconds), MAX_DELAY)
