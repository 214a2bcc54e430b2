"""One child of a durable run: how it is found again or started, and how its end is awaited."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from reach_mq.background import TICK, retry_while_unavailable
from reach_mq.client.inbox import Mailbox
from reach_mq.execution.children import Children
from reach_mq.execution.durable.gate import Gate
from reach_mq.execution.durable.idling import LINGER, Blocker, Idling
from reach_mq.fabric.foreign import may_be_foreign
from reach_mq.history import spans
from reach_mq.protocol.codec import encode
from reach_mq.protocol.messages import Reply, Request, Status, TaskError, rejection
from reach_mq.protocol.names import digest
from reach_mq.store import family, runs
from reach_mq.store.journal import CHILD, ChildEntry, Writing
from reach_mq.store.parts import Envelope
from reach_mq.store.records import Record
from reach_mq.store.settling import is_unknown

LONGEST_PAUSE = 2.0  # between two looks at a child whose reply should come by itself


@dataclass(eq=False, kw_only=True)
class Child:
    """It may be tried several times, each time as a task with a new id and the same key."""

    gate: Gate
    idling: Idling
    children: Children
    slot: str  # its place in the journal, which is the same on every run
    request: Request  # as the handler has asked for it
    given_id: str | None
    require_agent: bool
    wants_reply: bool
    entry: ChildEntry = field(init=False)
    mailbox: Mailbox | None = None  # if this run has started it
    reply: Reply | None = None
    is_recent: bool = False  # it had not ended before this run
    _blockers: set[Blocker] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._book, self._fabric = self.gate.book, self.children.backend.fabric

    @property
    def name(self) -> str:
        return self.request.step or self.request.capability

    async def take_up(self) -> None:
        entry = self._book.read(ChildEntry, "ties", CHILD + self.slot)
        if not entry or entry.spent:
            await self._start(entry.tries + 1 if entry else 0)
            return
        self.entry, self.reply = entry, entry.failure
        if not entry.failure and entry.by != self._book.record.task_id:
            await self._adopt()

    async def _adopt(self) -> None:
        """An earlier task with this key has started it. If it has failed since, nobody has gone on from that."""
        record = await retry_while_unavailable(partial(self._book.store.record, self.entry.task_id))
        if not record or (record.reply and not record.reply.ok):
            await self._start(self.entry.tries + 1)
        elif record.reply:
            self.reply = record.reply
        else:
            self.entry.by = self._book.record.task_id
            await self._book.change(runs.adopt_child, self.writing(), record.task_id, self.request.attached)
            await self.gate.check()

    def writing(self) -> Writing:
        return Writing().put("ties", CHILD + self.slot, self.entry)

    async def _start(self, tries: int) -> None:
        request = self.request.model_copy()
        request.task_id = self.given_id or digest("child", self._book.origin, self.slot, tries)
        self.entry = ChildEntry(
            task_id=request.task_id,
            capability=request.capability,
            name=self.name,
            by=self._book.record.task_id,
            tries=tries,
            restarts=-1 if tries else 0,
        )
        self.is_recent, self.reply, self.mailbox = True, None, None
        try:
            await self.children.check(request)
            await self._create(request)
        except TaskError as error:
            self.entry.refused, self.reply = True, error.reply
        await self.gate.check()

    async def _create(self, request: Request) -> None:
        backend, fabric = self.children.backend, self._fabric
        request.batch, request.live = self.wants_reply, self.wants_reply and not request.attached
        request.not_before = request.not_before if fabric.pace else None
        with spans.sending(request):
            pool = await retry_while_unavailable(partial(self._choose_pool, request))
            if self.wants_reply:
                self.mailbox = await retry_while_unavailable(partial(backend.inbox.expect, request.task_id))
                self.mailbox.listener = self._hear
            envelope = Envelope(request=request, reply_to=self.mailbox and backend.inbox.queue, pool=pool)
            providers = fabric.directory.providers.get(request.capability)
            keep_params = bool(providers and providers.keep_params)
            self.entry.capability = request.capability
            await self.gate.check()
            fabric.events.about(request, "created")
            if await self._book.change(runs.start_child, self.writing(), envelope, keep_params) is False:
                self._book.note("ties", CHILD + self.slot, None)
                message = "This `task_id` was used for another capability or other params. Use a new one."
                raise rejection(request, "idempotency_conflict", message)

    async def _choose_pool(self, request: Request) -> str | None:
        routing = self.children.backend.routing
        try:
            pool = await routing.choose_pool(
                request, require_agent=self.require_agent, fail_fast=request.attached
            )
            await routing.require_queue(request)
        except TaskError as error:
            self._fabric.events.about(request, "finished", status=error.reply.status, code=error.code)
            raise
        return pool

    def _hear(self) -> None:
        if self.request.updates or (self.mailbox and self.mailbox.reply):
            for blocker in self._blockers:
                blocker.wake()

    @contextmanager
    def blocking(self, *, holds: bool = False) -> Iterator[Blocker]:
        task_id, children = self.entry.task_id, self.children
        holds |= self.gate.within is not None
        blocker = Blocker("child", f"child {self.name}", holds=holds, has_mailbox=self.mailbox is not None)
        self._blockers.add(blocker)
        try:
            with self.idling.blocked(blocker), children.awaiting(task_id, self.entry.capability, holds=holds):
                yield blocker
        finally:
            self._blockers.discard(blocker)

    async def end(self, *, holds: bool = False) -> Reply:
        """Its reply. An unknown outcome stops the run instead, since it must not pass for a refusal."""
        while not self.reply:
            entry = self.entry
            with self.blocking(holds=holds) as blocker:
                pause = TICK
                if self.mailbox and not self.mailbox.reply:
                    await self.idling.pause(blocker, pause)
                while (record := await self.look(blocker)) and not record.reply:
                    pause = min(2 * pause, LONGEST_PAUSE)
                    await self.idling.pause(blocker, pause if self.mailbox else None)
            if record and not is_unknown(record):
                self.reply = record.reply
            elif record:
                await self._stop_unless_settled()
            if not self.reply and self.entry is entry:
                self.wants_reply = True
                await self._start(entry.tries + 1)
        return self.reply

    async def look(self, blocker: Blocker, wakes: Literal["end", "run"] = "end") -> Record | None:
        """Its record. None if it must be started again, because no reply can come."""
        store, task_id, now = self._book.store, self.entry.task_id, self._fabric.now
        if self.mailbox and not self.idling.leaving:
            record = await retry_while_unavailable(partial(store.record, task_id))
        else:
            record = await retry_while_unavailable(partial(store.change, family.watch, task_id, wakes))
        if record and not record.reply and self.mailbox and self.mailbox.reply:
            record = await self.note_reply(self.mailbox.reply)
        elif record and record.is_overdue(now()):
            record = await retry_while_unavailable(partial(store.review, task_id))
        await self.gate.check()
        if not record or record.reply:
            return record
        if not record.instance and await self._may_be_foreign():
            if not self.mailbox and not record.parking:
                return None
            blocker.holds = True
        self.is_recent = True
        blocker.due = record.deadline and max(record.deadline, now() + TICK)
        is_delayed = (record.not_before or 0) > now() + LINGER
        blocker.slow = record.status is Status.WAITING or is_delayed or not self.mailbox
        if (ours := self._book.record.place) and (its := record.place):
            blocker.in_own_group = (ours.capability, ours.group) == (its.capability, its.group)
            blocker.slow |= blocker.in_own_group
        return record

    async def note_reply(self, reply: Reply) -> Record | None:
        reply = reply.model_copy(update={"task_id": self.entry.task_id})
        return await retry_while_unavailable(partial(self._book.store.change, family.note_reply, reply))

    async def _may_be_foreign(self) -> bool:
        """An agent in another language has no store. It only answers the worker that has started the child."""
        return await may_be_foreign(self._fabric.directory, self._book.store, self.entry.capability)

    async def _stop_unless_settled(self) -> None:
        writing, task_id = Writing(request=encode(self._book.envelope)), self.entry.task_id
        if unknown := await self._book.change(runs.stop_for_child, writing, task_id, self.name):
            message = f"Its child {task_id} has ended as `outcome_unknown`, so a `--result` is the value of {unknown}."
            self.gate.halt("outcome_unknown", message)
        await self.gate.check()
