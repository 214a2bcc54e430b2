"""Memory in which a child of `--processes` notes what it runs, for its parent to read once the child is frozen.

A child whose handler holds the GIL can tell nobody anything, so all is noted beforehand. That takes no system
call. The memory holds a header, a row for each slot, and the child's lease as JSON.
"""

from __future__ import annotations

import json
import mmap
import os
import struct
import tempfile
import threading
import time
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from reach_mq.execution.running import Run
    from reach_mq.worker.runtime import WorkerRuntime

PULSE = 0.25
NO_ROW = -1
# The last pulse, the row whose handler blocks the event loop, the number of rows, and the size of the JSON.
HEADER = struct.Struct("=diII")
# A row is a `Row`. Its task id has up to 200 characters, of up to four bytes each.
TASK = struct.Struct("=ddd?H800s")
THREADS = struct.Struct("=8Q")
ROW_SIZE = TASK.size + THREADS.size


class LeaseTerms(NamedTuple):
    """What the parent needs to act for the child. Its own settings may differ: an app can change them."""

    store_url: str
    namespace: str
    result_ttl: float
    owner: str
    seconds: float
    patience: float  # for how long it may be frozen by something that has no limit of its own


class Row(NamedTuple):
    """One attempt. Times are by the monotonic clock, which all processes of a machine share."""

    began: float
    hung_at: float
    timeout: float  # 0 if it has none
    is_async: bool
    task_id: str
    threads: list[int]  # by the system's ids
    blocks_loop: bool


class Reader:
    """The parent's side. It makes the memory, and the child inherits `descriptor`."""

    def __init__(self) -> None:
        # The store's URL may hold a password, so it goes to no disk where that can be avoided.
        if hasattr(os, "memfd_create"):
            self.descriptor = os.memfd_create("reach-board")
        else:
            with tempfile.TemporaryFile() as file:
                self.descriptor = os.dup(file.fileno())
        os.ftruncate(self.descriptor, HEADER.size)

    def close(self) -> None:
        os.close(self.descriptor)

    def pulse(self) -> tuple[float, bool]:
        """When Python last ran in the child, and whether a handler then blocked its event loop."""
        pulse, blocking_row, _, _ = self._header()
        return pulse, blocking_row != NO_ROW

    def lease(self) -> LeaseTerms | None:
        """None until the child has one."""
        pulse, _, rows, size = self._header()
        return LeaseTerms(*json.loads(os.pread(self.descriptor, size, _offset(rows)))) if pulse else None

    def rows(self) -> list[Row]:
        _, blocking_row, count, _ = self._header()
        data, rows = os.pread(self.descriptor, _offset(count), 0), []
        for number in range(count):
            began, hung_at, timeout, is_async, size, task_id = TASK.unpack_from(data, _offset(number))
            if began:
                threads = list(filter(None, THREADS.unpack_from(data, _offset(number) + TASK.size)))
                task_id = task_id[:size].decode(errors="replace")
                rows.append(Row(began, hung_at, timeout, is_async, task_id, threads, number == blocking_row))
        return rows

    def _header(self) -> tuple[float, int, int, int]:
        return HEADER.unpack(os.pread(self.descriptor, HEADER.size, 0))


class Writer:
    """The child's side. It is a `RunWatcher`."""

    def __init__(self, descriptor: int, worker: WorkerRuntime, grace: float) -> None:
        self._descriptor, self._worker, self._grace = descriptor, worker, grace
        self._rows: dict[str, int] = {}  # by the token of the claim

    def start(self) -> None:
        """Call it once the worker has its lease and its intakes, and before it takes a task."""
        worker, store = self._worker, self._worker.store
        settings = worker.fabric.settings
        patience = settings.default_timeout + self._grace
        terms = LeaseTerms(
            _absolute(store.url), store.namespace, store.ttl, worker.lease.owner, settings.lease, patience
        )
        text = json.dumps(terms).encode()
        count = sum(intake.capability.policy.concurrency for intake in worker.intakes)
        os.ftruncate(self._descriptor, _offset(count) + len(text))
        self._memory = mmap.mmap(self._descriptor, 0)
        self._memory[_offset(count) :] = text
        self._free = list(reversed(range(count)))
        threading.Thread(target=self._beat, args=(count, len(text)), name="reach-pulse", daemon=True).start()

    def began(self, run: Run) -> None:
        if not self._free:
            return  # a task that was thought too late for a slot has been let run after all
        row = self._rows[run.attempt.token] = self._free.pop()
        self._note_threads(row, [])
        self._note_task(row, run)
        run.threads.on_change = partial(self._note_threads, row)
        run.attempt.on_later_timeout = partial(self._note_task, row, run)

    def _note_task(self, row: int, run: Run) -> None:
        attempt = run.attempt
        task_id = attempt.request.task_id.encode(errors="replace")
        limits = (attempt.began, run.hung_at(self._grace), run.policy.timeout or 0)
        self._memory[_offset(row) : _offset(row) + TASK.size] = TASK.pack(
            *limits, run.is_async, len(task_id), task_id
        )

    def ended(self, run: Run) -> None:
        run.threads.on_change = run.attempt.on_later_timeout = None
        if (row := self._rows.pop(run.attempt.token, None)) is not None:
            struct.pack_into("=d", self._memory, _offset(row), 0)
            self._free.append(row)

    def _note_threads(self, row: int, threads: list[threading.Thread]) -> None:
        ids = [thread.native_id for thread in threads[-8:]]
        THREADS.pack_into(self._memory, _offset(row) + TASK.size, *ids, *[0] * (8 - len(ids)))

    def _beat(self, count: int, size: int) -> None:
        while True:
            blocker = self._worker.loop_watch.blocker
            row = self._rows.get(blocker.attempt.token, NO_ROW) if blocker else NO_ROW
            # In one copy, because `pack_into` clears first, and the parent may read at any moment.
            self._memory[: HEADER.size] = HEADER.pack(time.monotonic(), row, count, size)
            time.sleep(PULSE)


def _offset(row: int) -> int:
    return HEADER.size + row * ROW_SIZE


def _absolute(store_url: str) -> str:
    """The app may have changed the folder, so a relative path would mean another file to the parent."""
    scheme, _, path = store_url.partition(":///")
    return f"sqlite:///{os.path.abspath(os.path.expanduser(path))}" if scheme == "sqlite" else store_url
