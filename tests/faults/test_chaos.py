"""The short form of `make chaos`, and proof that each of its checks can fail."""

import random

import pytest

from tests.faults import audit, chaos


@pytest.mark.timeout(600)
@pytest.mark.parametrize("cluster", [False, True], ids=["node", "cluster"])
def test_every_promise_holds_in_a_short_chaos_run(tmp_path, cluster):
    report = chaos.run(tmp_path, tasks=1000, rounds=1, seed=1, cluster=cluster)

    assert report["violations"] == {}
    assert sum(report["outcomes"].values()) == 1000
    assert ("lose_node" in report["faults"]) is cluster


def test_the_seed_decides_the_tasks():
    plans = [chaos.plan_tasks(random.Random(seed), 500) for seed in (1, 1, 2)]
    assert plans[0] == plans[1] != plans[2]
    assert {task["kind"] for task in plans[0]} == set(chaos.KINDS)
    assert len({task["key"] for task in plans[0]}) < 500


def run(event, name, key, pid, at=0):
    return {"event": event, "run": name, "key": key, "pid": pid, "at": at, "kind": key}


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
]


def test_a_sound_journal_passes():
    assert audit.violations(sound()) == {}
    assert audit.restart_times(sound()) == [("slow", 11)]


@pytest.mark.parametrize(("check", "entries"), DOCTORED, ids=[check for check, _ in DOCTORED])
def test_a_doctored_journal_fails_its_check(check, entries):
    assert check in audit.violations(entries)


def test_every_check_has_a_journal_that_fails_it():
    assert {check for check, _ in DOCTORED} == {check.__name__ for check in audit.CHECKS}
