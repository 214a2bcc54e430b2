"""The stream's events in a SQLite file. It is only a cache: deleted or damaged, it is built again.

Adding an event twice changes nothing, so any number of processes may feed one file.
"""

from __future__ import annotations

import asyncio
import json
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar
from urllib.parse import urlsplit

from pydantic import ValidationError
from pydantic_core import from_json, to_json

from reach_mq.background import in_our_thread
from reach_mq.history import figures, versions
from reach_mq.history.story import Moment, Story
from reach_mq.protocol.errors import Unavailable
from reach_mq.protocol.events import Event
from reach_mq.protocol.log import get_logger
from reach_mq.protocol.messages import Status
from reach_mq.protocol.names import digest
from reach_mq.settings import Settings

T = TypeVar("T")
P = ParamSpec("P")
log = get_logger("reach_mq.history")

VERSION = 5  # part of the file's name, so that two releases can share a folder
KEEP = 7 * 86400
MAX_TASKS = 2_000_000
MAX_NOTICES = 1000
PRUNE_STEP = 5000
SHORT_ID = 12  # lists print this many characters from the end of an id
GIVEN_ID = "substr(task_id, instr(task_id, '~') + 1)"  # without the prefix of its space

# A label is one `KEY=VALUE` of a task's meta.
_LABEL = "INSERT INTO labels SELECT DISTINCT key || '=' || value, new.rowid FROM json_each(new.meta)"
SCHEMA = f"""
PRAGMA journal_mode = WAL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS tasks (
    task_id TEXT NOT NULL UNIQUE, trace_id TEXT, capability TEXT, parent_id TEXT, caller TEXT, step TEXT,
    key TEXT, replay_of TEXT, meta TEXT, status TEXT, at REAL, moments BLOB, usage BLOB, folded_key TEXT);
CREATE INDEX IF NOT EXISTS by_trace ON tasks (trace_id);
CREATE INDEX IF NOT EXISTS by_key ON tasks (folded_key) WHERE folded_key IS NOT NULL;
CREATE INDEX IF NOT EXISTS by_id_end ON tasks (substr(task_id, -{SHORT_ID}));
CREATE INDEX IF NOT EXISTS by_given_id ON tasks ({GIVEN_ID}) WHERE instr(task_id, '~');
CREATE INDEX IF NOT EXISTS spenders ON tasks (at) WHERE usage IS NOT NULL;
CREATE INDEX IF NOT EXISTS by_status ON tasks (status, at);
CREATE INDEX IF NOT EXISTS by_capability ON tasks (capability, status, at);
CREATE TABLE IF NOT EXISTS labels (label TEXT, task INTEGER, PRIMARY KEY (label, task)) WITHOUT ROWID;
CREATE TRIGGER IF NOT EXISTS labelled AFTER INSERT ON tasks WHEN new.meta IS NOT NULL BEGIN {_LABEL}; END;
CREATE TRIGGER IF NOT EXISTS labelled_late AFTER UPDATE OF meta ON tasks
    WHEN old.meta IS NULL AND new.meta IS NOT NULL BEGIN {_LABEL}; END;
CREATE TRIGGER IF NOT EXISTS unlabelled AFTER DELETE ON tasks WHEN old.meta IS NOT NULL BEGIN
    DELETE FROM labels WHERE task = old.rowid AND label IN (SELECT key || '=' || value FROM json_each(old.meta));
END;
CREATE TABLE IF NOT EXISTS notices (at REAL, event BLOB, UNIQUE (at, event));
CREATE TABLE IF NOT EXISTS position (file TEXT, stream_offset INTEGER, fingerprint TEXT);
INSERT INTO position SELECT hex(randomblob(8)), NULL, NULL WHERE NOT EXISTS (SELECT 1 FROM position);
{figures.SCHEMA}
{versions.SCHEMA}
PRAGMA user_version = {VERSION};
COMMIT;
"""
EVERY_STATUS = ", ".join(f"'{status}'" for status in Status)
_SAVE = """
INSERT INTO tasks VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (task_id) DO UPDATE SET
    trace_id = excluded.trace_id, capability = excluded.capability, parent_id = excluded.parent_id,
    caller = excluded.caller, step = excluded.step, key = excluded.key, replay_of = excluded.replay_of,
    meta = excluded.meta, status = excluded.status, at = excluded.at, moments = excluded.moments,
    usage = excluded.usage, folded_key = excluded.folded_key
"""


