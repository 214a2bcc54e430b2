"""Stopping is not failing."""

import signal

import pytest

from reach_mq import Status
from tests.support import eventually_sync


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
def test_running_tasks_finish_and_no_new_one_starts(scene, health, number):
    worker = scene.worker(*health.args, offer="work thread charge")
    running = [scene.send(name, {"gate": "gate"}) for name in ("work", "thread", "charge")]
    for task in running:
        scene.started(task)

    worker.send_signal(number)
    worker.wait_for("worker stopping")
    late = scene.send("work")
    assert (health.status("/livez"), health.status("/readyz")) == (200, 503)
    scene.open_gate()

    assert worker.wait() == 0
    assert [scene.reply(task)["status"] for task in running] == ["succeeded"] * 3
    assert not scene.runs(late)
    # If it was delivered before the consumer was cancelled, it returns through a delay queue.
    waiting = eventually_sync(lambda: scene.messages("cap.work"))
    assert [request["task_id"] for request in waiting] == [late]
    assert "Traceback" not in worker.output


@pytest.mark.parametrize("capability", ["work", "thread"])
def test_a_task_is_handed_back_at_no_cost_however_often(scene, capability):
    options = {"offer": capability, "REACH_MAX_RETRY": 0}
    worker = scene.worker("--grace", 0, **options)
    task = scene.client.submit(capability, {"gate": "gate"})

    for count in (1, 2, 3):  # a third crash would end it
        assert scene.started(task.id, count)["pid"] == worker.pid
        leaving, worker = worker, scene.worker("--grace", 0, **options)
        leaving.terminate()
        scene.started(task.id, count + 1)
        # A thread ends only with its process, and the next run waits for that.
        assert scene.journal.read("abort", pid=leaving.pid) or leaving.returncode is not None
        assert leaving.wait() == 0
    scene.open_gate()

    reply = task.result(30)
    assert (reply.status, reply.attempts) == (Status.SUCCEEDED, 1)
    assert [run["attempt"] for run in scene.runs(task.id)] == [1] * 4


def test_an_unrepeatable_task_that_outlasts_the_grace_is_not_run_again(scene):
    worker = scene.worker("--grace", 0.2, offer="charge")
    task = scene.send("charge", {"gate": "gate"})
    scene.started(task)

    scene.stop(worker)

    assert scene.reply(task)["error"]["code"] == "outcome_unknown"
    assert len(scene.messages("dead.charge")) == 1 and not scene.bodies("cap.charge")


@pytest.mark.parametrize("args", [(), ("--processes", 1)], ids=["alone", "processes"])
def test_a_second_ctrl_c_skips_the_grace_period(scene, args):
    worker = scene.worker("--grace", 600, *args)
    task = scene.client.submit("work", {"gate": "gate"})
    scene.started(task.id)

    worker.send_signal(signal.SIGINT)
    worker.wait_for("worker stopping")
    worker.send_signal(signal.SIGINT)

    assert worker.wait() == 0
    assert task.status() is Status.RETRYING
    assert eventually_sync(lambda: scene.messages("cap.work", task_id=task.id))


def test_after_a_kill_a_task_does_not_wait_behind_the_backlog(scene):
    doomed = scene.worker(offer="single")
    task = scene.client.submit("single", {"gate": "gate"})
    scene.started(task.id)
    backlog = [scene.client.submit("single", {"seconds": 0.25}) for _ in range(120)]
    scene.worker(offer="single")

    scene.kill(doomed)
    scene.started(task.id, 2)

    assert not scene.runs(backlog[-1].id)
