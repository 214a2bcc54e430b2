"""The short form of `make chaos`, and proof that each of its checks can fail."""

import random

import pytest

from tests.faults import audit, chaos, plan, sharing_audit
from tests.faults.journal import Journal


@pytest.mark.timeout(600)
@pytest.mark.parametrize("form", ["node", "cluster", "postgres"])
def test_every_promise_holds_in_a_short_chaos_run(tmp_path, form):
    report = chaos.run(tmp_path, plan.FORMS[form]._replace(tasks=1000, rounds=1), seed=1)

    assert report["violations"] == {}
    assert sum(report["outcomes"].values()) == 1000
    assert ("lose_node" in report["faults"]) is (form == "cluster")
    assert ("fail_over" in report["faults"]) is (form == "postgres")
    assert report["in_transactions"] == (100 if form == "postgres" else 0)
    durable = report["durable"]
    assert durable["suspensions"] and durable["steps_replayed"] and durable["undos"]
    assert durable["unrepeatable_steps_begun_again"] and durable["signals"]["accepted"]
    sharing = report["sharing"]
    assert (sharing["messages"], sharing["documents"], sharing["freezes"]) == (200, 50, 1)
    assert sharing["runs_repeated"] and sharing["ticks"]
    assert "| Tasks | 1,000 |" in chaos.table([report])


def test_the_seed_decides_the_tasks():
    form = plan.FORMS["million"]._replace(tasks=40_000)
    plans = [plan.plan_tasks(random.Random(seed), form) for seed in (1, 1, 2)]
    assert plans[0] == plans[1] != plans[2]
    assert {task["kind"] for task in plans[0]} == set(plan.KINDS)
    assert len({task["key"] for task in plans[0]}) < len({task["task"] for task in plans[0]}) == 40_000


def test_the_tail_of_a_journal_has_its_latest_entries_and_all_that_follow(tmp_path):
    journal = Journal(tmp_path / "journal.jsonl")
    for number in range(100):
        journal.write("note", number=number, text="x" * 100_000)
    tail = journal.tail()
    journal.write("note", number=100)

    assert [entry["number"] for entry in tail.read()] == list(range(59, 101))


def run(event, name, key, pid, at=0):
    return {"event": event, "run": name, "task": key, "key": key, "pid": pid, "at": at, "kind": key}


def replies(task, outcome, run=None):
    witnesses = sorted(audit.WITNESSES)
    return [{"event": "reply", "witness": w, "task": task, "outcome": outcome, "run": run} for w in witnesses]


def sound():
    """A slow task and a charge, whose worker is killed. The slow one runs again."""
    return [
        *({"event": "submitted", "task": kind, "key": kind, "kind": kind} for kind in ("slow", "charge")),
        run("start", "a", "slow", pid=1),
        run("start", "b", "charge", pid=1),
        {"event": "killed", "victim": 1, "timed": True, "at": 1},
        run("start", "c", "slow", pid=2, at=12),
        run("end", "c", "slow", pid=2),
        *replies("slow", "succeeded", "c"),
        *replies("charge", "outcome_unknown"),
    ]


def changed(entries, which, **facts):
    return [entry | facts if which.items() <= entry.items() else entry for entry in entries]


def without(entries, **which):
    return [entry for entry in entries if not which.items() <= entry.items()]


def before(entries, which, *added):
    at = next(index for index, entry in enumerate(entries) if which.items() <= entry.items())
    return [*entries[:at], *added, *entries[at:]]


def note(event, key, pid=2, **facts):
    return {"event": event, "task": key, "key": key, "pid": pid, **facts}


def step(key, name, value, raised=None, repeatable=True):
    facts = {"step": name, "id": value, "repeatable": repeatable}
    return [note("step_began", key, **facts), note("step_ended", key, raised=raised, **facts)]


def undo(number, raised=None, **facts):
    facts |= {"number": number, "task": facts.get("task", f"undo-{number}")}
    return [
        note("undo_began", "book_failed", **facts),
        note("undo_ended", "book_failed", raised=raised, **facts),
    ]


