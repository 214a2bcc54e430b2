"""An attempt of a durable handler. It puts the parts of a run together, and is the `Journal` of its context."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Container
from functools import partial
from typing import Any

from reach_mq.agents.journal import current_step
from reach_mq.agents.reports import progress_data
from reach_mq.agents.results import sendable
from reach_mq.agents.steps import Steps
from reach_mq.background import retry_while_unavailable
from reach_mq.execution.attempt import TIME_TO_KILL, Attempt
from reach_mq.execution.decide import Interruption, Outcome
from reach_mq.execution.durable.book import Book
from reach_mq.execution.durable.branches import Doing, survey
from reach_mq.execution.durable.children import DurableChildren
from reach_mq.execution.durable.gate import Gate
from reach_mq.execution.durable.idling import Idling
from reach_mq.execution.durable.steps import StepKeeper
from reach_mq.execution.durable.streams import Streams
from reach_mq.execution.durable.transcript import Transcript
from reach_mq.execution.durable.waits import Waits
from reach_mq.execution.updates import Audience
from reach_mq.fabric.connection import FabricConnection
from reach_mq.protocol.messages import ErrorInfo
from reach_mq.store.journal import Writing
from reach_mq.store.parts import Envelope
from reach_mq.store.records import Suspend
from reach_mq.transport.base import Message


class DurableAttempt(Attempt):
    def __init__(
        self,
        *parts: Any,
        fabric: FabricConnection,
        origin: Message,
        crowded: Callable[[], bool],
        **options: Any,
    ) -> None:
        """`crowded` says whether most of the capability's slots are taken."""
        super().__init__(*parts, **options)
        capability, request, self._crowded = self._capability, self.request, crowded
        envelope = Envelope(
            # The next release may take what one has refused.
            request=request.model_copy(update={"refused_by": None}),
            reply_to=origin.reply_to,
            correlation_id=origin.correlation_id,
            pool=capability.pool if request.agent else None,
        )
        self._book = Book(self._store, self.record, envelope, self._find_out_why_refused)
        self._gate = gate = Gate(self._book, self._halt, self.cut_clean_up_short)
        self._transcript = transcript = Transcript(self._book, fabric, Audience(fabric, request, origin))
        self.idling = Idling(gate, fabric, self)
        self._waits = Waits(gate, self.idling, transcript, fabric)
        self.started_children = self._new_children(request)
        self._children = children = DurableChildren(self.started_children, gate, self.idling)
        steps, streams = (
            StepKeeper(gate, transcript, fabric),
            Streams(gate, children, transcript, self._start_over),
        )
        self._suspension: Suspend | None = None
        self._problem: ErrorInfo | None = None
        self._void_from: int | None = None
        # These, with `halt` and `ended`, make it a `Journal`.
        self.begin_step, self.end_step = steps.begin, steps.end
        self.sleep, self.wait, self.judge = self._waits.sleep, self._waits.wait, self._waits.judge
        self.join, self.on_failure = children.join, children.on_failure
        self.open_stream, self.read_stream = streams.open, streams.read
        self.steps = Steps(self, capability.policy, self._max_bytes, capability.in_thread)

    async def prepare(self) -> None:
        await self._book.load()
        if not self._book.is_new or self.request.updates:
            await self._transcript.load()

    async def run(self) -> Outcome:
        try:
            outcome = Outcome(self.interruption) if self.interruption else await super().run()
        finally:
            self.idling.close()
            self._stop()
        await self._children.note_replies()
        if outcome.kind == "suspended":
            self._waits.close_abandoned()
            await self._book.catch_up()
        await self._transcript.close(runs_again=outcome.kind != "returned", void_from=self._void_from)
        outcome.suspension, outcome.problem = self._suspension, self._problem
        outcome.chunks, outcome.reported = self._transcript.chunks, self._transcript.used
        self.unsendable_update = self._transcript.audience.too_large
        return outcome

    async def _invoke(self) -> None:
        current_step.set(None)
        await super()._invoke()
        if self._processes:
            self._gate.running_steps.clear()  # they have ended with their process, or could not be told to us

    def interrupt(self, reason: Interruption) -> None:
        super().interrupt(reason)
        self._stop()

    def _cancel_handler(self) -> None:
        # An isolated handler is told by its wait, so that its `finally` runs and its process can be used again.
        if not (self._processes and self.suspending):
            super()._cancel_handler()

    def _stop(self) -> None:
        self._gate.stop()
        # The handler's own task has been cancelled first, so that a `gather` does not go on without a branch.
        self._loop.call_soon(self.idling.wake_all)

    @property
    def lingers(self) -> bool:
        return super().lingers or bool(self._gate.running_steps)

    async def _let_it_stop(self, outcome: Outcome) -> None:
        if not self.suspending:
            outcome.problem = self._problem
            await super()._let_it_stop(outcome)
            return
        assert self.task
        await self._wait_while(lambda: self.lingers and not self._shutdown.out_of_time, self._shutdown.grace)
        if self._processes and self.task.cancel():
            await self.stops_within(TIME_TO_KILL)

    async def _find_out_why_refused(self) -> None:
        record = await retry_while_unavailable(partial(self._store.record, self.request.task_id))
        self.interrupt(
            "cancelled" if record and record.cancelled and record.token == self.token else "fenced"
        )

    def _halt(self, problem: ErrorInfo) -> None:
        if not self.interruption and not self.own_outcome:
            self._problem = problem
        self.interrupt("halted")

    def _start_over(self, void_from: int) -> None:
        self._void_from = void_from
        self.interrupt("restarted")

    def hear(self, news: int | None) -> None:
        self.idling.hear(news)

    def nudge(self) -> None:
        self.idling.nudge()

    # The next four are what `Idling` uses.

    @property
    def crowded(self) -> bool:
        return self._shutdown.begun or self._crowded()

    def time_to_spare(self) -> float:
        """It shrinks as the timeout nears, so that a run which only waits never reaches that."""
        timeout = self._capability.policy.timeout or math.inf
        return max(0, (0.9 * timeout - (time.monotonic() - self.timed_from)) / 2)

    def doing(self, blocked: Container[object]) -> tuple[Doing, Doing]:
        if not self._capability.handler.is_async or not self.task:
            return Doing.NOTHING, Doing.NOTHING  # a thread that waits can do nothing else
        return survey(self.task, self._leftovers.tasks - self._leftovers.tasks_of_steps, blocked)

    def suspend(self, decision: Suspend) -> None:
        if not self.interruption and not self.own_outcome:
            self._suspension = decision
            self.interrupt("suspended")

    # The rest is what the handler's context uses.

    @property
    def suspending(self) -> bool:
        return self.interruption == "suspended"

    @property
    def children(self) -> DurableChildren:
        return self._children

    def progress(self, fraction: float | None, message: str | None) -> None:
        data = progress_data(fraction, message, self._max_bytes)
        if not self._gate.stopped:
            self._transcript.add("progress", data)
            self._transcript.audience.note_progress(data)

    def emit(self, chunk: Any) -> None:
        data, running = sendable(chunk, "chunk", self._max_bytes), self._gate.within
        # What a step has left running is no part of its record, and a later run would not emit it.
        if not self._gate.stopped and (running or not current_step.get()):
            self._transcript.add("chunk", data, running.name if running else None)

    @property
    def _is_behind(self) -> bool:
        return self._transcript.behind

    async def halt(self, code: str, message: str, unrepeatable_step: str | None) -> None:
        if unrepeatable_step:
            # The step is recorded as unsettled. A person can then give it a value that fits, and no undo runs before.
            await asyncio.shield(self._book.write(Writing(begins=unrepeatable_step, unread=True)))
        self._gate.halt(code, message)
        await self._gate.check()

    async def ended(self, failures: list[str] | None) -> None:
        gate = self._gate
        await gate.check()
        gate.closed = True
        self.idling.wake_all()
        # Other branches may be within steps, whose values have been paid for.
        await gate.wait_for_steps()
        if failures is None:
            await self._transcript.conclude()
        else:
            await self._book.let_go([*failures, *self._book.not_yet_standing()])
