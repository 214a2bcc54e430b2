"""A model's provider on loopback, with limits over a sliding window. It shares no code with budgets."""

import threading
import time
from collections import Counter
from dataclasses import dataclass

from tests.support.stand_in import Answer, StandIn


@dataclass
class Call:
    at: float
    tenant: str
    amounts: dict


class Provider(StandIn):
    """A request says how many `tokens` it uses and how many `seconds` its answer takes.

    It counts from its arrival, for `period` seconds. One that would pass a limit gets a 429, and does not count.
    """

    # With the default of 5, the kernel would hold up a burst of connections for a second.
    request_queue_size = 256

    def __init__(self, period, clock=time.monotonic, **limits):
        super().__init__()
        self.period, self.limits, self.clock = period, limits, clock
        self.served, self.refused = [], []
        self._lock = threading.Lock()

    def answer(self, request):
        amounts = {"requests": 1, "tokens": request.body["tokens"]}
        with self._lock:
            call = Call(self.clock(), request.body["tenant"], amounts)
            window = total([call, *(each for each in self.served if each.at > call.at - self.period)])
            if any(window[unit] > limit for unit, limit in self.limits.items()):
                self.refused.append(call)
                return Answer(429, headers={"Retry-After": str(self.period)})
            self.served.append(call)
        time.sleep(request.body["seconds"])
        return Answer(body={"tokens": amounts["tokens"]})

    def share_used(self, unit, since, until):
        """How full the window was in that time, on average. A count of calls would flatter a short run."""
        held = sum(
            call.amounts[unit] * max(min(call.at + self.period, until) - max(call.at, since), 0)
            for call in self.served
        )
        return held / (until - since) / self.limits[unit]

    def as_params(self):
        """What a handler in `provider_agent.py` must know of it."""
        limits = {unit: f"{limit}/{self.period}s" for unit, limit in self.limits.items()}
        return {"url": self.url, "limits": limits}


def total(calls):
    return sum((Counter(call.amounts) for call in calls), Counter())
