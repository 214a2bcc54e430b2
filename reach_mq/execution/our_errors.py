"""What becomes of a task when reach-mq itself fails while it handles it.

Such an error would come again with the next copy of the message. So the task ends, and is dead-lettered.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from reach_mq.background import retry_while_unavailable
from reach_mq.execution.attempt import Attempt
from reach_mq.execution.decide import after_our_error
from reach_mq.protocol.errors import ConfigError, Unavailable
from reach_mq.protocol.log import get_logger
from reach_mq.protocol.messages import ErrorInfo, Request, Status, error_reply
from reach_mq.store.base import Store
from reach_mq.store.records import Again, End, UnreadableRecord
from reach_mq.transport.base import TooLarge

log = get_logger("reach_mq.worker")

RUNS_ELSEWHERE_DELAY = 2


async def end_unclaimed(
    store: Store, request: Request, error: Exception, way_back: list[str | None], can_wait: Callable[[], bool]
) -> End | Again:
    """For a task that this worker has not claimed, or whose run it has already recorded."""
    if isinstance(error, Unavailable | ConfigError):
        # An outage passes, and a setting can be mended, while the message waits in its queue.
        return await hand_back(error)
    problem = _report(error)
    try:
        record = await retry_while_unavailable(lambda: store.give_up(request, problem), can_wait)
    except Unavailable:
        return Again()
    except Exception:
        # Not even the end can be recorded, as when the record cannot be read.
        return End(error_reply(request, Status.FAILED, problem.code, problem.message), dead=True)
    return record.end or Again(RUNS_ELSEWHERE_DELAY, pools=way_back)


async def end_claimed(
    store: Store, attempt: Attempt, error: Exception, way_back: list[str | None], *, lingering: bool
) -> End | Again:
    """Handing this one back could run an unrepeatable handler twice, so it ends whatever the error is."""
    end = after_our_error(_report(error), attempt.record, started=attempt.task is not None)
    try:
        record = await retry_while_unavailable(
            lambda: store.release(attempt.record, end, lingering=lingering)
        )
    except Exception:
        return end
    return record.end if record and record.end else Again(RUNS_ELSEWHERE_DELAY, pools=way_back)


async def hand_back(error: Exception) -> Again:
    """The message returns to its queue, and is not lost."""
    if not isinstance(error, Unavailable):
        # For example, the broker forbids a publish. The pause keeps the message from spinning.
        log.error("the task could not be answered, and goes back to its queue", exc_info=error)
        await asyncio.sleep(1)
    return Again()


def _report(error: Exception) -> ErrorInfo:
    log.error("the task could not be handled", exc_info=error)
    if isinstance(error, UnreadableRecord | TooLarge):
        return ErrorInfo(code=error.code, message=error.message)
    message = (
        f"reach-mq could not handle the task ({type(error).__name__}). The worker's log has the traceback."
    )
    return ErrorInfo(code="internal_error", message=message)
