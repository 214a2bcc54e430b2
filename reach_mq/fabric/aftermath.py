"""What the end of a task means for the tasks around it: those behind its key, its children and its undos."""

from __future__ import annotations

import asyncio

from reach_mq.directory.directory import Directory
from reach_mq.protocol.control import Cancel
from reach_mq.store import family, relaying, undoing
from reach_mq.store.base import Store
from reach_mq.store.journal import BEHIND, BELOW, children_in, home_of, named
from reach_mq.store.records import Record

# The end of a handler calls the relay back, but the death of its worker does not.
WHILE_HANDLERS_RUN = 2.0


async def clean_up_after(
    record: Record, store: Store, directory: Directory, may_take_over: bool
) -> float | None:
    """Gives the seconds after which to look again, unless the store will call back."""
    head = record.journal
    assert head
    if head.undoing in (None, "stopping"):
        ties = await store.journal(home_of(record), "ties")
        children = [entry.task_id for entry in children_in(ties)]
        if record.cancelled:
            await _cancel_attached([*children, *dict(named(ties, BELOW))], record, store, directory)
        if head.has_behind:
            await _wake_behind(record, store)
        if not head.undoing:
            return None
        still_active = await _stop(children, record, store, may_take_over)
        if record.owner or any(child.owner for child in still_active):
            return WHILE_HANDLERS_RUN
        if still_active:
            return None
    await store.change(undoing.call_next, record.task_id)
    return None


async def _cancel_attached(ids: list[str], parent: Record, store: Store, directory: Directory) -> None:
    running = await asyncio.gather(*(store.change(family.cancel_if_attached, each, parent) for each in ids))
    for child in filter(None, running):
        await directory.announce(Cancel(task_id=child.task_id, trace_id=child.trace_id))


async def _wake_behind(holder: Record, store: Store) -> None:
    behind = named(await store.journal(holder.task_id, "ties"), BEHIND)
    await asyncio.gather(*(store.change(relaying.wake_behind, each, holder.task_id) for each, _ in behind))


async def _stop(children: list[str], parent: Record, store: Store, may_take_over: bool) -> list[Record]:
    """Stop the children, and give those that may still run or have an effect."""
    still_active: list[Record] = []
    async for page in store.pages(children):
        ids = [child.task_id for child in page if child.owner or not child.success]
        stopped = await asyncio.gather(
            *(store.change(undoing.stop_child, each, parent, may_take_over) for each in ids)
        )
        still_active += [child.brief() for child in stopped if child]
    return still_active
