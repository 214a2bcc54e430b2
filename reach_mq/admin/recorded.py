"""Traces and searches from the store's records alone, for a fabric whose history is off."""

from __future__ import annotations

from dataclasses import replace

from reach_mq.history.search import Search
from reach_mq.protocol.meta import is_private
from reach_mq.store.base import Store
from reach_mq.store.records import Query, Record

# The store has no index by trace, so a trace's tasks are looked for among this many of the newest.
SCANNED = 1000
LIMITS = (
    "History is off (REACH_HISTORY), so this comes from the store. It has the task asked for and its "
    f"ancestors, and others of the trace only if they are among the {SCANNED:,} newest tasks."
)


async def trace(store: Store, some_id: str) -> list[Record]:
    """By the id of a trace or of one of its tasks. That task and its ancestors come first."""
    found: dict[str, Record] = {}
    next_id: str | None = some_id
    while next_id and next_id not in found and (record := (await store.records([next_id])).get(next_id)):
        found[next_id], next_id = record, record.parent_id
    trace_id = found[some_id].trace_id if found else some_id
    others = [
        record
        for record in await store.find(Query(limit=SCANNED))
        if trace_id and record.trace_id == trace_id and record.task_id not in found
    ]
    others.sort(key=lambda record: (record.success is not None, record.created_at))
    return [*found.values(), *others]


async def search(store: Store, wanted: Search) -> list[Record]:
    """Newest first. The text is a whole key, a `KEY=VALUE` of meta, or the id of a task or a trace."""
    before = wanted.before[0] if wanted.before else None
    query = Query(wanted.status, wanted.capability or None, created_before=before, limit=wanted.limit)
    if not wanted.text:
        return await store.find(query)
    found = await store.find(Query(query.status, query.capability, wanted.text, before, wanted.limit))
    key, is_pair, value = wanted.text.partition("=")
    if not found and is_pair and not is_private(key):
        found = await store.find(replace(query, meta={key: value}))
    if not found:
        found = [
            record
            for record in await trace(store, wanted.text)
            if wanted.text in (record.task_id, record.trace_id) and query.takes(record)
        ]
    return sorted(found, key=lambda record: -record.created_at)[: wanted.limit]
