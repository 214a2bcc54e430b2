"""Under a backlog, tells which tasks could not finish by their deadline.

A queue gives its oldest task first. With more load than the workers can serve, that is always one with almost no
time left, so without this every slot would be spent on a run that its deadline cuts short.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Sized
from statistics import fmean

from reach_mq.background import Background
from reach_mq.protocol.errors import Unavailable
from reach_mq.protocol.messages import Request
from reach_mq.transport.base import Depth, Transport
from reach_mq.worker.decide import Outcome
from reach_mq.worker.policy import Policy

SAMPLES = 200
LOOK_INTERVAL, LOOK_HOLDS = 0.1, 2.0
BARELY_WAITED = 0.05  # of the time that the task was given


def _with_margin(seconds: float) -> float:
    """Runs vary, and claiming, recording and replying take time too."""
    return seconds * 1.1 + 0.05


def _time_given(request: Request) -> float:
    due = request.not_before or request.created_at
    return (request.deadline - due).total_seconds() if request.deadline and due else math.inf


class Backlog:
    def __init__(
        self,
        policy: Policy,
        transport: Transport,
        queues: Callable[[], Iterable[str]],
        background: Background,
    ) -> None:
        self._background = background
        self._policy, self._transport, self._queues = policy, transport, queues
        self._run_times: deque[float] = deque(maxlen=SAMPLES)
        self._looking = asyncio.Lock()
        self._looked_at, self._depth = 0.0, Depth(0, 0)
        self._taken_since_look, self._next_look_at = 0, 0.0
        self._shedding_until = 0.0
        self.waiting_here: Sized = ()  # what the broker has delivered, and has no slot yet

    def observe(self, request: Request, outcome: Outcome) -> None:
        seconds = outcome.runtime_ms / 1000
        if outcome.kind == "deadline":
            # It needed more than it got. Without this guess, a worker whose every run is cut would learn nothing.
            given = _time_given(request)
            usual = fmean(self._run_times) if self._run_times else given / 2
            seconds = min(max(2 * seconds, usual), given)
        if outcome.kind in ("returned", "raised", "timeout", "deadline") and math.isfinite(seconds):
            self._run_times.append(seconds)

    @property
    def shedding(self) -> bool:
        """Whether a task has lately been found to have no time."""
        return time.monotonic() < self._shedding_until

    async def leaves_no_time_for(self, request: Request) -> bool:
        self._taken_since_look += 1
        left = request.seconds_left()
        if not left or not self._run_times or left > _with_margin(max(self._run_times)):
            return False
        given = _time_given(request)
        if left > max(given * (1 - BARELY_WAITED), given - 0.1) or left > _with_margin(self._slow_run(given)):
            return False
        ready, consumers = await self._depth_now()
        others = ready + len(self.waiting_here)
        usual = fmean(self._run_times)
        between_starts = max(
            usual / (self._policy.concurrency * max(consumers, 1)), self._policy.interval or 0
        )
        # A backlog that clears soon leaves room to give this task its chance.
        if not others or left >= _with_margin(usual) + others * between_starts:
            return False
        self._shedding_until = time.monotonic() + 5
        return True

    def _slow_run(self, given: float) -> float:
        """Runs longer than a task is given at all are left out: no choice of tasks could save those."""
        possible = sorted(seconds for seconds in self._run_times if seconds <= given)
        # An unrepeatable run that is cut short needs a person, so that is risked less often.
        share = 0.9 if self._policy.repeatable else 0.995
        return possible[int(share * len(possible))] if possible else math.inf

    async def _depth_now(self) -> Depth:
        if not self._last_look_holds():
            await self._look(unless=self._last_look_holds)
        elif time.monotonic() > self._next_look_at:
            # Ahead of need, because the slots stand empty while tasks wait for a look.
            self._next_look_at = time.monotonic() + LOOK_INTERVAL
            self._background.spawn(self._look(unless=lambda: False))
        return self._depth

    def _last_look_holds(self) -> bool:
        """A long queue is still long a moment later. A short one may be empty by now."""
        taken_by_all = self._taken_since_look * max(self._depth.consumers, 1)
        return time.monotonic() < self._looked_at + LOOK_HOLDS and taken_by_all < self._depth.ready / 2

    async def _look(self, unless: Callable[[], bool]) -> None:
        """Ask the broker what waits. Those who ask together share one look."""
        asked_at = time.monotonic()
        async with self._looking:
            if self._looked_at <= asked_at and not unless():
                began = time.monotonic()
                try:
                    found = [await self._transport.depth(queue) or Depth(0, 0) for queue in self._queues()]
                except Unavailable:
                    found = [Depth(0, 0)]
                self._depth = Depth(sum(each.ready for each in found), max(each.consumers for each in found))
                self._looked_at, self._taken_since_look = began, 0
