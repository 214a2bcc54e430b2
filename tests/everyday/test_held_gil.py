"""A handler holds the GIL, so that no other thread of its process can run, not even the lease's."""

import os
import signal
import sys

import pytest

from reach_mq import Status
from tests.faults.scene import LEASE, Scene
from tests.support import eventually_sync

KILLING = "killing a frozen worker process, whose time is up"
on_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="only Linux tells which thread waits for the GIL"
)


@pytest.fixture
def scene(request, broker, redis_server, tmp_path):
    """On Redis unless a test asks otherwise, because a process may freeze while it has SQLite's lock."""
    store = None if getattr(request, "param", "redis") == "sqlite" else redis_server.url
    with Scene(broker, tmp_path, store=store) as scene:
        yield scene


@pytest.mark.parametrize("scene", ["sqlite", "redis"], indirect=True)
def test_within_its_timeout_it_runs_once_although_lease_and_connection_would_lapse(scene, troubled):
    url = f"{scene.broker.url}?heartbeat=1"
    parent = troubled("hold", "--processes", 2, "--url", url, ready=2)
    reply = scene.client.call("hold", {"seconds": 3 * LEASE}, timeout=90)

    (run,) = scene.runs(reply.task_id)
    assert (reply.result, reply.attempts) == (run["run"], 1)
    parent.wait_for("broker connection lost")
    assert "keeping its lease" in parent.output and "died" not in parent.output


@on_linux
def test_bystanders_are_kept_too_and_their_short_timeouts_kill_nobody(scene, troubled):
    parent = troubled("hold charge brief", "--processes", 1, "--grace", 0.5)
    holder = scene.client.submit("hold", {"seconds": 2 * LEASE, "gate": "freeze"})
    charge, brief = (scene.client.submit(name, {"gate": "gate"}) for name in ("charge", "brief"))
    for task in (holder, charge, brief):
        scene.started(task.id)
    scene.open_gate("freeze")
    parent.wait_for("keeping its lease")
    scene.open_gate()

    assert [(task.result(60).ok, len(scene.runs(task.id))) for task in (holder, charge)] == [(True, 1)] * 2
    assert not parent.logs(KILLING)


@pytest.mark.parametrize(
    ("scene", "capability", "seconds"),
    [
        ("sqlite", "overstay", 600),
        ("redis", "overstay", 0),
        ("redis", "overstay_in_a_thread", 0),
        ("redis", "overstay_on_the_loop", 600),
    ],
    indirect=["scene"],
)
def test_past_its_limit_it_is_killed_and_freezes_no_other(scene, troubled, capability, seconds):
    parent = troubled(capability, "--processes", 2, "--grace", 0.5, ready=2)
    task = scene.client.submit(capability, {"seconds": seconds})

    reply = task.result(60)
    assert (reply.status, reply.attempts) == (Status.TIMEOUT, 1)
    assert "its limit of 3.0 s" in reply.error.message
    eventually_sync(lambda: scene.messages(f"dead.{capability}", task_id=task.id))
    parent.wait_for("worker ready", count=3)
    (run,), (killing,) = scene.runs(task.id), parent.logs(KILLING)
    assert (killing["pid"], killing["tasks"]) == (run["pid"], [task.id])


@on_linux
def test_the_bystanders_of_a_kill_are_treated_as_after_any_crash(scene, troubled):
    troubled("overstay_charge brief work charge", "--processes", 1, "--grace", 0.5)
    work, charge, brief = (
        scene.client.submit(name, {"gate": "gate"}) for name in ("work", "charge", "brief")
    )
    for task in (work, charge, brief):
        scene.started(task.id)
    guilty = scene.client.submit("overstay_charge", {"seconds": 600})

    error = guilty.result(60).error
    scene.open_gate()
    assert error.code == "outcome_unknown" and "its limit of 3.0 s" in error.message
    assert [(task.result(60).ok, len(scene.runs(task.id))) for task in (work, brief)] == [(True, 2)] * 2
    assert "died" in charge.result(60).error.message


def test_the_grace_period_holds_for_a_frozen_child(scene, troubled):
    parent = troubled("hold", "--processes", 1, "--grace", 1)
    scene.client.submit("hold")
    parent.wait_for("keeping its lease")
    scene.stop(parent)
    assert [line["tasks"] for line in parent.logs(KILLING)] == [[]]


def test_the_tasks_of_a_stopped_child_are_still_taken_over(scene, troubled):
    troubled("work", "--processes", 2, "--url", f"{scene.broker.url}?heartbeat=1", ready=2)
    task = scene.client.submit("work", {"gate": "gate"})
    stopped = scene.started(task.id)["pid"]
    os.kill(stopped, signal.SIGSTOP)
    assert scene.started(task.id, 2)["pid"] != stopped


def test_a_lone_worker_logs_the_cause_and_the_remedy(scene, troubled):
    worker = troubled("hold", REACH_LEASE=30)
    assert scene.client.call("hold", {"seconds": 4}, timeout=60).ok
    (line,) = worker.logs("this process was frozen, as by a handler that holds the GIL")
    assert line["running"] == ["hold"] and line["seconds"] >= 4 and "isolate=True" in line["remedy"]
