"""Handlers that hang for good are logged with their stack, and their process is replaced or says that it must be."""

import pytest

from reach_mq import Status

STUCK = "a handler does not stop, and keeps its slot"


@pytest.mark.parametrize("capability", ["hang", "hang_in_a_thread"])
def test_a_lone_worker_fails_its_liveness_once_each_slot_has_hung(scene, troubled, health, capability):
    worker = troubled(capability, "--grace", 0.5, *health.args)
    first = scene.client.call(capability, timeout=30)
    worker.wait_for(STUCK)
    health.becomes("/readyz", 503)
    assert (first.status, health.status("/livez")) == (Status.TIMEOUT, 200)
    (line,) = worker.logs(STUCK)
    assert line["task_id"] == first.task_id and "in wait_for_nothing" in line["stack"]

    scene.client.submit(capability)
    health.becomes("/livez", 503)


def test_a_handler_within_its_timeout_has_not_hung_although_its_caller_gave_up(scene, troubled, health):
    worker = troubled("slow_single", "--grace", 0, *health.args)
    task = scene.client.submit("slow_single", {"gate": "gate"})
    scene.started(task.id)
    task.cancel()
    worker.wait_for(STUCK)
    health.becomes("/readyz", 503)
    assert health.status("/livez") == 200
    scene.open_gate()
    health.becomes("/readyz", 200)


def test_a_child_drains_and_is_replaced(scene, troubled, health):
    parent = troubled("hang charge", "--processes", 1, "--grace", 0.5, *health.args)
    bystander = scene.client.submit("charge", {"gate": "gate", "seconds": 4})
    old = scene.started(bystander.id)["pid"]
    hung = [scene.client.submit("hang") for _ in range(2)]
    parent.wait_for("hung in all slots of `hang`").wait_for("worker stopping")
    waiting = scene.client.submit("hang")
    scene.open_gate()

    assert bystander.result(30).ok
    assert scene.started(waiting.id)["pid"] != old
    assert [(task.result(30).status, len(scene.runs(task.id))) for task in hung] == [(Status.TIMEOUT, 1)] * 2
    assert health.status("/livez") == 200 and "died" not in parent.output


def test_a_handler_that_blocks_the_loop_for_good_fails_a_lone_workers_liveness(scene, troubled, health):
    worker = troubled("hang_on_the_loop", "--grace", 0.5, *health.args)
    scene.client.submit("hang_on_the_loop")
    health.becomes("/livez", 503)
    (line,) = (line for line in worker.logs() if "blocked the event loop" in line["event"])
    assert "in wait_for_nothing" in line["stack"]


def test_a_child_whose_loop_is_blocked_for_good_is_replaced(scene, troubled):
    troubled("hang_on_the_loop work", "--processes", 1, "--grace", 0.5)
    reply = scene.client.call("hang_on_the_loop", timeout=60)
    assert (reply.status, len(scene.runs(reply.task_id))) == (Status.TIMEOUT, 1)
    assert "its limit of 0.5 s" in reply.error.message
    assert scene.client.call("work", timeout=30).ok