def durable(kind, *notes, outcome="succeeded"):
    """A task with these notes in its first run. A success is suspended, and ends in a second."""
    first = [
        note("submitted", kind, kind=kind),
        run("start", "e", kind, 2),
        *notes,
        run("abort", "e", kind, 2),
    ]
    if outcome != "succeeded":
        return [*sound(), *first, *replies(kind, outcome)]
    return [
        *sound(),
        *first,
        run("start", "f", kind, 2),
        run("end", "f", kind, 2),
        *replies(kind, outcome, "f"),
    ]


def payment(*more):
    """The card asks for a retry, and is then declined. The wallet pays."""
    return durable(
        "pay_by_wallet",
        *step("pay_by_wallet", "card", "g", "Retry", repeatable=False),
        *step("pay_by_wallet", "card", "h", "Fail", repeatable=False),
        note("step_finished", "pay_by_wallet", step="card", value=None),
        *step("pay_by_wallet", "wallet", "i", repeatable=False),
        note("step_finished", "pay_by_wallet", step="wallet", value="i"),
        *more,
    )


def waiting(kind, answer, *heard):
    ends = [note("wait_ended", kind, data=data) for data in heard]
    return durable(kind, note("signalled", kind, data="yes", answer=answer), *ends)


def booking(*undos):
    registered = [note("undo_registered", "book_failed", number=number) for number in (0, 1)]
    return [
        *durable("book_failed", *registered, outcome="SOLD_OUT"),
        *(each for run in undos for each in run),
    ]


def killed(kind, *notes, outcome):
    """A durable task that the timed kill cuts short, and that never runs again."""
    started = [note("submitted", kind, kind=kind), run("start", "e", kind, pid=1), *notes]
    return [*before(sound(), {"event": "killed"}, *started), *replies(kind, outcome)]


def memory(*mibs):
    return [*sound(), *({"event": "memory", "process": "worker", "mib": mib} for mib in mibs)]


ENTERED, LEFT = (note(f"unrepeatable_{event}", "pay", pid=1) for event in ("entered", "left"))
UNFINISHED = note("step_began", "pay_by_wallet", step="cash", id="j", repeatable=False)
KILL = {"event": "killed", "victim": 3, "timed": False, "at": 20}

SOUND_DURABLE = {
    "a payment": payment(note("step_finished", "pay_by_wallet", step="wallet", value="i")),
    "a step that ran again before it finished": durable(
        "steps",
        *step("steps", "one", "g"),
        *step("steps", "one", "h"),
        note("step_finished", "steps", step="one", value="h"),
    ),
    "a signal": waiting("wait_late", "accepted", "yes", "yes"),
    "a signal that won": waiting("race", "accepted", "yes"),
    "a timeout that won": waiting("race", "wait_timeout", None, None),
    "undos": booking(undo(1), undo(0)),
    "an undo that failed": booking(undo(1, "Fail"), undo(0)),
    "an undo that was retried": booking(undo(1, "ConnectionError"), undo(1), undo(0)),
    "an undo that was killed": booking(undo(1, pid=3), [KILL], undo(1), undo(0)),
    "a kill in an unrepeatable step": killed("pay", ENTERED, outcome="outcome_unknown"),
    "a kill and a cancel": killed(
        "book_cancelled", note("cancelling", "book_cancelled", at=3), outcome="cancelled"
    ),
}

