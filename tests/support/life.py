"""A model of tasks' lives, for hypothesis to drive through the store's rules and `decide`.

It has duplicates, crashes, retries, cancels, lost answers, deadlines, parents, errors of our own, and records
that expire. It imports only what 0.1.0 had in the same place, so that the same model can be run against that release.
"""

import itertools
from dataclasses import dataclass
from datetime import UTC, datetime

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from reach_mq import Fail, Retry, Status
from reach_mq.protocol.messages import Request
from reach_mq.store import rules
from reach_mq.store.records import Again, Record

START, TTL = 1e9, 100
CHILD_KEY = "the child's key"
ENDINGS = {
    "return": {"kind": "returned", "result": "paid"},
    "fail": {"kind": "raised", "error": Fail("NO")},
    "retry": {"kind": "raised", "error": Retry()},
    "transient": {"kind": "raised", "error": ConnectionError()},
    "bug": {"kind": "raised", "error": KeyError()},
    "timeout": {"kind": "timeout"},
    "stuck": {"kind": "timeout", "lingering": True},
    "shutdown": {"kind": "shutdown"},
    "stuck at shutdown": {"kind": "shutdown", "lingering": True},
}
any_of_them = st.integers(0, 9)


def moment(seconds):
    return datetime.fromtimestamp(seconds, UTC)


def task(task_id, key=None, **fields):
    return Request(task_id=task_id, capability="pay", idempotency_key=key, **fields)


# Few tasks at a time, so that their steps often meet.
CASTS = {
    "one key": [task("a"), task("b", "a"), task("c", "a"), task("d", "k")],
    "times": [
        task("soon", "k", deadline=moment(START + 15)),
        task("delayed", "k", not_before=moment(START + 3 * TTL)),
    ],
    "family": [task("parent")],
}


class Ledger:
    def __init__(self):
        self.now, self.ttl = START, TTL
        self.records, self.holders, self.leases, self.reminders = {}, {}, set(), {}

    def record(self, task_id):
        record = Record.decode(self.records[task_id]) if task_id in self.records else None
        return None if record and record.expires_at and record.expires_at <= self.now else record

    def save(self, record):
        self.records[record.task_id] = record.encode()

    def holder(self, capability, key):
        return self.holders.get((capability, key))

    def hold(self, record):
        self.holders[record.capability, record.key] = record.task_id

    def alive(self, owner):
        return owner in self.leases

    def remind(self, task_id, at):
        self.reminders[task_id] = at


@dataclass
class Run:
    claimed: Record
    lingering: bool = False


def pick(items, which):
    return list(items)[which % len(items)]


