"""How one capability has fared on one instance lately, and the breaker that follows from it."""

from __future__ import annotations

import time

FIRST_PAUSE = 5.0
LONGEST_PAUSE = 30.0
HALF_LIFE = 15.0


class Breaker:
    def __init__(self, threshold: int | None) -> None:
        self._threshold = threshold
        self._failed: set[str] = set()  # one task that fails again and again says little about the instance
        self._pause = FIRST_PAUSE
        self._trial_at: float | None = None
        self.trying = False  # the trial's task is in hand

    @property
    def open(self) -> bool:
        return self._trial_at is not None

    @property
    def wants_trial(self) -> bool:
        return self._pause_is_over and not self.trying

    @property
    def _pause_is_over(self) -> bool:
        return self._trial_at is not None and time.monotonic() >= self._trial_at

    def succeeded(self) -> None:
        self._failed.clear()
        self._pause, self._trial_at, self.trying = FIRST_PAUSE, None, False

    def failed(self, task_id: str) -> None:
        if self._pause_is_over:
            self._pause = min(self._pause * 2, LONGEST_PAUSE)
            self._trial_at, self.trying = time.monotonic() + self._pause, False
        elif self._threshold and not self.open:
            self._failed.add(task_id)
            if len(self._failed) >= self._threshold:
                self._trial_at = time.monotonic() + self._pause


class Vitals:
    """Latency and error rate. The past fades, so that a pool which gets no work regains its share."""

    def __init__(self) -> None:
        self.completed = 0
        self.latency_ms: float | None = None
        self._attempts = self._failures = 0.0
        self._faded_at = time.monotonic()

    def observe(self, runtime_ms: float, *, failed: bool) -> None:
        self.completed += 1
        self.latency_ms = runtime_ms if self.latency_ms is None else 0.9 * self.latency_ms + 0.1 * runtime_ms
        self._attempts += 1
        self._failures += failed

    def error_rate(self) -> float:
        now = time.monotonic()
        fading: float = 0.5 ** ((now - self._faded_at) / HALF_LIFE)
        self._attempts, self._failures, self._faded_at = self._attempts * fading, self._failures * fading, now
        return round(self._failures / (self._attempts + 1), 3)
