"""Ends what a test run started even when the run itself is killed and no teardown happens.

A watcher reads pids from a pipe. When the run ends, the pipe closes and the watcher kills those that remain.
"""

import functools
import subprocess
import sys
from contextlib import suppress

import psutil


def tether(pid):
    print(pid, file=_watcher().stdin, flush=True)


def kill_tree(process):
    """Kill a `psutil.Process` and its descendants. psutil refuses a pid that has been reused."""
    with suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()


@functools.cache
def _watcher():
    return subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,
    )


if __name__ == "__main__":
    started = []
    for line in sys.stdin:
        with suppress(psutil.NoSuchProcess):
            started.append(psutil.Process(int(line)))
    for process in started:
        kill_tree(process)
