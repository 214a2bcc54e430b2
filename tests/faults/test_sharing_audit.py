"""Proof that the chaos run's checks of groups and ticks can fail, and that a fault excuses only what it must."""

import random

import pytest

from tests.faults import audit, plan, sharing_audit, sharing_tasks
from tests.faults.test_chaos import replies, sound

FROZEN, KILLED, OTHER = 10, 11, 12  # processes


def run(task, since, until, pid=OTHER, attempt=1, ending="end", **facts):
    """Without `until`, it has no end."""
    facts = {"task": task, "key": task, "run": f"{task}/{since}", "pid": pid, "attempt": attempt} | facts
    start = {"event": "start", "at": since, "kind": "message"} | facts
    return [start] if until is None else [start, start | {"event": ending, "at": until}]


def failed_run(task, since, until):
    return run(task, since, until, ending="abort")


def tick(at, since, until, task=None, **options):
    return run(task or f"tick-{at}", since, until, kind="tick", tick=at, **options)


def kill(at, victim=KILLED):
    return [{"event": "killed", "victim": victim, "timed": False, "at": at}]


def freeze(since, until):
    return [
        {"event": event, "victim": FROZEN, "at": at} for event, at in [("frozen", since), ("thawed", until)]
    ]


def outage(since, until):
    return [{"event": "store_was_down", "since": since, "at": until}]


def watched(since, until):
    return [{"event": "ticks_watched", "since": since, "at": until}]


def journal(*parts):
    """The tasks `a1`, `a2` and so on are one conversation, `b1` is of another, and `d1` is a tenant's document.

    They were sent in the order of their names, and each has the result of its last run that ended.
    """
    notes = sorted((note for part in parts for note in part), key=lambda note: note["at"])
    results = {note["task"]: note["run"] for note in notes if note["event"] == "end" and "tick" not in note}
    sent, answers = [], []
    for task, result in sorted(results.items()):
        kind = "document" if task.startswith("d") else "message"
        sent.append({"event": "submitted", "task": task, "key": task, "kind": kind, "group": task[0]})
        answers += replies(task, "succeeded", result)
    return [*sound(), *sent, *notes, *answers]


THREE_DOCUMENTS = [*run("d1", 0, 5), *run("d2", 1, 9), *run("d3", 2, 9)]
TAKEN_OVER = [*run("a1", 0, 21, FROZEN, ending="abort"), *run("a1", 12, 13, attempt=2)]

SOUND = {
    "two conversations side by side": journal(run("a1", 0, 2), run("b1", 1, 4), run("a2", 3, 5)),
    "a retry": journal(failed_run("a1", 0, 1), run("a1", 2, 3, attempt=2), run("a2", 4, 5)),
    "a kill": journal(run("a1", 0, None, KILLED), kill(1), run("a1", 12, 13, attempt=2), run("a2", 14, 15)),
    "a frozen run that was taken over": journal(freeze(1, 20), TAKEN_OVER, run("a2", 14, 15)),
    "a freeze between a claim and its handler": journal(
        freeze(1, 20),
        run("a1", 12, 13, attempt=2),
        run("a2", 14, 15),
        run("a1", 20.5, 21, FROZEN, ending="abort"),
    ),
    "a tenant at its limit": journal(THREE_DOCUMENTS, run("d4", 6, 7)),
    "every tick": journal(tick(1.0, 1, 2), tick(1.5, 8, 9), tick(2.0, 2, 3), watched(0.9, 2.1)),
    "a tick that was killed": journal(tick(1, 1, None, pid=KILLED), kill(2), tick(1, 12, 13, attempt=2)),
    "a kill just after a tick": journal(tick(1, 1, 2, pid=KILLED), kill(3), tick(1, 14, 15, attempt=2)),
    "a kill after a tick that no store could record": journal(
        tick(1, 1, 2, pid=KILLED), outage(2, 8), kill(9), tick(1, 20, 21, attempt=2)
    ),
    "a tick that was frozen": journal(
        freeze(1.5, 20), tick(1, 1, 21, pid=FROZEN), tick(1, 12, 13, attempt=2)
    ),
}

