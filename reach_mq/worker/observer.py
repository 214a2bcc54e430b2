"""Logs, events and vitals of a task's steps. It only observes: nothing here settles a message."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

from reach_mq.history import spans
from reach_mq.protocol.errors import Fail, Retry, TaskError
from reach_mq.protocol.log import get_logger
from reach_mq.protocol.messages import Reply, Request
from reach_mq.store.records import Again
from reach_mq.worker.decide import Outcome
from reach_mq.worker.station import Station

log = get_logger("reach_mq.worker")
P = ParamSpec("P")


def _harmless(method: Callable[P, None]) -> Callable[P, None]:
    """A log filter or a span exporter that raises must not change how a task ends."""

    @wraps(method)
    def observe(*args: P.args, **options: P.kwargs) -> None:
        try:
            method(*args, **options)
        except Exception:
            log.exception("a task could not be observed")

    return observe


class Observer:
    def __init__(self, station: Station) -> None:
        self._station = station
        self._events = station.site.link.events
        self._warned_at = -math.inf

    @_harmless
    def unsupported(self, request: Request) -> None:
        if time.monotonic() - self._warned_at > 60:
            self._warned_at = time.monotonic()
            log.warning("no live worker has what a task requires; upgrade one", requires=request.requires)

    @_harmless
    def started(self, request: Request) -> None:
        station = self._station
        self._events.about(
            request, "started", attempt=request.attempt, agent=station.pool, instance=station.instance
        )

    @_harmless
    def ran(self, request: Request, outcome: Outcome, span: Any) -> None:
        if outcome.kind == "raised" and not isinstance(outcome.error, Fail | Retry | TaskError):
            log.error("handler raised", exc_info=outcome.error)
        if outcome.kind != "returned":
            spans.mark(span, None, type(outcome.error).__name__ if outcome.kind == "raised" else outcome.kind)
        self._station.observe(request.task_id, outcome)
        self._station.backlog.observe(request, outcome)

    @_harmless
    def postponed(self, request: Request, again: Again) -> None:
        code = again.error.code if again.error else "handed_back"
        self._events.about(
            request, "retrying", attempt=request.attempt, code=code, delay_ms=round(again.delay * 1000)
        )
        if again.error:
            log.warning("task will be retried", delay=round(again.delay, 3), reason=again.error.message)
        else:
            log.info("task handed back")

    @_harmless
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
