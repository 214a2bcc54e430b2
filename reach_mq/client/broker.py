"""A client's work when it speaks to the broker itself."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from reach_mq.background import retry_while_unavailable
from reach_mq.client.backend import CONFIRM_TIMEOUT, unconfirmed
from reach_mq.client.clocks import blaming_clocks
from reach_mq.client.inbox import Inbox, Mailbox
from reach_mq.client.requests import attach_files
from reach_mq.client.routing import Routing
from reach_mq.client.staging import Staging
from reach_mq.client.task_ids import id_is_used, is_another_task
from reach_mq.client.tracking import BrokerTracker
from reach_mq.directory.views import Capability
from reach_mq.fabric.connection import FabricConnection
from reach_mq.history import spans
from reach_mq.protocol.errors import ReachError, Unavailable, upgrade_needed
from reach_mq.protocol.messages import Reply, Request, Status, TaskError, error_reply, rejection, with_storage
from reach_mq.protocol.names import digest
from reach_mq.settings import Settings
from reach_mq.store import rules
from reach_mq.store.base import Store
from reach_mq.store.parts import Envelope
from reach_mq.store.records import Record
from reach_mq.transport.base import Refused, TooLarge, Unconfirmed

LOOKUP_TIMEOUT = 0.1  # how long past its deadline a call may ask the store where the task stood


@dataclass(slots=True)
class _Sending:
    request: Request
    pool: str | None = None
    mailbox: Mailbox | None = None
    may_have_left: bool = False
    confirmed: bool = False
    refused: bool = False  # at least once


class BrokerBackend:
    def __init__(self, settings: Settings, role: str = "client") -> None:
        self.fabric = FabricConnection(settings, role)
        self.storage = self.fabric.storage
        self.routing = Routing(self.fabric)
        self.inbox = Inbox(self.fabric)
        self._staging = Staging(self.fabric, self.routing, self.inbox)
        self._calls: dict[str, _Sending] = {}
        self._delaying: set[str] = set()

    def now(self) -> float:
        return self.fabric.now()

    async def open(self) -> None:
        await self.fabric.connect()

    async def close(self) -> None:
        for sending in self._calls.values():
            if sending.mailbox:
                message, details = "The client was closed; the task may still run.", {"final": False}
                sending.mailbox.put_reply(
                    error_reply(sending.request, Status.FAILED, "unavailable", message, details)
                )
        await self.inbox.close()
        await self.fabric.close()

    async def call(self, request: Request, *, require_agent: bool) -> Reply:
        sending = self._calls[request.task_id] = _Sending(request)
        request.batch = True
        with spans.sending(request) as span:
            try:
                async with asyncio.timeout(request.seconds_left(self.fabric.now)):
                    if not self.fabric.opened:
                        await self.fabric.connect()
                    sending.pool = await self.routing.choose_pool(
                        request, require_agent=require_agent, fail_fast=True
                    )
                    if request.requires:
                        await self._meet_requirements(request, store=None)
                    self.fabric.events.about(request, "created")
                    if not (self._is_grouped(request) and await self._park_call(sending)):
                        await retry_while_unavailable(
                            lambda: self._send(sending, expect_reply=True), lambda: not self.fabric.closed
                        )
                    self.routing.note_waiting(request)
                    assert sending.mailbox is not None
                    while not sending.mailbox.reply:
                        await sending.mailbox.readers.sleep()
                    reply = sending.mailbox.reply
            except TaskError as error:
                reply = self._refused(request, error)
            except Unavailable as error:
                reply = error_reply(request, Status.FAILED, "unavailable", error.message)
            except TimeoutError:
                reply = await self._overdue(sending)
            finally:
                del self._calls[request.task_id]
            if reply.error:
                spans.mark(span, reply.error.code)
                reply = blaming_clocks(reply, request.deadline, self.now())
        return with_storage(reply, self.storage)

    async def submit(
        self, request: Request, *, reply: bool, require_agent: bool, transaction: object = None
    ) -> BrokerTracker:
        if transaction is not None and self.fabric.joins_transactions:
            return await self._staging.submit(request, transaction, reply=reply, require_agent=require_agent)
        await self.fabric.connect()
        store = await self.fabric.store() if self.fabric.has_store else None
        sending = _Sending(request)
        # Our inbox reads live updates and batches of replies, if a reply is wanted at all.
        request.live = request.batch = reply
        if request.not_before and not self.fabric.pace:
            request.not_before = None
        with spans.sending(request):
            try:
                sending.pool = await self.routing.choose_pool(
                    request, require_agent=require_agent, fail_fast=False
                )
                if request.requires:
                    await self._meet_requirements(request, store)
                is_parked = bool(store and await self._enqueue(store, sending, expect_reply=reply))
                self.fabric.events.about(request, "created")
                if not is_parked:
                    async with asyncio.timeout(CONFIRM_TIMEOUT):
                        await retry_while_unavailable(lambda: self._send(sending, expect_reply=reply))
            except TaskError as error:
                if store and await self._id_is_anothers(store, request, error):
                    raise  # so the record and the events under it are not ours to end
                if store:
                    await store.reject(error.reply)
                self._refused(request, error)
                raise
            except TimeoutError:
                # The record stays open. A queue that loses its leader may refuse a message and still keep it.
                raise unconfirmed(request, "The broker", self._why_refused(sending)) from None
            except asyncio.CancelledError:
                # If nothing was sent, the record must not wait for a message that never comes.
                if store and not sending.may_have_left:
                    with suppress(Unavailable):
                        await store.reject(
                            error_reply(request, Status.CANCELLED, "cancelled", "The task was cancelled.")
                        )
                raise
        return BrokerTracker(
            self.fabric,
            request.task_id,
            None if store else request,
            sending.mailbox,
            request.deadline,
            submitted=True,
        )

    def track(self, task_id: str) -> BrokerTracker:
        return BrokerTracker(self.fabric, task_id)

    async def discover(self, prefix: str) -> list[Capability]:
        await self.fabric.connect()
        return await self.fabric.directory.capabilities(prefix)

    async def _meet_requirements(self, request: Request, store: Store | None) -> None:
        """Refuse what a 0.1.0 worker might take and mishandle, and then upload the files."""
        directory = self.fabric.directory
        beats = [directory.heard[each.id].heartbeat for each in directory.instances(request.capability)]
        # A call uses no store, so ours may not be the workers'. While they are live, they check their own.
        if not store and not beats and self.fabric.has_store:
            store = await self.fabric.store()
        if any(beat.is_of_first_release for beat in beats) or (store and not await store.upgraded()):
            raise rejection(request, "upgrade_needed", upgrade_needed(request.requires or ()))
        await attach_files(request, self.storage)

    async def _id_is_anothers(self, store: Store, request: Request, refusal: TaskError) -> bool:
        if refusal.code == "idempotency_conflict":
            return True
        record = (await store.records([request.task_id])).get(request.task_id)
        return record is not None and await is_another_task(store, record, request, digest(request.params))

    def _is_grouped(self, request: Request) -> bool:
        providers = self.fabric.directory.providers.get(request.capability)
        return bool(providers and providers.grouped)

    async def _try_to_open_mailbox(self, sending: _Sending) -> None:
        with suppress(Unavailable):  # then its reply is read from the store
            sending.mailbox = await self.inbox.expect(sending.request.task_id)

    def _for_parking(self, sending: _Sending) -> tuple[Envelope, bool, float | None]:
        """Its envelope, whether the store is to keep its params, and when its files must be renewed."""
        request, providers = sending.request, self.fabric.directory.providers.get(sending.request.capability)
        envelope = Envelope(request=request, reply_to=sending.mailbox and self.inbox.queue, pool=sending.pool)
        renew_in = self.fabric.parked.renew_in if request.has_files else None
        return envelope, bool(providers and providers.keep_params), renew_in

    async def _park_call(self, sending: _Sending) -> bool:
        """Park the call in its group, and give whether that worked.

        If our store is away or is not the workers', the call is sent as usual and a worker parks it.
        """
        directory = self.fabric.directory
        instances = directory.providers[sending.request.capability].pools.values()
        theirs = {directory.heard[next(reversed(pool.offers))].heartbeat.store for pool in instances}
        with suppress(ReachError):
            if self.fabric.has_store and (store := await self.fabric.store()).id in theirs:
                await self._try_to_open_mailbox(sending)
                arguments = self._for_parking(sending)
                sending.may_have_left = bool(sending.mailbox)
                if sending.mailbox:
                    await self.fabric.staged.look()  # what we have just committed goes first
                    parked = await store.change(rules.park_if_grouped, *arguments, durable=True)
                    sending.confirmed = parked is not None
        return sending.confirmed

    async def _enqueue(self, store: Store, sending: _Sending, *, expect_reply: bool) -> bool:
        """Gives whether the task is parked in its group, from where it is sent in its turn."""
        if expect_reply:
            await self._try_to_open_mailbox(sending)
        request = sending.request
        envelope, keep_params, renew_in = self._for_parking(sending)
        params, durable = digest(request.params), self._is_grouped(request)
        await self.fabric.staged.look()  # what we have just committed goes first in its group
        record, is_parked = await store.change(
            rules.submit, envelope, params, keep_params, renew_in, durable=durable
        )
        if is_parked:
            sending.may_have_left = True
            if not durable:
                await store.sync()
            return True
        if await is_another_task(store, record, request, params):
            raise id_is_used(request)
        if request.not_before and request.capability not in self._delaying:
            await store.put("delaying", request.capability, True)  # for workers that start later
            self._delaying.add(request.capability)
        return False

    async def _send(self, sending: _Sending, *, expect_reply: bool) -> None:
        """Safe to repeat: a second copy has the same task id, and the store knows it for one."""
        request = sending.request
        if expect_reply and not sending.mailbox:
            sending.mailbox = await self.inbox.expect(request.task_id)
        message = self.fabric.publisher.message_for(request, self.inbox.queue if expect_reply else None)
        delay = request.seconds_until_due() if self.fabric.time_passes else 0
        try:
            routed = await self.fabric.publisher.send(message, pool=sending.pool, delay=delay)
        except (Unconfirmed, asyncio.CancelledError):
            sending.may_have_left = True
            raise
        except Refused:
            sending.refused = True
            raise
        except TooLarge as error:
            raise rejection(request, error.code, error.message) from None
        if not routed:
            raise await self.routing.not_found(request)
        sending.may_have_left = sending.confirmed = True
        if sending.pool:
            self.fabric.events.about(request, "routed", agent=sending.pool)

    def _refused(self, request: Request, error: TaskError) -> Reply:
        self.fabric.events.about(request, "finished", status=error.reply.status, code=error.code)
        return error.reply

    async def _overdue(self, sending: _Sending) -> Reply:
        request = sending.request
        if sending.mailbox and sending.mailbox.reply:
            return sending.mailbox.reply
        if not sending.may_have_left and not self.fabric.transport.connected:
            return error_reply(
                request, Status.FAILED, "unavailable", "The broker was out of reach; nothing was sent."
            )
        record = None
        with suppress(ReachError, TimeoutError):
            async with asyncio.timeout(LOOKUP_TIMEOUT):
                # This also gives the task a record, so that `task(id)` can have the last word.
                record = await (await self.fabric.store()).review(request.task_id, request)
        if record and record.reply and record.status is not Status.TIMEOUT:
            return record.reply
        message = f"No reply by the deadline. {self._where_it_stood(record, sending)}"
        return error_reply(request, Status.TIMEOUT, "timeout", message, {"final": False})

    def _where_it_stood(self, record: Record | None, sending: _Sending) -> str:
        error = record and record.reply and record.reply.error
        if record and error and record.origin and not record.owner:
            return f"{error.message} Use `submit` for a task that may wait long."
        if record and error and record.parking:
            return error.message  # it says behind what the task was parked
        if record and record.on_budget:
            return f"It was waiting for the budget `{record.on_budget}` on {record.instance}."
        if record and record.instance and record.last_error:
            return f"It last ran on {record.instance}; an attempt ended with: {record.last_error.message}"
        if record and record.instance:
            return f"It was running on {record.instance}."
        if not sending.confirmed:
            return f"It never started, as far as is known: the broker did not confirm it.{self._why_refused(sending)}"
        started = "It never started" if record else "It never started, or still runs"
        return f"{started}: {self._why_waiting(sending.request)}."

    def _why_refused(self, sending: _Sending) -> str:
        """Explain the broker's refusal, as text to append to a message. It is empty if nothing was refused."""
        if not sending.refused:
            return ""
        topology, capability = self.fabric.topology, self.fabric.directory.resolve(sending.request.capability)
        if sending.request.seconds_until_due() > 0:
            return " A delay queue refused it. Check that no policy gives those a length limit."
        queue = (
            topology.lane_queue(capability, sending.pool)
            if sending.pool
            else topology.shared_queue(capability)
        )
        return (
            f" The queue `{queue}` refused it, most likely because it is full: "
            "add workers, send more slowly, or raise the length limit in its policy."
        )

    def _why_waiting(self, request: Request) -> str:
        instances = self.fabric.directory.instances(self.fabric.directory.resolve(request.capability))
        if not instances:
            return f"no live instance offers `{request.capability}`"
        if serving := sum(instance.state == "serving" for instance in instances):
            return f"{serving} instance(s) were busy with other tasks, or held back by a rate"
        return f"its instances are {', '.join(sorted({instance.state for instance in instances}))}"
