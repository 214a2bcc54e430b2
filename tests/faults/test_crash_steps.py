"""A worker's process ends after each step between claim and ack. Another then takes the task over."""

import pytest

from tests.faults.scene import Scene
from tests.support import eventually_sync

R, U = "repeatable", "unrepeatable"
# (kind, how the handler ends, last step done): (runs, outcome, attempts, replies)
CASES = {
    (R, "returns", "claim"): (1, "succeeded", 2, 1),
    (R, "returns", "effect"): (2, "succeeded", 2, 1),
    (R, "returns", "run"): (2, "succeeded", 2, 1),
    (R, "returns", "decide"): (2, "succeeded", 2, 1),
    (R, "returns", "record"): (1, "succeeded", 1, 1),
    (R, "returns", "topic"): (1, "succeeded", 1, 1),
    (R, "returns", "publish"): (1, "succeeded", 1, 2),
    (R, "retries", "record"): (2, "succeeded", 2, 1),
    (R, "retries", "publish"): (2, "succeeded", 2, 2),
    (R, "raises", "record"): (1, "handler_error", 1, 1),
    (R, "raises", "dead_letter"): (1, "handler_error", 1, 1),
    (U, "returns", "claim"): (0, "outcome_unknown", 1, 1),
    (U, "returns", "effect"): (1, "outcome_unknown", 1, 1),
    (U, "returns", "run"): (1, "outcome_unknown", 1, 1),
    (U, "returns", "decide"): (1, "outcome_unknown", 1, 1),
    (U, "returns", "record"): (1, "succeeded", 1, 1),
    (U, "returns", "topic"): (1, "succeeded", 1, 1),
    (U, "returns", "publish"): (1, "succeeded", 1, 2),
    (U, "retries", "publish"): (2, "succeeded", 2, 2),
}
TARGET = "tests.faults.crashing"


@pytest.fixture(scope="module")
def aftermath(broker, tmp_path_factory):
    """Each case has a process and a capability of its own, so that all wait out their leases together."""
    with Scene(broker, tmp_path_factory.mktemp("crashes")) as scene:
        names = {case: ".".join(case) for case in CASES}
        scene.broker.api(scene.path("queues", "topic"), "PUT", {"durable": True})
        tasks, cases = {}, list(CASES)
        for some in (cases[start : start + 4] for start in range(0, len(cases), 4)):
            doomed = [scene.spawn(target=TARGET, offer=names[case], CRASH_AFTER=case[2]) for case in some]
            for case, worker in zip(some, doomed, strict=True):
                worker.wait_for("worker ready")
                binding = f"bindings/%2F/e/{scene.namespace}.results/q/{scene.namespace}.topic"
                scene.broker.api(binding, "POST", {"routing_key": "done"})
                tasks[case] = scene.send(names[case], {"ending": case[1]}, topic="done")
                assert worker.wait() == 77, worker.output
        sound = scene.worker(target=TARGET, offer=" ".join(names.values()))
        for case, task in tasks.items():
            eventually_sync(lambda t=task, n=CASES[case][3]: len(scene.messages("replies", task_id=t)) >= n)
        yield scene, tasks
        scene.stop(sound)


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_the_promise_holds_after_a_crash(aftermath, case):
    scene, tasks = aftermath
    task, capability = tasks[case], ".".join(case)
    runs, outcome, attempts, reply_count = CASES[case]

    recorded = scene.client.task(task).result(30)
    assert (recorded.error.code if recorded.error else recorded.status) == outcome
    assert (len(scene.runs(task)), recorded.attempts) == (runs, attempts)
    assert not recorded.ok or recorded.result == scene.runs(task)[-1]["run"]

    # A publish may be repeated, but never with another content.
    reply = recorded.model_dump(mode="json")
    assert scene.messages("replies", task_id=task) == [reply] * reply_count
    on_topic = scene.messages("topic", task_id=task)
    assert on_topic and all(copy == reply for copy in on_topic)
    letters = {letter["error"]["code"] for letter in scene.messages(f"dead.{capability}")}
    assert letters == (set() if recorded.ok else {outcome})

    if outcome != "handler_error":  # the key stays settled, or barred
        again = scene.client.call(capability, {"ending": case[1]}, idempotency_key=task, timeout=30)
        assert (again.status, again.result, again.replayed) == (recorded.status, recorded.result, recorded.ok)
        assert len(scene.runs(task)) == len(scene.journal.read("start", key=task))
