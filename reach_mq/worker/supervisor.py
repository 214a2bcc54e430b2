"""Watches the handlers that run: for cancels, for lost claims, and for one that holds up all the others."""

from __future__ import annotations

import asyncio
import heapq
import sys
import threading
import time
import traceback
from collections.abc import Iterable

from reach_mq.execution.attempt import Attempt
from reach_mq.execution.running import Run
from reach_mq.fabric.publisher import Publisher
from reach_mq.protocol.codec import encode
from reach_mq.protocol.control import Cancel
from reach_mq.protocol.log import get_logger
from reach_mq.protocol.messages import Request
from reach_mq.protocol.names import digest
from reach_mq.store.base import Store
from reach_mq.transport.base import Message

log = get_logger("reach_mq.worker")

AUDIT_INTERVAL = 1.0
AUDIT_BATCH = 200
MOST_AUDITED = 1000  # in one round; with more running, they take turns
BLOCKED_AFTER = 2.0
FROZEN_AFTER = 3.0


class LoopWatch:
    """`tick` runs on the event loop, and `check` in the lease's thread."""

    def __init__(self, runs: dict[str, Run]) -> None:
        self._runs = runs
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()
        self._ticked = self._python_ran = time.monotonic()
        self._noting = threading.Lock()
        #: The attempt whose handler blocks the event loop now.
        self.blocker: Run | None = None

    def tick(self) -> None:
        self._notice_freeze()
        self._ticked, self.blocker = time.monotonic(), None

    def check(self) -> None:
        self._notice_freeze()
        if time.monotonic() - self._ticked < BLOCKED_AFTER:
            return
        task = asyncio.current_task(self._loop)
        blocker = next((run for run in list(self._runs.values()) if task and run.attempt.task is task), None)
        if blocker and not self.blocker:
            log.warning(
                "a handler has blocked the event loop; make it a plain `def`, or await",
                **blocker.attempt.request.model_dump(
                    include={"trace_id", "task_id", "capability", "attempt"}
                ),
                stack="".join(traceback.format_stack(sys._current_frames()[self._loop_thread])),
            )
        self.blocker = blocker

    def _notice_freeze(self) -> None:
        """If neither the loop nor the thread could run, no Python could. That can only be told afterwards."""
        with self._noting:
            now = time.monotonic()
            seconds, self._python_ran = now - self._python_ran, now
        if seconds > FROZEN_AFTER and self._runs:
            self._ticked = now  # or whichever handler runs next would be blamed for blocking the loop
            log.warning(
                "this process was frozen, as by a handler that holds the GIL",
                seconds=round(seconds, 1),
                running=sorted({run.attempt.request.capability for run in list(self._runs.values())}),
                remedy="Give that capability `isolate=True` (docs/how-to/isolation.md). "
                "Under `reach worker --processes`, a frozen worker at least keeps its tasks.",
            )


def interrupt_cancelled(attempts: Iterable[Attempt], task_id: str) -> None:
    """Stop the task's handler, and those of the children that it waits for."""
    for attempt in list(attempts):
        request = attempt.request
        if task_id == request.task_id or (request.attached and task_id == request.parent_id):
            attempt.interrupt("cancelled")


async def record_cancel(cancel: Cancel, capability: str, store: Store, publisher: Publisher) -> None:
    """A client without a store relies on a worker to record its cancel, and to answer."""
    trace_id = cancel.trace_id or digest(cancel.task_id)
    request = Request(task_id=cancel.task_id, capability=capability, trace_id=trace_id)
    record = await store.cancel(cancel.task_id, request)
    if record and record.reply and cancel.reply_to:
        await publisher.publish(Message("", cancel.reply_to, encode(record.reply)))


async def audit(attempts: Iterable[Attempt], store: Store) -> None:
    """A broadcast can be missed, and nobody announces a takeover. The store knows of both, and of signals."""
    horizon = time.monotonic() - AUDIT_INTERVAL
    running = [a for a in attempts if a.began < horizon and not a.own_outcome and not a.interruption]
    running = heapq.nsmallest(MOST_AUDITED, running, key=lambda attempt: attempt.audited_at or attempt.began)
    for start in range(0, len(running), AUDIT_BATCH):
        some = running[start : start + AUDIT_BATCH]
        parents = {a.request.parent_id for a in some if a.request.attached and a.request.parent_id}
        records = await store.records([*(a.request.task_id for a in some), *parents])
        for attempt in some:
            request, attempt.audited_at = attempt.request, horizon
            record = records.get(request.task_id)
            parent = records.get(request.parent_id or "") if request.attached else None
            if record and (record.token != attempt.token or not record.owner):
                attempt.interrupt("fenced")
            elif (record and record.cancelled) or (parent and parent.cancelled):
                attempt.interrupt("cancelled")
            elif record:
                attempt.hear(record.news)
        await asyncio.sleep(0)
