"""Finding tasks in the index. Every query but the one for a part of a key is served by an index."""

from __future__ import annotations

import sqlite3
from dataclasses import dataclass
from typing import Any

from reach_mq.history.index import select
from reach_mq.history.story import Story
from reach_mq.protocol.messages import Status

MAX_PARTIAL_MATCHES = 5000


@dataclass(frozen=True)
class Search:
    text: str = ""  # a task's id, a trace's id, a `KEY=VALUE` of meta, or all or part of a key
    status: Status | None = None
    capability: str = ""
    before: tuple[float, str] | None = None  # the time and id of the last task on the page before
    limit: int = 50


def find(db: sqlite3.Connection, search: Search) -> list[Story]:
    """Newest first."""
    if not search.text:
        # The indexes are ordered by time within a status.
        found = [
            story
            for status in Status
            if search.status in (None, status)
            for story in _with(db, search, status)
        ]
        return sorted(found, key=lambda story: (story.at, story.task_id), reverse=True)[: search.limit]
    exact = "SELECT rowid FROM tasks WHERE task_id = ? OR trace_id = ? OR key = ?"
    if db.execute(exact, [search.text] * 3).fetchone():
        return _among(db, search, exact, *[search.text] * 3)
    labelled = f"SELECT task FROM labels WHERE label = ? ORDER BY task DESC LIMIT {MAX_PARTIAL_MATCHES}"
    if db.execute(labelled, [search.text]).fetchone():
        return _among(db, search, labelled, search.text)
    partial = (
        f"SELECT rowid FROM tasks INDEXED BY by_key WHERE key IS NOT NULL AND instr(key, ?) "
        f"ORDER BY key DESC LIMIT {MAX_PARTIAL_MATCHES}"
    )
    return _among(db, search, partial, search.text)


def _with(db: sqlite3.Connection, search: Search, status: Status) -> list[Story]:
    tests, values = _filters(search, status)
    return select(db, f"WHERE {tests} ORDER BY at DESC, task_id DESC LIMIT ?", *values, search.limit)


def _among(db: sqlite3.Connection, search: Search, rows: str, *needles: str) -> list[Story]:
    tests, values = _filters(search, search.status)
    clauses = f"NOT INDEXED WHERE rowid IN ({rows}) AND {tests} ORDER BY at DESC, task_id DESC LIMIT ?"
    return select(db, clauses, *needles, *values, search.limit)


def _filters(search: Search, status: Status | None) -> tuple[str, list[Any]]:
    tests: dict[str, tuple[Any, ...]] = {"TRUE": ()}
    if status:
        tests["status = ?"] = (status.value,)
    if search.capability:
        tests["capability = ?"] = (search.capability,)
    if search.before:
        tests["(at, task_id) < (?, ?)"] = search.before
    return " AND ".join(tests), [value for values in tests.values() for value in values]