DOCTORED = {
    "conversations_in_order": {
        "swapped": journal(run("a2", 0, 1), run("a1", 2, 3)),
        "one passed over": journal(run("a1", 0, 1), run("a3", 2, 3), run("a2", 4, 5)),
        "a retry was passed": journal(failed_run("a1", 0, 1), run("a2", 2, 3), run("a1", 4, 5, attempt=2)),
        "a killed one was passed": journal(
            run("a1", 0, None, KILLED), kill(1), run("a2", 2, 3), run("a1", 12, 13, attempt=2)
        ),
        "a stale run long after the thaw": journal(
            freeze(1, 20),
            run("a1", 12, 13, attempt=2),
            run("a2", 14, 15),
            run("a1", 30, 31, FROZEN, ending="abort"),
        ),
    },
    "no_group_over_its_limit": {
        "two messages at once": journal(run("a1", 0, 2), run("a2", 1, 3)),
        "four documents at once": journal(THREE_DOCUMENTS, run("d4", 3, 4)),
        "a fourth while one is between retries": journal(
            failed_run("d0", -2, -1), THREE_DOCUMENTS, run("d0", 10, 11, attempt=2)
        ),
        "a fourth while one has lost its worker": journal(
            run("d0", -2, None, KILLED), kill(-1), THREE_DOCUMENTS, run("d0", 10, 11, attempt=2)
        ),
        "a frozen run that nobody took over": journal(
            freeze(1, 20), run("a1", 0, 21, FROZEN), run("a2", 14, 15)
        ),
        "a takeover without a freeze": journal(TAKEN_OVER, run("a2", 14, 15)),
        "a takeover before the freeze": journal(freeze(16, 20), TAKEN_OVER, run("a2", 14, 15)),
        "beside the run that took over": journal(freeze(1, 20), TAKEN_OVER, run("a2", 12.5, 15)),
    },
    "no_tick_doubled": {
        "two tasks": journal(tick(1, 1, 2), tick(1, 3, 4, task="another")),
        "two tasks, around a kill": journal(
            tick(1, 1, None, pid=KILLED), kill(2), tick(1, 12, 13, task="another", attempt=2)
        ),
        "a second task from a thawed worker": journal(
            freeze(0, 20), tick(1, 1, 2), tick(1, 20.5, 21, task="another", pid=FROZEN)
        ),
        "a second run": journal(tick(1, 1, 2), tick(1, 3, 4, attempt=2)),
        "a new record after a kill": journal(tick(1, 1, None, pid=KILLED), kill(2), tick(1, 12, 13)),
        "a kill of another worker": journal(tick(1, 1, 2), kill(1.5), tick(1, 12, 13, attempt=2)),
        "a kill long after": journal(tick(1, 1, 2, pid=KILLED), kill(9), tick(1, 20, 21, attempt=2)),
        "a kill after the second run": journal(tick(1, 1, 2, pid=KILLED), tick(1, 3, 5, attempt=2), kill(4)),
    },
    "no_tick_lost": {
        "the first": journal(tick(1.5, 2, 3), tick(2.0, 2, 3), watched(0.9, 2.1)),
        "the last": journal(tick(1.0, 1, 2), tick(1.5, 2, 3), watched(0.9, 2.1)),
        "in an outage": journal(tick(1.0, 1, 2), outage(1.2, 1.8), tick(2.0, 2, 3), watched(0.9, 2.1)),
        "killed for good": journal(tick(1.0, 1, None, pid=KILLED), kill(1.1), watched(0.9, 1.2)),
    },
}


@pytest.mark.parametrize("case", SOUND)
def test_a_sound_journal_passes(case):
    assert audit.violations(SOUND[case]) == {}


@pytest.mark.parametrize(("check", "case"), [(check, case) for check in DOCTORED for case in DOCTORED[check]])
def test_a_doctored_journal_fails_its_check(check, case):
    assert check in audit.violations(DOCTORED[check][case])


def test_every_check_has_a_journal_that_fails_it():
    assert set(DOCTORED) == {check.__name__ for check in sharing_audit.CHECKS}


def test_a_frozen_run_that_was_taken_over_may_not_give_the_result():
    entries = journal(freeze(1, 20), run("a1", 0, 21, FROZEN), run("a1", 12, 13, attempt=2))
    assert "right_outcomes" in audit.violations(entries)


def test_a_takeover_is_seen_if_the_frozen_run_notes_its_end_late():
    entries = journal(freeze(1, 20), run("a1", 0, 20.3, FROZEN), run("a1", 20.2, 23, attempt=2))
    late = [entry | {"at": 20.1} if entry.get("at") == 20.3 else entry for entry in entries]
    assert audit.violations(late) == {}


def test_the_figures_count_what_was_excused():
    assert sharing_audit.figures(SOUND["a frozen run that was taken over"])["excused_frozen_runs"] == 1
    assert sharing_audit.figures(SOUND["a tick that was killed"])["excused_tick_reruns"] == 1


def test_a_full_run_has_200_conversations():
    tasks = plan.plan_tasks(random.Random(1), plan.FORMS["node"])
    assert len({task["group"] for task in tasks if sharing_tasks.is_message(task)}) == 200
