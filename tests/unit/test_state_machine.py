"""The store's rules and `decide`, under any order of duplicates, crashes, retries, cancels and lost answers."""

import itertools
from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from reach_mq import Fail, Retry, Status
from reach_mq.protocol.messages import Request
from reach_mq.store import rules
from reach_mq.store.records import Again, Bid, Record
from reach_mq.worker.decide import Outcome, decide
from reach_mq.worker.policy import Policy

# Three tasks share the first one's id as their key. The fourth stands alone.
TASKS = [
    Request(task_id=task_id, capability="pay", idempotency_key=key)
    for task_id, key in [("a", None), ("b", "a"), ("c", "a"), ("d", "k")]
]
ENDINGS = {
    "return": lambda: Outcome("returned", "paid"),
    "fail": lambda: Outcome("raised", error=Fail("NO")),
    "retry": lambda: Outcome("raised", error=Retry()),
    "transient": lambda: Outcome("raised", error=ConnectionError()),
    "bug": lambda: Outcome("raised", error=KeyError()),
    "timeout": lambda: Outcome("timeout"),
    "stuck": lambda: Outcome("timeout", lingering=True),
    "shutdown": lambda: Outcome("shutdown"),
    "stuck at shutdown": lambda: Outcome("shutdown", lingering=True),
}


class Ledger:
    def __init__(self):
        self.now, self.ttl = 1000.0, 1e9
        self.records, self.holders, self.leases = {}, {}, set()

    def record(self, task_id):
        return Record.decode(self.records[task_id]) if task_id in self.records else None

    def save(self, record):
        self.records[record.task_id] = record.encode()

    def holder(self, capability, key):
        return self.holders.get((capability, key))

    def hold(self, record):
        self.holders[record.capability, record.key] = record.task_id

    def alive(self, owner):
        return owner in self.leases


@dataclass
class Run:
    claimed: Record
    lingering: bool = False


class Life(RuleBasedStateMachine):
    @initialize(repeatable=st.booleans())
    def start(self, repeatable):
        self.policy = Policy(retries=2, timeout=1, repeatable=repeatable)
        self.ledger, self.ids = Ledger(), itertools.count()
        self.runs, self.endings, self.succeeded, self.may_have_paid = [], {}, set(), set()

    @rule(request=st.sampled_from(TASKS), answer_lost=st.booleans())
    def deliver(self, request, answer_lost=False):
        owner = f"worker-{next(self.ids)}"
        self.ledger.leases.add(owner)
        bid = Bid(owner, owner, "a@1", owner, self.policy.repeatable, isolated=True)
        for _ in range(1 + answer_lost):
            verdict = rules.claim(self.ledger, request, bid)
        if verdict.kind == "run":
            assert request.task_id not in self.endings, "an ended task ran"
            assert request.key not in self.succeeded, "a recorded success ran again"
            assert not any(self.live(run) and run.claimed.key == request.key for run in self.runs), (
                "an overlap"
            )
            if not self.policy.repeatable:
                assert request.key not in self.may_have_paid, "an unrepeatable effect ran twice"
            self.may_have_paid.add(request.key)
            self.runs.append(Run(verdict.record))

    def live(self, run):
        return self.ledger.alive(run.claimed.owner)

    @precondition(lambda self: self.runs)
    @rule(which=st.integers(0, 9), ending=st.sampled_from(list(ENDINGS)), answer_lost=st.booleans())
    def finish(self, which, ending, answer_lost=False):
        run, outcome = self.runs[which % len(self.runs)], ENDINGS[ending]()
        if run.lingering:
            outcome, decision = Outcome("shutdown"), Again()
        else:
            decision = decide(outcome, self.policy, run.claimed, now=self.ledger.now, jitter=0)
        for _ in range(1 + answer_lost):
            record = rules.release(self.ledger, run.claimed, decision, outcome.lingering)
        if record and record.success:
            self.succeeded.add(record.key)
        if isinstance(outcome.error, Fail | Retry):  # the handler says that it did not pay
            self.may_have_paid.discard(run.claimed.key)
        run.lingering = outcome.lingering
        if not outcome.lingering:
            self.runs.remove(run)

    @precondition(lambda self: self.runs)
    @rule(which=st.integers(0, 9), really_dead=st.booleans())
    def lose_lease(self, which, really_dead):
        run = self.runs[which % len(self.runs)]
        self.ledger.leases.discard(run.claimed.owner)
        if really_dead:  # or it is only paused, and will try to record
            self.runs.remove(run)

    @rule(request=st.sampled_from(TASKS))
    def cancel(self, request):
        assert rules.cancel(self.ledger, request.task_id, request).status.ended

    @rule()
    def wait(self):
        self.ledger.now += 10

    @invariant()
    def the_first_ending_stands_and_budgets_hold(self):
        for record in map(self.ledger.record, self.ledger.records):
            assert record.status.ended == (record.reply is not None)
            assert record.retries <= self.policy.retries
            assert record.crashes <= rules.MAX_CRASHES
            if record.reply or record.task_id in self.endings:
                assert self.endings.setdefault(record.task_id, record.reply) == record.reply

    def teardown(self):
        """Once the faults stop, every task ends."""
        if not hasattr(self, "ledger"):
            return
        for request in TASKS:
            while self.runs:
                self.finish(0, "return")
            self.wait()
            self.deliver(request)
        while self.runs:
            self.finish(0, "return")
        statuses = {self.ledger.record(request.task_id).status for request in TASKS}
        assert not statuses & {Status.QUEUED, Status.RUNNING, Status.RETRYING}


TestLife = Life.TestCase
TestLife.settings = settings(
    derandomize=True, database=None, deadline=None, max_examples=400, stateful_step_count=40
)
