"""A submit within a transaction, before and after its row is inserted. It needs no broker."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from reach_mq.client.inbox import Inbox, Mailbox
from reach_mq.client.requests import attach_files
from reach_mq.client.routing import Routing
from reach_mq.client.tracking import BrokerTracker
from reach_mq.client.transactions import Handover, caller_of
from reach_mq.fabric.connection import FabricConnection
from reach_mq.history import spans
from reach_mq.protocol.codec import encode
from reach_mq.protocol.errors import ConfigError, ReachError, Unavailable
from reach_mq.protocol.messages import Reply, Request, Status, Update, rejection
from reach_mq.protocol.names import digest
from reach_mq.store.base import Store
from reach_mq.store.outbox import Insertion, Staged
from reach_mq.store.records import Record

NEEDS_POSTGRES = "`transaction=` needs REACH_STORE_URL to be that same PostgreSQL database"


class Staging:
    def __init__(self, fabric: FabricConnection, routing: Routing, inbox: Inbox) -> None:
        self._fabric, self._routing, self._inbox = fabric, routing, inbox

    async def submit(
        self, request: Request, transaction: Any, *, reply: bool, require_agent: bool
    ) -> StagedTracker:
        caller = transaction if isinstance(transaction, Handover) else caller_of(transaction, blocking=False)
        insertion = await self._prepare(request, reply=reply, require_agent=require_agent)
        return await self._follow(request.task_id, await caller.insert_async(insertion), reply=reply)

    async def _prepare(self, request: Request, *, reply: bool, require_agent: bool) -> Insertion:
        fabric = self._fabric
        store = await fabric.store() if fabric.has_store else None
        if not store or not store.outbox:
            kind = store.url.partition(":")[0] if store else "not set"
            raise ConfigError(
                f"{NEEDS_POSTGRES}, and it is {kind}. Nothing was queued. Or submit after the commit."
            )
        with spans.sending(request):
            pool = await self._choose_pool(store, request, require_agent)
            await attach_files(request, fabric.storage)
        if (known := await store.record(request.task_id)) and not _is_the_same(known, request):
            message = "This `task_id` was used for another capability or other params. Use a new one."
            raise rejection(request, "idempotency_conflict", message)
        listens = request.live = request.batch = reply and fabric.opened and fabric.transport.connected
        providers = fabric.directory.providers.get(request.capability)
        staged = Staged(
            request=request,
            reply_to=self._inbox.queue if listens else None,
            pool=pool,
            keep_params=bool(providers and providers.keep_params),
            renew_in=fabric.parked.renew_in if "files" in (request.requires or ()) else None,
        )
        return await store.outbox.insertion(request.task_id, encode(staged))

    async def _choose_pool(self, store: Store, request: Request, require_agent: bool) -> str | None:
        fabric = self._fabric
        if not (fabric.opened and fabric.transport.connected):
            # The caller holds its transaction open, so the broker is not waited for if the store knows the name.
            if not require_agent and (name := (await store.entries("names")).get(request.capability)):
                request.capability = name
                fabric.background.spawn(fabric.connect())
                return None
            await fabric.connect()
        pool = await self._routing.choose_pool(request, require_agent=require_agent, fail_fast=False)
        await self._routing.require_queue(request)
        return pool

    async def _follow(self, task_id: str, transaction: str, *, reply: bool) -> StagedTracker:
        fabric, mailbox = self._fabric, None
        if reply and fabric.opened and fabric.transport.connected:
            with suppress(Unavailable):  # then its reply is read from the store
                mailbox = await self._inbox.expect(task_id)
        return StagedTracker(fabric, task_id, mailbox, fabric.staged.watch(transaction))


def _is_the_same(record: Record, request: Request) -> bool:
    return record.capability == request.capability and record.submitted in (None, digest(request.params))


class StagedTracker(BrokerTracker):
    def __init__(
        self, fabric: FabricConnection, task_id: str, mailbox: Mailbox | None, ended: asyncio.Event
    ) -> None:
        super().__init__(fabric, task_id, None, mailbox)
        self._transaction_ended = ended

    async def _is_open(self) -> bool:
        await self._fabric.staged.look()
        return not self._transaction_ended.is_set()

    async def status(self) -> Status:
        return Status.QUEUED if await self._is_open() else await super().status()

    async def result(self) -> Reply:
        await self._transaction_ended.wait()
        if not self._received():
            await self.record()
        return await super().result()

    async def _updates(self, after: int, *, keep: bool) -> AsyncIterator[Update]:
        await self._transaction_ended.wait()
        async for update in super()._updates(after, keep=keep):
            yield update

    def _found(self, record: Record | None) -> Record:
        if record is None:
            has_ended = self._transaction_ended.is_set()
            why = "was rolled back, or its record has expired" if has_ended else "has not been committed yet"
            raise ReachError("task_not_found", f"The transaction of this task {why}.", task_id=self._id)
        return record
