"""Logs and events of a task's steps, and the figures kept of its runs. Nothing here settles a message."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec

from reach_mq.execution.backlog import Backlog
from reach_mq.execution.capability import ServedCapability
from reach_mq.execution.decide import Outcome
from reach_mq.execution.health import Health
from reach_mq.history import spans
from reach_mq.history.events import EventLog
from reach_mq.protocol.errors import Fail, Retry
from reach_mq.protocol.log import get_logger
from reach_mq.protocol.messages import Reply, Request, TaskError
from reach_mq.protocol.names import digest
from reach_mq.store.records import Again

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
    def __init__(
        self, capability: ServedCapability, events: EventLog, health: Health, backlog: Backlog
    ) -> None:
        self._events, self._health, self._backlog = events, health, backlog
        self._where = {"agent": capability.pool, "instance": capability.instance}
        graph = capability.description.graph
        self._at_the_start = {**self._where, "graph": digest(graph)} if graph else self._where
        self._warned_at = -math.inf

    @_harmless
    def unsupported(self, request: Request) -> None:
        if time.monotonic() - self._warned_at > 60:
            self._warned_at = time.monotonic()
            log.warning("no live worker has what a task requires; upgrade one", requires=request.requires)

    @_harmless
    def stranded(self, agent: str) -> None:
        self._health.note_stranded(agent)

    @_harmless
    def passed_on(self, request: Request) -> None:
        """Another release may take the params, and then nothing else would show that this one does not."""
        self._events.about(request, "passed_on", code="invalid_params", **self._where)

    @_harmless
    def started(self, request: Request, *, resumed: bool = False) -> None:
        facts = {**self._at_the_start, "resumed": True} if resumed else self._at_the_start
        self._events.about(request, "started", attempt=request.attempt, **facts)

    @_harmless
    def ran(self, request: Request, outcome: Outcome, span: Any) -> None:
        if outcome.kind == "raised" and not isinstance(outcome.error, Fail | Retry | TaskError):
            log.error("handler raised", exc_info=outcome.error)
        if outcome.kind not in ("returned", "suspended"):
            spans.mark(span, type(outcome.error).__name__ if outcome.kind == "raised" else outcome.kind)
        was_open = self._health.breaker_open
        self._health.observe(request.task_id, outcome)
        if self._health.breaker_open != was_open:
            self._breaker_changed(request.capability)
        self._backlog.observe(request, outcome)

    def _breaker_changed(self, capability: str) -> None:
        about = {"capability": capability, **self._where}
        if self._health.breaker_open:
            self._events.emit("breaker_opened", **about)
            log.warning("breaker opened; taking no tasks but a trial", **about)
        else:
            self._events.emit("breaker_closed", **about)
            log.warning("breaker closed", **about)

    @_harmless
    def postponed(self, request: Request, again: Again) -> None:
        code = again.error.code if again.error else "handed_back"
        facts = {"code": code, "delay_ms": round(again.delay * 1000), "agent": self._where["agent"]}
        self._events.about(request, "retrying", attempt=request.attempt, **facts)
        if again.error:
            log.warning("task will be retried", delay=round(again.delay, 3), reason=again.error.message)
        else:
            log.info("task handed back")

    @_harmless
    def suspended(self, request: Request, on: Sequence[str]) -> None:
        self._events.about(request, "suspended", attempt=request.attempt, name=", ".join(on))
        log.info("task suspended", on=on)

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
        if reply.usage:
            facts["usage"] = reply.usage
        # A rejected task has run nowhere, but it was this release that would not take its params.
        agent = reply.agent or (self._where["agent"] if facts.get("code") == "invalid_params" else None)
        self._events.about(request, "finished", attempt=reply.attempts, agent=agent, **facts)
