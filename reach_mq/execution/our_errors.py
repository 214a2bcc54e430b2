"""What becomes of a task when reach-mq itself fails while it handles it.

Such an error would come again with the next copy of the message. So the task ends, and is dead-lettered.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial

from reach_mq.background import retry_while_unavailable
from reach_mq.execution.attempt import Attempt
from reach_mq.execution.capability import ServedCapability
from reach_mq.execution.decide import after_our_error
from reach_mq.protocol.errors import ConfigError, Unavailable
from reach_mq.protocol.log import get_logger
from reach_mq.protocol.messages import ErrorInfo, Request, Status, error_reply
from reach_mq.store.base import Store
from reach_mq.store.records import Again, End, Record, UnreadableRecord
from reach_mq.transport.base import TooLarge

log = get_logger("reach_mq.worker")

RUNS_ELSEWHERE_DELAY = 2


class OurErrors:
    def __init__(
        self, capability: ServedCapability, store: Store, can_wait_for_store: Callable[[], bool]
    ) -> None:
        self._capability, self._store, self._can_wait_for_store = capability, store, can_wait_for_store

    async def end_unclaimed(self, request: Request, error: Exception) -> End | Again:
        """For a task that this worker has not claimed, or whose run it has already recorded."""
        if isinstance(error, Unavailable | ConfigError):
            # An outage passes, and a setting can be mended, while the message waits in its queue.
            return await self.hand_back(error)
        problem = report(error)
        try:
            give_up = partial(self._store.give_up, request, problem)
            record = await retry_while_unavailable(give_up, self._can_wait_for_store)
        except Unavailable:
            return Again()
        except Exception:
            # Not even the end can be recorded, as when the record cannot be read.
            return End(error_reply(request, Status.FAILED, problem.code, problem.message), dead=True)
        return self._as_recorded(request, record)

    async def end_attempt(self, attempt: Attempt, error: Exception, *, lingering: bool) -> End | Again:
        started = attempt.task is not None
        return await self.end_claimed(
            attempt.request, attempt.record, error, started=started, lingering=lingering
        )

    async def end_claimed(
        self,
        request: Request,
        claimed: Record,
        error: Exception,
        *,
        started: bool = False,
        lingering: bool = False,
    ) -> End | Again:
        """Handing this one back could run an unrepeatable handler twice, so it ends whatever the error is."""
        end = after_our_error(report(error), claimed, started=started)
        try:
            record = await retry_while_unavailable(
                partial(self._store.release, claimed, end, lingering=lingering)
            )
        except Exception:
            return end
        return self._as_recorded(request, record)

    async def hand_back(self, error: Exception) -> Again:
        """The message returns to its queue, and is not lost."""
        if not isinstance(error, Unavailable):
            # For example, the broker forbids a publish. The pause keeps the message from spinning.
            log.error("the task could not be answered, and goes back to its queue", exc_info=error)
            await asyncio.sleep(1)
        return Again()

    def _as_recorded(self, request: Request, record: Record | None) -> End | Again:
        if record and record.end:
            return record.end
        return Again(RUNS_ELSEWHERE_DELAY, pools=self._capability.way_back(request))


def report(error: Exception) -> ErrorInfo:
    log.error("the task could not be handled", exc_info=error)
    if isinstance(error, UnreadableRecord | TooLarge):
        return ErrorInfo(code=error.code, message=error.message)
    message = (
        f"reach-mq could not handle the task ({type(error).__name__}). The worker's log has the traceback."
    )
    return ErrorInfo(code="internal_error", message=message)