class Life(RuleBasedStateMachine):
    """A subclass says what a worker of its version does in `claim`, `on_our_error`, `on_ack` and `prune`.

    It also names that version's `Outcome`, `Policy` and `decide`.
    """

    def __init__(self, cast):
        super().__init__()
        self.cast = CASTS[cast]

    @classmethod
    def search(cls, cast, **options):
        limits = {"max_examples": 300, "stateful_step_count": 40, "deadline": None}
        chosen = settings(derandomize=True, database=None, **limits, **options)
        run_state_machine_as_test(lambda: cls(cast), settings=chosen)

    def check(self, holds, fault):
        assert holds, fault

    @initialize(repeatable=st.booleans())
    def start(self, repeatable):
        self.policy = self.Policy(retries=2, timeout=1, repeatable=repeatable)
        self.ledger, self.ids = Ledger(), itertools.count()
        self.messages = {request.task_id: request for request in self.cast}
        self.runs, self.endings, self.may_have_paid = [], {}, set()
        self.succeeded_at = {}  # by key
        self.copies_until = {}  # by task id. The message of a task that is not listed can come at any time.
        if "parent" in self.messages:
            self.receive(self.messages["parent"])

    def can_come(self):
        return [r for r in self.messages.values() if self.ledger.now < self.copies_until.get(r.task_id, 1e18)]

    def answered(self, task_id):
        """From now on, a copy is promised to be harmless only for the TTL."""
        self.copies_until.setdefault(task_id, self.ledger.now + TTL)

    @precondition(can_come)
    @rule(which=any_of_them, answer_lost=st.booleans(), acked=st.booleans())
    def deliver(self, which, answer_lost, acked):
        self.receive(pick(self.can_come(), which), answer_lost, acked)

    def receive(self, request, answer_lost=False, acked=True):
        owner, task_id = f"worker-{next(self.ids)}", request.task_id
        self.ledger.leases.add(owner)
        for _ in range(1 + answer_lost):
            claimed, ended = self.claim(request, owner)
        if claimed:
            self.check_that_it_may_run(request)
            self.may_have_paid.add(request.key)
            self.runs.append(Run(claimed))
        elif ended and (acked or task_id not in self.endings):
            self.answered(task_id)
            self.on_ack(task_id)

    def check_that_it_may_run(self, request):
        now, key = self.ledger.now, request.key
        self.check(request.task_id not in self.endings, "an ended task ran")
        self.check(not request.deadline or moment(now) < request.deadline, "an overdue task ran")
        self.check(not request.not_before or moment(now) >= request.not_before, "a delayed task ran early")
        self.check(now >= self.succeeded_at.get(key, 0) + TTL, "a recorded success ran again")
        self.check(not any(self.live(run) and run.claimed.key == key for run in self.runs), "an overlap")
        self.check(
            self.policy.repeatable or key not in self.may_have_paid, "an unrepeatable effect ran twice"
        )
        if request.parent_id:
            parent = self.endings.get("parent")
            self.check(parent or key not in self.succeeded_at, "a paid child ran again")
            self.check(not parent or parent.status is not Status.CANCELLED, "a cancelled parent's child ran")

    def live(self, run):
        return self.ledger.alive(run.claimed.owner)

    def parent_runs(self):
        running = any(self.live(run) and run.claimed.task_id == "parent" for run in self.runs)
        return running and "parent" not in self.endings

    @precondition(parent_runs)
    @rule(served=st.booleans())
    def call_a_child(self, served):
        about = {"parent_id": "parent", "attached": True, "parent_recorded": True}
        child = task(f"child-{next(self.ids)}", CHILD_KEY, created_at=moment(self.ledger.now), **about)
        self.messages[child.task_id] = child
        if served:
            self.receive(child)
            if self.runs[-1].claimed.task_id == child.task_id:
                self.finish(len(self.runs) - 1, "return")

    @precondition(lambda self: self.runs)
    @rule(which=any_of_them, ending=st.sampled_from([*ENDINGS, "our error"]), answer_lost=st.booleans())
    def finish(self, which, ending, answer_lost=False):
        run = pick(self.runs, which)
        if run.lingering:
            outcome, decision = self.Outcome("shutdown"), Again()
        elif ending == "our error":
            outcome, decision = self.Outcome("returned"), self.on_our_error(run.claimed)
        else:
            outcome = self.Outcome(**ENDINGS[ending])
            decision = self.decide(outcome, self.policy, run.claimed, now=self.ledger.now, jitter=0)
        knows_it = self.ledger.record(run.claimed.task_id)
        if knows_it:  # a worker that stays frozen for longer than the TTL is beyond the promise
            for _ in range(1 + answer_lost):
                record = rules.release(self.ledger, run.claimed, decision, outcome.lingering)
            if record and record.reply and record.task_id not in self.endings:
                self.answered(record.task_id)
            if record and record.success:
                self.succeeded_at[record.key] = self.ledger.now
                self.may_have_paid.discard(record.key)
        if (
            isinstance(outcome.error, Fail | Retry) and not run.lingering
        ):  # the handler says that it did not pay
            self.may_have_paid.discard(run.claimed.key)
        run.lingering = outcome.lingering
        if not outcome.lingering:
            self.runs.remove(run)

    @precondition(lambda self: self.runs)
    @rule(which=any_of_them, really_dead=st.booleans())
    def lose_lease(self, which, really_dead):
        run = pick(self.runs, which)
        self.ledger.leases.discard(run.claimed.owner)
        if really_dead:  # or it is only paused, and will try to record
            self.runs.remove(run)

    def open_tasks(self):
        return [request for task_id, request in self.messages.items() if task_id not in self.endings]

    @precondition(open_tasks)
    @rule(which=any_of_them)
    def cancel(self, which):
        request = pick(self.open_tasks(), which)
        assert rules.cancel(self.ledger, request.task_id, request).status.ended

    @precondition(open_tasks)
    @rule(which=any_of_them)
    def ask_for_its_status(self, which):
        request = pick(self.open_tasks(), which)
        rules.review(self.ledger, request.task_id, request)

    @rule(seconds=st.sampled_from([10, 2 * TTL]))
    def wait(self, seconds):
        self.ledger.now += seconds
        self.prune()

    @invariant()
    def the_first_ending_stands_and_budgets_hold(self):
        for record in filter(None, map(self.ledger.record, self.ledger.records)):
            assert record.status.ended == (record.reply is not None)
            assert record.retries <= self.policy.retries
            assert record.crashes <= 3
            if record.reply or record.task_id in self.endings:
                first = self.endings.setdefault(record.task_id, record.reply)
                self.check(first == record.reply, "an ending changed")
            if record.reply:
                self.check(record.status is not Status.REJECTED or not record.instance, "a run was rejected")

    def teardown(self):
        """Once the faults stop, every task ends. And then no record stays but those of unknown outcomes."""
        if not hasattr(self, "ledger"):
            return
        self.the_first_ending_stands_and_budgets_hold()
        self.wait(3 * TTL)
        for task_id in [*reversed(self.messages), None]:
            while self.runs:
                self.finish(0, "return")
                self.the_first_ending_stands_and_budgets_hold()
            self.wait(10)
            if task_id and self.messages[task_id] in self.can_come():
                self.receive(self.messages[task_id])
                self.the_first_ending_stands_and_budgets_hold()
        self.check(not self.open_tasks(), "a task never ended")
        for _ in range(3):
            self.wait(2 * TTL)
        left = [record for record in map(self.ledger.record, self.ledger.records) if record]
        in_doubt = {record.task_id for record in left if record.doubt}
        self.check(all({r.task_id, r.parent_id} & in_doubt for r in left), "a record never expired")
