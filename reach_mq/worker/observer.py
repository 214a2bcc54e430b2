"""Logs, events and vitals of a task's steps. It only observes: nothing here settles a message."""

from __future__ import annotations

import logging
from typing import Any

from reach_mq.history import spans
from reach_mq.protocol.errors import Fail, Retry, TaskError
from reach_mq.protocol.log import get_logger
from reach_mq.protocol.messages import Reply, Request
from reach_mq.store.records import Again
from reach_mq.worker.decide import Outcome
from reach_mq.worker.station import Station

log = get_logger("reach_mq.worker")


class Observer:
    def __init__(self, station: Station) -> None:
        self._station = station
        self._events = station.site.link.events

    def started(self, request: Request) -> None:
        station = self._station
        self._events.about(
            request, "started", attempt=request.attempt, agent=station.pool, instance=station.instance
        )

    def ran(self, request: Request, outcome: Outcome, span: Any) -> None:
        if outcome.kind == "raised" and not isinstance(outcome.error, Fail | Retry | TaskError):
            log.error("handler raised", exc_info=outcome.error)
        if outcome.kind != "returned":
            spans.mark(span, None, type(outcome.error).__name__ if outcome.kind == "raised" else outcome.kind)
        self._station.observe(request.task_id, outcome)

    def postponed(self, request: Request, again: Again) -> None:
        code = again.error.code if again.error else "handed_back"
        self._events.about(
            request, "retrying", attempt=request.attempt, code=code, delay_ms=round(again.delay * 1000)
        )
        if again.error:
            log.warning("task will be retried", delay=round(again.delay, 3), reason=again.error.message)
        else:
            log.info("task handed back")

    def finished(self, request: Request, reply: Reply) -> None:
        """Each copy of an ended task comes by here, so readers of events keep the first."""
        facts: dict[str, Any] = {"status": reply.status.value, "runtime_ms": reply.runtime_ms}
        if reply.error:
            facts["code"] = reply.error.code
            log.warning("task ended", **facts, reason=reply.error.message)
        elif log.isEnabledFor(logging.INFO):
            log.info("task ended", **facts)
        if reply.replayed:
            facts["replayed"] = True
        self._events.about(request, "finished", attempt=reply.attempts, agent=reply.agent, **facts)
