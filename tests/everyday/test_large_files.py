"""Files between real processes, on a folder and on a real S3 server."""

import asyncio
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from reach_mq import ConfigError, File, ReachError, Unavailable
from reach_mq.files.sending import store_file
from reach_mq.files.storage import Storage
from tests.support import Reach, eventually, free_port
from tests.support.gateway import spawn_gateway
from tests.support.s3 import S3

SIZE, MEMORY = 500 * 10**6, 200 * 2**20
# It runs `reach`, and then says how much memory that took at most.
MEASURED = "from reach_mq.cli.main import main\ntry: main()\nfinally: print(open('/proc/self/status').read())"


@pytest.fixture(scope="module")
def disk():
    """Other tests keep their folders in memory, where these files would not fit."""
    with tempfile.TemporaryDirectory(prefix="reach-files-") as folder:
        yield Path(folder)


@pytest.fixture(scope="module")
def s3(disk):
    (disk / "server").mkdir()
    with S3(disk / "server") as server:
        yield server


@pytest.fixture
def storage(s3, monkeypatch, namespace):
    for name, value in (s3.env | {"REACH_NAMESPACE": namespace}).items():
        monkeypatch.setenv(name, value)
    return Storage.from_environment()


def peak(status):
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def sha(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256")


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the peaks of memory from /proc.")
@pytest.mark.parametrize("place", ["folder", "s3", "gateway"])
async def test_500_mb_go_from_the_command_line_through_two_agents_and_back(place, request, reach, disk):
    (folder := disk / place / "work").mkdir(parents=True)
    request.addfinalizer(lambda: shutil.rmtree(folder))
    env = request.getfixturevalue("s3").env if place == "s3" else {"REACH_FILES_URL": folder / "files"}
    # Not forked from a process that has imported everything, so that the memory is each one's own.
    fresh = Reach(folder, reach.env | env)
    request.addfinalizer(fresh.close)
    processes = [fresh.spawn("worker", f"tests.everyday.papers:{name}") for name in ("front", "back")]
    with (folder / "scan.bin").open("wb") as scan:
        block = os.urandom(10**6 - 4)
        scan.writelines(number.to_bytes(4) + block for number in range(SIZE // 10**6))
    for worker in processes:
        await asyncio.to_thread(worker.wait_for, "worker ready")
    caller = {}
    if place == "gateway":
        processes.append(await spawn_gateway(fresh))
        caller = {"REACH_URL": processes[-1].url, "REACH_FILES_URL": None}

    command = [sys.executable, "-c", MEASURED, "call", "paper.handle", "doc=@scan.bin", "--save", "out"]
    done = subprocess.run(command, cwd=folder, env=fresh.environment(caller), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (expected := sha(folder / "scan.bin")).update(b"stamp")
    assert sha(folder / "out/stamped-scan.bin").digest() == expected.digest()
    peaks = [peak(done.stdout), *(peak(Path(f"/proc/{each.pid}/status").read_text()) for each in processes)]
    print("MiB:", [each >> 20 for each in peaks])
    assert max(peaks) < MEMORY


async def test_a_bucket_keeps_what_was_used_since_and_removes_the_rest(storage):
    used, unused = [await store_file(File.from_bytes(os.urandom(99)), storage) for _ in range(2)]
    # A bucket's times are in whole seconds.
    since = int(time.time()) + 1
    await eventually(lambda: time.time() > since)
    storage.renew(used["digest"])
    storage.open().remove_unused(since)
    assert len(b"".join(storage.read(used["digest"]))) == 99
    with pytest.raises(ReachError, match="is not in the storage"):
        storage.read(unused["digest"])


def test_an_upload_that_breaks_off_leaves_nothing_in_a_bucket(storage):
    def chunks():
        yield from [bytes(2**20)] * 20
        raise ConfigError("It has changed.")

    with pytest.raises(ConfigError, match="It has changed"):
        storage.keep("0" * 64, chunks)
    assert not storage.open().renew("0" * 64)


def test_wrong_credentials_and_an_outage_are_told_apart(storage, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-s3cret")
    with pytest.raises(ConfigError, match="has credentials") as error:
        Storage.from_environment().renew("0" * 64)
    assert "s3cret" not in str(error.value)
    monkeypatch.setenv("AWS_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(Unavailable, match="out of reach"):
        Storage.from_environment().renew("0" * 64)
