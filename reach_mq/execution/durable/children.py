"""The children of one run of a durable handler. Each has a slot in the journal, by which every run finds it."""

from __future__ import annotations

import asyncio
import itertools
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from reach_mq.background import retry_while_unavailable
from reach_mq.client.task import Task
from reach_mq.client.tracking import BrokerTracker
from reach_mq.directory.views import Capability
from reach_mq.execution.child_keys import ChildKeys
from reach_mq.execution.children import Children
from reach_mq.execution.durable.child import Child
from reach_mq.execution.durable.gate import Gate, RunningStep, used_twice
from reach_mq.execution.durable.idling import Idling
from reach_mq.fabric.foreign import has_foreign_agent
from reach_mq.protocol.codec import encode
from reach_mq.protocol.errors import ConfigError
from reach_mq.protocol.messages import Reply, Request, TaskError, with_storage
from reach_mq.protocol.meta import tenant_of
from reach_mq.protocol.names import digest
from reach_mq.store import runs
from reach_mq.store.base import MAX_BATCH
from reach_mq.store.journal import CHILD, UNDO, UNDO_NAME, Writing
from reach_mq.store.parts import Envelope
from reach_mq.store.settling import is_unknown


@dataclass
class _Scope:
    """The handler, or one step. A later run skips a finished step, so its children must not count among others."""

    keys: ChildKeys
    ticket: str
    slots: set[str] = field(default_factory=set)
    steps: set[tuple[str, str, str | None]] = field(default_factory=set)  # the `step`s that have not failed


class _Submitted(Task):
    def __init__(self, child: Child, children: DurableChildren) -> None:
        task_id, fabric = child.entry.task_id, child.children.backend.fabric
        super().__init__(task_id, BrokerTracker(fabric, task_id, None, child.mailbox))
        self._child, self._children = child, children

    async def result(self, timeout: float | None = None) -> Reply:
        async with asyncio.timeout(timeout):
            await self._child.gate.check()
            # A suspension would start the timeout again.
            return await self._children.reply_of(self._child, holds=timeout is not None)


