"""Run with 0.1.0 on the path: prints every kind of fault that the model of a task's life finds in its rules."""

import json

from hypothesis import Phase

from reach_mq.store.records import Again
from tests.support.life import CASTS, Life

found = set()


class Released(Life):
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


if __name__ == "__main__":
    for cast in CASTS:
        Released.search(cast, phases=[Phase.generate])
    print(json.dumps(sorted(found)))
