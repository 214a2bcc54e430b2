"""Finding tasks in the index. Only the search for a part of a key takes a scan, and that is of an index."""

from __future__ import annotations

import sqlite3
from dataclasses import dataclass
from typing import Any

from reach_mq.history.index import GIVEN_ID, SHORT_ID, select
from reach_mq.history.story import Story
from reach_mq.protocol.messages import Status

MAX_PARTIAL_MATCHES = 5000


@dataclass(frozen=True)
class Search:
    text: str = ""  # a task's id or its end, a trace's id, a `KEY=VALUE` of meta, or all or part of a key
    status: Status | None = None
    capability: str = ""
    before: tuple[float, str] | None = None  # the time and id of the last task on the page before
    limit: int = 50


def find(db: sqlite3.Connection, search: Search) -> list[Story]:
    """Newest first."""
    if search.text:
        return _matching(db, search)
    # The indexes are ordered by time within a status.
    found = [
        story for status in Status if search.status in (None, status) for story in _with(db, search, status)
    ]
    return sorted(found, key=lambda story: (story.at, story.task_id), reverse=True)[: search.limit]


def _with(db: sqlite3.Connection, search: Search, status: Status) -> list[Story]:
    tests, values = _filters(search, status)
    return select(db, f"WHERE {tests} ORDER BY at DESC, task_id DESC LIMIT ?", *values, search.limit)


def _matching(db: sqlite3.Connection, search: Search) -> list[Story]:
    """The text may mean several things at once, and no match hides another."""
    text, folded = search.text, search.text.casefold()
    tests, values = _filters(search, search.status)
    ways: dict[str, list[Any]] = {
        "SELECT rowid FROM tasks WHERE task_id = ? OR trace_id = ? OR folded_key = ?": [text, text, folded],
        f"SELECT rowid FROM tasks INDEXED BY by_given_id WHERE instr(task_id, '~') AND {GIVEN_ID} = ?": [
            text
        ],
        f"SELECT task FROM labels CROSS JOIN tasks ON tasks.rowid = task WHERE label = ? AND {tests} "
        f"ORDER BY task DESC LIMIT {MAX_PARTIAL_MATCHES}": [text, *values],
        "SELECT rowid FROM tasks INDEXED BY by_key WHERE folded_key IS NOT NULL AND instr(folded_key, ?) "
        f"AND {tests} ORDER BY folded_key DESC LIMIT {MAX_PARTIAL_MATCHES}": [folded, *values],
    }
    if len(end := text.removeprefix("…").removeprefix("...")) == SHORT_ID:
        ways[f"SELECT rowid FROM tasks INDEXED BY by_id_end WHERE substr(task_id, -{SHORT_ID}) = ?"] = [end]
    rows = " UNION ALL ".join(f"SELECT * FROM ({way})" for way in ways)
    clauses = f"NOT INDEXED WHERE rowid IN ({rows}) AND {tests} ORDER BY at DESC, task_id DESC LIMIT ?"
    return select(db, clauses, *(value for each in ways.values() for value in each), *values, search.limit)


def _filters(search: Search, status: Status | None) -> tuple[str, list[Any]]:
    tests: dict[str, tuple[Any, ...]] = {"TRUE": ()}
    if status:
        tests["status = ?"] = (status.value,)
    if search.capability:
        tests["capability = ?"] = (search.capability,)
    if search.before:
        tests["(at, task_id) < (?, ?)"] = search.before
    return " AND ".join(tests), [value for values in tests.values() for value in values]
