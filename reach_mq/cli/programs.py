"""Makes the programs that a worker process starts end with it, however it ends.

A killed process can clean up nothing, so a second one does it: `reaper.py`, which starts with the first
program. A process group would not do. The worker may share its own with the rest of a pipeline, and in a
new one it would miss Ctrl-C.
"""

from __future__ import annotations

import atexit
import functools
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from reach_mq.protocol.log import get_logger

log = get_logger("reach_mq.processes")

SPAWNING = frozenset({"subprocess.Popen", "os.system", "os.posix_spawn", "os.fork", "os.forkpty"})
# `multiprocessing` can spawn without an audit event, but imports one of these modules just before.
SPAWNING_MODULES = "multiprocessing.popen_"
PATIENCE = 5


class Programs:
    """The reaper knows a program by the process id that we report, or by a variable that it has inherited."""

    def __init__(self) -> None:
        self._worker = os.getpid()
        self._mark = f"_REACH_STARTED_BY_{os.urandom(8).hex().upper()}"
        self._reaper: subprocess.Popen[bytes] | None = None
        self._pipe: int | None = None
        self._lock = threading.RLock()
        self._starting = self._ended = False

    def watch(self) -> None:
        """Call it before the agents are imported. Exit handlers run last first, so theirs run before ours."""
        if os.name != "posix":
            return
        os.environ[self._mark] = "1"

        def audit(event: str, args: tuple[Any, ...]) -> None:
            if event in SPAWNING or (event == "import" and args[0].startswith(SPAWNING_MODULES)):
                self._before_spawn()

        # No audit event tells the new process's id, and a program with an `env` of its own has no mark.
        original = subprocess.Popen.__init__

        @functools.wraps(original)
        def init_and_report(popen: subprocess.Popen[Any], /, *args: Any, **options: Any) -> None:
            original(popen, *args, **options)
            self._report(popen.pid)

        subprocess.Popen.__init__ = init_and_report  # type: ignore[method-assign,assignment]
        sys.addaudithook(audit)
        os.register_at_fork(after_in_child=self._in_forked_child)
        atexit.register(self.end)

    def end(self, *, at_once: bool = False) -> None:
        """End every program and wait for that. No more can be started."""
        if os.getpid() != self._worker:
            return
        with self._lock:
            self._ended = True
            if self._reaper:
                self._tell("kill" if at_once else "end")
                with suppress(subprocess.TimeoutExpired):
                    self._reaper.wait(PATIENCE)

    def _before_spawn(self) -> None:
        if os.getpid() != self._worker:
            return
        with self._lock:
            if self._ended:
                raise RuntimeError("The worker is ending, and starts no more programs.")
            if not self._starting and (self._reaper is None or self._reaper.poll() is not None):
                self._starting = True  # the reaper's own start is audited too
                try:
                    self._start_reaper()
                except OSError as error:
                    log.warning("programs may outlive this worker", reason=str(error))
                finally:
                    self._starting = False

    def _start_reaper(self) -> None:
        self._close_pipe()
        reading, writing = os.pipe()
        try:
            self._reaper = subprocess.Popen(
                # As a script, so that it imports nothing of ours and stays small.
                [sys.executable, "-P", Path(__file__).with_name("reaper.py"), self._mark],
                stdin=reading,
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # it must outlast a signal to the worker's whole group
            )
        except OSError:
            os.close(writing)
            raise
        finally:
            os.close(reading)
        os.set_blocking(writing, False)
        self._pipe = writing

    def _in_forked_child(self) -> None:
        self._report(os.getpid())
        self._close_pipe()  # or the reaper would not notice the worker's end

    def _report(self, pid: int) -> None:
        self._tell(f"{pid} {time.time()}")

    def _tell(self, line: str) -> None:
        if self._pipe is not None:
            with suppress(OSError):
                os.write(self._pipe, f"{line}\n".encode())

    def _close_pipe(self) -> None:
        pipe, self._pipe = self._pipe, None
        if pipe is not None:
            os.close(pipe)
