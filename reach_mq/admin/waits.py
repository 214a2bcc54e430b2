"""The open waits of the whole fabric."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple

from reach_mq.client.signals import wait_of
from reach_mq.history.traces import utc_datetime
from reach_mq.protocol.messages import Wait
from reach_mq.store import asking, signals
from reach_mq.store.asking import Listed
from reach_mq.store.base import MAX_BATCH, Store
from reach_mq.store.records import Record


class OpenWait(NamedTuple):
    wait: Wait
    record: Record
    since: datetime


async def oldest(store: Store, limit: int, takes: Callable[[Listed], bool]) -> list[OpenWait]:
    found: list[OpenWait] = []
    seen: set[str] = set()
    size = MAX_BATCH
    while True:
        members = await store.line(asking.LINE, size)
        unseen = [(Listed.read(member), at) for member, at in members if member not in seen]
        wanted = [(listed, at) for listed, at in unseen if takes(listed)]
        for start in range(0, len(wanted), limit):
            found += await _still_open(store, wanted[start : start + limit])
            if len(found) >= limit:
                return found[:limit]
        if len(members) < size:
            return found
        seen.update(member for member, _ in members)
        size *= 8


async def _still_open(store: Store, waits: list[tuple[Listed, float]]) -> list[OpenWait]:
    records, now = await store.records([listed.task_id for listed, _ in waits]), await store.now()

    async def look(listed: Listed, at: float) -> OpenWait | None:
        record = records.get(listed.task_id)
        if not record or not record.origin or record.reply or record.is_overdue(now):
            return None
        entry = (await store.change(signals.unanswered, record.origin, [listed.name])).get(listed.name)
        return (
            OpenWait(wait_of(record.task_id, listed.name, entry), record, utc_datetime(at)) if entry else None
        )

    return list(filter(None, await asyncio.gather(*(look(*each) for each in waits))))
