"""`reach worker --max-tasks` and `--max-memory`."""

from collections import Counter

import pytest

RETIRED = "worker process retired; starting another"


@pytest.mark.parametrize("args", [(), ("--processes", 2)], ids=["alone", "processes"])
def test_no_process_runs_more_than_max_tasks_and_none_is_lost(scene, troubled, args):
    scene.declare("charge")
    tasks = [scene.client.submit("charge", {"seconds": 0.1}) for _ in range(10)]
    parent = troubled("charge", "--max-tasks", 3, *args)

    assert [(task.result(90).status, task.result().attempts) for task in tasks] == [("succeeded", 1)] * 10
    by_process = Counter(run["pid"] for run in scene.journal.read("start"))
    assert by_process.total() == 10 and max(by_process.values()) == 3
    parent.wait_for(RETIRED, count=2)
    assert "died" not in parent.output


def test_a_task_that_is_refused_does_not_count(scene, troubled):
    parent = troubled("work", "--max-tasks", 1)
    for _ in range(3):
        assert scene.reply(scene.send("work", {"seconds": "never"}))["status"] == "rejected"
    assert "makes way" not in parent.output
    assert scene.client.call("work", timeout=30).ok
    parent.wait_for(RETIRED)


def test_a_draining_process_is_not_bound_by_the_grace_period_until_a_signal_comes(scene, troubled):
    parent = troubled("charge work", "--max-tasks", 1, "--grace", 0)
    assert scene.client.call("charge", {"seconds": 2}, timeout=30).ok

    endless = scene.client.submit("work", {"gate": "gate"})
    parent.wait_for("worker stopping", count=2)
    scene.stop(parent)
    assert endless.status() == "retrying"


def test_a_process_that_has_outgrown_max_memory_is_replaced(scene, troubled):
    parent = troubled("grow charge", "--max-memory", "300MiB")
    bystander = scene.client.submit("charge", {"gate": "gate"})
    first = scene.started(bystander.id)["pid"]
    assert scene.client.call("grow", {"mebibytes": 1}, timeout=30).result == first
    assert scene.client.call("grow", {"mebibytes": 300}, timeout=30).result == first
    parent.wait_for("more than --max-memory")
    scene.open_gate()

    assert bystander.result(30).ok
    parent.wait_for(RETIRED)
    assert scene.client.call("grow", {"mebibytes": 1}, timeout=60).result not in (None, first)
    assert "died" not in parent.output


@pytest.mark.parametrize(
    ("args", "said"),
    [
        *((("--max-memory", size), "500MB") for size in ("512", "lots", "0MB", "-1GB", "5XB", "")),
        (("--max-memory", "1Mi"), "before its first task"),
        (("--max-tasks", 0), "--max-tasks"),
    ],
)
def test_a_limit_that_cannot_work_is_refused(offline_reach, args, said):
    done = offline_reach.run("worker", "workers.text", *args)
    assert (done.returncode, said in done.stderr) == (2, True), done.stderr
