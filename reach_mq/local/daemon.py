"""A background process that outlives its starter and is found again through a pid file."""

from __future__ import annotations

import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from reach_mq.protocol.errors import Unavailable

HOST = "127.0.0.1"
POLL = 0.05
# Pids are reused. A process is ours only if this variable of its environment names its pid file.
MARK = "_REACH_PID_FILE"


def listening(port: int, host: str = HOST) -> bool:
    try:
        socket.create_connection((host, port), timeout=2).close()
    except OSError:
        return False
    return True


class Daemon:
    def __init__(self, folder: Path, name: str) -> None:
        self.name = name
        self.folder = folder.resolve()
        self.pid_file = self.folder / f"{name}.pid"
        self.log_file = self.folder / f"{name}.log"
        self._child: subprocess.Popen[bytes] | None = None

    @property
    def process(self) -> psutil.Process | None:
        with suppress(OSError, ValueError, OverflowError, psutil.Error):
            if self._child and self._child.poll() is None:
                return psutil.Process(self._child.pid)
            process = psutil.Process(int(self.pid_file.read_text()))
            if process.environ().get(MARK) == str(self.pid_file):
                return process
        return None

    def listens_on(self, port: int) -> bool:
        """Whether it is this process that listens there, and not just any."""
        with suppress(psutil.NoSuchProcess):
            if process := self.process:
                sockets = process.net_connections("tcp4")
                return any(each.status == psutil.CONN_LISTEN and each.laddr[1] == port for each in sockets)
        return False

    def start(self, command: Sequence[str | Path], env: Mapping[str, str]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with self.log_file.open("wb") as log:
            self._child = subprocess.Popen(
                command,
                env={**env, MARK: str(self.pid_file)},
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
        self.pid_file.write_text(str(self._child.pid))

    def wait_until(self, ready: Callable[[], object], timeout: float = 180) -> None:
        deadline = time.monotonic() + timeout
        while not ready():
            if self.process is None:
                raise self._failure("stopped while starting")
            if time.monotonic() > deadline:
                raise self._failure(f"did not start within {timeout:g} s")
            time.sleep(POLL)

    def stop(self, grace: float = 60) -> None:
        """Ask the process to end, and kill it after `grace` seconds. With no grace, kill it at once."""
        if process := self.process:
            with suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                if grace:
                    process.terminate()
                    _wait_until_gone(process, grace)
                for member in family:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
                _wait_until_gone(process, 30)
        if self._child:
            self._child.poll()  # collects the zombie
        self.pid_file.unlink(missing_ok=True)

    def _failure(self, what: str) -> Unavailable:
        lines = self.log_file.read_text(encoding="utf-8", errors="replace").splitlines()
        # The first errors name the cause. The rest is its fallout.
        telling = [line for line in lines if "[error]" in line][:12] or lines[-12:]
        return Unavailable("\n".join([f"{self.name} {what}. From {self.log_file}:", *telling]))


def _wait_until_gone(process: psutil.Process, timeout: float) -> None:
    # Not `process.wait()`: in a container nobody may collect an orphan, and it stays a zombie for good.
    # Its ports are free once its last thread has ended.
    deadline = time.monotonic() + timeout
    with suppress(psutil.NoSuchProcess):
        while process.is_running() and time.monotonic() < deadline:
            if process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1:
                return
            time.sleep(POLL)
