"""One run of a handler, and the ways in which it is stopped."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic_core import to_json

from reach_mq.background import persist
from reach_mq.protocol.errors import ConfigError, Unavailable
from reach_mq.protocol.messages import Request, Update
from reach_mq.store.records import Again, Record
from reach_mq.transport.base import Message, TooLarge
from reach_mq.worker import leftovers
from reach_mq.worker.children import Children
from reach_mq.worker.context import Context
from reach_mq.worker.decide import Interruption, Outcome, decide, ungrouped
from reach_mq.worker.handler import BadResult, sendable
from reach_mq.worker.station import Station
from reach_mq.worker.updates import Reporter

UNWIND = 0.1  # seconds that a stopped handler gets before its task ends without it
POLL = 0.05
REPLY_FIELDS = 4096  # bytes, at most, around a result
SMALL_REPLY = 2**16
SIZE_PATIENCE = 10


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
        self.started_children: Children | None = None
        self._chunks = 0
        self._progress_event_at = 0.0
        self._stopped_at = 0.0  # when it was interrupted, or raised
        self.task: asyncio.Task[None] | None = None
        self._leftovers = leftovers.Leftovers()
        self._ends_programs = False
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
        outcome = Outcome(self.interruption) if self.interruption else self.own_outcome
        assert outcome is not None
        if self.interruption or (outcome.kind == "raised" and self._leftovers):
            await self._let_it_stop(outcome)
            outcome.lingering = self.lingers
        self.measure(outcome)
        if self._reporter:
            await self._reporter.drain()
        if outcome.kind == "returned" and (error := await self._too_large_for_broker(outcome.result)):
            outcome = replace(outcome, kind="raised", result=None, error=BadResult(error.code, error.message))
        return outcome

    @property
    def lingers(self) -> bool:
        """Whether the handler, or work that it has left behind, still runs."""
        return self.task is not None and (not self.task.done() or self._leftovers.running)

    def measure(self, outcome: Outcome) -> Outcome:
        outcome.runtime_ms = round((time.monotonic() - self.began) * 1000, 3)
        outcome.chunks, outcome.reported = self._chunks, self._reporter is not None
        return outcome

    def interrupt(self, reason: Interruption) -> None:
        if self.interruption is None and not self.own_outcome:
            self.interruption, self._stopped_at = reason, time.monotonic()
            if self.task and self.station.handler.is_async:
                self.task.cancel()
        self._wake()

    async def outlast(self) -> None:
        """Wait for work that did not stop. After the grace period it makes the instance unhealthy."""
        await self._wait_while(lambda: self.lingers, self._grace_left())
        if self.lingers:
            self.station.stuck += 1
            try:
                await self._wait_while(lambda: self.lingers, math.inf)
            finally:
                self.station.stuck -= 1

    async def _invoke(self, arguments: dict[str, Any]) -> None:
        handler = self.station.handler
        leftovers.current.set(self._leftovers)
        try:
            result = await handler.invoke(arguments, Context(self), self.station.in_thread, self._limit)
            self.own_outcome = Outcome("returned", result, streamed=handler.is_generator)
        except BaseException as error:  # `sys.exit()` in a handler ends its task, not the worker
            self.own_outcome = Outcome("raised", error=error)
            self._stopped_at = self._stopped_at or time.monotonic()
            self.own_outcome.error = ungrouped(error, self.station.policy)
        finally:
            self._wake()

    def _set_timer(self) -> asyncio.TimerHandle | None:
        timeout, deadline = self.station.policy.timeout, self.record.deadline
        if deadline and (timeout is None or deadline - time.time() < timeout):
            return self._loop.call_later(deadline - time.time(), self.interrupt, "deadline")
        return self._loop.call_later(timeout, self.interrupt, "timeout") if timeout else None

    async def _let_it_stop(self, outcome: Outcome) -> None:
        decision = decide(self.measure(outcome), self.station.policy, self.record, now=time.time(), jitter=0)
        retry = decision if isinstance(decision, Again) and decision.error else None
        self._ends_programs = bool(retry or self.interruption)
        if retry:
            # No retry may start beside this attempt, so it is worth the wait, unless an interruption comes.
            self._news = news = self._loop.create_future()
            if not self.record.repeatable:
                # It has raised `Retry`, so a cancel or a crash during the wait must not leave it in doubt.
                await persist(lambda: self.station.site.store.release(self.record, retry, lingering=True))
            # A task that it spawned may be a connection's, which never ends. So the retry keeps half its time.
            await self._wait_while(
                lambda: self._leftovers.tasks_running and not news.done(),
                min(self._grace_left(), self._time_left() / 2),
            )
            self._leftovers.disown()
            time_to_die = 2 * leftovers.KILL_AFTER if self._leftovers.programs else 0
            await self._wait_while(
                lambda: self.lingers and not news.done(),
                min(max(self._grace_left(), time_to_die), self._time_left()),
            )
            outcome.leaving = news.done() and self.station.site.stopping
        await self._wait_while(lambda: self.lingers, UNWIND)

    async def _wait_while(self, condition: Callable[[], bool], seconds: float) -> None:
        assert self.task
        give_up_at = time.monotonic() + seconds
        while True:
            if self._ends_programs:
                self._leftovers.end_programs()
            if not condition() or (pause := min(give_up_at - time.monotonic(), POLL)) <= 0:
                return
            await (asyncio.sleep(pause) if self.task.done() else asyncio.wait([self.task], timeout=pause))

    async def _too_large_for_broker(self, result: Any) -> TooLarge | None:
        """Asked before the success is recorded, so that the store and the caller tell the same story."""
        if self._reporter and self._reporter.too_large:
            return self._reporter.too_large
        size = len(to_json(result)) + REPLY_FIELDS
        if size > SMALL_REPLY and (self._origin.reply_to or self.request.topic or self.request.callback_url):
            # A broker that is away must not keep the result from being recorded.
            with suppress(Unavailable, ConfigError, TimeoutError):
                try:
                    await asyncio.wait_for(self.station.site.link.transport.check_size(size), SIZE_PATIENCE)
                except TooLarge as error:
                    return error
        return None

    def _grace_left(self) -> float:
        return self._stopped_at + self.station.site.grace - time.monotonic()

    def _time_left(self) -> float:
        return (self.record.deadline or math.inf) - time.time()

    def _wake(self) -> None:
        if not self._news.done():
            self._news.set_result(None)

    # What the context sees.

    @property
    def cancelled(self) -> bool:
        return self.interruption is not None

    @property
    def children(self) -> Children:
        if not self.started_children:
            agent, site = self.station.agent, self.station.site
            self.started_children = Children(
                self.request, agent.name, agent.calls, site.backend, site.awaited
            )
        return self.started_children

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
        if not self._reporter:
            site = self.station.site
            self._reporter = Reporter(
                site.link, self.request, self._origin, self._last_seq, self._store_updates
            )
        return self._reporter

    async def _store_updates(self, updates: list[Update]) -> None:
        if not await self.station.site.store.add_updates(self.request.task_id, updates, self.record.token):
            self.interrupt("fenced")
