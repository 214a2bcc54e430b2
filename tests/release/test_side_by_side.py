"""A real 0.1.0, installed from its commit, beside today's code: on a store that it made, and one broker."""

import json
import subprocess
import sys
from collections import Counter

import pytest

from reach_mq import Status
from tests.faults.scene import Scene
from tests.release.installed import python_path
from tests.support import eventually_sync

TTL = 2


@pytest.fixture(scope="module")
def released():
    return {"PYTHONPATH": python_path("0.1.0")}


@pytest.fixture(scope="module", params=["sqlite", "redis"])
def scene(request, broker, released, tmp_path_factory):
    store = request.getfixturevalue("redis_server").url if request.param == "redis" else None
    with (
        Scene(broker, tmp_path_factory.mktemp("mixed"), store=store) as scene,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("REACH_RESULT_TTL", str(TTL))
        scene.reach.env["REACH_RESULT_TTL"] = TTL
        scene.old = scene.worker(
            target="tests.release.mixed", **released
        )  # first, so that it makes the store
        scene.new = scene.worker(target="tests.release.mixed")
        eventually_sync(lambda: len(scene.client.discover("greet")[0].instances) == 2)
        yield scene


def test_both_share_a_queue_its_keys_and_its_retries(scene):
    tasks = [scene.client.submit("pay", {"fails": 1}, idempotency_key=f"k{n // 2}") for n in range(40)]
    assert all(task.result(30).ok for task in tasks)
    ended = [entry for entry in scene.journal.read("end") if entry["key"].startswith("k")]
    assert Counter(entry["key"] for entry in ended) == {f"k{n}": 1 for n in range(20)}
    assert {entry["side"] for entry in scene.journal.read("start")} == {"old", "new"}


@pytest.mark.parametrize("side", ["old", "new"])
def test_a_delayed_task_reaches_the_lane_of_either(scene, side):
    task = scene.client.submit("pay", {"fails": 1}, delay=0.5, agent=f"mixed@{side}")
    assert task.result(30).result == side


def test_the_old_worker_does_not_run_what_was_cancelled_longer_ago_than_the_ttl(scene):
    cancelled = scene.client.submit("pay.old", delay=2 * TTL + 1)
    assert cancelled.cancel() is Status.CANCELLED
    behind_it = scene.client.submit("pay.old", delay=2 * TTL + 1.5)
    assert behind_it.result(30).ok
    assert (scene.runs(cancelled.id), scene.client.task(cancelled.id).status()) == ([], Status.CANCELLED)


@pytest.mark.parametrize(("parent", "child"), [("new", "old"), ("old", "new")])
def test_a_child_outlasts_its_parents_retry_if_either_runs_on_todays_code(scene, parent, child):
    reply = scene.client.call(f"order.{parent}", {"child": f"pay.{child}", "after": 2 * TTL}, timeout=60)
    assert (reply.attempts, reply.result) == (2, True)


def test_an_old_workers_child_outlasts_a_long_attempt_of_its_parent(scene):
    reply = scene.client.call("order.new", {"child": "pay.old", "after": 0, "works": 2 * TTL}, timeout=60)
    assert (reply.attempts, reply.result) == (2, True)


def test_params_that_only_the_old_worker_takes_go_to_it(scene):
    replies = scene.client.map("greet", [{"name": "Ada", "lang": "fr"}] * 10, timeout=30)
    assert [reply.result for reply in replies] == ["old"] * 10


def test_one_can_go_back(scene, released):
    task = scene.client.submit("pay", delay=3)
    scene.stop(scene.new)
    assert task.result(30).result == "old"

    assert scene.reach.run("--version", env=released).stdout.split() == ["reach-mq", "0.1.0"]
    waiting = scene.client.submit("pay", delay=3600)
    listed = json.loads(scene.reach.run("tasks", "--status", "queued", "--json", env=released).stdout)
    assert [entry["task_id"] for entry in listed] == [waiting.id]
    assert not [line for line in scene.old.logs() if line["level"] == "error"]


@pytest.mark.slow
def test_the_model_of_a_tasks_life_finds_the_faults_of_the_old_rules(released, tmp_path):
    faults = {
        "an ended task ran",
        "a paid child ran again",
        "a cancelled parent's child ran",
        "an unrepeatable effect ran twice",
    }
    command = [sys.executable, "-m", "tests.release.old_rules", *faults]
    done = subprocess.run(command, env=released, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    assert set(json.loads(done.stdout)) >= faults
