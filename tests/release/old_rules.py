"""Run with 0.1.0 on the path: prints the kinds of fault that the model of a task's life finds in its rules.

It stops as soon as it has found all those that its arguments name.
"""

import json
import sys
from contextlib import suppress

from hypothesis import Phase
from reach_mq.worker.decide import Outcome, decide
from reach_mq.worker.policy import Policy

from reach_mq.store import rules
from reach_mq.store.records import Again, Bid
from tests.support.life import CASTS, Life

wanted, found = set(sys.argv[1:]), set()


class FoundAll(BaseException):
    """It is no `Exception`, which hypothesis would take for a failure."""


class Released(Life):
    Outcome, Policy, decide = Outcome, Policy, staticmethod(decide)

    def claim(self, request, owner):
        bid = Bid(owner, owner, "a@1", owner, self.policy.repeatable, isolated=True)
        verdict = rules.claim(self.ledger, request, bid)
        return verdict.record if verdict.kind == "run" else None, verdict.kind == "ended"

    def on_our_error(self, claimed):
        return Again()  # its executor took that for a hand-back

    def on_ack(self, task_id):
        """It did nothing more."""

    def prune(self):
        """Its records went by their time alone."""

    def check(self, holds, fault):
        # Only a run's first fault counts, since the others may follow from it.
        if not holds and not hasattr(self, "fault"):
            self.fault = fault
            found.add(fault)
            if wanted and wanted <= found:
                raise FoundAll


if __name__ == "__main__":
    with suppress(FoundAll):
        for cast in sorted(CASTS):
            Released.search(cast, phases=[Phase.generate])
    print(json.dumps(sorted(found)))
