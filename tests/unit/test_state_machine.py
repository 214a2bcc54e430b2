"""The store's rules and `decide`, under any order of the events that `Life` models."""

import pytest

from reach_mq.protocol.messages import ErrorInfo
from reach_mq.store import retention
from reach_mq.worker.decide import after_our_error
from tests.support.life import CASTS, Life


class Today(Life):
    def on_our_error(self, claimed):
        return after_our_error(ErrorInfo(code="internal_error"), claimed, started=True)

    def on_ack(self, task_id):
        retention.message_settled(self.ledger, task_id)

    def prune(self):
        for task_id, at in list(self.ledger.reminders.items()):
            if at and at <= self.ledger.now:
                retention.reconsider(self.ledger, task_id)


@pytest.mark.parametrize("cast", CASTS)
def test_no_order_of_events_breaks_a_promise(cast):
    Today.search(cast)
