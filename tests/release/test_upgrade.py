"""`reach store upgrade`, on a store that a real 0.1.0 made."""

import json

import pytest

from reach_mq import File, Status, TaskError
from tests.faults.scene import Scene
from tests.release.installed import python_path
from tests.support import eventually_sync

META = {"tenant": "acme"}


@pytest.fixture(params=["sqlite", "redis"])
def scene(request, broker, tmp_path):
    store = request.getfixturevalue("redis_server").url if request.param == "redis" else None
    with Scene(broker, tmp_path, store=store) as scene:
        yield scene


def assert_both_are_refused(scene):
    for params, meta in (({}, META), ({"fails": File.from_bytes(bytes(10**6))}, None)):
        reply = scene.client.call("pay", params, meta=meta, timeout=20)
        assert (reply.status, reply.error.code) == (Status.REJECTED, "upgrade_needed")
        with pytest.raises(TaskError, match="run `reach store upgrade`"):
            scene.client.submit("pay", params, meta=meta)
    assert scene.journal.read("start") == []


def test_meta_and_files_wait_for_the_upgrade_and_that_for_the_last_old_worker(scene, reach_home):
    released = {"PYTHONPATH": python_path("0.1.0")}
    old = scene.worker(target="tests.release.mixed", **released)
    earlier = scene.client.submit("pay", delay=3600)
    assert_both_are_refused(scene)
    assert not (reach_home / "files").exists()
    refused = scene.reach.run("store", "upgrade")
    assert refused.returncode == 1 and "still run 0.1.0: mixed-" in refused.stderr

    scene.stop(old)
    eventually_sync(lambda: not scene.client.discover())
    assert_both_are_refused(scene)
    with_files = scene.reach.run("worker", "tests.everyday.papers:back")
    assert with_files.returncode == 2 and "run `reach store upgrade`" in with_files.stderr

    scene.worker(target="tests.release.mixed")
    eventually_sync(scene.client.discover)
    assert_both_are_refused(scene)
    findings = json.loads(scene.reach.run("doctor", "--json").stdout)
    assert "upgrade" in {finding["check"] for finding in findings}

    answers = [scene.reach.run("store", "upgrade") for _ in range(2)]
    assert [(done.returncode, done.stderr) for done in answers] == [
        (0, "The store is upgraded.\n"),
        (0, "The store needs no upgrade.\n"),
    ]
    assert scene.client.call("pay", meta=META).ok and scene.client.submit("pay", meta=META).result(30).ok
    assert earlier.status() is Status.QUEUED
    too_old = scene.reach.run("worker", "tests.release.mixed", env=released)
    assert too_old.returncode == 2 and "schema version 2" in too_old.stderr
