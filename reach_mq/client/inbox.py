"""A client's reply queue, and the mailbox of each task that somebody waits for."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Annotated
from weakref import WeakValueDictionary

from pydantic import Field, TypeAdapter, ValidationError

from reach_mq.background import Sleepers
from reach_mq.client.spool import Spool, SpoolFiles
from reach_mq.fabric.connection import FabricConnection
from reach_mq.protocol.errors import Unavailable
from reach_mq.protocol.log import get_logger
from reach_mq.protocol.messages import Replies, Reply, Update, Updates
from reach_mq.transport.base import Consumer, Delivery, Subscription

log = get_logger("reach_mq.client")


@cache
def _decoder() -> TypeAdapter[Reply | Replies | Updates]:
    return TypeAdapter(Annotated[Reply | Replies | Updates, Field(union_mode="left_to_right")])


class Mailbox:
    __slots__ = ("__weakref__", "_files", "_latest", "_updates", "listener", "readers", "reply")

    def __init__(self, files: SpoolFiles) -> None:
        self.reply: Reply | None = None
        self.listener: Callable[[], None] | None = None  # called with each piece of news
        self._files = files
        self._updates: Spool | None = None
        self._latest = (0, 0)
        self.readers = Sleepers()  # woken by each piece of news

    @property
    def updates(self) -> Spool:
        # It is made on first use, because most tasks send none.
        self._updates = self._updates or Spool(self._files)
        return self._updates

    def put_reply(self, reply: Reply) -> None:
        self.reply = self.reply or reply
        self._wake()

    def put_updates(self, updates: list[Update]) -> None:
        for update in updates:
            if (update.attempt, update.seq) > self._latest:  # a message can come twice
                self._latest = update.attempt, update.seq
                self.updates.add(update)
        self._wake()

    def _wake(self) -> None:
        if self.listener:
            self.listener()
        self.readers.wake_all()


class Inbox:
    def __init__(self, fabric: FabricConnection) -> None:
        self._fabric = fabric
        self.queue = fabric.topology.reply_queue(fabric.id)
        # The references are weak, so that a task that nobody holds any more costs nothing.
        self._mailboxes: WeakValueDictionary[str, Mailbox] = WeakValueDictionary()
        self._spool_files = SpoolFiles()
        self._subscription: Subscription | None = None
        self._subscribing = asyncio.Lock()

    async def expect(self, task_id: str) -> Mailbox:
        if self._subscription is None:
            async with self._subscribing:
                consumer = Consumer(
                    lambda: self._fabric.topology.replies(self._fabric.id),
                    self._receive,
                    prefetch=256,
                    on_start=self._started,
                )
                self._subscription = self._subscription or await self._fabric.transport.subscribe(consumer)
        return self._mailboxes.setdefault(task_id, Mailbox(self._spool_files))

    async def close(self) -> None:
        if self._subscription:
            with suppress(Unavailable, TimeoutError):  # then it expires by itself
                async with asyncio.timeout(3):
                    await self._subscription.cancel()
                    await self._fabric.transport.delete(self.queue)

    def _started(self) -> None:
        if self._subscription and self._fabric.has_store:
            self._fabric.background.spawn(self._recover())

    async def _recover(self) -> None:
        """The queue may have been deleted or have expired meanwhile. The store has the replies that it lost."""
        await asyncio.sleep(2)  # if it was only a reconnect, the queue's own updates and replies come first
        waiting = [task_id for task_id, mailbox in self._mailboxes.items() if not mailbox.reply]
        for record in (await (await self._fabric.store()).records(waiting)).values():
            if record.reply and (mailbox := self._mailboxes.get(record.task_id)):
                mailbox.put_reply(record.reply)

    def _receive(self, delivery: Delivery) -> None:
        delivery.ack()
        try:
            message = _decoder().validate_json(delivery.message.body)
        except ValidationError:
            log.warning("unreadable reply ignored", task_id=delivery.message.correlation_id)
            return
        if isinstance(message, Updates):
            if mailbox := self._mailboxes.get(message.task_id):
                mailbox.put_updates(message.updates)
            return
        for reply in message.replies if isinstance(message, Replies) else [message]:
            # A worker that could not read the request knows it only by its correlation id.
            if mailbox := self._mailboxes.get(delivery.message.correlation_id or reply.task_id):
                mailbox.put_reply(reply)
