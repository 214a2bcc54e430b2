"""A submit within a transaction, before and after its row is inserted. It needs no broker."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from reach_mq.background import retry_while_unavailable
from reach_mq.client.inbox import Inbox, Mailbox
from reach_mq.client.requests import attach_files
from reach_mq.client.routing import Routing
from reach_mq.client.task_ids import id_is_used, is_another_task
from reach_mq.client.tracking import BrokerTracker
from reach_mq.client.transactions import Handover, wrap_transaction
from reach_mq.fabric.connection import FabricConnection
from reach_mq.history import spans
from reach_mq.protocol.codec import encode
from reach_mq.protocol.errors import ConfigError, ReachError, Unavailable
from reach_mq.protocol.messages import Reply, Request, Status, Update
from reach_mq.protocol.names import digest
from reach_mq.store.base import Store
from reach_mq.store.outbox import Staged

NEEDS_POSTGRES = "`transaction=` needs REACH_STORE_URL to be that same PostgreSQL database"
BROKER_PATIENCE = 1.0  # seconds, for which the caller holds its transaction open


class Staging:
    def __init__(self, fabric: FabricConnection, routing: Routing, inbox: Inbox) -> None:
        self._fabric, self._routing, self._inbox = fabric, routing, inbox

    async def submit(
        self, request: Request, transaction: Any, *, reply: bool, require_agent: bool
    ) -> StagedTracker:
        caller = (
            transaction
            if isinstance(transaction, Handover)
            else wrap_transaction(transaction, blocking=False)
        )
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
        params, known = digest(request.params), await store.record(request.task_id)
        if known and await is_another_task(store, known, request, params):
            raise id_is_used(request)
        mailbox = await self._listen(request.task_id) if reply else None
        request.live = request.batch = mailbox is not None
        providers = fabric.directory.providers.get(request.capability)
        staged = Staged(
            request=request,
            reply_to=self._inbox.queue if mailbox else None,
            pool=pool,
            keep_params=bool(providers and providers.keep_params),
            renew_in=fabric.parked.renew_in if request.has_files else None,
        )
        insertion = await store.outbox.insertion(request.task_id, encode(staged))
        ended = fabric.staged.watch(await caller.insert_async(insertion))
        return StagedTracker(fabric, request.model_copy(update={"params": {}}), params, mailbox, ended)

    async def _choose_pool(self, store: Store, request: Request, require_agent: bool) -> str | None:
        fabric = self._fabric
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(BROKER_PATIENCE):
                await fabric.connect()
        if not (fabric.opened and fabric.transport.connected):
            needs_directory = require_agent or request.agent
            if not needs_directory and (name := (await store.entries("names")).get(request.capability)):
                request.capability = name
                return None
            await fabric.connect()
        pool = await self._routing.choose_pool(request, require_agent=require_agent, fail_fast=False)
        await self._routing.require_queue(request)
        return pool

    async def _listen(self, task_id: str) -> Mailbox | None:
        """Without a mailbox, its reply is read from the store."""
        if self._fabric.opened and self._fabric.transport.connected:
            with suppress(Unavailable, TimeoutError):
                async with asyncio.timeout(BROKER_PATIENCE):
                    return await self._inbox.expect(task_id)
        return None


class StagedTracker(BrokerTracker):
    def __init__(
        self,
        fabric: FabricConnection,
        asked: Request,
        params_digest: str,
        mailbox: Mailbox | None,
        ended: asyncio.Event,
    ) -> None:
        super().__init__(fabric, asked.task_id, None, mailbox, submitted=True)
        self._asked, self._params_digest, self._transaction_ended = asked, params_digest, ended
        self._is_ours = False

    async def _committed(self) -> None:
        await self._transaction_ended.wait()
        await retry_while_unavailable(self._check_record)  # an outage ends no wait

    async def _check_record(self) -> None:
        """Another transaction may have used its id for another task, and committed first."""
        if not self._is_ours:
            record = await self.record()
            if await is_another_task(await self._fabric.store(), record, self._asked, self._params_digest):
                raise id_is_used(self._asked)
            self._is_ours = True

    async def _is_open(self) -> bool:
        await self._fabric.staged.look()
        if self._transaction_ended.is_set():
            await self._check_record()
            return False
        return True

    async def _require_commit(self) -> None:
        if await self._is_open():
            raise self._missing()

    async def status(self) -> Status:
        return Status.QUEUED if await self._is_open() else await super().status()

    async def result(self) -> Reply:
        await self._committed()
        return await super().result()

    async def cancel(self) -> Status:
        await self._require_commit()
        return await super().cancel()

    async def signal(self, name: str, data: Any) -> None:
        await self._require_commit()
        await super().signal(name, data)

    async def _updates(self, after: int, *, keep: bool) -> AsyncIterator[Update]:
        await self._committed()
        async for update in super()._updates(after, keep=keep):
            yield update

    def _missing(self) -> ReachError:
        has_ended = self._transaction_ended.is_set()
        why = "was rolled back, or its record has expired" if has_ended else "has not been committed yet"
        return ReachError("task_not_found", f"The transaction of this task {why}.", task_id=self._id)