class DurableChildren:
    def __init__(self, children: Children, gate: Gate, idling: Idling) -> None:
        self._children, self._gate, self._book, self._idling = children, gate, gate.book, idling
        self._parent, self._fabric = gate.book.envelope.request, children.backend.fabric
        self._scopes: dict[RunningStep | None, _Scope] = {}
        self._unreceived: dict[Child, _Scope] = {}
        self._submitted: dict[str, Child] = {}

    async def call(self, capability: str, params: Any, **options: Any) -> Reply:
        try:
            child = await self.begin_call(capability, params, **options)
        except TaskError as error:
            return error.reply
        try:
            return await self.reply_of(child)
        except BaseException:
            self.abandon(child)
            raise

    async def begin_call(
        self, capability: str, params: Any, *, timeout: float | None = None, **options: Any
    ) -> Child:
        """Raises `TaskError` if it is refused."""
        self._children.attached = True
        return await self._begin(capability, params, timeout=timeout, attached=True, **options)

    async def submit(
        self, capability: str, params: Any, *, expires: float | None = None, **options: Any
    ) -> Task:
        if "transaction" in options:
            raise ConfigError(
                "A durable handler's child is in its journal, and cannot be in a transaction too. "
                "Within a step, submit with a client and `idempotency_key=ctx.key(name)`."
            )
        child = await self._begin(capability, params, timeout=expires, **options)
        self._submitted[child.entry.task_id] = child
        return _Submitted(child, self)

    async def discover(self, prefix: str) -> list[Capability]:
        return await self._children.discover(prefix)

    async def within_reach(self) -> list[Capability]:
        return await self._children.within_reach()

    async def _begin(
        self, capability: str, params: Any, *, require_agent: bool = False, reply: bool = True, **options: Any
    ) -> Child:
        await self._gate.enter()
        request, scope = await self._children.build(capability, params, **options), self._scope()
        if request.step and _step_of(request) in scope.steps:
            raise used_twice(request.step)
        request.idempotency_key = request.idempotency_key or scope.keys.take(request)
        slots = (digest(scope.ticket, capability, request.key, use) for use in itertools.count())
        child = Child(
            gate=self._gate,
            idling=self._idling,
            children=self._children,
            slot=next(slot for slot in slots if slot not in scope.slots),
            request=request,
            given_id=request.task_id if options.get("task_id") else None,
            require_agent=require_agent,
            wants_reply=reply,
        )
        scope.slots.add(child.slot)
        scope.steps.add(_step_of(request))
        self._unreceived[child] = scope
        try:
            await child.take_up()
        except BaseException:
            self.abandon(child)
            raise
        if child.entry.refused:
            raise TaskError(await self.reply_of(child))
        return child

    def _scope(self) -> _Scope:
        if (running := self._gate.within) not in self._scopes:
            keys = ChildKeys(self._parent, within=running.name if running else None)
            self._scopes[running] = _Scope(keys, running.ticket if running else "")
        return self._scopes[running]

    def abandon(self, child: Child) -> None:
        """The handler has stopped waiting for it. If it asks again, it gets this same child."""
        if scope := self._unreceived.pop(child, None):
            scope.slots.discard(child.slot)
            scope.steps.discard(_step_of(child.request))
            scope.keys.give_back(child.request)

    async def reply_of(self, child: Child, *, holds: bool = False) -> Reply:
        reply, record = await child.end(holds=holds), self._book.record
        if (scope := self._unreceived.pop(child, None)) and not reply.ok:
            self._receive_failure(child, reply, scope)
        elif scope and child.request.step and child.is_recent and (record.retries or record.crashes):
            # Only a named child is a step. One without a name may be another on every run.
            await self._book.write(Writing(progress=True))
        return with_storage(reply, self._fabric.storage)

    def _receive_failure(self, child: Child, reply: Reply, scope: _Scope) -> None:
        entry = child.entry
        stands = None if entry.failure else entry.model_copy(update={"failure": reply})
        otherwise = entry.model_copy(update={"failure": None, "spent": True})
        self._book.receive(reply.task_id, ("ties", CHILD + child.slot), stands, otherwise)
        scope.steps.discard(_step_of(child.request))
        scope.keys.give_back(child.request, None if entry.refused else reply)

    async def join(self, task_ids: list[str]) -> list[Reply]:
        await self._gate.enter_outside_steps("join")
        if unknown := set(task_ids) - self._submitted.keys():
            raise ConfigError(
                f"`ctx.join` takes the tasks that `ctx.submit` has given, and {min(unknown)} is none."
            )
        children = [self._submitted[task_id] for task_id in task_ids]
        self._children.attached = True
        for start in range(0, len(children), MAX_BATCH):
            await self._attach([child for child in children[start : start + MAX_BATCH] if not child.reply])
        # The last is likely to end last. So the task is seldom woken before all have ended.
        for child in reversed(children):
            await child.end()
        return [await self.reply_of(child) for child in children]

    async def _attach(self, children: list[Child]) -> None:
        by_id = {child.entry.task_id: child for child in children}
        records = await retry_while_unavailable(partial(self._book.store.records, list(by_id)))
        for record in records.values():
            if not is_unknown(record):
                by_id[record.task_id].reply = record.reply
        loose = [
            each.task_id for each in records.values() if not (each.reply or (each.tie and each.tie.attached))
        ]
        await asyncio.gather(*(self._book.change(runs.adopt_child, Writing(), each, True) for each in loose))
        await self._gate.check()

    async def note_replies(self) -> None:
        """Store the replies that the handler has not read. An agent in another language records none."""
        unread = (child for child in self._submitted.values() if not child.reply)
        await asyncio.gather(
            *(each.note_reply(each.mailbox.reply) for each in unread if each.mailbox and each.mailbox.reply)
        )

    async def on_failure(self, name: str, capability: str, params: Any) -> None:
        gate, book = self._gate, self._book
        await gate.enter()  # its params may follow from a failure, which must then stand
        gate.take(name, undo=True)
        if UNDO_NAME + name in book.part("ties"):
            return
        try:
            await gate.need_room()
            key = digest("undo", book.origin, name)
            request = await self._children.build(capability, params, idempotency_key=key)
            await self._children.check(request)
            request.step = f"undo {name}"
            await retry_while_unavailable(partial(self._children.backend.routing.require_queue, request))
            self._refuse_foreign_undo(request.capability)
            await book.change(runs.add_undo, name, envelope := encode(Envelope(request=request)))
        except BaseException:
            gate.release(name, undo=True)
            raise
        book.note("ties", UNDO_NAME + name, b"registered")
        book.note("ties", f"{UNDO}of {name}", envelope)  # only so that it counts
        await gate.check()

    def _refuse_foreign_undo(self, capability: str) -> None:
        if has_foreign_agent(self._fabric.directory, capability):
            raise ConfigError(
                f"`{capability}` cannot be an undo: an agent without the store offers it, so its end would "
                "not be recorded, and no earlier undo would follow. Register a Python capability that calls it."
            )


def _step_of(request: Request) -> tuple[str, str, str | None]:
    return request.capability, request.step or "", tenant_of(request.meta)
