"""How long a capability's recent runs took, and whether another is worth starting in the time that is left."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from reach_mq.worker.decide import Outcome

SAMPLES = 200
LATEST = 16  # these show a change, such as a provider's recovery, long before all the samples do
REMEMBERED = 600  # seconds, or ten times what a task is given if that is longer
WORTHWHILE = 0.9  # of the successes that the same time would bring if it were spent on fresh tasks
SAFE_SHARE = 0.995  # of runs that must fit, where one that is cut short needs a person


class Run(NamedTuple):
    seconds: float
    guessed: bool
    ended_at: float


def with_margin(seconds: float) -> float:
    """Runs vary, and claiming, recording and replying take time too."""
    return seconds * 1.1 + 0.05


class RunTimes:
    """`given` is the time from when a task was due to its deadline, and `left` what remains of it."""

    def __init__(self) -> None:
        self._runs: deque[Run] = deque(maxlen=SAMPLES)

    @property
    def usual(self) -> float:
        return fmean(run.seconds for run in self._runs)

    def add(self, outcome: Outcome, given: float) -> None:
        seconds, cut_short = outcome.runtime_ms / 1000, outcome.kind == "deadline"
        if cut_short:
            # It needed more than it got. Without this guess, a worker whose every run is cut would learn nothing.
            seconds = min(max(2 * seconds, self.usual if self._runs else given / 2), given)
        if outcome.kind in ("returned", "raised", "timeout", "deadline") and math.isfinite(seconds):
            self._runs.append(Run(seconds, cut_short, time.monotonic()))

    def rule_out(self, left: float, given: float, *, repeatable: bool) -> bool:
        if not self._runs or left > with_margin(max(self._runs).seconds):
            return False
        since = time.monotonic() - max(REMEMBERED, 10 * given)
        if not (runs := [run for run in self._runs if run.ended_at > since]):
            return False
        latest = runs[-LATEST:]
        if repeatable:
            return _wastes_its_slot(latest, left, given) and _wastes_its_slot(runs, left, given)
        if not any(run.guessed for run in latest):
            runs = [run for run in runs if not run.guessed]
        # Runs longer than a task is given at all are left out: no choice of tasks could save those.
        possible = sorted(run.seconds for run in runs if run.seconds <= given)
        return not possible or left <= with_margin(possible[int(SAFE_SHARE * len(possible))])


def _wastes_its_slot(runs: Sequence[Run], left: float, given: float) -> bool:
    """A run that is cut short costs only the time that it had. So where many runs are quick, little time will do."""
    fitting = sum(with_margin(run.seconds) < left for run in runs)
    fitting_if_fresh = sum(run.seconds <= given for run in runs)
    spent, spent_if_fresh = (sum(min(run.seconds, limit) for run in runs) for limit in (left, given))
    return not fitting or fitting * spent_if_fresh < WORTHWHILE * fitting_if_fresh * spent
