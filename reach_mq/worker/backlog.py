"""Under a backlog, tells which tasks could not finish by their deadline.

A queue gives its oldest task first. With more load than the workers can serve, that is always one with almost no
time left, so without this every slot would be spent on a run that its deadline cuts short.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sized

from reach_mq.background import Background
from reach_mq.protocol.errors import Unavailable
from reach_mq.protocol.messages import Request
from reach_mq.transport.base import Depth, Transport
from reach_mq.worker.decide import Outcome
from reach_mq.worker.policy import Policy
from reach_mq.worker.run_times import RunTimes, with_margin

LOOK_INTERVAL, LOOK_HOLDS = 0.1, 2.0
BARELY_WAITED = 0.05  # of the time that the task was given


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
        # By priority, because urgent calls are often another kind of work than the bulk that they pass.
        self._run_times: defaultdict[int, RunTimes] = defaultdict(RunTimes)
        self._looking = asyncio.Lock()
        self._looked_at, self._depth = 0.0, Depth(0, 0)
        self._taken_since_look, self._next_look_at = 0, 0.0
        self._shedding_until = 0.0
        self.waiting_here: Sized = ()  # what the broker has delivered, and has no slot yet

    def observe(self, request: Request, outcome: Outcome) -> None:
        self._run_times[request.priority].add(outcome, _time_given(request))

    @property
    def shedding(self) -> bool:
        """Whether a task has lately been found to have no time."""
        return time.monotonic() < self._shedding_until

    async def leaves_no_time_for(self, request: Request) -> bool:
        self._taken_since_look += 1
        if not (left := request.seconds_left()):
            return False
        given, run_times = _time_given(request), self._run_times[request.priority]
        if left > max(given * (1 - BARELY_WAITED), given - 0.1):
            return False
        if not run_times.rule_out(left, given, repeatable=self._policy.repeatable):
            return False
        ready, consumers = await self._depth_now()
        others, usual = ready + len(self.waiting_here), run_times.usual
        between_starts = max(
            usual / (self._policy.concurrency * max(consumers, 1)), self._policy.interval or 0
        )
        # A backlog that clears soon leaves room to give this task its chance.
        if not others or left >= with_margin(usual) + others * between_starts:
            return False
        self._shedding_until = time.monotonic() + 5
        return True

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
