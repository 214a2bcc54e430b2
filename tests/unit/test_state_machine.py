"""The store's rules and `decide`, under any order of the events that `Life` models."""

import pytest

from reach_mq.agents.policy import Policy
from reach_mq.execution.decide import Outcome, after_our_error, decide
from reach_mq.protocol.messages import ErrorInfo
from reach_mq.store import retention, rules
from reach_mq.store.records import ClaimRequest, End, Record
from tests.support.life import CASTS, Life


class Today(Life):
    Outcome, Policy, decide = Outcome, Policy, staticmethod(decide)

    def claim(self, request, owner):
        """The record if the claim is granted, and whether the task has ended."""
        asked = ClaimRequest(owner, owner, "a@1", owner, self.policy.repeatable, isolated=True)
        answer = rules.claim(self.ledger, request, asked)
        return answer if isinstance(answer, Record) else None, isinstance(answer, End)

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
