"""One run of a handler, and the ways in which it is stopped."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from reach_mq.agents.context import Calls
from reach_mq.agents.place import current_place
from reach_mq.agents.reports import progress_data, ungrouped
from reach_mq.agents.results import Chunks, sendable
from reach_mq.agents.steps import Steps
from reach_mq.background import Clock, retry_while_unavailable
from reach_mq.execution import leftovers
from reach_mq.execution.capability import ServedCapability
from reach_mq.execution.children import Children
from reach_mq.execution.decide import Interruption, Outcome, decide, reply_for
from reach_mq.execution.spending import AttemptSpender, Budgets
from reach_mq.execution.updates import Reporter, StoreUpdates
from reach_mq.protocol.messages import Request, Status, Update
from reach_mq.store.base import Store
from reach_mq.store.records import Again, End, Record
from reach_mq.transport.base import TooLarge

UNWIND = 0.1  # seconds that a stopped handler gets before its task ends without it
POLL = 0.05
TIME_TO_KILL = 2.0  # seconds that an isolated handler's processes get to vanish, whatever the grace period


@dataclass
class Shutdown:
    """How far the worker's shutdown has come."""

    grace: float  # the seconds that a handler gets to finish, or to stop once it is told to
    begun: bool = False
    out_of_time: bool = False


