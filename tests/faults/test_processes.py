"""`reach worker --processes` and `--reload`."""

import os
import signal

import psutil
import pytest

from tests.support import eventually_sync

AGENT = """
from reach_mq import Agent

agent = Agent("edited")

@agent.capability("answer")
def answer() -> int:
    return {}
"""


def children(parent):
    return [child for child in psutil.Process(parent.pid).children() if alive(child)]


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def answers(scene, value):
    eventually_sync(lambda: scene.client.call("answer", timeout=30).result == value, 60)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=["SIGKILL", "SIGTERM"])
def test_a_child_that_ends_is_replaced(scene, health, number):
    parent = scene.spawn("--processes", 2, "--grace", 0, *health.args, offer="single")
    health.becomes("/readyz", 200)
    tasks = [scene.client.submit("single", {"gate": "gate"}) for _ in range(2)]
    pids = [scene.started(task.id)["pid"] for task in tasks]
    assert sorted(pids) == sorted(child.pid for child in children(parent))

    os.kill(pids[0], number)
    assert scene.started(tasks[0].id, 2)["pid"] not in pids
    health.becomes("/readyz", 200)
    scene.open_gate()

    assert all(task.result(30).ok for task in tasks)
    assert len(scene.runs(tasks[1].id)) == 1
    left = children(parent)
    scene.stop(parent)
    assert len(left) == 2 and not any(map(alive, left))


@pytest.mark.parametrize(
    ("number", "exit_code"),
    [
        (signal.SIGTERM, 0),
        (signal.SIGINT, 0),
        (signal.SIGHUP, -signal.SIGHUP),
        (signal.SIGKILL, -signal.SIGKILL),
    ],
    ids=["SIGTERM", "Ctrl-C", "hangup", "killed"],
)
def test_children_finish_their_tasks_and_end_with_their_parent(scene, number, exit_code):
    parent = scene.spawn("--processes", 2).wait_for("worker ready", count=2)
    task = scene.client.submit("work", {"gate": "gate"})
    scene.started(task.id)
    family = children(parent)

    os.killpg(parent.pid, number)
    eventually_sync(lambda: len(parent.logs("worker stopping")) == 2)
    scene.open_gate()

    assert task.result(30).ok and len(scene.runs(task.id)) == 1
    eventually_sync(lambda: not any(map(alive, family)))
    assert parent.wait() == exit_code


def test_a_signal_to_every_process_cuts_no_grace_short(scene):
    """That is how systemd stops a service."""
    parent = scene.worker("--processes", 1)
    task = scene.client.submit("work", {"seconds": 3})
    scene.started(task.id)

    children(parent)[0].terminate()
    parent.wait_for("worker stopping")
    scene.stop(parent)

    assert task.result(20).ok


def test_a_handler_that_reads_stdin_finds_it_empty(scene):
    (scene.folder / "agent.py").write_text(AGENT.format("len(__import__('sys').stdin.read())"))
    scene.worker("--processes", 1, target="agent.py")
    assert scene.client.call("answer", timeout=20).result == 0


@pytest.mark.parametrize(
    ("source", "said"),
    [(None, "agent.py"), ("def broken(:", "SyntaxError"), ("import sys; sys.exit(1)", "SystemExit")],
    ids=["missing", "syntax", "exits"],
)
def test_a_target_that_cannot_start_ends_the_parent(scene, source, said):
    if source:
        (scene.folder / "agent.py").write_text(source)
    parent = scene.spawn("--processes", 2, target="agent.py")
    assert parent.wait() == 2
    assert said in parent.output


def test_a_lifespan_that_fails_ends_the_parent(scene):
    (scene.folder / "agent.py").write_text(
        AGENT.format(1).replace('"edited"', '"edited", lifespan=lambda: 1 / 0')
    )
    parent = scene.spawn("--processes", 2, target="agent.py")
    assert parent.wait() == 1
    assert "ZeroDivisionError" in parent.output


def test_no_broker_at_the_start_ends_the_parent_with_3(scene, closed_url):
    assert scene.spawn("--processes", 2, "--url", closed_url).wait() == 3


def test_a_child_that_dies_during_an_outage_is_replaced_after_it(scene, health):
    proxy = scene.proxy()
    parent = scene.worker("--processes", 1, "--url", proxy.url, *health.args)

    proxy.refuse()
    children(parent)[0].kill()
    parent.wait_for("No broker answers")
    assert (health.status("/livez"), health.status("/readyz")) == (200, 503)
    proxy.resume()

    health.becomes("/readyz", 200)
    assert scene.client.call("work", timeout=30).ok


def test_a_health_port_in_use_is_named(scene):
    worker = scene.spawn("--health-host", "127.0.0.1", "--health-port", scene.proxy().port)
    assert worker.wait() == 2
    assert "--health-port" in worker.output


def test_reload_follows_edits_and_outlasts_a_broken_one(scene):
    source = scene.folder / "agent.py"
    source.write_text(AGENT.format(1))
    parent = scene.worker("--reload", target="agent.py")
    answers(scene, 1)

    source.write_text(AGENT.format(2))
    answers(scene, 2)

    source.write_text(AGENT.format("3 +"))
    parent.wait_for("waiting for a change")
    waiting = scene.client.submit("answer")
    source.write_text(AGENT.format(4))

    assert waiting.result(60).result == 4
    parent.wait_for("worker ready", count=3)  # a worker may answer a waiting task before it says so
    scene.stop(parent)
    assert len(parent.logs("worker ready")) == 3
