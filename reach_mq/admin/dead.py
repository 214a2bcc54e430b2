"""Dead letters: reading, replaying and purging them.

A letter is acked only after its replay is confirmed, and a replay's id follows from its letter.
So an interrupted run loses nothing, and running it again repeats nothing.
"""

from __future__ import annotations

import asyncio
import base64
import heapq
import sys
import time
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing, suppress
from typing import Any, Literal, NamedTuple

from pydantic import ValidationError

from reach_mq.admin.overview import capability_names
from reach_mq.fabric.connection import FabricConnection
from reach_mq.protocol.codec import dead_letter, decode_request, original_body
from reach_mq.protocol.errors import ConfigError, Unavailable, did_you_mean
from reach_mq.protocol.messages import DeadLetter, Model, Reply, Request, Status, error_reply
from reach_mq.protocol.meta import HIDDEN, without_private_meta
from reach_mq.protocol.names import digest, is_capability, replay_id
from reach_mq.store.base import MAX_BATCH, Store
from reach_mq.store.records import UnreadableRecord
from reach_mq.store.rules import letter_is_gone
from reach_mq.store.settling import replay_of
from reach_mq.transport.base import Delivery, Message

FORCE_ADVICE = "replay with --force"  # the console words it in its own way


class Handled(Model):
    """What became of one dead letter. `new_task_id` is the replay's."""

    task_id: str
    outcome: Literal["replayed", "already_replayed", "purged", "kept", "not_found"]
    new_task_id: str | None = None
    reason: str | None = None


class _Queue(NamedTuple):
    name: str
    owner: str  # the capability whose letters it holds; empty for the fallback queue
    only: str | None  # the one capability that was asked for


async def letters(
    fabric: FabricConnection,
    *,
    capability: str | None = None,
    ids: Collection[str] | None = None,
    limit: int | None = None,
    bodies: bool = False,
    text: str = "",
) -> list[DeadLetter]:
    """Oldest first within a capability, one for each task. Without `bodies`, each `body` is empty.

    `text` is sought in the id, the key and the error, in any case.
    """
    found: dict[str, DeadLetter] = {}
    wanted = None if ids is None else set(ids)
    most = limit or (sys.maxsize if wanted is None else len(wanted))
    queues = await _queues(fabric, capability)
    async with fabric.scanning:  # two scans at once would each see half
        for queue in queues:
            if len(found) < most:
                found |= await _oldest(fabric, queue, wanted, found, most - len(found), bodies, text)
    return list(found.values())


async def _oldest(
    fabric: FabricConnection,
    queue: _Queue,
    wanted: set[str] | None,
    known: Collection[str],
    count: int,
    bodies: bool,
    text: str,
) -> dict[str, DeadLetter]:
    """The queue's `count` oldest letters, of tasks that are not yet `known`."""
    # Reading a quorum queue moves letters to its back, so the oldest may be anywhere.
    in_order = fabric.topology.queue_type != "quorum"
    may_stop_early = in_order or (wanted is not None and len(wanted) - len(known) <= count)
    found: dict[str, tuple[float, DeadLetter]] = {}

    def oldest_found() -> dict[str, tuple[float, DeadLetter]]:
        return dict(heapq.nsmallest(count, found.items(), key=lambda item: item[1][0]))

    async with aclosing(_scan(fabric, queue, wanted)) as scan:
        async for _, letter in scan:
            if letter.task_id not in known and letter.task_id not in found and _mentions(letter, text):
                since = 0 if in_order else _since(letter)
                found[letter.task_id] = since, letter if bodies else letter.model_copy(update={"body": ""})
            if may_stop_early and len(found) == count:
                break
            if len(found) > 2 * count:
                found = oldest_found()
    return {task_id: letter for task_id, (_, letter) in oldest_found().items()}


def _mentions(letter: DeadLetter, text: str) -> bool:
    places = letter.task_id, letter.idempotency_key or "", letter.error.code, letter.error.message
    return not text or any(text.casefold() in place.casefold() for place in places)


def _since(letter: DeadLetter) -> float:
    """A bare request does not say when it died, so the time when it was due stands in."""
    moment = letter.dead_at
    if not moment and isinstance(request := decode_request(original_body(letter)), Request):
        moment = request.not_before or request.created_at
    return moment.timestamp() if moment else 0


