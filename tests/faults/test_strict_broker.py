"""A broker with a short consumer timeout, without the features that RabbitMQ 4.3 denies, and under alarms."""

import json
from contextlib import contextmanager

import pytest

from reach_mq import ReachError, Status
from tests.faults.scene import Scene
from tests.support import Broker, eventually_sync

CONF = """
consumer_timeout = 1500
deprecated_features.permit.transient_nonexcl_queues = false
deprecated_features.permit.global_qos = false
"""


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with Broker(tmp_path_factory.mktemp("strict"), CONF) as broker:
        # It would look for overdue acks only once a minute.
        broker.eval("application:set_env(rabbit, channel_tick_interval, 250)")
        yield broker


@contextmanager
def memory_alarm(broker):
    broker.eval("vm_memory_monitor:set_vm_memory_high_watermark(0.0000001)")
    try:
        yield
    finally:
        broker.eval("vm_memory_monitor:set_vm_memory_high_watermark(0.6)")


def timeouts(broker, namespace):
    log = "".join(path.read_text() for path in (broker.folder / "logs").glob("*.log"))
    return [line for line in log.splitlines() if "timed out" in line and f"'{namespace}.cap." in line]


@pytest.mark.parametrize("queue_type", ["classic", "quorum"])
def test_a_handler_and_a_retry_delay_may_outlast_the_consumer_timeout(scene, queue_type):
    worker = scene.worker(offer="work charge", REACH_QUEUE_TYPE=queue_type)
    long = [scene.send(name, {"gate": "gate"}) for name in ("work", "charge")]
    retried = scene.send("work", {"fails": 1, "after": 3})

    eventually_sync(lambda: len(timeouts(scene.broker, scene.namespace)) >= 2)
    assert scene.reply(retried)["attempts"] == 2
    scene.open_gate()

    assert worker.returncode is None
    scene.ran_once_and_replied_once(*long)
    assert len(scene.runs(retried)) == 2
    assert len(scene.messages("replies", task_id=retried)) == 1


def test_the_shipped_policy_lifts_the_consumer_timeout(broker, tmp_path):
    with Scene(broker, tmp_path, namespace="reach") as scene:
        scene.worker()
        scene.ran_once_and_replied_once(scene.send("work", {"seconds": 3}))
    assert not timeouts(broker, "reach")


@pytest.mark.parametrize("queue_type", ["classic", "quorum"])
def test_all_works_without_the_deprecated_features(scene, monkeypatch, queue_type):
    monkeypatch.setenv("REACH_QUEUE_TYPE", queue_type)
    worker = scene.worker(offer="work fragile")

    assert scene.client.call("work", {"fails": 1}, agent="subject").attempts == 2
    assert scene.client.submit("work", delay=0.2, priority=9).result(30).ok
    assert [capability.name for capability in scene.client.discover()] == ["fragile", "work"]
    failed = scene.client.call("fragile", {"needs": "mended"})
    scene.open_gate("mended")
    (replay,) = json.loads(scene.reach.run("dead", "replay", failed.task_id, "--json").stdout)
    assert scene.client.task(replay["new_task_id"]).result(30).ok

    assert not worker.logs("broker connection lost")
    for queue in ("cap.work", "cap.work@subject@0", "dead.fragile"):
        assert scene.broker.api(scene.path("queues", queue))["type"] == queue_type


def test_under_a_memory_alarm_publishers_are_told_and_consumers_go_on(scene):
    scene.worker()
    backlog = [scene.client.submit("work", {"gate": "gate"}, reply=False) for _ in range(40)]

    with memory_alarm(scene.broker):
        doctor = scene.reach.spawn("doctor", "--json")
        scene.open_gate()
        assert all(task.result(30).ok for task in backlog)
        reply = scene.client.call("work", timeout=1)
        with pytest.raises(ReachError) as refusal:
            scene.client.submit("work")
        assert doctor.wait() == 1

    assert (reply.status, reply.error.details) == (Status.TIMEOUT, {"final": False})
    assert "did not confirm" in reply.error.message
    assert refusal.value.code == "unconfirmed"
    (alarm,) = (finding for finding in json.loads(doctor.output) if finding["level"] == "error")
    assert alarm["check"] == "alarms" and "memory" in alarm["fix"]

    # The first may still arrive. Under its key, the two run once between them.
    key = refusal.value.idempotency_key
    assert scene.client.submit("work", idempotency_key=key).result(30).ok
    assert scene.client.call("work", timeout=30).ok
    assert len(scene.journal.read("start", key=key)) == 1
    assert scene.reach.run("doctor").returncode == 0


def test_a_worker_starts_and_stops_under_an_alarm(scene):
    scene.declare()
    task = scene.client.submit("work", reply=False)
    with memory_alarm(scene.broker):
        worker = scene.worker()
        assert task.result(30).ok
        scene.stop(worker)


def test_on_rabbitmq_3_13_a_task_passes_one_rung_five_times(tmp_path):
    with Broker(tmp_path / "old", version="3.13") as broker, Scene(broker, tmp_path) as scene:
        assert broker.api("overview")["rabbitmq_version"].startswith("3.13.")
        scene.worker()
        reply = scene.client.call("work", {"fails": 5, "after": 0.25}, timeout=60)
    assert (reply.status, reply.attempts) == (Status.SUCCEEDED, 6)
