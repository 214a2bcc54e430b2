"""Corrects the index where no event will: for a task that ended with no worker alive, or whose events were lost."""

from __future__ import annotations

import sqlite3
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from reach_mq.history import index, search
from reach_mq.history.search import Search
from reach_mq.history.story import Story
from reach_mq.protocol.events import Event
from reach_mq.protocol.messages import Status
from reach_mq.store.records import Record

NEWEST = 100  # each look checks this many of the newest tasks of each open status
IN_TURN = 250  # it also checks this many more, going on from where the last look stopped
GRACE = 2.0  # seconds for a worker's own event, which knows more than a record does
OPEN = [status for status in Status if not status.ended]


class Reconciler:
    """It looks only while someone filters by status, so tasks that wait cost no polling."""

    def __init__(
        self, file: index.Index, records: Callable[[Sequence[str]], Awaitable[dict[str, Record]]]
    ) -> None:
        self._index, self._records = file, records
        self._reached: dict[Status, tuple[float, str] | None] = {}

    async def look(self, wanted: Search) -> None:
        stories = await self._index.read(self._open_stories, wanted)
        records = await self._records(list(stories))
        wrong = [
            each for each in records.values() if each.status != stories[each.task_id].status and _is_due(each)
        ]
        if wrong:
            await self._index.write(_correct, wrong)

    def _open_stories(self, db: sqlite3.Connection, wanted: Search) -> dict[str, Story]:
        found: list[Story] = []
        for status in OPEN:
            found += search.find(db, replace(wanted, status=status, limit=NEWEST))
            page = search.find(db, Search(status=status, before=self._reached.get(status), limit=IN_TURN))
            self._reached[status] = (page[-1].at, page[-1].task_id) if len(page) == IN_TURN else None
            found += page
        return {story.task_id: story for story in found}


def _is_due(record: Record) -> bool:
    return record.status in (Status.TIMEOUT, Status.CANCELLED) or record.updated_at < time.time() - GRACE


def _correct(db: sqlite3.Connection, records: list[Record]) -> None:
    index.add(db, list(filter(None, map(_ending, records))), index.position(db))
    for record in records:
        if not record.reply:
            index.set_open_status(db, record.task_id, record.status)


def _ending(record: Record) -> Event | None:
    if not (reply := record.reply):
        return None
    return Event(
        kind="finished",
        at=record.updated_at,
        attempt=reply.attempts,
        code=reply.error.code if reply.error else None,
        **reply.model_dump(include={"capability", "status", "agent", "replayed", "runtime_ms", "usage"}),
        task_id=record.task_id,
    )
