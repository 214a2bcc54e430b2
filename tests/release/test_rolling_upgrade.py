"""The steps of docs/how-to/upgrade.md, on a fabric of real 0.1.0 processes that is never without load."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest
import redis

from tests.faults.scene import Scene
from tests.release.installed import python_path
from tests.support import Redis, eventually_sync, free_port
from tests.support.processes import ROOT

TASKS_A_STEP = 50


@pytest.fixture(params=["sqlite", "redis"])
def scene(request, broker, tmp_path):
    store = request.getfixturevalue("redis_server").url if request.param == "redis" else None
    with Scene(broker, tmp_path, store=store) as scene:
        yield scene


@contextmanager
def producing(scene, name, gateways, path):
    """On leaving, the producer waits for the tasks that it has sent."""
    settings = {name: str(value) for name, value in scene.reach.env.items()}
    command = [sys.executable, "-m", "tests.release.producer", name, gateways]
    with (
        open(scene.folder / f"{name}.replies", "w") as replies,
        subprocess.Popen(
            command, cwd=scene.folder, env=os.environ | settings | path, stdout=replies
        ) as process,
    ):
        try:
            eventually_sync(lambda: os.path.getsize(replies.name), 60)
            yield
            (scene.folder / f"enough {name}").touch()
            assert process.wait(120) == 0
        finally:
            process.kill()


@contextmanager
def backup_of(url, folder):
    """Gives the URL of a store that is restored from it."""
    folder.mkdir()
    if url.startswith("sqlite"):
        with (
            closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as store,
            closing(sqlite3.connect(folder / "backup.db")) as backup,
        ):
            store.backup(backup)
        yield f"sqlite:///{folder / 'backup.db'}"
        return
    with redis.Redis.from_url(url) as store:
        store.bgsave()
        eventually_sync(lambda: not store.info("persistence")["rdb_bgsave_in_progress"])
        shutil.copy(Path(store.config_get("dir")["dir"], "dump.rdb"), folder)
    with Redis(folder, ["--appendonly", "no"]) as restored:
        yield restored.url


def test_the_steps_lose_no_task_and_run_none_twice(scene):
    old, new = {"PYTHONPATH": python_path("0.1.0")}, {"PYTHONPATH": str(ROOT)}
    ports = free_port(), free_port()
    gateways = ",".join(f"http://127.0.0.1:{port}" for port in ports)

    def worker(release):
        return scene.worker(target="tests.release.mixed", **release)

    def gateway(port, release):
        return scene.reach.spawn("serve", "--port", port, env=release).wait_for("gateway ready")

    def load_goes_on():
        ended = len(scene.journal.read("end"))
        eventually_sync(lambda: len(scene.journal.read("end")) >= ended + TASKS_A_STEP, 60)

    old_workers, old_gateway = [worker(old), worker(old)], gateway(ports[0], old)
    new_producer = scene.enter_context(ExitStack())  # it starts before the old one stops, and outlasts it
    with producing(scene, "old", gateways, old):
        with backup_of(scene.reach.env["REACH_STORE_URL"], scene.folder / "backup") as restored:
            listed = scene.reach.run("tasks", "--json", env={"REACH_STORE_URL": restored, **old})
        assert "succeeded" in {task["status"] for task in json.loads(listed.stdout)}
        for old_worker in old_workers:
            load_goes_on()
            worker(new)
            scene.stop(old_worker)
        load_goes_on()
        gateway(ports[1], new)
        old_gateway.terminate()
        assert old_gateway.wait() == 0
        load_goes_on()
        new_producer.enter_context(producing(scene, "new", gateways, new))
    with new_producer:
        load_goes_on()
        assert scene.reach.run("store", "upgrade").stderr == "The store is upgraded.\n"
        doctor = scene.reach.run("doctor")
        assert doctor.returncode == 0, doctor.stdout
        load_goes_on()
        for client in (scene.client, scene.connect(gateways)):
            assert client.call("pay.new", meta={"tenant": "acme"}, timeout=60).ok

    lines = [line for file in scene.folder.glob("*.replies") for line in file.read_text().splitlines()]
    replies = list(map(json.loads, lines))
    assert {reply["status"] for reply in replies} == {"succeeded"}
    paid = Counter(run["key"] for run in scene.journal.read("end") if " " in run["key"])
    assert paid == {reply["key"]: 1 for reply in replies}
    assert {run["side"] for run in scene.journal.read("start")} == {"old", "new"}
