"""The `reach` command, forked from a process that has done its imports. That saves most of a second each time."""

import atexit
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.processes import Reach

# Python and the libraries read these when they start, so a command that sets one needs a new interpreter.
READ_AT_START = ("PYTHON", "LC_", "LANG", "COLUMNS")


class ForkedReach(Reach):
    """Each command is still a process of its own, with its own streams, signals and exit code."""

    def start(self, args, env, cwd, **streams):
        # There is a server for each PYTHONPATH, as for that of an earlier release.
        if any(name.startswith(READ_AT_START) for name in {*self.env, *(env or ())} - {"PYTHONPATH"}):
            return super().start(args, env, cwd, **streams)
        command = {"args": [*map(str, args)], "env": self.environment(env), "cwd": str(cwd or self.folder)}
        return ForkedPopen(command, **streams)


class ForkedPopen:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, command, stdin, stdout, stderr):
        self.args, self.returncode = command["args"], None
        self._line, far_end = socket.socketpair()
        with far_end, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as requests:
            requests.connect(server_for(command["env"]["PYTHONPATH"]))
            socket.send_fds(requests, [b"!"], [each.fileno() for each in (stdin, stdout, stderr, far_end)])
        self._line.sendall(json.dumps(command).encode() + b"\n")
        self._answers = self._line.makefile("rb")
        self.pid = int(self._answers.readline())
        self._ended = threading.Event()
        self._process = None
        with suppress(psutil.NoSuchProcess):
            self._process = psutil.Process(self.pid)
        threading.Thread(target=self._await_exit, daemon=True).start()

    def _await_exit(self):
        with self._line, self._answers:
            if code := self._answers.readline():
                self.returncode = int(code)
                self._ended.set()

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        if not self._ended.wait(timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        # psutil refuses a process id that has been reused.
        with suppress(psutil.NoSuchProcess):
            if self._process:
                self._process.send_signal(number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


#: The address of the server for each PYTHONPATH. Those that another process has started can be added.
SERVERS = {}
_starting = threading.Lock()


def server_for(python_path):
    """Its address. A server that is started here ends when this process does."""
    with _starting:
        if python_path not in SERVERS:
            SERVERS[python_path] = _start_server(python_path)
        return SERVERS[python_path]


def _start_server(python_path):
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as requests:
        requests.bind(f"{folder}/requests")
        server = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("fork_server.py"), str(requests.fileno())],
            env=os.environ | {"PYTHONPATH": python_path},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[requests.fileno()],
            start_new_session=True,
        )
        atexit.register(server.kill)
        return requests.getsockname()
