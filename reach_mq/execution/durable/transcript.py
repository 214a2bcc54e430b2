"""The updates of a durable task. Each is stored before it is sent, so a later run knows what its readers have."""

from __future__ import annotations

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from functools import partial
from typing import Any

from pydantic_core import to_json

from reach_mq.background import retry_while_unavailable
from reach_mq.execution.durable.book import Book
from reach_mq.execution.durable.gate import RunningStep
from reach_mq.execution.durable.standing import Standing
from reach_mq.execution.updates import BACKLOG_BYTES, BATCH_BYTES, Audience
from reach_mq.fabric.connection import FabricConnection
from reach_mq.protocol.messages import Update, UpdateKind
from reach_mq.store import runs
from reach_mq.store.base import Store
from reach_mq.store.journal import CHECKPOINT, CHUNKS, Checkpoint, ChunksEntry, Span, Writing, named

PAGE = 256


async def stored_updates(
    store: Store, task_id: str, after: int, last: int | None = None
) -> AsyncIterator[Update]:
    while limit := PAGE if last is None else min(PAGE, last - after):
        page = await retry_while_unavailable(partial(store.updates, task_id, after, limit))
        for update in page:
            after = update.seq
            yield update
        if len(page) < limit or (last is not None and after >= last):
            return


class Transcript:
    """What the handler adds waits in a queue. All else happens in turns, each of which first sends that queue."""

    def __init__(self, book: Book, fabric: FabricConnection, audience: Audience) -> None:
        self._book, self._fabric, self.audience = book, fabric, audience
        self._request = book.envelope.request
        self._standing = Standing(Checkpoint(task_id=self._request.task_id))
        self._seq = self._steps = 0  # the last update's number, and the last `ChunksEntry`'s
        self._waiting: deque[tuple[UpdateKind, Any, str | None, int]] = deque()
        self._backlog = 0
        self._batch: list[Update] = []
        self._batch_size = 0
        self._spans: defaultdict[str, list[Span]] = defaultdict(list)  # of the running steps
        self._has_chunks: set[str] = set()
        self._void: set[str] = set()  # steps that have failed, and whose chunks have yet to be taken back
        self._turn = asyncio.Lock()
        self._sending_soon = self.used = False
        self.outside_steps = 0  # how many chunks this run has emitted there
        self._sent_by_earlier_runs = 0

    @property
    def chunks(self) -> int:
        return self._standing.chunks

    @property
    def is_catching_up(self) -> bool:
        """Whether an earlier run has emitted more outside steps than this one has so far."""
        return self.outside_steps < self._sent_by_earlier_runs

    @property
    def behind(self) -> bool:
        return self._backlog > BACKLOG_BYTES or self.audience.behind

    async def load(self) -> None:
        """Find out what the readers have, and take back what does not stand."""
        book, task_id = self._book, self._request.task_id
        saved = book.read(Checkpoint, "outputs", CHECKPOINT)
        saved = saved if saved and saved.task_id == task_id else Checkpoint(task_id=task_id)
        void_from, self.audience.delivered = saved.void_from, saved.delivered
        standing = self._standing = Standing(saved if void_from is None else Checkpoint(task_id=task_id))
        for name, data in named(book.part("outputs"), CHUNKS):
            entry = ChunksEntry.model_validate_json(data)
            self._steps = max(self._steps, entry.number)
            if entry.number > standing.checkpoint.steps:
                standing.finished[name] = _count(name, entry.spans)
        await self._read_on(standing.checkpoint.seq, saved.delivered)
        stand = standing.before_first(lambda step: step not in standing.finished)
        if void_from is not None:
            stand = min(stand, standing.before_outside_steps(void_from))
        if stand < standing.chunks:
            await self._send("rewind", stand)
            await self._store_batch()
        if void_from is not None:
            await book.write(self._with_checkpoint(Writing()))
        self._sent_by_earlier_runs = standing.outside_steps

    async def _read_on(self, after: int, delivered: int) -> None:
        self._seq, start = after, min(after, delivered) if self.audience.listens else after
        async for update in stored_updates(self._book.store, self._request.task_id, start):
            if update.seq > delivered:  # its run may have died between storing and sending it
                self.audience.send(update)
            if update.seq > after:
                self._seq = update.seq
                self._standing.apply(update)

    def add(self, kind: UpdateKind, data: Any, step: str | None = None) -> None:
        if kind == "chunk" and step:
            self._has_chunks.add(step)
        elif kind == "chunk":
            self.outside_steps += 1
            if self.outside_steps <= self._sent_by_earlier_runs:
                return
        size = len(to_json(data))
        self._waiting.append((kind, data, step, size))
        self._backlog += size
        if not self._sending_soon:
            self._sending_soon = True
            self._in_turn(None)

    async def void(self, steps: Iterable[str]) -> None:
        """Their chunks are taken back only if the handler goes on. Otherwise its readers get its error."""

        async def note() -> None:
            self._void |= failed
            for step in failed:
                self._spans.pop(step, None)

        if failed := {step for step in steps if step in self._has_chunks or step in self._standing.finished}:
            await self._in_turn(note)

    async def finish(self, running: RunningStep, writing: Writing) -> None:
        """Record a step's value, with where its chunks are."""

        async def record() -> None:
            entry = ChunksEntry(number=self._steps + 1, spans=self._spans.pop(running.name, []))
            self._steps, self._standing.finished[running.name] = (
                entry.number,
                _count(running.name, entry.spans),
            )
            self._hand_up(entry, running.outer)
            await self._take_back()
            await self._store_batch()
            # It is written within the turn, or the next checkpoint could count on a step that is not recorded.
            await self._book.write(
                self._with_checkpoint(writing.put("outputs", CHUNKS + running.name, entry))
            )

        await (self._in_turn(record) if running.name in self._has_chunks else self._book.write(writing))

    async def replay(self, step: str, outer: RunningStep | None) -> None:
        """Send those chunks of a finished step that the readers do not have."""

        async def send_owed(entry: ChunksEntry) -> None:
            await self._take_back()
            self._hand_up(entry, outer)
            had = Counter({span.step: self._standing.in_tail[span.step] for span in entry.spans})
            for span in (each for each in entry.spans if each.step in self._standing.finished):
                skipped = min(had[span.step], span.last - span.first + 1)
                had[span.step] -= skipped
                await self._send_again(span.task_id, span.first + skipped, span.last)

        if entry := self._book.read(ChunksEntry, "outputs", CHUNKS + step):
            await self._in_turn(partial(send_owed, entry))

    async def conclude(self) -> None:
        """The handler has returned."""
        if self.used:
            await self._in_turn(self._take_back)

    async def close(self, *, runs_again: bool, void_from: int | None) -> None:
        if self.used:
            await self._in_turn(None)
        await self.audience.drain()
        if (runs_again and self.used) or void_from is not None:
            self._standing.checkpoint.void_from = void_from
            await self._in_turn(lambda: self._book.write(self._with_checkpoint(Writing())))

    def _in_turn(self, work: Callable[[], Awaitable[None]] | None) -> asyncio.Future[None]:
        """It goes on if its caller is cancelled, since half of a turn would lose chunks."""

        async def take_turn() -> None:
            async with self._turn:
                self._sending_soon = False
                for _ in range(len(self._waiting)):
                    await self._send_next()
                await self._store_batch()
                if work:
                    await work()
                    await self._store_batch()

        self.used = True
        return asyncio.shield(self._fabric.background.spawn(take_turn()))

    async def _send_next(self) -> None:
        kind, data, step, size = self._waiting.popleft()
        self._backlog -= size
        if kind != "progress":
            await self._take_back()
        await self._send(kind, data, step, size)
        if step:
            spans = self._spans[step]
            if spans and (last := spans[-1]).step == step and last.last == self._seq - 1:
                last.last = self._seq
            else:
                spans.append(Span(step=step, task_id=self._request.task_id, first=self._seq, last=self._seq))

    async def _take_back(self) -> None:
        """Rewind to the first chunk of a step that has failed. Other branches' chunks after it are sent again."""
        void, self._void, standing = self._void, set(), self._standing
        if not void or (stand := standing.before_first(void.__contains__)) == standing.chunks:
            return
        others = [
            seq for step, seq in standing.tail[stand - standing.checkpoint.chunks :] if step not in void
        ]
        await self._send("rewind", stand)
        await self._store_batch()
        for seq in others:
            await self._send_again(self._request.task_id, seq, seq)

    async def _send_again(self, task_id: str, first: int, last: int) -> None:
        async for update in stored_updates(self._book.store, task_id, first - 1, last):
            await self._send("chunk", update.data, update.step, len(to_json(update.data)))

    async def _send(self, kind: UpdateKind, data: Any, step: str | None = None, size: int = 0) -> None:
        self._seq += 1
        update = Update(
            seq=self._seq, attempt=self._request.attempt, kind=kind, data=data, durable=True, step=step
        )
        self._standing.apply(update)
        self._batch.append(update)
        self._batch_size += size + 100
        if self._batch_size > BATCH_BYTES:
            await self._store_batch()

    async def _store_batch(self) -> None:
        batch, self._batch, self._batch_size = self._batch, [], 0
        is_stored = await self._book.change(runs.add_updates, batch) if batch else None
        if is_stored:
            for update in batch:
                self.audience.send(update)

    def _hand_up(self, entry: ChunksEntry, outer: RunningStep | None) -> None:
        """A later run skips the outer step as a whole, so that one answers for the chunks within it."""
        if outer:
            self._has_chunks.add(outer.name)
            self._spans[outer.name] += [span.model_copy() for span in entry.spans]

    def _with_checkpoint(self, writing: Writing) -> Writing:
        if not self._void:
            self._standing.move_checkpoint(self._seq, self._steps)
        self._standing.checkpoint.delivered = self.audience.delivered
        return writing.put("outputs", CHECKPOINT, self._standing.checkpoint)


def _count(step: str, spans: Iterable[Span]) -> int:
    return sum(span.last - span.first + 1 for span in spans if span.step == step)
