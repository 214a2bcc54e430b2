"""Time that a test moves by hand, for the parts that take a `clock`."""

import time


class ManualClock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


class SkippingClock:
    """It runs like any other, and a test can skip the time that it would otherwise have to wait."""

    def __init__(self):
        self._skipped = 0.0

    def __call__(self):
        return time.monotonic() + self._skipped

    def skip(self, seconds):
        self._skipped += seconds