class Position(NamedTuple):
    """The last message that a file holds. The fingerprint tells it from another stream's at that offset."""

    file: str
    offset: int | None
    fingerprint: str | None


class Index:
    """Each use has a connection of its own, in a thread."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._readers = asyncio.Semaphore(8)  # each has a thread and a cache, so a burst must take turns

    @classmethod
    def of(cls, settings: Settings) -> Index:
        brokers = sorted((url.netloc.rpartition("@")[2], url.path) for url in map(urlsplit, settings.urls))
        return cls(settings.home / "history" / f"{settings.namespace}-{digest(VERSION, brokers)[:8]}.db")

    async def read(
        self, query: Callable[Concatenate[sqlite3.Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        async with self._readers:
            return await in_our_thread(self._use, "BEGIN", lambda db: query(db, *args, **kwargs))

    async def write(
        self, change: Callable[Concatenate[sqlite3.Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await in_our_thread(self._use, "BEGIN IMMEDIATE", lambda db: change(db, *args, **kwargs))

    def _use(self, begin: str, work: Callable[[sqlite3.Connection], T], *, again: bool = True) -> T:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=20, isolation_level=None)) as db:
                db.executescript("PRAGMA synchronous = OFF; PRAGMA cache_size = -65536")
                if db.execute("PRAGMA user_version").fetchone() != (VERSION,):
                    db.executescript(SCHEMA)
                db.execute(begin)
                with db:
                    return work(db)
        except (sqlite3.DatabaseError, OSError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if again and code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                log.warning("the history file is damaged, and will be built again", path=str(self.path))
                self.path.unlink(missing_ok=True)
            elif again and code == sqlite3.SQLITE_BUSY:
                time.sleep(0.1)  # SQLite does not wait when two processes both turn a new file to WAL
            else:
                raise Unavailable(
                    f"Cannot use the history in {self.path}: {error}. REACH_HOME must be writable and have room."
                ) from None
        return self._use(begin, work, again=False)


def decode(bodies: Iterable[bytes]) -> Iterator[Event]:
    """Anyone may publish to the stream, so whatever is not a plausible event is skipped."""
    now = time.time()
    for body in bodies:
        try:
            listed = list(from_json(body, allow_inf_nan=False)["events"])
        except (ValueError, TypeError, KeyError):
            continue
        for fields in listed:
            with suppress(ValidationError):
                event = Event.model_validate(fields)
                sizes = abs(event.runtime_ms or 0) + abs(event.delay_ms or 0) + abs(event.fraction or 0)
                if event.usage and any(abs(n) > 1e30 for each in event.usage.values() for n in each.values()):
                    event.usage = None  # it could not be added up
                if now - KEEP < event.at < now + KEEP and sizes < 1e15 and 0 <= (event.attempt or 0) < 2**32:
                    yield event


def position(db: sqlite3.Connection) -> Position:
    return Position(*db.execute("SELECT * FROM position").fetchone())


def add(db: sqlite3.Connection, events: Sequence[Event], reached: Position) -> bool:
    """False, with nothing added, if this is no longer the file that holds what came before."""
    if position(db).file != reached.file:
        return False
    by_task: dict[str, list[Event]] = defaultdict(list)
    for event in events:
        if event.task_id:
            by_task[event.task_id].append(event)
        elif event.kind != "tick_skipped":  # those of a quick schedule would push out the alerts
            db.execute(
                "INSERT OR IGNORE INTO notices VALUES (?, ?)", (event.at, to_json(event, exclude_none=True))
            )
    known, tally, rows = stories(db, by_task), figures.Tally(), []
    by_version = versions.Tally()
    for task_id, news in by_task.items():
        story = known.get(task_id) or Story(task_id)
        had_caller, setbacks = story.caller, story.new_setbacks(news)
        if ending := story.tell(news):
            tally.ended(story.capability, story.status, ending)
            by_version.add(story.capability, story.status.value, ending)
        for event in setbacks:
            by_version.add(
                story.capability, versions.RETRIED if event.kind == "retrying" else "rejected", event
            )
        if story.caller and not had_caller:
            tally.called(story.caller, story.capability, next(event for event in news if event.caller))
        rows.append(_row(story))
    db.executemany(_SAVE, rows)
    tally.save(db)
    by_version.save(db)
    _prune_tasks(db, 2 * len(rows))  # faster than they come
    db.execute("UPDATE position SET stream_offset = ?, fingerprint = ?", reached[1:])
    return True


def set_open_status(db: sqlite3.Connection, task_id: str, status: Status) -> None:
    """It holds until the task's next event."""
    ended = ", ".join(f"'{each}'" for each in Status if each.ended)
    db.execute(
        f"UPDATE tasks SET status = ? WHERE task_id = ? AND status NOT IN ({ended})", (status.value, task_id)
    )