DOCTORED = [
    ("none_lost", sound()[:-1]),
    ("none_lost", sound()[:-3]),
    ("one_final_state", [*sound(), run("end", "a", "slow", pid=1), *replies("slow", "succeeded", "a")]),
    ("one_final_state", [*sound(), *replies("slow", "crashed")]),
    ("no_overlap", changed(sound(), {"event": "killed"}, victim=3)),
    ("no_rerun_after_success", [*sound(), run("start", "d", "slow", pid=2)]),
    ("unrepeatable_ran_once", [*sound(), run("start", "d", "charge", pid=2)]),
    ("right_outcomes", changed(sound(), {"task": "slow", "event": "reply"}, outcome="crashed")),
    ("right_outcomes", changed(sound(), {"task": "slow", "event": "reply"}, run="made up")),
    ("right_outcomes", changed(sound(), {"run": "b"}, pid=2)),
    ("restarts_in_time", changed(sound(), {"run": "c"}, at=16.1)),
    ("restarts_in_time", [entry for entry in sound() if entry.get("run") != "c"]),
    ("restarts_in_time", changed(sound(), {"event": "killed"}, timed=False)),
    ("none_ran_after_a_rollback", [*sound(), run("start", "d", "rolled-back-slow", pid=2)]),
    ("flat_memory", memory(100, 104, 110, 116)),
    # The same checks hold for durable tasks.
    ("no_overlap", without(payment(), event="abort")),
    ("no_rerun_after_success", [*payment(), run("start", "k", "pay_by_wallet", pid=2)]),
    ("right_outcomes", killed("pay", ENTERED, LEFT, outcome="outcome_unknown")),
    ("right_outcomes", durable("pay", ENTERED | {"pid": 2}, outcome="outcome_unknown")),
    ("right_outcomes", durable("book_failed")),
    ("right_outcomes", changed(booking(undo(1), undo(0)), {"outcome": "SOLD_OUT"}, outcome="undone")),
    ("restarts_in_time", killed("pay", ENTERED, LEFT, outcome="succeeded")),
    (
        "restarts_in_time",
        killed("book_cancelled", note("cancelling", "book_cancelled", at=16.1), outcome="cancelled"),
    ),
    ("no_finished_step_ran_again", payment(*step("pay_by_wallet", "wallet", "j"))),
    ("no_finished_step_ran_again", payment(*step("pay_by_wallet", "card", "j", repeatable=False))),
    ("no_finished_step_ran_again", changed(payment(), {"value": "i"}, value="made up")),
    (
        "no_finished_step_ran_again",
        durable(
            "steps",
            *step("steps", "one", "g"),
            *step("steps", "one", "h"),
            *(note("step_finished", "steps", step="one", value=value) for value in "gh"),
        ),
    ),
    ("unrepeatable_step_began_once", payment(UNFINISHED, UNFINISHED)),
    ("unrepeatable_step_began_once", changed(payment(), {"raised": "Retry"}, raised="ConnectionError")),
    ("unrepeatable_step_began_once", changed(payment(), {"raised": "Retry"}, raised=None)),
    ("no_signal_lost", waiting("wait_late", "accepted")),
    ("no_signal_lost", waiting("wait_late", "accepted", "other data")),
    ("no_signal_lost", waiting("wait_late", "wait_timeout", None)),
    ("no_signal_lost", waiting("wait_early", "task_ended", "yes")),
    ("no_signal_lost", without(waiting("wait_early", "accepted", "yes"), event="signalled")),
    ("no_signal_lost", waiting("race", "accepted", None)),
    ("no_signal_lost", waiting("race", "accepted", "yes", None)),
    ("no_signal_lost", waiting("race", "wait_timeout", "yes")),
    ("every_undo_ran_in_order", booking(undo(1))),
    ("every_undo_ran_in_order", booking(undo(1), undo(0, "ConnectionError"))),
    ("every_undo_ran_in_order", booking(undo(0), undo(1))),
    ("every_undo_ran_in_order", booking(undo(1)[:1], undo(0), undo(1)[1:])),
    ("every_undo_ran_in_order", booking(undo(1), undo(1), undo(0))),
    ("every_undo_ran_in_order", booking(undo(1, pid=3), [KILL], undo(1, task="another"), undo(0))),
    ("every_undo_ran_in_order", without(booking(undo(1), undo(0)), event="abort")),
    ("every_undo_ran_in_order", booking(undo(1), undo(0), [run("start", "k", "book_failed", pid=2)])),
    ("every_undo_ran_in_order", [*durable("book"), *changed(undo(0), {}, key="book")]),
]


def test_a_sound_journal_passes():
    assert audit.violations(sound()) == audit.violations(memory(60, 100, 130, 105)) == {}
    assert audit.restart_times(sound()) == [("slow", 11)]


@pytest.mark.parametrize("case", SOUND_DURABLE)
def test_a_sound_journal_of_a_durable_task_passes(case):
    assert audit.violations(SOUND_DURABLE[case]) == {}


@pytest.mark.parametrize(("check", "entries"), DOCTORED, ids=[check for check, _ in DOCTORED])
def test_a_doctored_journal_fails_its_check(check, entries):
    assert check in audit.violations(entries)


def test_every_check_has_a_journal_that_fails_it():
    """`test_sharing_audit.py` has those for groups and ticks."""
    checks = set(audit.CHECKS) - set(sharing_audit.CHECKS)
    assert {check for check, _ in DOCTORED} == {check.__name__ for check in checks}
