"""Time that a test moves by hand, for the parts that take a `clock`."""


class ManualClock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now
