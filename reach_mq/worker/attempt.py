"""One run of a handler, and the ways in which it is stopped."""

from __future__ import annotations

import asyncio
import time
from functools import cached_property
from typing import Any

from reach_mq.protocol.messages import Request
from reach_mq.store.records import Record
from reach_mq.transport.base import Message
from reach_mq.worker.children import Children
from reach_mq.worker.context import Context
from reach_mq.worker.decide import Interruption, Outcome, ungrouped
from reach_mq.worker.handler import sendable
from reach_mq.worker.station import Station
from reach_mq.worker.updates import Reporter

UNWIND = 0.1  # seconds that a stopped handler gets before its task ends without it


class Attempt:
    def __init__(
        self, station: Station, request: Request, record: Record, origin: Message, last_seq: int
    ) -> None:
        self.station, self.request, self.record = station, request, record
        self.state = station.agent_state
        self.began = time.monotonic()
        self.interruption: Interruption | None = None
        self.own_outcome: Outcome | None = None  # how the handler itself ended, even if too late
        self._origin, self._last_seq = origin, last_seq
        self._reporter: Reporter | None = None
        self._chunks = 0
        self._progress_event_at = 0.0
        self._interrupted_at = 0.0
        self._loop = asyncio.get_running_loop()
        self._news: asyncio.Future[None] = self._loop.create_future()
        self._limit = station.site.link.settings.max_message_bytes

    async def run(self, arguments: dict[str, Any]) -> Outcome:
        # A task of its own, so that nothing a handler does to its task can reach the executor's.
        self.task = self._loop.create_task(self._invoke(arguments))
        timer = self._set_timer()
        await self._news
        if timer:
            timer.cancel()
        if self.interruption:
            await self._let_it_stop()
        outcome = (
            Outcome(self.interruption, lingering=not self.task.done())
            if self.interruption
            else self.own_outcome
        )
        assert outcome is not None
        self.measure(outcome)
        if self._reporter:
            await self._reporter.drain()
        return outcome

    def measure(self, outcome: Outcome) -> Outcome:
        outcome.runtime_ms = round((time.monotonic() - self.began) * 1000, 3)
        outcome.chunks, outcome.reported = self._chunks, self._reporter is not None
        return outcome

    def interrupt(self, reason: Interruption) -> None:
        if self.own_outcome and not self.interruption:
            return
        if self.interruption is None:
            self.interruption, self._interrupted_at = reason, time.monotonic()
            if self.station.handler.is_async:
                self.task.cancel()
        self._wake()

    async def outlast(self) -> None:
        """Wait for a handler that did not stop. After the grace period it makes the instance unhealthy."""
        await asyncio.wait([self.task], timeout=self._grace_left())
        if not self.task.done():
            self.station.stuck += 1
            try:
                await asyncio.wait([self.task])
            finally:
                self.station.stuck -= 1

    async def _invoke(self, arguments: dict[str, Any]) -> None:
        handler = self.station.handler
        try:
            result = await handler.invoke(arguments, Context(self), self.station.in_thread, self._limit)
            self.own_outcome = Outcome("returned", result, streamed=handler.is_generator)
        except BaseException as error:  # `sys.exit()` in a handler ends its task, not the worker
            self.own_outcome = Outcome("raised", error=ungrouped(error, self.station.policy))
        self._wake()

    def _set_timer(self) -> asyncio.TimerHandle | None:
        timeout, deadline = self.station.policy.timeout, self.record.deadline
        if deadline and (timeout is None or deadline - time.time() < timeout):
            return self._loop.call_later(deadline - time.time(), self.interrupt, "deadline")
        return self._loop.call_later(timeout, self.interrupt, "timeout") if timeout else None

    async def _let_it_stop(self) -> None:
        policy = self.station.policy
        may_retry = policy.repeatable and self.record.retries < policy.retries and not self._chunks
        if self.interruption == "timeout" and may_retry and not self.task.done():
            # No retry may start beside it, so it is worth the wait, unless another interruption comes.
            patience = min(self._grace_left(), (self.record.deadline or float("inf")) - time.time())
            self._news = self._loop.create_future()
            await asyncio.wait([self._news, self.task], timeout=patience, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([self.task], timeout=UNWIND)

    def _grace_left(self) -> float:
        return self._interrupted_at + self.station.site.grace - time.monotonic()

    def _wake(self) -> None:
        if not self._news.done():
            self._news.set_result(None)

    # What the context sees.

    @property
    def cancelled(self) -> bool:
        return self.interruption is not None

    @cached_property
    def children(self) -> Children:
        agent = self.station.agent
        return Children(
            self.request, agent.name, agent.calls, self.station.site.backend, self.station.site.awaited
        )

    def progress(self, fraction: float | None, message: str | None) -> None:
        if isinstance(fraction, str):
            raise TypeError(
                "`progress` takes a fraction first. For text alone, write `progress(message=...)`."
            )
        data = sendable(
            {"fraction": fraction and float(fraction), "message": message}, "progress", self._limit
        )
        if reporter := self._open_reporter():
            reporter.add("progress", data)
            if time.monotonic() >= self._progress_event_at:
                self._progress_event_at = time.monotonic() + 1
                events = self.station.site.link.events
                events.about(
                    self.request, "progress", attempt=self.request.attempt, fraction=data["fraction"]
                )

    def emit(self, chunk: Any) -> None:
        data = sendable(chunk, "chunk", self._limit)
        if reporter := self._open_reporter():
            self._chunks += 1
            reporter.add("chunk", data)

    async def breathe(self) -> None:
        await asyncio.sleep(0)  # or a busy handler would keep its own news from leaving
        while self._reporter and self._reporter.behind and not self.interruption:
            await asyncio.sleep(0.01)

    def _open_reporter(self) -> Reporter | None:
        if self.interruption or self.own_outcome:
            return None  # the attempt is over, and so is its news
        site = self.station.site
        self._reporter = self._reporter or Reporter(
            site.link, site.store, self.request, self._origin, self._last_seq, self.record.token
        )
        return self._reporter
