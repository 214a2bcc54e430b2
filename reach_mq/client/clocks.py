"""Deadlines travel as times of day, so a caller whose clock is behind gives its tasks less time than it means."""

from __future__ import annotations

from datetime import datetime

from reach_mq.protocol.messages import Reply, Status

TOLERANCE = 1.0  # seconds


def blaming_clocks(reply: Reply, deadline: datetime | None, now: float) -> Reply:
    """The reply, with the true cause if it says that a deadline has passed which by our clock has not."""
    error = reply.error
    if (
        not deadline
        or reply.status is not Status.TIMEOUT
        or not error
        or "deadline passed" not in error.message
    ):
        return reply
    if (left := deadline.timestamp() - now) < TOLERANCE:
        return reply
    message = (
        f"The clocks disagree: by this machine's, the deadline is {left:.0f} s away, but by the worker's or the "
        f"store's it has passed. Run NTP on all of them; `reach doctor` shows the offsets. {error.message}"
    )
    return reply.model_copy(update={"error": error.model_copy(update={"message": message})})
