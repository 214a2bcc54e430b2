"""Starts the process that runs a handler, and ends it with all that it has started. `child.py` runs this script.

That process cannot watch over itself, because a handler may hold the GIL for ever or crash. So the keeper
stays behind as its parent, and runs no code of the user's. On Linux it also adopts that process's orphans,
so that no descendant gets out of its sight.

The lifeline is a socket to the worker. Its first line describes the worker, and its end, which also comes when
the worker dies, is the order to kill. The keeper's last line on it is the exit code of the handler's process.
"""

from __future__ import annotations

import json
import os
import select
import signal
import sys
import time
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder

# A service manager signals every process at once, and a running handler must then get its grace period.
WORKERS_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
LOOK_FOR_WORKER = 0.5
TIME_TO_CLEAN_UP = 0.5


def main(channel: int, lifeline: int) -> None:
    for number in WORKERS_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _carry_on)
    for descriptor in (channel, lifeline):
        os.set_inheritable(descriptor, False)
    with open(lifeline, "rb", closefd=False) as lines:
        worker = json.loads(lines.readline())
    sys.path[:], sys.argv[:] = worker["path"], worker["argv"]
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _SameFolders(worker["folders"]))
    _prctl(PR_SET_CHILD_SUBREAPER, 1)
    if not (runner := os.fork()):
        _run_handlers(channel, lifeline)
        return
    os.close(channel)
    family = _Family(runner)
    try:
        _watch(family, lifeline, worker["pid"])
    finally:
        family.kill()
    with suppress(OSError):  # the worker has died
        os.write(lifeline, f"\n{family.exit_code}".encode())
    os._exit(0)


class _SameFolders:
    """Takes each module from where the worker took it. A user's `email.py` may have come first on the path since."""

    def __init__(self, modules_by_folder: dict[str, list[str]]) -> None:
        self._folders = {name: folder for folder, names in modules_by_folder.items() for name in names}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._folders[name]]) if name in self._folders else None


def _carry_on(number: int, frame: object) -> None:
    """Unlike SIG_IGN, a handler is not inherited by the programs that are started from here."""


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _run_handlers(channel: int, lifeline: int) -> None:
    import faulthandler

    os.setpgid(0, 0)  # a handler that signals its whole group must not hit the keeper
    _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    # The stack of a crash goes to the worker. A fork writes its own to stderr, and lets go of the lifeline.
    faulthandler.enable(lifeline)
    os.register_at_fork(after_in_child=lambda: os.dup2(2, lifeline, inheritable=False))
    # `multiprocessing` ends its forks with SIGTERM, and may do so before they have run a line.
    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, WORKERS_SIGNALS),
        after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, WORKERS_SIGNALS),
        after_in_child=_hear_signals,
    )
    from reach_mq.isolation import runner

    runner.main(channel)


def _hear_signals() -> None:
    for number in WORKERS_SIGNALS:
        if signal.getsignal(number) is _carry_on:
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, WORKERS_SIGNALS)


def _watch(family: _Family, lifeline: int, worker: int) -> None:
    """Until the handler's process has ended, or is to be killed."""
    signalled, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, _carry_on)
    # Unlike `select`, this takes the high descriptors that a busy worker hands out.
    events = select.poll()
    for descriptor in (lifeline, signalled):
        events.register(descriptor, select.POLLIN)
    # A fork of the worker keeps the lifeline open after the worker's death, so its id is watched too.
    while family.reap() and family.exit_code is None and os.getppid() == worker:
        for descriptor, _ in events.poll(LOOK_FOR_WORKER * 1000):
            if descriptor == lifeline:
                return
            os.read(signalled, 4096)


class _Family:
    """The handler's process and its descendants."""

    def __init__(self, runner: int) -> None:
        import psutil  # only now, so that the handler's process starts sooner and without it

        self._keeper, self._runner = psutil.Process(), runner
        self.exit_code: int | None = None

    def reap(self) -> bool:
        """Collect those that have ended. Gives whether any is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._runner:
                    self.exit_code = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True

    def kill(self) -> None:
        """Returns when all are gone. One that is started meanwhile is adopted, and killed in the next round."""
        began = time.monotonic()
        self._kill_descendants(spare_trackers=True)
        with suppress(OSError):
            if sys.platform != "linux":  # Orphans are not adopted there, but most stay in the group.
                os.killpg(self._runner, signal.SIGKILL)
        while self.reap():
            waited = time.monotonic() - began
            time.sleep(min(0.002 + waited / 10, 0.5))
            if self.reap() and not self._kill_descendants(spare_trackers=waited < TIME_TO_CLEAN_UP):
                self.reap()
                return

    def _kill_descendants(self, *, spare_trackers: bool) -> bool:
        """Gives whether any is worth waiting for. One that runs as another user is not, since it cannot be killed."""
        import psutil

        found = False
        for process in self._keeper.children(recursive=True):
            with suppress(psutil.AccessDenied):
                with suppress(psutil.NoSuchProcess):
                    # The resource tracker of `multiprocessing` frees the others' shared memory, and then ends.
                    is_tracker = "from multiprocessing.resource_tracker " in " ".join(process.cmdline())
                    if not (is_tracker and spare_trackers):
                        process.kill()
                found = True
        return found


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
