"""Takes a person's word on an unknown outcome, and clears away the dead letters that asked for it."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from typing import Any

from pydantic import Field

from reach_mq.admin import dead
from reach_mq.client.tracking import BrokerTracker
from reach_mq.fabric.connection import FabricConnection
from reach_mq.files.sending import send_files
from reach_mq.protocol.codec import plain
from reach_mq.protocol.errors import ConfigError, ReachError, Unavailable
from reach_mq.protocol.files import mentions_files
from reach_mq.protocol.messages import Model, Status
from reach_mq.store import settling
from reach_mq.store.base import Store
from reach_mq.store.records import Query, Record

MAX_SHARING_A_KEY = 1000


class Settlement(Model):
    """What has followed from it."""

    task_id: str
    durable: bool = Field(
        description="Otherwise its key is settled, and later tasks with that get the outcome."
    )
    new_task_id: str | None = Field(None, description="The replay that goes on from the journal.")
    undoing: bool = Field(False, description="It was cancelled or is overdue, so only its undos run.")
    still_unknown: list[str] = Field([], description="The names that must be settled before it goes on.")
    resolved: list[str] = Field([], description="The tasks that are no longer in doubt.")


async def settle(
    fabric: FabricConnection, task_id: str, *, happened: bool, result: Any = None, step: str | None = None
) -> Settlement:
    """`result` is what the effect gave, if it has `happened`."""
    store = await fabric.store()
    asked = await BrokerTracker(fabric, task_id).record()
    holder = await store.change(settling.source_of_doubt, asked) or asked
    if happened:
        result = await _storable(fabric, task_id, result)
    else:
        await store.require_upgrade("settling as failed", task_id)
    settled = await store.change(settling.settle, task_id, step, happened, result, durable=True)
    if settled is None:
        raise ReachError("task_not_found", "The task's record has just expired.", task_id=task_id)
    if refusal := settled.refusal:
        if refusal.code == "invalid_config":
            raise ConfigError(refusal.message)
        raise ReachError(refusal.code, refusal.message, task_id=task_id)
    done = Settlement(
        task_id=task_id,
        durable=bool(holder.origin),
        new_task_id=settled.new_task_id,
        undoing=settled.undoing,
        still_unknown=settled.still_unknown,
        resolved=settled.resolved,
    )
    try:
        await _remove_letters(fabric, done.resolved)
    except Unavailable as error:
        went_on = f" It goes on as {done.new_task_id}." if done.new_task_id else ""
        raise Unavailable(
            f"It is settled, but dead letters may be left: see `reach dead list`.{went_on} {error.message}",
            task_id=task_id,
        ) from None
    return done


async def _storable(fabric: FabricConnection, task_id: str, result: Any) -> Any:
    about: dict[str, Any] = {"what": "result", "code": "invalid_params"}
    limit = fabric.settings.max_message_bytes
    result = plain(result, **about, limit=limit, with_files=True, read_back=True)
    if mentions_files(result):
        await (await fabric.store()).require_upgrade("files", task_id)
        await send_files(result, fabric.storage, **about, limit=limit)
    return result


async def _remove_letters(fabric: FabricConnection, resolved: list[str]) -> None:
    store = await fabric.store()
    ids: defaultdict[str, set[str]] = defaultdict(set)
    for record in (await store.records(resolved)).values():
        ids[record.capability] |= {record.task_id, *await _refused_for(store, record)}
    for capability, task_ids in ids.items():
        with suppress(ConfigError):  # a capability that has been retired has no letters
            await dead.purge(fabric, task_ids, capability=capability)


async def _refused_for(store: Store, holder: Record) -> list[str]:
    """The tasks that came with its key while it was in doubt."""
    found = await store.find(Query(Status.FAILED, holder.capability, holder.key, limit=MAX_SHARING_A_KEY))
    return [record.task_id for record in found if settling.is_unknown(record) and not record.instance]
