"""A file in which handlers note their runs. It knows nothing of the store, so it can contradict it.

Each entry is one append, so the order of the lines is the order of events across all processes.
"""

import json
import os
import secrets
import time
from contextlib import contextmanager
from pathlib import Path

from pydantic_core import from_json

TAIL = 4 * 2**20  # bytes, which hold the last ten seconds or more of the busiest run


class Journal:
    def __init__(self, path="journal.jsonl"):
        self.path = Path(path).absolute()
        self.path.touch()
        self._entries = []
        self._offset = 0

    def write(self, event, **facts):
        line = json.dumps({"event": event, "at": time.time(), "pid": os.getpid(), **facts})
        with self.path.open("ab", buffering=0) as file:
            file.write(f"{line}\n".encode())

    @contextmanager
    def run(self, ctx, **facts):
        """Note the start and the end of a handler's run. Gives an id that no other run has."""
        run = secrets.token_hex(8)
        facts |= {"run": run, "task": ctx.task_id, "key": ctx.idempotency_key, "attempt": ctx.attempt}
        self.write("start", **facts)
        try:
            yield run
        except BaseException:
            self.write("abort", **facts)
            raise
        self.write("end", **facts)

    def tail(self):
        """Another reader, which skips all but the latest entries, so that a long run does not slow it."""
        tail = Journal(self.path)
        if (size := self.path.stat().st_size) > TAIL:
            with self.path.open("rb") as file:
                file.seek(size - TAIL)
                tail._offset = size - TAIL + len(file.readline())
        return tail

    def read(self, event=None, **facts):
        """The entries so far: all, or those of one event that have these facts."""
        with self.path.open("rb") as file:
            file.seek(self._offset)
            *lines, _unfinished = file.read().split(b"\n")
        self._offset += sum(len(line) + 1 for line in lines)
        self._entries += map(from_json, lines)  # It shares equal strings, of which a long run has millions.
        if event is None and not facts:
            return self._entries.copy()
        return [e for e in self._entries if event in (None, e["event"]) and facts.items() <= e.items()]


def of(entries, event):
    return (entry for entry in entries if entry["event"] == event)
