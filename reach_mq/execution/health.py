"""How one capability has fared on one instance lately, and the breaker that follows from it."""

from __future__ import annotations

import time
from collections.abc import Callable

from reach_mq.agents.results import BadResult
from reach_mq.background import Clock
from reach_mq.execution.decide import Outcome
from reach_mq.protocol.errors import Fail, Retry
from reach_mq.protocol.messages import TaskError

FIRST_PAUSE = 5.0
LONGEST_PAUSE = 30.0
HALF_LIFE = 15.0
STRANDED_FOR, MOST_STRANDED = 6.0, 10  # such a task comes by every two seconds


class Health:
    """Latency, error rate and the breaker.

    The breaker opens when `threshold` different tasks have failed in a row. After a pause it lets one
    task through as a trial. A success closes it, and a failure doubles the pause.
    """

    def __init__(self, threshold: int | None, clock: Clock = time.monotonic) -> None:
        self._threshold, self._clock = threshold, clock
        self.completed = 0
        self.latency_ms: float | None = None
        self.stuck = 0  # handlers that still run a grace period after they were told to stop
        self.hung = 0  # those of them that are a grace period past their own timeout too
        self.breaker_open = False
        self.trial_running = False
        #: Called when the breaker opens or closes, and when its trial begins.
        self.on_change: Callable[[], None] = lambda: None
        # These are ids and not a count, because one task that fails again and again says little.
        self._failed_tasks: set[str] = set()
        self._pause, self._paused_until = FIRST_PAUSE, 0.0
        self._recent_runs = self._recent_failures = 0.0
        self._faded_at = clock()
        self._stranded: dict[str, float] = {}

    def note_stranded(self, agent: str) -> None:
        """A task that is directed at this agent circles, because it has no live instance."""
        if agent in self._stranded or len(self._stranded) < MOST_STRANDED:
            self._stranded[agent] = self._clock()

    def stranded(self) -> list[str]:
        self._stranded = {
            agent: at for agent, at in self._stranded.items() if at > self._clock() - STRANDED_FOR
        }
        return sorted(self._stranded)

    def observe(self, task_id: str, outcome: Outcome) -> None:
        # A handler that refuses a task has worked. A cancel or a `Retry` says nothing of the instance.
        ran_well = outcome.kind in ("returned", "suspended")
        worked = ran_well or isinstance(outcome.error, Fail | TaskError | BadResult)
        if not worked and (outcome.kind not in ("raised", "timeout") or isinstance(outcome.error, Retry)):
            return
        self.completed += 1
        earlier = outcome.runtime_ms if self.latency_ms is None else self.latency_ms
        self.latency_ms = 0.9 * earlier + 0.1 * outcome.runtime_ms
        self._recent_runs += 1
        if not worked:
            self._note_failure(task_id)
        elif self._failed_tasks:
            self._forget_failures()

    def error_rate(self) -> float:
        """The past fades, so that a pool which gets no work regains its share."""
        now = self._clock()
        fading: float = 0.5 ** ((now - self._faded_at) / HALF_LIFE)
        self._recent_runs *= fading
        self._recent_failures *= fading
        self._faded_at = now
        return round(self._recent_failures / (self._recent_runs + 1), 3)

    @property
    def wants_trial(self) -> bool:
        return self._pause_is_over and not self.trial_running

    def begin_trial(self) -> None:
        self.trial_running = True
        self.on_change()

    def end_trial(self) -> None:
        self.trial_running = False

    def remove_breaker(self) -> None:
        self._threshold = None
        self._forget_failures()

    @property
    def _pause_is_over(self) -> bool:
        return self.breaker_open and self._clock() >= self._paused_until

    def _note_failure(self, task_id: str) -> None:
        self._recent_failures += 1
        if self._pause_is_over:
            self._pause = min(self._pause * 2, LONGEST_PAUSE)
            self._paused_until, self.trial_running = self._clock() + self._pause, False
        elif self._threshold and not self.breaker_open:
            self._failed_tasks.add(task_id)
            if len(self._failed_tasks) >= self._threshold:
                self.breaker_open, self._paused_until = True, self._clock() + self._pause
                self.on_change()

    def _forget_failures(self) -> None:
        self._failed_tasks.clear()
        if self.breaker_open:
            self.breaker_open, self.trial_running, self._pause = False, False, FIRST_PAUSE
            self.on_change()