class Attempt:
    """It exists from the moment that the claim is granted. `record` is the task's record at that moment."""

    steps: Steps | None = None  # see `durable/attempt.py`
    audited_at = 0.0  # see `worker/supervisor.py`
    cleaning_up = False  # see `agents/context.py`
    _held_cancel: asyncio.TimerHandle | None = None

    def __init__(
        self,
        capability: ServedCapability,
        request: Request,
        record: Record,
        arguments: dict[str, Any],
        *,
        store: Store,
        budgets: Budgets,
        shutdown: Shutdown,
        now: Clock,
        max_bytes: int,
        new_reporter: Callable[[int, StoreUpdates], Reporter],
        new_children: Callable[[Request], Children],
    ) -> None:
        self._capability, self.request, self.record, self._arguments = capability, request, record, arguments
        self._store, self._shutdown, self._max_bytes = store, shutdown, max_bytes
        self._new_reporter, self._new_children = new_reporter, new_children
        self.now, self._budgets = now, budgets
        self.started_spender: AttemptSpender | None = None
        #: Called when the time that it has waited for a budget has moved its timeout.
        self.on_later_timeout: Callable[[], None] | None = None
        self._waiters, self._waited, self._waiting_since = 0, 0.0, 0.0
        self.token = record.token or ""
        self.state = capability.agent_state
        self.began = time.monotonic()
        self.task: asyncio.Task[None] | None = None
        self.interruption: Interruption | None = None
        self.own_outcome: Outcome | None = None  # how the handler itself ended, even if too late
        self.unsendable_update: TooLarge | None = None
        self.started_children: Children | None = None
        self._reporter: Reporter | None = None
        self._last_seq = self._chunks = 0
        self._stopped_at = 0.0  # when it was interrupted, or raised
        self._leftovers = leftovers.Leftovers()
        self._ends_programs = False
        self._processes = capability.processes
        self._awaits_process = self._processes is not None
        self._timer: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        self._ended_or_interrupted: asyncio.Future[None] = self._loop.create_future()

    async def prepare(self) -> None:
        """Read what earlier attempts have left in the store."""
        if self.request.updates:
            self._last_seq = await retry_while_unavailable(
                partial(self._store.last_seq, self.request.task_id)
            )

    async def run(self) -> Outcome:
        self.began = time.monotonic()
        # The handler gets an asyncio task of its own, so that nothing it does to that can reach the executor.
        self.task = self._loop.create_task(self._invoke())
        self._timer = self._set_timer()
        await self._ended_or_interrupted
        if self._timer:
            self._timer.cancel()
        outcome = Outcome(self.interruption) if self.interruption else self.own_outcome
        assert outcome is not None
        outcome.never_began = self._awaits_process
        if self.interruption or (outcome.kind == "raised" and self._leftovers):
            await self._let_it_stop(outcome)
            outcome.lingering = self.lingers
        self._measure(outcome)
        if self._reporter:
            await self._reporter.drain()
            self.unsendable_update = self._reporter.audience.too_large
        return outcome

    def interrupt(self, reason: Interruption) -> None:
        if self.interruption is None and not self.own_outcome:
            self.interruption, self._stopped_at = reason, time.monotonic()
            self._cancel_handler()
            if self.started_spender:
                self.started_spender.stop()
        self._wake()

    def _cancel_handler(self) -> None:
        if not self.task or not (self._capability.handler.is_async or self._processes):
            return
        if self.cleaning_up and not self._shutdown.out_of_time:
            # A cancel now would leave open what the hooks are closing. It is kept for a clean-up that hangs.
            self._held_cancel = self._loop.call_later(self._shutdown.grace / 2, self.cut_clean_up_short)
            self.task.add_done_callback(lambda _: self.cut_clean_up_short())
        else:
            self.task.cancel()

    def cut_clean_up_short(self) -> None:
        """Deliver the cancel that was held back, if any.

        It must come before any step, wait or budget is refused, or a task group would go on without that branch.
        """
        if self.task and self._held_cancel:
            self._held_cancel.cancel()
            self._held_cancel = None
            self.task.cancel()

    def hear(self, news: int | None) -> None:
        """Take note of the record's count of news. Only a durable attempt acts on it."""

    def nudge(self) -> None:
        """Tell a durable attempt that the store has news for it."""

    @property
    def lingers(self) -> bool:
        """Whether the handler, or work that it has left behind, still runs."""
        return self.task is not None and (not self.task.done() or self._leftovers.running)

    async def stops_within(self, seconds: float) -> bool:
        await self._wait_while(lambda: self.lingers, seconds)
        return not self.lingers

    def grace_left(self) -> float:
        return self._stopped_at + self._shutdown.grace - time.monotonic()

    def late_success(self) -> End | None:
        """The result of a handler that went on after it was told to stop, if that result is worth keeping.

        For an unrepeatable one it proves that the effect happened. A repeatable one may have returned half of it.
        """
        if self.record.repeatable or not self.own_outcome or self.own_outcome.kind != "returned":
            return None
        return End(reply_for(self._measure(self.own_outcome), self.record, Status.SUCCEEDED))

    async def _invoke(self) -> None:
        handler = self._capability.handler
        leftovers.current.set(self._leftovers)
        try:
            if self._processes:
                result = await self._processes.run(self, self._begin_in_process)
            else:
                result = await handler.invoke(
                    self._arguments, self, self._capability.in_thread, self._max_bytes
                )
            self.own_outcome = Outcome("returned", result, streamed=isinstance(result, Chunks))
        except BaseException as error:  # `sys.exit()` in a handler ends its task, not the worker
            self.own_outcome = Outcome("raised", error=error)
            self._stopped_at = self._stopped_at or time.monotonic()
            self.own_outcome.error = ungrouped(error, self._capability.policy)
        finally:
            # It leads back to this task, and that cycle would keep params and result until a collection.
            current_place.set(None)
            self._wake()

    def _begin_in_process(self) -> None:
        """The wait for a process to start is not the handler's time, so its timeout counts from here."""
        self._awaits_process, self.began = False, time.monotonic()
        self._timer = self._set_timer()

    @property
    def timed_from(self) -> float:
        """From when its timeout counts. The time that it has waited for budgets does not."""
        return self.began + self._waited + (time.monotonic() - self._waiting_since if self._waiters else 0)

    @contextmanager
    def _clock_stopped(self) -> Iterator[None]:
        self._count_waits(+1)
        try:
            yield
        finally:
            self._count_waits(-1)

    def _count_waits(self, step: int) -> None:
        self._waited, self._waiting_since = self.timed_from - self.began, time.monotonic()
        self._waiters += step
        if not self.interruption and not self.own_outcome:
            self._timer = self._set_timer()
        if self.on_later_timeout:
            self.on_later_timeout()

    def _set_timer(self) -> asyncio.TimerHandle | None:
        if self._timer:
            self._timer.cancel()
        timeout = None if self._awaits_process or self._waiters else self._capability.policy.timeout
        if timeout and self._waited:
            timeout = max(self.timed_from + timeout - time.monotonic(), 1e-6)
        deadline = self.record.deadline
        if deadline and (timeout is None or deadline - self.now() < timeout):
            return self._loop.call_later(deadline - self.now(), self.interrupt, "deadline")
        return self._loop.call_later(timeout, self.interrupt, "timeout") if timeout else None

    def _measure(self, outcome: Outcome) -> Outcome:
        outcome.runtime_ms = round((time.monotonic() - self.began) * 1000, 3)
        outcome.chunks, outcome.reported = self._chunks, self._reporter is not None
        outcome.on_budget = self.started_spender.stopped_on if self.started_spender else None
        return outcome

    async def _let_it_stop(self, outcome: Outcome) -> None:
        policy = self._capability.policy
        decision = decide(self._measure(outcome), policy, self.record, now=self.now(), jitter=0)
        retry = decision if isinstance(decision, Again) and decision.error else None
        self._ends_programs = bool(retry or self.interruption)
        if self._processes:
            await self.stops_within(TIME_TO_KILL)
        if retry:
            cut_short = await self._make_way_for(retry)
            outcome.wait_cut_short = cut_short and self._shutdown.begun
        await self.stops_within(UNWIND)

    async def _make_way_for(self, retry: Again) -> bool:
        """No retry may start beside this attempt, so wait for what it has left running.

        Gives whether the wait ended early, because the handler ended or was interrupted.
        """
        self._ended_or_interrupted = woken = self._loop.create_future()
        if not self.record.repeatable:
            # It has raised `Retry`, so a cancel or a crash during the wait must not leave it in doubt.
            await retry_while_unavailable(partial(self._store.release, self.record, retry, lingering=True))
        # An asyncio task that it started may keep a connection and never end. So those are waited for
        # only until half of the time to the deadline is gone.
        await self._wait_while(
            lambda: self._leftovers.tasks_running and not woken.done(),
            min(self.grace_left(), self._time_left() / 2),
        )
        self._leftovers.disown()
        time_to_die = 2 * leftovers.KILL_AFTER if self._leftovers.programs else 0
        await self._wait_while(
            lambda: self.lingers and not woken.done(),
            min(max(self.grace_left(), time_to_die), self._time_left()),
        )
        return woken.done()

    async def _wait_while(self, condition: Callable[[], bool], seconds: float) -> None:
        give_up_at = time.monotonic() + seconds
        while self.task:
            if self._ends_programs:
                self._leftovers.end_programs()
            if not condition() or (pause := min(give_up_at - time.monotonic(), POLL)) <= 0:
                return
            await (asyncio.sleep(pause) if self.task.done() else asyncio.wait([self.task], timeout=pause))

    def _time_left(self) -> float:
        return (self.record.deadline or math.inf) - self.now()

    def _wake(self) -> None:
        if not self._ended_or_interrupted.done():
            self._ended_or_interrupted.set_result(None)

    # The rest is what a handler's context uses. See `Scope` in `agents/context.py`.

    @property
    def cancelled(self) -> bool:
        return self.interruption is not None

    @property
    def suspending(self) -> bool:
        return False

    @property
    def children(self) -> Calls:
        self.started_children = self.started_children or self._new_children(self.request)
        return self.started_children

    @property
    def spender(self) -> AttemptSpender:
        if not self.started_spender:
            self.started_spender = AttemptSpender(
                self._budgets, self.request, self.token, self._clock_stopped, self.cut_clean_up_short
            )
            if self.interruption:
                self.started_spender.stop()
        return self.started_spender

    def progress(self, fraction: float | None, message: str | None) -> None:
        data = progress_data(fraction, message, self._max_bytes)
        if reporter := self._open_reporter():
            reporter.add("progress", data)

    def emit(self, chunk: Any) -> None:
        data = sendable(chunk, "chunk", self._max_bytes)
        if reporter := self._open_reporter():
            self._chunks += 1
            reporter.add("chunk", data)

    async def let_updates_leave(self) -> None:
        # Without a turn of the loop, a busy handler would keep its own updates from being sent.
        await asyncio.sleep(0)
        while self._is_behind and not self.interruption:
            await asyncio.sleep(0.01)

    @property
    def _is_behind(self) -> bool:
        return self._reporter is not None and self._reporter.behind

    def _open_reporter(self) -> Reporter | None:
        if self.interruption or self.own_outcome:
            return None  # the attempt is over, so its updates are dropped
        self._reporter = self._reporter or self._new_reporter(self._last_seq, self._store_updates)
        return self._reporter

    async def _store_updates(self, updates: list[Update]) -> None:
        if not await self._store.add_updates(self.request.task_id, updates, self.token):
            self.interrupt("fenced")
