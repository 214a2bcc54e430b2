"""An operator deletes a part of the topology under a running fleet."""

import json
import re
from urllib.parse import quote

import pytest

from reach_mq import Status
from tests.faults.scene import Scene
from tests.support import eventually_sync


@pytest.mark.parametrize(("queue", "agent"), [("cap.work", None), ("cap.work@subject@0", "subject")])
def test_a_deleted_queue_comes_back_and_what_ran_from_it_is_answered(scene, queue, agent):
    scene.worker()
    running = scene.client.submit("work", {"gate": "gate"}, agent=agent)
    scene.started(running.id)

    scene.delete("queues", queue)
    eventually_sync(lambda: scene.exists("queues", queue) and scene.client.call("work", agent=agent).ok)
    scene.open_gate()

    assert running.result(30).ok
    assert len(scene.runs(running.id)) == 1


def test_a_task_whose_queue_was_deleted_under_it_is_still_retried(scene):
    scene.worker()
    task = scene.client.submit("work", {"gate": "gate", "fails": 1, "after": 1})
    scene.started(task.id)
    scene.delete("queues", "cap.work")
    scene.open_gate()
    assert task.result(30).attempts == 2


def test_a_task_that_went_with_its_queue_can_be_found_and_sent_again(scene):
    scene.declare()
    task = scene.client.submit("work")
    scene.delete("queues", "cap.work")
    scene.worker()

    listed = json.loads(scene.reach.run("tasks", "--status", "queued", "--json").stdout)
    assert [entry["task_id"] for entry in listed] == [task.id]
    scene.client.submit("work", task_id=task.id)
    assert task.result(30).ok


def test_a_delayed_task_whose_queue_is_gone_is_parked_and_can_be_replayed(scene):
    scene.declare()
    task = scene.client.submit("work", delay=3)
    scene.delete("queues", "cap.work")
    eventually_sync(lambda: scene.messages("dead", task_id=task.id))

    scene.worker()
    (replay,) = json.loads(scene.reach.run("dead", "replay", task.id, "--json").stdout)

    assert scene.client.task(replay["new_task_id"]).result(30).ok
    assert not scene.messages("dead")
    assert task.status().ended


def test_a_deleted_dead_queue_loses_no_later_letter(scene):
    scene.worker(offer="fragile")
    scene.client.call("fragile", {"needs": "nothing"})
    scene.delete("queues", "dead.fragile")

    reply = scene.client.call("fragile", {"needs": "nothing"}, timeout=30)

    assert [letter["task_id"] for letter in scene.messages("dead.fragile")] == [reply.task_id]


@pytest.mark.parametrize("kind", ["queues", "exchanges"])
def test_a_deleted_rung_neither_loses_a_retry_nor_hastens_it(scene, kind):
    scene.worker()
    assert scene.client.call("work", {"fails": 1, "after": 1}).ok
    scene.delete(kind, "delay.1s")

    reply = scene.client.call("work", {"fails": 1, "after": 1}, timeout=40)

    assert (reply.status, reply.attempts) == (Status.SUCCEEDED, 2)
    first, second = scene.runs(reply.task_id)
    assert second["at"] - first["at"] >= 0.98


@pytest.mark.parametrize("exchange", ["due", "due.pool"])
def test_a_worker_takes_a_due_task_past_a_deleted_exchange(scene, exchange):
    scene.worker()
    assert scene.client.call("work", {"fails": 1, "after": 1}).ok
    scene.delete("exchanges", exchange)
    assert scene.client.call("work", {"fails": 1, "after": 1}, timeout=60).attempts == 2


def test_the_ladder_keeps_a_task_whose_way_back_is_deleted_while_no_worker_runs(scene):
    scene.declare()
    task = scene.client.submit("work", delay=3)
    scene.delete("exchanges", "due")
    wait_until_the_broker_cannot_forward(scene)
    scene.worker()
    try_again_now(scene)
    assert task.result(30).ok


def wait_until_the_broker_cannot_forward(scene):
    log = scene.broker.folder / "logs" / f"{scene.broker.name}.log"
    eventually_sync(lambda: re.search(rf"Cannot forward.*{scene.namespace}", log.read_text(errors="replace")))


def try_again_now(scene):
    """The broker would do so in three minutes. A new policy on the ladder makes it do so now."""
    policy = {"pattern": f"^{scene.namespace}.delay", "definition": {"max-length": 10**9}}
    scene.broker.api(scene.path("policies", "again"), "PUT", policy)


def test_a_rung_keeps_a_retry_whose_way_back_is_deleted(scene):
    worker = scene.worker()
    assert scene.client.call("work", {"fails": 1, "after": 1}).ok
    scene.delete("exchanges", "delay.250ms")
    task = scene.client.submit("work", {"fails": 1, "after": 1})
    wait_until_the_broker_cannot_forward(scene)

    scene.stop(worker)
    scene.worker()
    assert scene.client.call("work", {"fails": 1, "after": 1}, timeout=30).ok  # this declares the ladder
    try_again_now(scene)

    assert task.result(30).attempts == 2


def test_a_deleted_reply_queue_comes_back(scene):
    scene.worker()
    task = scene.client.submit("work", {"gate": "gate"})
    (queue,) = (name for name in scene.broker.names("queues", scene.namespace) if ".reply." in name)

    scene.delete("queues", queue.partition(".")[2])
    scene.open_gate()

    assert task.result(30).ok
    eventually_sync(lambda: scene.client.call("work", timeout=5).ok)


def test_a_reply_to_a_queue_that_is_gone_counts_as_sent(scene):
    worker = scene.worker(offer="single")
    task = scene.send("single", {"gate": "gate"})
    scene.delete("queues", "replies")
    scene.open_gate()

    assert scene.client.call("single", timeout=30).ok
    scene.stop(worker)
    assert len(scene.runs(task)) == 1 and not scene.bodies("cap.single")


@pytest.fixture(scope="module")
def stripped(broker, tmp_path_factory):
    """Two fleets, which mend together: one without its binding, one without its exchanges and its stream."""
    with (
        Scene(broker, tmp_path_factory.mktemp("unbound")) as unbound,
        Scene(broker, tmp_path_factory.mktemp("bare")) as bare,
    ):
        for scene in (unbound, bare):
            scene.worker()
            assert scene.client.call("work", {"fails": 1}).ok
        route = f"e/{unbound.namespace}.tasks/q/{quote(unbound.namespace)}.cap.work"
        broker.api(f"bindings/%2F/{route}/work", "DELETE")
        for name in broker.names("exchanges", bare.namespace):
            bare.delete("exchanges", name.partition(".")[2])
        bare.delete("queues", "events")
        yield {"binding": unbound, "exchanges": bare}


@pytest.mark.parametrize("part", ["binding", "exchanges"])
def test_callers_are_told_until_a_deleted_route_is_back(stripped, part):
    scene = stripped[part]

    def served():
        reply = scene.client.call("work", timeout=30)
        assert reply.ok or reply.error.code == "capability_not_found"
        return reply.ok

    eventually_sync(served, 60)
    assert scene.client.submit("work", {"fails": 1}, topic="done").result(30).attempts == 2
    eventually_sync(lambda: scene.connect(scene.broker.url).discover(), 60)
    assert scene.exists("queues", "events")
