"""Keeps the files of a task that waits: those in its params, journal, signals, undos and children's results."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import suppress

from pydantic_core import from_json, to_json

from reach_mq.files.storage import Storage
from reach_mq.protocol.errors import FileGone, ReachError
from reach_mq.protocol.files import SIGN, references
from reach_mq.protocol.log import get_logger
from reach_mq.settings import Settings
from reach_mq.store.base import Store
from reach_mq.store.journal import children_in
from reach_mq.store.records import Record

log = get_logger("reach_mq.worker")

AFTER_A_FAILURE = 600.0
CHILDREN_AT_ONCE = 32


def renewal_interval(settings: Settings) -> float:
    return settings.files_ttl / 4


async def renew_files_of(record: Record, store: Store, storage: Storage, interval: float) -> float:
    """Gives the seconds until the next renewal."""
    from reach_mq.files.sending import renew_files  # few programs need it

    try:
        async for text in _all_that_it_holds(record, store):
            for reference in references(from_json(text)) if SIGN in text else ():
                with suppress(FileGone):  # its handler is told, if it still needs that one
                    await renew_files(reference, storage)
    except ReachError as error:
        log.warning("a waiting task's files were not renewed", task_id=record.task_id, reason=error.message)
        return min(interval / 4, AFTER_A_FAILURE)
    return interval


async def _all_that_it_holds(record: Record, store: Store) -> AsyncIterator[bytes]:
    if record.parking:
        yield await store.envelope(record.task_id) or b""
    for home in {record.task_id, record.origin or record.task_id} if record.journal else ():
        ties = await store.journal(home, "ties")
        for entries in (await store.journal(home, "outputs"), await store.journal(home, "waits"), ties):
            for text in entries.values():
                yield text
        children = [entry.task_id for entry in children_in(ties)]
        async for page in store.pages(children, CHILDREN_AT_ONCE):
            for child in page:
                yield to_json(child.success.result) if child.success else b""