def prune(db: sqlite3.Connection) -> bool:
    """Forget some of what is old. True if there may be more."""
    figures.prune(db, time.time())
    versions.prune(db, time.time())
    db.execute(
        "DELETE FROM notices WHERE at < ? OR rowid <= (SELECT max(rowid) FROM notices) - ?",
        (time.time() - KEEP, MAX_NOTICES),
    )
    return _prune_tasks(db, PRUNE_STEP) >= PRUNE_STEP


def stories(db: sqlite3.Connection, ids: Iterable[str]) -> dict[str, Story]:
    found = select(db, "WHERE task_id IN (SELECT value FROM json_each(?))", json.dumps(list(ids)))
    return {story.task_id: story for story in found}


def select(db: sqlite3.Connection, clauses: str, *values: Any) -> list[Story]:
    found = []
    for *place, meta, status, at, moments, usage, _ in db.execute(f"SELECT * FROM tasks {clauses}", values):
        story = Story(*place)
        story.meta, story.usage = meta and from_json(meta), usage and from_json(usage)
        story.status, story.at, story.moments = Status(status), at, [Moment(*m) for m in from_json(moments)]
        found.append(story)
    return found


def notices(db: sqlite3.Connection, limit: int) -> list[Event]:
    """The latest events that are about no task: alerts, breakers and changed settings."""
    rows = db.execute("SELECT event FROM notices ORDER BY at DESC LIMIT ?", (limit,))
    return [Event.model_validate_json(event) for (event,) in rows]


def _row(story: Story) -> tuple[Any, ...]:
    return (
        story.task_id,
        story.trace_id,
        story.capability,
        story.parent_id,
        story.caller,
        story.step,
        story.key,
        story.replay_of,
        story.meta and to_json(story.meta).decode(),
        story.status.value,
        story.at,
        to_json(story.moments),
        to_json(story.usage) if story.usage else None,
        story.key and story.key.casefold(),
    )


def _prune_tasks(db: sqlite3.Connection, limit: int) -> int:
    delete = "DELETE FROM tasks WHERE rowid IN (SELECT rowid FROM tasks WHERE {} LIMIT ?)"
    old = db.execute(delete.format(f"status IN ({EVERY_STATUS}) AND at < ?"), (time.time() - KEEP, limit))
    surplus = db.execute(delete.format("rowid <= (SELECT max(rowid) FROM tasks) - ?"), (MAX_TASKS, limit))
    return old.rowcount + surplus.rowcount
