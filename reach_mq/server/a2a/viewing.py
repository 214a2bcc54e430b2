"""A task as A2A shows it. Nothing is kept here: each view is made from the store."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from itertools import count, groupby
from typing import Any

from a2a import types
from a2a.types import TaskState
from pydantic_core import to_jsonable_python

from reach_mq.client.signals import open_waits, question_of, wait_key
from reach_mq.protocol.a2a_parts import data_part, parts_for
from reach_mq.protocol.errors import Unavailable
from reach_mq.protocol.messages import Status, Update, Wait
from reach_mq.server.a2a.visit import Visit, context_of
from reach_mq.server.chunks import Chunks
from reach_mq.store.records import Record

ARTIFACT = "result"
_ENDS = {
    Status.SUCCEEDED: TaskState.TASK_STATE_COMPLETED,
    Status.REJECTED: TaskState.TASK_STATE_REJECTED,
    Status.CANCELLED: TaskState.TASK_STATE_CANCELED,
}

Event = types.Task | types.TaskStatusUpdateEvent | types.TaskArtifactUpdateEvent


class View:
    """The task has one artifact. Its chunks are appended to it, and its result then takes their place."""

    def __init__(self, visit: Visit, record: Record) -> None:
        self._visit, self._record, self._waits = visit, record, list[Wait]()
        self._tracker = visit.backend.track(record.task_id)
        self._ids: dict[str, Any] = {"task_id": record.task_id, "context_id": context_of(record)}
        self._chunks, self._read = Chunks(visit.fabric.settings.max_message_bytes), 0
        self._has_artifact = False
        self._asks = False  # the reader has been told so, and progress beside the wait must not hide it

    @classmethod
    async def of(cls, visit: Visit, record: Record) -> View:
        """With the task's open waits."""
        view = cls(visit, record)
        await view._take(record)
        return view

    @property
    def state(self) -> TaskState:
        record = self._record
        if record.reply:
            return _ENDS.get(record.status, TaskState.TASK_STATE_FAILED)
        if self._waits:
            return TaskState.TASK_STATE_INPUT_REQUIRED
        has_begun = record.instance or record.status is not Status.QUEUED
        return TaskState.TASK_STATE_WORKING if has_begun else TaskState.TASK_STATE_SUBMITTED

    @property
    def has_ended(self) -> bool:
        return self._record.reply is not None

    @property
    def is_at_rest(self) -> bool:
        return self.has_ended or bool(self._waits)

    async def look(self) -> None:
        await self._take(await self._tracker.record())

    async def _take(self, record: Record) -> None:
        waits = [] if record.reply else await open_waits(await self._visit.fabric.store(), record)
        self._record, self._waits = record, await self._visit.visitor.waits_shown(record.task_id, waits)

    async def wait_for_end_or_input(self) -> None:
        """Until the task ends or needs input. It is left as it stands if the caller goes or the gateway stops."""
        follower = self._tracker.follower()
        for looks in count():
            if self.is_at_rest or await self._visit.is_over():
                return
            await self._tracker.pause(follower, looks)
            with suppress(Unavailable):  # an outage ends no wait that has begun
                await self.look()

    async def task(self, *, with_artifact: bool = True) -> types.Task:
        record = self._record
        task = types.Task(id=record.task_id, context_id=context_of(record), status=await self._status())
        task.metadata.update({"skill": record.capability, "traceId": record.trace_id})
        if with_artifact:
            if not (parts := await self._result()):
                async for update in self._unread():
                    self._chunks.take(update)
                parts = self._chunk_parts()
            task.artifacts.extend([_artifact(parts)] if parts else [])
            self._has_artifact = bool(parts)
        return task

    async def events(self, *, until_input: bool) -> AsyncIterator[Event]:
        """The task as it stands, and then what happens to it."""
        follower = self._tracker.follower(with_updates=True)
        yield await self.task()
        told, looks = self._status_key(), 0
        is_done = self.is_at_rest if until_input else self.has_ended
        while not is_done and not self._visit.gateway_stops:
            await self._tracker.pause(follower, looks := looks + 1)
            with suppress(Unavailable):
                # The updates are read after the record, so all that came before its status is among them.
                await self.look()
                async for event in self._news():
                    yield event
                    looks = 0
                if told != self._status_key():
                    if parts := await self._result():
                        yield self._artifact_event(parts, append=False, last_chunk=True)
                    yield types.TaskStatusUpdateEvent(**self._ids, status=await self._status())
                told, is_done = self._status_key(), self.is_at_rest if until_input else self.has_ended

    def _status_key(self) -> tuple[TaskState, list[str]]:
        return self.state, list(map(wait_key, self._waits))

    async def _unread(self) -> AsyncIterator[Update]:
        async for update in self._tracker.stored_updates(self._read):
            await self._visit.visitor.grant_files(update.data)  # first, so that an outage loses no update
            self._read = update.seq
            yield update

    async def _news(self) -> AsyncIterator[Event]:
        async for update in self._unread():
            if self._chunks.take(update):
                yield self._artifact_event(self._chunk_parts() or [types.Part(text="")], append=False)
            elif update.kind == "chunk":
                yield self._artifact_event(self._parts([update.data]), append=self._has_artifact)
            elif update.kind == "progress" and (text := update.data.get("message")) and not self._asks:
                message = self._message(f"progress-{update.seq}", types.Part(text=str(text)))
                status = types.TaskStatus(state=TaskState.TASK_STATE_WORKING, message=message)
                yield types.TaskStatusUpdateEvent(**self._ids, status=status)

    def _artifact_event(self, parts: list[types.Part], **how: Any) -> types.TaskArtifactUpdateEvent:
        self._has_artifact = True
        return types.TaskArtifactUpdateEvent(**self._ids, artifact=_artifact(parts), **how)

    async def _result(self) -> list[types.Part]:
        if not (reply := self._record.reply) or reply.result is None:
            return []
        await self._visit.visitor.grant_files(reply.result)
        return self._parts(reply.result if reply.streamed else [reply.result])

    def _chunk_parts(self) -> list[types.Part]:
        kept, count = self._chunks.kept, self._chunks.count
        note = f"\n[Only the first {len(kept)} of {count} chunks fit into REACH_MAX_MESSAGE_BYTES.]"
        return self._parts(kept if len(kept) == count else [*kept, note])

    def _parts(self, values: Iterable[Any]) -> list[types.Part]:
        """A run of texts, such as a model's tokens, is one part."""
        joined: list[Any] = []
        for are_texts, run in groupby(values, lambda value: isinstance(value, str)):
            alike = list(run)
            joined += ["".join(alike)] if are_texts else alike
        return [part for value in joined for part in parts_for(value, self._visit.url_of)]

    async def _status(self) -> types.TaskStatus:
        status, self._asks = types.TaskStatus(state=self.state), bool(self._waits)
        status.timestamp.FromDatetime(timestamp_of(self._record))
        if self._record.reply and (error := self._record.reply.error):
            said = types.Part(text=f"{error.code}: {error.message}")
            details = data_part({"error": error.model_dump(mode="json", exclude_none=True)})
            status.message.CopyFrom(self._message("error", said, details))
        elif waits := self._waits:
            said = types.Part(text="\n".join(map(question_of, waits)))
            listed = [{"id": wait_key(wait), **to_jsonable_python(wait)} for wait in waits]
            await self._visit.visitor.grant_files(listed)
            name = "-".join(map(wait_key, waits[:4]))
            status.message.CopyFrom(self._message(name, said, *self._parts([{"waits": listed}])))
        return status

    def _message(self, name: str, *parts: types.Part) -> types.Message:
        message_id = f"{self._record.task_id}-{name}"
        return types.Message(**self._ids, message_id=message_id, role=types.Role.ROLE_AGENT, parts=parts)


def timestamp_of(record: Record) -> datetime:
    return datetime.fromtimestamp(record.updated_at or record.created_at, UTC)


def _artifact(parts: list[types.Part]) -> types.Artifact:
    return types.Artifact(artifact_id=ARTIFACT, name=ARTIFACT, parts=parts)
