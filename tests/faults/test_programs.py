"""The programs that a worker has started end with it, and no others do."""

import os
import signal
import sys
from contextlib import suppress

import psutil
import pytest

from tests.faults.test_processes import alive, children
from tests.support import Process, eventually_sync

TARGET = "tests.faults.spawning"
EVERY_WAY = ["asyncio", "popen", "bare", "orphan", "fork"]


@pytest.fixture
def programs(scene):
    """Waits until so many programs have started, and gives them."""
    folder, seen = scene.folder / "pids", []
    folder.mkdir()

    def started(count):
        eventually_sync(lambda: len(list(folder.iterdir())) == count, 60)
        seen.extend(psutil.Process(int(path.name)) for path in folder.iterdir())
        return seen

    yield started
    for process in seen:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def start(scene, programs, ways):
    assert scene.client.call("start", {"ways": ways}, timeout=60).ok
    return programs(len(ways))


def all_end(processes):
    eventually_sync(lambda: not any(map(alive, processes)), 10)


@pytest.mark.parametrize("how", ["SIGTERM", "Ctrl-C", "killed", "group killed", "crash"])
def test_programs_end_with_their_worker(scene, programs, how):
    worker = scene.worker(target=TARGET)
    assert not children(worker)
    running = start(scene, programs, EVERY_WAY)
    family = psutil.Process(worker.pid).children(recursive=True)

    if how == "crash":
        scene.client.submit("crash")
    elif how in ("Ctrl-C", "group killed"):
        os.killpg(worker.pid, signal.SIGINT if how == "Ctrl-C" else signal.SIGKILL)
    else:
        worker.send_signal(signal.SIGTERM if how == "SIGTERM" else signal.SIGKILL)

    code = worker.wait()
    if how in ("SIGTERM", "Ctrl-C"):
        assert code == 0 and not any(map(alive, running))
    all_end(running + family)


@pytest.mark.parametrize("way", ["orphan", "fork", "spawn"])
def test_the_first_program_need_not_come_from_subprocess(scene, programs, way):
    worker = scene.worker(target=TARGET)
    running = start(scene, programs, [way])
    family = children(worker)
    worker.kill()
    all_end(running + family)


def test_a_killed_child_takes_only_its_own_programs_with_it(scene, programs):
    parent = scene.spawn("--processes", 2, target=TARGET).wait_for("worker ready", count=2)
    workers, count = children(parent), 0
    while not all(worker.children() for worker in workers):
        assert scene.client.call("start", {"ways": ["popen"]}, timeout=60).ok
        count += 1
    programs(count)
    first, second = (worker.children(recursive=True) for worker in workers)

    workers[0].kill()
    all_end(first)
    assert all(map(alive, second))
    scene.stop(parent)
    all_end(second)


def test_a_child_that_the_worker_only_inherited_is_left_alone(scene, programs):
    script = f'/bin/sleep 300 & : > pids/$!; exec "$0" -m reach_mq worker {TARGET}'
    command = ["/bin/sh", "-c", script, sys.executable]
    worker = Process(command, scene.folder / "log", scene.reach.environment(), scene.folder)
    scene.callback(worker.close)
    worker.wait_for("worker ready")
    (sidecar,) = programs(1)
    assert scene.client.call("start", {"ways": ["popen"]}, timeout=60).ok
    own = set(programs(2)) - {sidecar}

    worker.terminate()
    assert worker.wait() == 0
    assert not any(map(alive, own))
    assert alive(sidecar) and sidecar.status() != psutil.STATUS_STOPPED


def test_a_stuck_handlers_programs_have_ended_when_its_lease_is_given_up(scene, programs):
    (scene.folder / "agent.py").write_text(NOTES_THE_LEASE)
    worker = scene.worker("--grace", 0, target="agent.py")
    scene.client.submit("stuck")
    programs(1)

    scene.stop(worker)
    assert {line["running"] for line in worker.logs("lease ends")} == {0}


NOTES_THE_LEASE = """
import json, os, psutil
from reach_mq.worker.lease import Lease
from tests.faults.spawning import agent
from tests.faults.test_processes import alive

def end_in(lease, seconds, original=Lease.end_in):
    pids = [int(name) for name in os.listdir("pids")]
    running = sum(psutil.pid_exists(pid) and alive(psutil.Process(pid)) for pid in pids)
    print(json.dumps({"event": "lease ends", "running": running}), flush=True)
    original(lease, seconds)

Lease.end_in = end_in
"""