def params_of(letter: DeadLetter) -> dict[str, Any] | None:
    """None if its body is no request."""
    request = decode_request(original_body(letter))
    return None if isinstance(request, str) else request.params


async def replay(
    fabric: FabricConnection,
    ids: Collection[str] | None,
    *,
    capability: str | None = None,
    force: bool = False,
) -> list[Handled]:
    """Run the tasks again, under the same key and trace. `ids` None means all."""
    handled: dict[str, Handled] = {}
    async with aclosing(_every_letter(fabric, capability, ids)) as scan:
        async for delivery, letter in scan:
            if letter.task_id not in handled:  # a task's letter can be there twice
                handled[letter.task_id] = await _replay(fabric, delivery.message, letter, force)
            if handled[letter.task_id].outcome == "replayed":
                await _remove(fabric, delivery, letter)
    handled |= await _replayed_before(fabric, [i for i in ids or () if i not in handled], capability)
    return _with_missing(handled, ids)


async def _replayed_before(
    fabric: FabricConnection, ids: list[str], capability: str | None
) -> dict[str, Handled]:
    """Their letters are gone, so this is known only for as long as the replay's record is kept."""
    if not ids or not fabric.has_store:
        return {}
    records = await (await fabric.store()).records([replay_id(task_id) for task_id in ids])
    return {
        task_id: Handled(task_id=task_id, outcome="already_replayed", new_task_id=record.task_id)
        for task_id in ids
        if (record := records.get(replay_id(task_id))) and capability in (None, record.capability)
    }


async def purge(
    fabric: FabricConnection, ids: Collection[str] | None, *, capability: str | None = None
) -> list[Handled]:
    handled: dict[str, Handled] = {}
    async with aclosing(_every_letter(fabric, capability, ids)) as scan:
        async for delivery, letter in scan:
            await _remove(fabric, delivery, letter)
            handled[letter.task_id] = Handled(task_id=letter.task_id, outcome="purged")
    if fabric.has_store:
        await _note_as_gone(fabric, list(handled))
    return _with_missing(handled, ids)


async def _note_as_gone(fabric: FabricConnection, ids: list[str]) -> None:
    with suppress(Unavailable):  # they are purged all the same
        for start in range(0, len(ids), MAX_BATCH):
            store = await fabric.store()
            await asyncio.gather(*(store.change(letter_is_gone, i) for i in ids[start : start + MAX_BATCH]))


async def _remove(fabric: FabricConnection, delivery: Delivery, letter: DeadLetter) -> None:
    # One without a time was put there by the broker, so no worker has ended its record.
    if letter.dead_at is None and fabric.has_store:
        fields = letter.model_dump(include={"task_id", "trace_id", "capability", "status", "error"})
        await (await fabric.store()).reject(Reply(**fields))
    delivery.ack()
    if HIDDEN in letter.body and fabric.has_store:
        with suppress(UnreadableRecord):
            await (await fabric.store()).keep_for_replay(letter.task_id, None)


def _with_missing(handled: dict[str, Handled], ids: Collection[str] | None) -> list[Handled]:
    reason = "No such dead letter. `reach dead list` shows what there is."
    missing = [Handled(task_id=i, outcome="not_found", reason=reason) for i in ids or () if i not in handled]
    return [*handled.values(), *missing]


async def _replay(fabric: FabricConnection, message: Message, letter: DeadLetter, force: bool) -> Handled:
    def kept(reason: str) -> Handled:
        return Handled(task_id=letter.task_id, outcome="kept", reason=reason)

    # What the broker or 0.1.0 has put there still has its private meta, which `letter` does not show.
    original = decode_request(original_body(whole) if (whole := _as_letter(message)) else message.body)
    if isinstance(original, str):
        return kept(f"{original} Publish a corrected task, and purge this one.")
    store, key = await fabric.store(), original.idempotency_key or letter.task_id
    task_id = replay_id(letter.task_id)
    earlier = (await store.records([task_id])).get(task_id)
    if earlier and earlier.status is not Status.QUEUED:  # an interrupted run got this far
        return Handled(task_id=letter.task_id, outcome="replayed", new_task_id=task_id)
    if await fabric.transport.depth(fabric.topology.shared_queue(letter.capability)) is None:
        return kept(f"`{letter.capability}` has no queue. Start a worker for it first.")
    meta = await _whole_meta(store, letter, original)
    if (lost := set(_hidden_keys(original)) - meta.keys()) and not force:
        return kept(
            f"Its meta `{min(lost):.100}` was kept only as long as its record. "
            f"Send the task anew, or, to do without that, {FORCE_ADVICE}."
        )
    if await store.in_doubt(letter.capability, key, forgive=force) and not force:
        return kept(f"It may already have had its effect. If you know that it did not, {FORCE_ADVICE}.")
    original.capability, original.trace_id, original.meta = letter.capability, letter.trace_id, meta or None
    request = replay_of(original, letter.task_id, time.time())
    await store.enqueue(request)
    if not await fabric.publisher.send(fabric.publisher.message_for(request)):
        return kept(f"`{letter.capability}` is bound to no queue. Start a worker for it first.")
    fabric.events.about(request, "created")
    return Handled(task_id=letter.task_id, outcome="replayed", new_task_id=task_id)


