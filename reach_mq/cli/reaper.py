"""Ends a worker's programs once the worker has ended. `programs.py` runs this file as a script.

Each line of stdin is a program's process id and the time at which it had that id. The last line may be
`end` or `kill`. If the worker dies, stdin closes, which counts as `end`.
"""

from __future__ import annotations

import os
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

import psutil

GRACE = 0.5  # from SIGTERM to SIGKILL; it must stay well under a lease
CLOCK_ERROR = 0.05
FREEZE_ROUNDS = 20


def main(mark: str) -> None:
    # A service manager signals every process at once, and the worker may then need its grace period.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    programs, at_once = _listen()
    if not at_once:
        programs = _family(programs, mark)
        _send(signal.SIGTERM, programs)
        _wait_for_end(programs)
    # Stopped first, so that none starts another between our look and its end.
    frozen: set[psutil.Process] = set()
    for _ in range(FREEZE_ROUNDS):
        if not (new := _family(programs | frozen, mark) - frozen):
            break
        _send(signal.SIGSTOP, new)
        frozen |= new
    _send(signal.SIGKILL, frozen)
    _wait_for_end(frozen)


def _listen() -> tuple[set[psutil.Process], bool]:
    """The reported programs, and whether to kill them at once."""
    programs: set[psutil.Process] = set()
    tidy_at = 100
    for line in sys.stdin:
        if line.strip() in ("end", "kill"):
            return programs, line.strip() == "kill"
        pid, reported_at = line.split()
        with suppress(psutil.Error):
            # A younger process has only inherited the id. From here on, psutil guards against that.
            if (process := psutil.Process(int(pid))).create_time() <= float(reported_at) + CLOCK_ERROR:
                programs.add(process)
        if len(programs) > tidy_at:
            programs = set(filter(_alive, programs))
            tidy_at = 2 * len(programs) + 100
    return programs, False


def _family(known: set[psutil.Process], mark: str) -> set[psutil.Process]:
    """The known programs, those with the mark, and all their descendants."""
    children: dict[int, list[psutil.Process]] = defaultdict(list)
    unvisited = list(filter(_alive, known))
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            children[process.ppid()].append(process)
            if pid not in (os.getpid(), os.getppid()) and mark in process.environ():
                unvisited.append(process)
    family = set()
    while unvisited:
        family.add(process := unvisited.pop())
        unvisited += children.pop(process.pid, [])
    return {process for process in family if _alive(process) and not _cleans_up(process)}


def _cleans_up(process: psutil.Process) -> bool:
    """The resource tracker of `multiprocessing` frees what the others leave behind, and then ends by itself."""
    with suppress(psutil.Error, OSError):
        return any(word.startswith("from multiprocessing.resource_tracker ") for word in process.cmdline())
    return False


def _alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _send(number: int, processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):  # it has ended, or runs as another user
            process.send_signal(number)


def _wait_for_end(processes: set[psutil.Process]) -> None:
    give_up_at = time.monotonic() + GRACE
    while any(map(_alive, processes)) and time.monotonic() < give_up_at:
        time.sleep(0.01)


if __name__ == "__main__":
    main(sys.argv[1])
