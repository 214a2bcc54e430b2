"""Under a backlog, tells which tasks could not finish by their deadline.

A queue gives its oldest task first. With more load than the workers can serve, that is always one with almost no
time left, so without this every slot would be spent on a run that its deadline cuts short.

Here `given` is the time from when a task was due to its deadline, and `left` is what remains of it.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence, Sized
from statistics import fmean
from typing import NamedTuple

from reach_mq.agents.policy import Policy
from reach_mq.background import Background, Clock
from reach_mq.execution.decide import Outcome
from reach_mq.protocol.errors import Unavailable
from reach_mq.protocol.messages import Request
from reach_mq.transport.base import Depth, Transport

LOOK_INTERVAL = 0.1  # seconds between two looks at the queues
LOOK_HOLDS = 2.0  # seconds for which a look is trusted
BARELY_WAITED = 0.05  # a task that has waited less than this share of its time always gets its chance
SAMPLES = 200
LATEST = 16  # these show a change, such as a provider's recovery, long before all the samples do
REMEMBERED = 600  # seconds, or ten times what a task is given if that is longer
# A task is started if such tasks bring this share of the successes that fresh ones would in the same time.
WORTHWHILE = 0.9
# An unrepeatable task that is cut short needs a person, so it is started only if this share of runs would fit.
SAFE_SHARE = 0.995


class Sample(NamedTuple):
    seconds: float
    guessed: bool
    ended_at: float


class Backlog:
    def __init__(
        self,
        policy: Policy,
        transport: Transport,
        queues: Callable[[], Iterable[str]],
        background: Background,
        clock: Clock = time.monotonic,
    ) -> None:
        self._policy, self._transport, self._queues = policy, transport, queues
        self._background, self._clock = background, clock
        # They are kept by priority, because urgent calls are often another kind of work than the bulk.
        self._runs: defaultdict[int, deque[Sample]] = defaultdict(lambda: deque(maxlen=SAMPLES))
        self._looking = asyncio.Lock()
        self._looked_at, self._depth = 0.0, Depth(0, 0)
        self._taken_since_look, self._next_look_at = 0, 0.0
        self._shedding_until = 0.0
        #: The messages that the broker has delivered, and that have no slot yet.
        self.waiting_here: Sized = ()

    def observe(self, request: Request, outcome: Outcome) -> None:
        runs, seconds = self._runs[request.priority], outcome.runtime_ms / 1000
        cut_short = outcome.kind == "deadline"
        if cut_short:
            # It needed more than it got. Without this guess, a worker whose every run is cut would learn nothing.
            given = _time_given(request)
            seconds = min(max(2 * seconds, _usual(runs) if runs else given / 2), given)
        if outcome.kind in ("returned", "raised", "timeout", "deadline") and math.isfinite(seconds):
            runs.append(Sample(seconds, cut_short, self._clock()))

    @property
    def shedding(self) -> bool:
        """Whether a task has lately been found to have no time."""
        return self._clock() < self._shedding_until

    async def leaves_no_time_for(self, request: Request) -> bool:
        self._taken_since_look += 1
        if not (left := request.seconds_left()):
            return False
        given, runs = _time_given(request), self._runs[request.priority]
        has_barely_waited = left > max(given * (1 - BARELY_WAITED), given - 0.1)
        if has_barely_waited or not self._too_short(runs, left, given):
            return False
        ready, consumers = await self._depth_now()
        others, usual = ready + len(self.waiting_here), _usual(runs)
        fleet_slots = self._policy.concurrency * max(consumers, 1)
        between_starts = max(usual / fleet_slots, self._policy.interval or 0)
        # A backlog that clears soon leaves room to give this task its chance.
        if not others or left >= _with_margin(usual) + others * between_starts:
            return False
        self._shedding_until = self._clock() + 5
        return True

    def _too_short(self, all_runs: deque[Sample], left: float, given: float) -> bool:
        """Whether the recent runs say that another is not worth starting in the time that is left."""
        if not all_runs or left > _with_margin(max(all_runs).seconds):
            return False
        since = self._clock() - max(REMEMBERED, 10 * given)
        if not (runs := [run for run in all_runs if run.ended_at > since]):
            return False
        latest = runs[-LATEST:]
        if self._policy.repeatable:
            return _wastes_its_slot(latest, left, given) and _wastes_its_slot(runs, left, given)
        if not any(run.guessed for run in latest):
            runs = [run for run in runs if not run.guessed]
        # Runs longer than a task is given at all are left out: no choice of tasks could save those.
        possible = sorted(run.seconds for run in runs if run.seconds <= given)
        return not possible or left <= _with_margin(possible[int(SAFE_SHARE * len(possible))])

    async def _depth_now(self) -> Depth:
        if not self._last_look_holds():
            await self._look(unless=self._last_look_holds)
        elif self._clock() > self._next_look_at:
            # The next look is taken before it is needed, because slots stand empty while tasks wait for one.
            self._next_look_at = self._clock() + LOOK_INTERVAL
            self._background.spawn(self._look(unless=lambda: False))
        return self._depth

    def _last_look_holds(self) -> bool:
        """A long queue is still long a moment later. A short one may be empty by now."""
        taken_by_all = self._taken_since_look * max(self._depth.consumers, 1)
        return self._clock() < self._looked_at + LOOK_HOLDS and taken_by_all < self._depth.ready / 2

    async def _look(self, unless: Callable[[], bool]) -> None:
        """Ask the broker what waits. Those who ask together share one look."""
        asked_at = self._clock()
        async with self._looking:
            if self._looked_at <= asked_at and not unless():
                began, taken_before = self._clock(), self._taken_since_look
                try:
                    found = [await self._transport.depth(queue) or Depth(0, 0) for queue in self._queues()]
                except Unavailable:
                    found = [Depth(0, 0)]
                self._depth = Depth(sum(each.ready for each in found), max(each.consumers for each in found))
                # Tasks that were taken while the broker answered may be among those that it has counted.
                self._taken_since_look -= taken_before
                self._looked_at = began


def _time_given(request: Request) -> float:
    due = request.not_before or request.created_at
    return (request.deadline - due).total_seconds() if request.deadline and due else math.inf


def _usual(runs: Iterable[Sample]) -> float:
    return fmean(run.seconds for run in runs)


def _with_margin(seconds: float) -> float:
    """Runs vary, and claiming, recording and replying take time too."""
    return seconds * 1.1 + 0.05


def _wastes_its_slot(runs: Sequence[Sample], left: float, given: float) -> bool:
    """A run that is cut short costs only the time that it had. So where many runs are quick, little time will do."""
    fitting = sum(_with_margin(run.seconds) < left for run in runs)
    fitting_if_fresh = sum(run.seconds <= given for run in runs)
    spent, spent_if_fresh = (sum(min(run.seconds, limit) for run in runs) for limit in (left, given))
    # Two rates of successes per second are compared. Multiplying out their divisors allows for a time of zero.
    return not fitting or fitting * spent_if_fresh < WORTHWHILE * fitting_if_fresh * spent
