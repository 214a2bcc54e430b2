"""`ctx.stream`: a child's chunks, read from the store, so that every run gets them all."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from reach_mq.background import retry_while_unavailable
from reach_mq.execution.durable.child import Child
from reach_mq.execution.durable.children import DurableChildren
from reach_mq.execution.durable.gate import Gate
from reach_mq.execution.durable.transcript import Transcript, stored_updates
from reach_mq.protocol.errors import Unavailable
from reach_mq.protocol.messages import Status, Update
from reach_mq.store import family

POLL = 0.05  # seconds between two looks at a running child whose updates go to another worker


@dataclass
class _Reading:
    child: Child
    in_step: bool
    emitted_before: int  # by the handler, outside steps
    is_catching_up: bool  # the readers may have what an earlier run made of these chunks
    seq: int = 0
    attempt: int = 0
    given: int = 0
    pending: list[Any] = field(default_factory=list)
    restarts: int = 0
    spoiled: bool = False  # the child has taken back chunks that the handler has had
    ended: bool = False

    def apply(self, update: Update) -> None:
        self.seq = update.seq
        if update.attempt > self.attempt and not update.durable and (self.given or self.pending):
            self.rewind(0)
        self.attempt = max(self.attempt, update.attempt)
        if update.kind == "chunk":
            self.pending.append(update.data)
        elif update.kind == "rewind":
            self.rewind(update.data)

    def rewind(self, standing: int) -> None:
        self.restarts += 1
        self.spoiled |= standing < self.given
        del self.pending[max(standing - self.given, 0) :]


class Streams:
    def __init__(
        self, gate: Gate, children: DurableChildren, transcript: Transcript, start_over: Callable[[int], None]
    ) -> None:
        """`start_over` ends the run. Of its chunks outside steps, the next keeps only that many."""
        self._gate, self._children, self._transcript = gate, children, transcript
        self._start_over = start_over
        self._readings: dict[str, _Reading] = {}

    async def open(self, capability: str, params: Any, options: dict[str, Any]) -> str:
        transcript, in_step = self._transcript, self._gate.within is not None
        emitted, is_catching_up = transcript.outside_steps, transcript.is_catching_up and not in_step
        child = await self._children.begin_call(capability, params, updates=True, **options)
        self._readings[child.slot] = _Reading(child, in_step, emitted, is_catching_up)
        return child.slot

    async def read(self, stream: str) -> list[Any] | None:
        await self._gate.check()
        reading = self._readings[stream]
        while not reading.pending and not reading.ended:
            if await self._await_news(reading):
                await self._conclude(reading)
        if not reading.pending:
            del self._readings[stream]
            (await self._children.reply_of(reading.child)).unwrap()
            return None
        chunks, reading.pending = reading.pending, []
        reading.given += len(chunks)
        return chunks

    async def _await_news(self, reading: _Reading) -> bool:
        """Until there are chunks. Gives whether the child has ended."""
        child = reading.child
        with child.blocking() as blocker:
            while True:
                record = None if child.reply else await child.look(blocker, wakes="run")
                await self._read_updates(reading)
                if not record or record.reply or reading.pending:
                    return not record or bool(record.reply)
                if record.status is Status.RUNNING:
                    # Its chunks cannot wake a parked task. What is due this soon keeps the run in its slot.
                    blocker.due = child.children.backend.now() + (0.5 if child.mailbox else POLL)
                await child.idling.pause(blocker, 1.0)

    async def _read_updates(self, reading: _Reading) -> None:
        child = reading.child
        if child.mailbox:  # its updates only say that the store has more
            child.mailbox.updates.forget(child.mailbox.updates.last_seq)
        async for update in stored_updates(self._gate.book.store, child.entry.task_id, reading.seq):
            reading.apply(update)
        is_news = reading.restarts > child.entry.restarts
        if reading.spoiled or (is_news and reading.is_catching_up):
            await self._give_up(reading)
        if is_news:
            child.entry.restarts = reading.restarts
            await self._gate.book.write(child.writing())
        await self._gate.check()

    async def _give_up(self, reading: _Reading) -> None:
        """What the handler has made of the void chunks cannot be taken from it, so it must start over."""
        if reading.in_step:
            raise Unavailable(
                f"The child `{reading.child.name}` started over while it streamed.", "restarted"
            )
        await self._gate.wait_for_steps()
        self._start_over(reading.emitted_before)
        await self._gate.check()

    async def _conclude(self, reading: _Reading) -> None:
        child, entry = reading.child, reading.child.entry
        reply = await child.end()
        if child.entry is not entry:  # it has been tried again, as another task
            reading.rewind(0)
            reading.seq = reading.attempt = reading.restarts = 0
        await self._read_updates(reading)
        reading.ended, seen = True, reading.given + len(reading.pending)
        if reply.ok and reply.streamed:
            reading.pending += reply.result[seen:]  # all of them, if the reply is an earlier task's
        elif reply.ok and not seen:
            earlier = await self._chunks_of_holder(child) if reply.replayed and reply.chunks else []
            reading.pending += earlier or ([] if reply.result is None else [reply.result])

    async def _chunks_of_holder(self, child: Child) -> list[Any]:
        """A step that is used again asks for its children again, and an earlier task answers for each."""
        store, reading = self._gate.book.store, _Reading(child, False, 0, False)
        holder = await retry_while_unavailable(partial(store.change, family.answered_by, child.entry.task_id))
        if holder and holder.status is Status.SUCCEEDED:  # a settled result is not what its chunks said
            async for update in stored_updates(store, holder.task_id, 0):
                reading.apply(update)
        return reading.pending