def _hidden_keys(original: Request) -> list[str]:
    keys = (original.model_extra or {}).get(HIDDEN)
    return [str(key) for key in keys] if isinstance(keys, list) else []


async def _whole_meta(store: Store, letter: DeadLetter, original: Request) -> dict[str, str]:
    record = (await store.records([letter.task_id])).get(letter.task_id) if _hidden_keys(original) else None
    return (original.meta or {}) | (record.private_meta or {} if record else {})


async def _queues(fabric: FabricConnection, capability: str | None) -> list[_Queue]:
    """Where letters may be. The fallback queue, which any capability's can reach, comes last."""
    names = await capability_names(fabric)
    if (
        capability
        and capability not in names
        and not (
            is_capability(capability) and await fabric.transport.depth(fabric.topology.dead_queue(capability))
        )
    ):
        raise ConfigError(
            f"No capability `{capability:.120}`.{did_you_mean(capability, names)}", "capability_not_found"
        )
    own = [
        _Queue(fabric.topology.dead_queue(name), name, capability)
        for name in ([capability] if capability else names)
    ]
    return [*own, _Queue(fabric.topology.dead_fallback, "", capability)]


async def _every_letter(
    fabric: FabricConnection, capability: str | None, ids: Collection[str] | None
) -> AsyncGenerator[tuple[Delivery, DeadLetter]]:
    """A task's letter can be there twice, so its queue and the parking queue are read to their ends."""
    wanted = None if ids is None else set(ids)
    seen: set[str] = set()
    queues = await _queues(fabric, capability)
    async with fabric.scanning:  # two scans at once would each see half
        for queue in queues:
            if queue.owner and seen == wanted:
                continue
            async with aclosing(_scan(fabric, queue, wanted)) as scan:
                async for delivery, letter in scan:
                    seen.add(letter.task_id)
                    yield delivery, letter


async def _scan(
    fabric: FabricConnection, queue: _Queue, wanted: set[str] | None
) -> AsyncGenerator[tuple[Delivery, DeadLetter]]:
    """Only what is there now is read, or a replay that fails again would be met for ever."""
    async with aclosing(fabric.transport.browse(queue.name)) as deliveries:
        async for delivery in deliveries:
            letter = _read(delivery.message, queue.owner)
            if queue.only in (None, letter.capability) and (wanted is None or letter.task_id in wanted):
                yield delivery, letter


def _as_letter(message: Message) -> DeadLetter | None:
    with suppress(ValidationError):
        letter = DeadLetter.model_validate_json(message.body)
        if "type" in letter.model_fields_set:
            return letter
    return None


def _read(message: Message, capability: str) -> DeadLetter:
    if letter := _as_letter(message):
        if letter.encoding == "utf-8":
            letter.body = without_private_meta(letter.body.encode()).decode()
        return letter
    # A bare request: too large to wrap, or parked by the ladder.
    headers = {name: str(value) for name, value in (message.headers or {}).items()}
    decoded = decode_request(message.body)
    request = Request() if isinstance(decoded, str) else decoded
    request.task_id = (
        headers.get("reach-task-id") or request.task_id or digest(base64.b64encode(message.body).decode())
    )
    request.capability = capability or message.routing_key.encode(errors="replace").decode()
    reply = error_reply(
        request,
        next((status for status in Status if status == headers.get("reach-status")), Status.REJECTED),
        headers.get("reach-code", "capability_not_found"),
        headers.get("reach-reason", "Its queue was gone when its delay ended."),
    )
    return dead_letter(reply, request.idempotency_key, message.body).model_copy(update={"dead_at": None})
