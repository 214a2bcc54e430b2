"""Follows one task through its mailbox, if it is ours, and through the store."""

from __future__ import annotations

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import datetime
from typing import Any

from reach_mq.background import retry_while_unavailable
from reach_mq.client.clocks import blaming_clocks
from reach_mq.client.inbox import Mailbox
from reach_mq.client.requests import signal_data
from reach_mq.client.signals import open_waits, send_signal
from reach_mq.fabric.connection import FabricConnection
from reach_mq.fabric.watches import POLLING_PAUSE, SHORTEST_PAUSE, Follower
from reach_mq.protocol.codec import encode
from reach_mq.protocol.control import Cancel
from reach_mq.protocol.errors import ReachError, Unavailable
from reach_mq.protocol.messages import Reply, Request, Status, Update, Wait, error_reply, with_storage
from reach_mq.store.records import Record

# A store gives updates by number, not by size. So each page is sized by the largest update of the one before.
PAGE_BYTES = 2**20
FIRST_PAGE = 4
LARGEST_PAGE = 64


def _next_page(updates: list[Update]) -> int:
    largest = max(len(encode(update)) for update in updates)
    return max(1, min(PAGE_BYTES // largest, LARGEST_PAGE))


class _LatestAttempt:
    """A 0.1.0 worker that has lost its lease can still add updates, after those of the next attempt."""

    number = 0

    def admits(self, update: Update) -> bool:
        self.number = max(self.number, update.attempt)
        return update.attempt == self.number


class BrokerTracker:
    def __init__(
        self,
        fabric: FabricConnection,
        task_id: str,
        request: Request | None = None,
        mailbox: Mailbox | None = None,
        deadline: datetime | None = None,
        *,
        submitted: bool = False,
    ):
        # If we submitted the task, we wait out an outage of the store. Otherwise a failure of the first read is
        # raised, because the store's URL may be wrong.
        self._is_patient = submitted or mailbox is not None
        self._deadline = deadline  # known if our own clock has set it
        self._overdue_at = deadline and deadline.timestamp()
        self._latest = _LatestAttempt()  # of what `stored_updates` has given
        self._fabric, self._id, self._mailbox = fabric, task_id, mailbox
        self._request = request  # only kept without a store, when nothing else knows the task

    async def status(self) -> Status:
        if reply := self._received():
            return reply.status
        if self._request and self._mailbox:  # without a store, only its updates show that it has begun
            return Status.RUNNING if self._mailbox.updates.last_seq else Status.QUEUED
        return (await self.record()).status

    async def result(self) -> Reply:
        follower, looks = self.follower(), 0
        while not (reply := self._received() or await self._ended(looks)):
            await self.pause(follower, looks)
            looks += 1
        return with_storage(blaming_clocks(reply, self._deadline, self._fabric.now()), self._fabric.storage)

    async def cancel(self) -> Status:
        if self._request and self._mailbox:
            return await self._cancel_without_store(self._request)
        store = await self._fabric.store()
        cancelled = await store.cancel(self._id)
        if not cancelled and await self._just_committed():
            cancelled = await store.cancel(self._id)
        record = self._found(cancelled)
        assert record.reply is not None
        if record.cancelled:
            with suppress(Unavailable, TimeoutError):  # workers find it in the store too, a moment later
                await self._broadcast(Cancel(task_id=self._id, trace_id=record.trace_id))
            if not record.owner:
                about = {"task_id": self._id, "trace_id": record.trace_id, "capability": record.capability}
                self._fabric.events.emit("finished", **about, status=record.status, code="cancelled")
        if self._mailbox:
            self._mailbox.put_reply(record.reply)
        return record.status

    async def signal(self, name: str, data: Any) -> None:
        await self.answer(name, data)

    async def answer(self, name: str, data: Any) -> bool:
        """Signal it. False if the same data had been sent before."""
        data = await signal_data(data, self._fabric.storage)
        sent = await send_signal(self._fabric, self._id, name, data)
        if not sent and await self._just_committed():
            sent = await send_signal(self._fabric, self._id, name, data)
        if not sent:
            raise self._missing()
        return sent.new

    async def waits(self) -> list[Wait]:
        return await open_waits(await self._fabric.store(), await self.record())

    def updates(self, after: int) -> AsyncIterator[Update]:
        return self._updates(after, keep=True)

    def take_updates(self) -> AsyncIterator[Update]:
        """For a task's only reader: what it has read is not kept, so an endless stream fills no disk."""
        return self._updates(0, keep=False)

    async def _updates(self, after: int, *, keep: bool) -> AsyncIterator[Update]:
        follower = self.follower(with_updates=True)
        stored = (
            not self._request
            and (await retry_while_unavailable(self.record, lambda: self._is_patient)).updates
        )
        # A reader that resumes has had the update at `after`. It is read again, to learn its attempt.
        position = max(after - 1, 0) if stored else after
        looks, ended, latest, limit = 0, False, _LatestAttempt(), FIRST_PAGE
        while True:
            if stored:
                updates = await self._page_unless_away(position, limit)
                limit = _next_page(updates) if updates else limit
            else:
                updates = self._mailbox.updates.read(position) if self._mailbox else []
            for update in updates or []:
                position = update.seq
                if latest.admits(update) and update.seq > after:
                    yield update
            if updates:
                looks = 0
                if self._mailbox and not keep:
                    self._mailbox.updates.forget(position)
            elif ended and updates is not None:
                return
            else:
                await self.pause(follower, looks)
                looks += 1
                # One more read follows the end, for what came just before it.
                ended = bool(self._received() or (not self._has_news(position) and await self._ended(looks)))

    async def stored_updates(self, after: int) -> AsyncIterator[Update]:
        """Those that the store has by now."""
        store, limit = await self._fabric.store(), FIRST_PAGE
        while updates := await store.updates(self._id, after, limit):
            for update in filter(self._latest.admits, updates):
                yield update
            after, limit = updates[-1].seq, _next_page(updates)

    def _has_news(self, after: int) -> bool:
        return bool(self._mailbox and self._mailbox.updates.last_seq > after)

    async def _page_unless_away(self, after: int, limit: int) -> list[Update] | None:
        with suppress(Unavailable):
            return await (await self._fabric.store()).updates(self._id, after, limit)
        await asyncio.sleep(0.2)
        return None

    def _received(self) -> Reply | None:
        return self._mailbox.reply if self._mailbox else None

    async def _ended(self, looks: int) -> Reply | None:
        """The reply, if the task has ended without a message to us."""
        if self._request and self._mailbox:
            if self._request.seconds_left(self._fabric.now) == 0:
                message = "No reply came by the deadline."
                return error_reply(self._request, Status.TIMEOUT, "timeout", message, {"final": False})
            return None
        if self._mailbox and not looks:
            return None
        try:
            reply = (await self.record()).reply
        except Unavailable:
            if not (looks or self._is_patient):
                raise
            return None  # an outage ends no wait that has begun
        if reply and self._mailbox and not self._mailbox.reply:
            with suppress(TimeoutError):  # its updates and its own reply may be on their way
                async with asyncio.timeout(0.25):
                    while not self._mailbox.reply:
                        await self._mailbox.readers.sleep()
        return reply

    def follower(self, *, with_updates: bool = False) -> Follower:
        return self._fabric.watches.follow(self._id, with_updates=with_updates)

    async def pause(self, follower: Follower, looks: int) -> None:
        """Wait before the next look at the task. `looks` counts the looks in a row that found nothing new."""
        at_most = math.inf if self._fabric.time_passes else POLLING_PAUSE  # a test may move the time
        if self._overdue_at:
            # Nobody announces a deadline. Once it has passed, the store's clock or the worker may still lag.
            left = self._overdue_at - self._fabric.now()
            at_most = min(at_most, max(left, -left if looks else 0, SHORTEST_PAUSE))
        if not self._mailbox:
            await follower.pause(looks, at_most)
        elif not self._mailbox.reply:
            await follower.pause_as_caller(self._mailbox.readers, at_most)

    async def _broadcast(self, cancel: Cancel) -> None:
        async with asyncio.timeout(2):
            await self._fabric.connect()
            await self._fabric.directory.announce(cancel)

    async def _cancel_without_store(self, request: Request) -> Status:
        """Only a worker can record the cancel. If none is up to answer, the task stays as it is."""
        if not self._received():
            reply_to = self._fabric.topology.reply_queue(self._fabric.id)
            about = request.model_dump(include={"task_id", "trace_id", "capability"})
            with suppress(TimeoutError):
                await self._broadcast(Cancel(**about, reply_to=reply_to))
                async with asyncio.timeout(5):
                    await self.result()
        return await self.status()

    async def record(self) -> Record:
        store = await self._fabric.store()
        record = self._found(await store.record(self._id) or await self._just_committed())
        if record.is_overdue(self._fabric.now()):
            record = self._found(await store.review(self._id))
        self._overdue_at = record.deadline
        return record

    async def _just_committed(self) -> Record | None:
        """A task that was submitted within a transaction has a record only a moment after the commit."""
        store = await self._fabric.store()
        if not store.outbox:
            return None
        await self._fabric.staged.drain()
        return await store.record(self._id)

    def _found(self, record: Record | None) -> Record:
        if record is None:
            raise self._missing()
        return record

    def _missing(self) -> ReachError:
        return ReachError(
            "task_not_found",
            f"No task `{self._id:.200}` in this store. Check the id, REACH_STORE_URL and REACH_NAMESPACE; "
            "a record is kept for REACH_RESULT_TTL after its task has ended.",
            task_id=self._id,
        )
