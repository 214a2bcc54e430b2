"""The `reach` command, run as a user runs it."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.tether import kill_tree, tether
from tests.support.waiting import eventually_sync

ROOT = Path(__file__).resolve().parents[2]


def _start(command, env, cwd, **streams):
    return subprocess.Popen(command, env=env, cwd=cwd, start_new_session=True, **streams)


class Process:
    """A process in a group of its own, with stdout and stderr together in a file."""

    def __init__(self, command, log, env=None, cwd=None, start=_start):
        self.log = Path(log)
        with open(os.devnull) as nothing, self.log.open("ab") as file:
            self.popen = start(command, env, cwd, stdin=nothing, stdout=file, stderr=file)
        self.pid, self._process = self.popen.pid, None
        with suppress(psutil.NoSuchProcess):  # A forked command may have ended already.
            self._process = psutil.Process(self.pid)
            tether(self.pid)

    @property
    def output(self):
        return self.log.read_text(encoding="utf-8", errors="replace")

    @property
    def returncode(self):
        return self.popen.poll()

    def logs(self, event=None):
        """The JSON lines written so far: all, or those of one event."""
        lines = []
        for line in self.output.split("\n"):
            if line.startswith("{"):
                with suppress(ValueError):
                    lines.append(json.loads(line))
        return [line for line in lines if event is None or line.get("event") == event]

    def wait_for(self, text, timeout=60, count=1):
        """Block until `text` has appeared `count` times. Fail at once if the process ends without it."""
        with suppress(AssertionError):
            eventually_sync(lambda: self.returncode is not None or self.output.count(text) >= count, timeout)
        if self.output.count(text) < count:
            raise AssertionError(f"No {text!r} (exit code {self.returncode}) in:\n{self.output[-5000:]}")
        return self

    def send_signal(self, number):
        self.popen.send_signal(number)

    def terminate(self):
        self.popen.terminate()

    def kill(self):
        """`kill -9` of this process alone."""
        self.popen.kill()
        self.popen.wait()

    def wait(self, timeout=60):
        return self.popen.wait(timeout)

    def close(self):
        """Kill the process and all that it started, orphans included."""
        if self._process:
            kill_tree(self._process)
        self.popen.wait()
        # A group keeps its id from being reused, so a live process with that id means ours is gone.
        if not psutil.pid_exists(self.pid):
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)


class Reach:
    """Runs `reach` in `folder`, with `env` over the environment. A value of None removes a variable."""

    def __init__(self, folder, env=None):
        self.folder = Path(folder)
        self.env = dict(env or {})
        self.spawned = []

    def start(self, args, env, cwd, **streams):
        command = [sys.executable, "-m", "reach_mq", *map(str, args)]
        return _start(command, self.environment(env), cwd or self.folder, **streams)

    def run(self, *args, env=None, input="", cwd=None, timeout=120):
        """As `subprocess.run`, with a pipe for each stream. The output is bytes if `input` is."""
        mode = "b" if isinstance(input, bytes) else ""
        (stdin, to_stdin), (from_stdout, stdout), (from_stderr, stderr) = (_pipe(mode) for _ in range(3))
        with stdin, stdout, stderr:
            popen = self.start(args, env, cwd, stdin=stdin, stdout=stdout, stderr=stderr)
        with from_stdout, from_stderr, ThreadPoolExecutor(3) as threads:
            threads.submit(_feed, to_stdin, input)
            outputs = [threads.submit(stream.read) for stream in (from_stdout, from_stderr)]
            try:
                code = popen.wait(timeout)
            except BaseException:
                kill_tree(psutil.Process(popen.pid))
                raise
            return subprocess.CompletedProcess(args, code, *(output.result() for output in outputs))

    def spawn(self, *args, env=None, cwd=None):
        log = self.folder / f"reach-{len(self.spawned)}.log"
        self.spawned.append(Process(args, log, env, cwd, self.start))
        return self.spawned[-1]

    def environment(self, env=None):
        # The checkout is on the path so that `workers.text` and `tests.…` work as targets.
        merged = {**os.environ, "PYTHONPATH": ROOT, "PYTHONUNBUFFERED": 1, **self.env, **(env or {})}
        return {name: str(value) for name, value in merged.items() if value is not None}

    def close(self):
        for process in self.spawned:
            process.close()


def _pipe(mode):
    encoding = None if mode else "utf-8"
    reading, writing = os.pipe()
    return open(reading, f"r{mode}", encoding=encoding), open(writing, f"w{mode}", encoding=encoding)


def _feed(stream, data):
    with suppress(BrokenPipeError), stream:
        stream.write(data)
