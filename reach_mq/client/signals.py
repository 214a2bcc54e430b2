"""Sends signals and lists waits, for a client that has the store."""

from __future__ import annotations

import asyncio
import time
from datetime import UTC, datetime
from typing import Any

from pydantic_core import to_json

from reach_mq.fabric.connection import FabricConnection
from reach_mq.protocol.codec import as_text
from reach_mq.protocol.errors import ReachError
from reach_mq.protocol.given_schema import GivenSchema
from reach_mq.protocol.messages import Wait
from reach_mq.protocol.names import digest
from reach_mq.store import signals
from reach_mq.store.base import Store
from reach_mq.store.journal import BELOW, WaitEntry, home_of, named
from reach_mq.store.records import Record

VERDICT_PATIENCE = 3.0  # seconds for a worker to hold the data against a type that says more than its schema
#: The codes for a signal to a wait that is no longer open.
TOO_LATE = ("already_answered", "wait_timeout", "task_ended")


async def send_signal(
    fabric: FabricConnection, task_id: str, name: str, data: Any
) -> signals.Signalled | None:
    """`data` is plain, and its files are sent. None if there is no such task."""
    store = await fabric.store()
    await store.require_upgrade("signals", task_id)
    text, checked = to_json(data), None
    while sent := await store.change(signals.signal, task_id, name, text, checked, durable=True):
        if sent.refusal:
            raise ReachError(sent.refusal.code, sent.refusal.message, task_id=task_id)
        if sent.to_check is None:
            break
        if problem := GivenSchema(checked := sent.to_check, "type").problem(data):
            raise _misfit(task_id, name, problem)
    if sent and sent.new:
        about = {"trace_id": sent.record.trace_id, "capability": sent.record.capability}
        fabric.events.emit("signalled", task_id=task_id, name=name, **about)
    if sent and sent.verdict_at and (problem := await _verdict(store, sent.verdict_at, name, text)):
        raise _misfit(task_id, name, problem)
    return sent


def _misfit(task_id: str, name: str, problem: str) -> ReachError:
    message = f"The data does not fit the wait `{name}`, which goes on: {problem}."
    return ReachError("invalid_params", message, task_id=task_id)


async def _verdict(store: Store, origin: str, name: str, text: bytes) -> str | None:
    """Why the handler would not take the data, if it says so in time."""
    give_up_at, pause = time.monotonic() + VERDICT_PATIENCE, 0.005
    while time.monotonic() < give_up_at:
        await asyncio.sleep(pause := min(pause * 1.5, 0.1))
        wait, kept = await store.change(signals.look, origin, name)
        if wait and wait.refused and wait.refused[0] == signals.digest_of(text) and not kept:
            return wait.refused[1]
        if not wait or wait.taken:
            break
    return None


async def open_waits(store: Store, record: Record) -> list[Wait]:
    """The task's own first, and then those of its descendants."""
    found: dict[tuple[str, str], Wait] = {}
    records, seen = [record], {record.task_id}
    while records:
        looks = await asyncio.gather(*(_look(store, each) for each in records))
        found |= {(wait.task_id, wait.name): wait for waits, _ in looks for wait in waits}
        below = sorted({task_id for _, ids in looks for task_id in ids} - seen)
        seen.update(below)
        records = [each async for page in store.pages(below) for each in page]
        records.sort(key=lambda each: each.created_at)
    return list(found.values())


async def _look(store: Store, record: Record) -> tuple[list[Wait], list[str]]:
    """Its own waits, and the ids of its descendants that may have some."""
    if record.parking and record.parking.reason == "key":
        record = await store.change(signals.answering_for, record)
    if not record.journal:
        return [], []
    below = [task_id for task_id, _ in named(await store.journal(home_of(record), "ties"), BELOW)]
    if record.reply or not record.origin:
        return [], below
    stored = await store.journal(record.origin, "waits")
    names = [name for name, data in stored.items() if WaitEntry.model_validate_json(data).open]
    unanswered = await store.change(signals.unanswered, record.origin, names) if names else {}
    return [wait_of(record.task_id, name, entry) for name, entry in sorted(unanswered.items())], below


def wait_of(task_id: str, name: str, entry: WaitEntry) -> Wait:
    until = None if entry.until is None else datetime.fromtimestamp(entry.until, UTC)
    return Wait(task_id, name, entry.question, entry.data_schema, until)


def wait_key(wait: Wait) -> str:
    """It tells a wait from a later one with the same name, which may follow a timeout."""
    return digest(wait.task_id, wait.name, wait.until and wait.until.timestamp())


def question_of(wait: Wait) -> str:
    """As text for a person."""
    if wait.question is None:
        return f"Waiting for `{wait.name}`."
    return as_text(wait.question)
