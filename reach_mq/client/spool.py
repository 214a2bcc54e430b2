"""Keeps the updates that a client has received on disk, so that a slow reader costs no memory.

The client cannot leave them with the broker, because the replies to its other calls are in the same queue.
"""

from __future__ import annotations

import itertools
import sqlite3
import weakref
from collections import deque
from contextlib import closing, suppress
from functools import cached_property

from reach_mq.protocol.codec import encode
from reach_mq.protocol.log import get_logger
from reach_mq.protocol.messages import Update

log = get_logger("reach_mq.client")

READ_BYTES = 256 * 1024
_SCHEMA = """
PRAGMA auto_vacuum = FULL;
PRAGMA cache_size = -2048;
PRAGMA secure_delete = OFF;
CREATE TABLE updates (spool INTEGER, seq INTEGER, body BLOB, PRIMARY KEY (spool, seq));
"""


class SpoolFile:
    """One for all of a client's tasks, so that many tasks need no more memory or descriptors than one."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._abandoned: deque[int] = deque()

    @cached_property
    def db(self) -> sqlite3.Connection:
        # With an empty name, SQLite makes a private, unlinked file, and only once its cache is full.
        db = sqlite3.connect("", check_same_thread=False)
        db.executescript(_SCHEMA)
        weakref.finalize(self, db.close).atexit = False  # a `SyncClient` still runs during the exit
        return db

    def register(self, spool: Spool) -> int:
        """A number for the spool's rows. They are deleted once nobody holds the spool."""
        number = next(self._numbers)
        # A finalizer may run in any thread and amid any statement, so it only leaves a note.
        weakref.finalize(spool, self._abandoned.append, number)
        return number

    def delete_abandoned(self) -> None:
        while self._abandoned:
            with self.db:
                self.db.execute("DELETE FROM updates WHERE spool = ?", (self._abandoned[0],))
            self._abandoned.popleft()


class Spool:
    """The updates of one task, in order of `seq`."""

    def __init__(self, file: SpoolFile) -> None:
        self._file, self._number = file, file.register(self)
        self._unwritten: list[Update] = []  # the first that the disk refused, and all that came later

    def add(self, updates: list[Update]) -> None:
        if not self._unwritten:
            try:
                self._file.delete_abandoned()
                with self._file.db as db:
                    rows = [(self._number, update.seq, encode(update)) for update in updates]
                    db.executemany("INSERT INTO updates VALUES (?, ?, ?)", rows)
                return
            except sqlite3.Error as error:
                log.warning(
                    "a task's updates are kept in memory; set TMPDIR to a writable folder with room",
                    reason=str(error),
                )
        self._unwritten += updates

    def read(self, after: int) -> list[Update]:
        """The next updates, about `READ_BYTES` of them. Empty only if there are none."""
        updates, size = [], 0
        sql = "SELECT body FROM updates WHERE spool = ? AND seq > ? ORDER BY seq"
        with closing(self._file.db.execute(sql, (self._number, after))) as rows:
            for (body,) in rows:
                updates.append(Update.model_validate_json(body))
                size += len(body)
                if size >= READ_BYTES:
                    break
        return updates or [update for update in self._unwritten if update.seq > after]

    def forget(self, up_to: int) -> None:
        self._unwritten = [update for update in self._unwritten if update.seq > up_to]
        with suppress(sqlite3.Error), self._file.db as db:  # on a full disk, a later call deletes them
            db.execute("DELETE FROM updates WHERE spool = ? AND seq <= ?", (self._number, up_to))
