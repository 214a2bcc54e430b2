"""The parent of `reach worker --processes` and `--reload`. It runs no agents itself."""

from __future__ import annotations

import asyncio
import math
import os
import signal
import socket
import sys
import threading
import time
import urllib.request
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple

from reach_mq.background import wait
from reach_mq.cli import board, health
from reach_mq.protocol.log import get_logger

log = get_logger("reach_mq.processes")

# Names the socket on which a child answers its parent's probes, and makes `reach worker` a child.
CHILD = "_REACH_CHILD_SOCKET"
BOARD = "_REACH_CHILD_BOARD"
# A child that cannot start adds this to its exit code, which a handler's `os._exit` is unlikely to do.
CHILD_EXIT_BASE = 110
REFUSED_TO_START = {CHILD_EXIT_BASE + code: code for code in (1, 2, 3)}
RETIRED = CHILD_EXIT_BASE + 4  # it has drained, and asks to be replaced
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class ParentChannels(NamedTuple):
    listener: socket.socket
    board: int | None  # a parent that was started before an upgrade gives none


def adopted() -> ParentChannels | None:
    """In a child, what its parent gave it. The child then stops if its parent dies."""
    if not (descriptor := os.environ.pop(CHILD, None)):
        return None

    # The parent holds the other end of stdin. A handler that read from it would wait for ever.
    lifeline = os.dup(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)

    def follow_parent() -> None:
        os.read(lifeline, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=follow_parent, name="reach-parent", daemon=True).start()
    listener = socket.socket(fileno=int(descriptor))
    listener.set_inheritable(False)
    if notes := os.environ.pop(BOARD, None):
        os.set_inheritable(int(notes), False)
    return ParentChannels(listener, int(notes) if notes else None)


class Child:
    def __init__(self, env: Mapping[str, str], grace: float) -> None:
        self._env, self._grace = env, grace
        self._stop_by = math.inf
        self.process: asyncio.subprocess.Process | None = None
        self._port = 0

    async def run(self, unwanted: asyncio.Event) -> asyncio.subprocess.Process:
        """Start a process and watch over it. Gives it once it has ended."""
        with closing(board.Reader()) as notes:
            self._stop_by = math.inf
            process = await self._start(notes.descriptor)
            if unwanted.is_set():
                self.terminate()
            # It is slow to import, and a child need not wait for that.
            from reach_mq.cli.guardian import Guardian

            try:
                await Guardian(process, notes, lambda: self._stop_by).watch()
            except Exception:
                log.exception("a worker process goes on unwatched", pid=process.pid)
            await process.wait()
        return process

    async def _start(self, notes: int) -> asyncio.subprocess.Process:
        with health.listen("127.0.0.1", 0) as listener:
            self._port = listener.getsockname()[1]
            self.process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "reach_mq", *sys.argv[1:]),
                stdin=asyncio.subprocess.PIPE,
                env={**os.environ, **self._env, CHILD: str(listener.fileno()), BOARD: str(notes)},
                pass_fds=[listener.fileno(), notes],
                start_new_session=True,  # or Ctrl-C would reach it twice, and skip its grace period
            )
        return self.process

    def get(self, path: str) -> str | None:
        """Its page, or None unless it answers 200."""
        with (
            suppress(OSError, HTTPException),
            _direct.open(f"http://127.0.0.1:{self._port}{path}", timeout=2) as response,
        ):
            return str(response.read().decode())
        return None

    def terminate(self, number: int = signal.SIGTERM) -> None:
        self._stop_by = min(self._stop_by, time.monotonic() + (0 if number == signal.SIGINT else self._grace))
        if self.process:
            with suppress(ProcessLookupError):
                self.process.send_signal(number)


class Parent:
    def __init__(self, count: int, watch: Sequence[Path], grace: float) -> None:
        # Cached bytecode would hide an edit of the same size within the same second.
        env = {"PYTHONDONTWRITEBYTECODE": "1"} if watch else {}
        self.children = [Child(env, grace) for _ in range(count)]
        self._watch = watch
        self._stopping = asyncio.Event()
        self._changed = asyncio.Event()
        self._exit_code = 0

    def ready(self) -> bool:
        return all(child.get("/readyz") for child in self.children)

    def metrics(self) -> list[str | None]:
        return [child.get("/metrics") for child in self.children]

    async def run(self) -> int:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stop, number)
        await asyncio.gather(*map(self._keep, self.children), self._reload_on_change())
        return self._exit_code

    def _stop(self, number: int = signal.SIGTERM) -> None:
        """A SIGINT while stopping is passed on as such, and skips the grace period."""
        for child in self.children:
            child.terminate(number if self._stopping.is_set() else signal.SIGTERM)
        self._stopping.set()
        self._changed.set()

    async def _keep(self, child: Child) -> None:
        pause, first = 0.1, True
        while not self._stopping.is_set():
            began, changed = time.monotonic(), self._changed
            process = await child.run(unwanted=changed)
            code = await process.wait()
            if changed.is_set():
                continue
            if code == RETIRED:
                log.info("worker process retired; starting another", pid=process.pid)
            elif code in REFUSED_TO_START and self._watch:
                log.warning("worker process did not start; waiting for a change")
                await wait(changed, None if REFUSED_TO_START[code] == 2 else 3)
            elif code in REFUSED_TO_START and first:
                self._exit_code = REFUSED_TO_START[code]
                self._stop()
            else:
                log.warning("worker process died; starting another", pid=process.pid, code=code)
                pause = 0.1 if time.monotonic() - began > 10 else min(pause * 2, 5)
                await wait(changed, pause)
            first = False

    async def _reload_on_change(self) -> None:
        if not self._watch:
            return
        from watchfiles import PythonFilter, awatch

        only = PythonFilter(extra_extensions=(".yaml", ".yml"))
        named = {str(path) for path in self._watch}
        async for changes in awatch(
            *{path if path.is_dir() else path.parent for path in self._watch},
            watch_filter=lambda change, path: path in named or only(change, path),
            stop_event=self._stopping,
        ):
            log.info("reloading", changed=sorted({path for _, path in changes})[:5])
            self._changed.set()
            self._changed = asyncio.Event()
            for child in self.children:
                child.terminate()
