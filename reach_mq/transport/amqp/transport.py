"""The transport on RabbitMQ."""

from __future__ import annotations

import asyncio
import contextvars
import logging
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing, suppress
from typing import Any
from weakref import WeakSet

import aiormq
from aiormq import Channel

from reach_mq.protocol.errors import Unavailable
from reach_mq.topology import Binding, Layout, Queue
from reach_mq.transport.amqp import trials
from reach_mq.transport.amqp.browsing import Browser, QuorumBrowser
from reach_mq.transport.amqp.connection import Connection, ReopeningChannel, failure, failures_as
from reach_mq.transport.amqp.consuming import AmqpSubscription
from reach_mq.transport.amqp.copying import Copier
from reach_mq.transport.amqp.declaring import Declarer
from reach_mq.transport.amqp.deliveries import Acks, AmqpDelivery, QuorumDelivery
from reach_mq.transport.amqp.fast_path import Publishing
from reach_mq.transport.amqp.frames import with_properties
from reach_mq.transport.base import (
    Consumer,
    Delivery,
    Depth,
    Message,
    Refused,
    Subscription,
    Transport,
    Unconfirmed,
)

# Without a handler, Python would print their warnings about what we already report.
for _library in ("aio_pika", "aiormq"):
    logging.getLogger(_library).addHandler(logging.NullHandler())


class AmqpTransport(Transport):
    def __init__(self, urls: list[str], name: str) -> None:
        # A memory alarm blocks every connection that publishes, so consuming has its own.
        self._out = Connection(urls, f"{name} publishing")
        self._in = Connection(urls, f"{name} consuming")
        self._confirming = ReopeningChannel(self._out, confirms=True)
        self._publishing: Publishing | None = None
        self._sizes = trials.SizeCheck(self._out)
        self._copier = Copier(self._out, self._sizes)
        # AMQP does not tell a queue's type, and we also read queues that others have declared. But a
        # namespace's queues are all of one type, and every process declares one of them when it connects.
        self._quorum = False
        self._subscriptions: WeakSet[AmqpSubscription] = WeakSet()
        self._admin = ReopeningChannel(self._in)
        self._declarer = Declarer(self._in, self._admin)
        self._pulling = ReopeningChannel(self._in)
        self._pulled: Acks | None = None
        self._channels: set[Acks] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    async def open(self) -> None:
        try:
            await self._in.open()
            await self._out.open()
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(3):
                await self._hand_back()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(self._in.close(), self._out.close())

    async def _hand_back(self) -> None:
        """What a closed connection leaves unacked counts against a quorum queue's delivery limit."""
        # The consumers go first, or the broker would send the copies straight back.
        await asyncio.gather(*(each.cancel() for each in self._subscriptions if each.returns_copies))
        for acks in self._all_acks():
            acks.requeue_copies()
        await self.flush()

    @property
    def connected(self) -> bool:
        return self._in.up.is_set() and self._out.up.is_set()

    async def blocked(self) -> bool:
        return await self._out.blocked()

    def about(self) -> dict[str, str]:
        return {name: str(self._in.raw.server_properties.get(name)) for name in ("product", "version")}

    async def publish(self, message: Message) -> bool:
        if len(message.body) > self._sizes.fits:
            await self._sizes.check(len(message.body))
        channel = await self._confirming.get()
        if self._publishing is None or self._publishing.channel is not channel:
            self._publishing = Publishing(channel)
        try:
            confirm = await self._publishing.publish(message)
        except Exception as error:
            self._sizes.learn_from(error)  # The limit may be lower than it was, or than we assumed.
            raise failure(Unconfirmed, "The broker did not confirm a message", error) from None
        if confirm == "refused":
            raise Refused(f"The broker refused a message for `{message.routing_key}`.")
        return confirm == "taken"

    async def try_publishing(self, exchange: str) -> None:
        await trials.try_publishing(self._out, exchange)

    async def check_size(self, size: int) -> None:
        await self._sizes.check(size)

    async def declare(self, layout: Layout, *, urgent: bool = False) -> None:
        await self._declarer.declare(layout, urgent=urgent)
        # A queue's type would mislead: the delay ladder has quorum queues in every namespace. Only the
        # other queues of a quorum namespace have a delivery limit.
        if any(isinstance(part, Queue) and "x-delivery-limit" in part.arguments for part in layout):
            self._quorum = True

    async def subscribe(self, consumer: Consumer) -> Subscription:
        subscription = AmqpSubscription(
            consumer, self._in, self.declare, self._spawn, self._channels, self._copier
        )
        await subscription.start()
        self._subscriptions.add(subscription)
        return subscription

    async def pull(self, queue: str) -> Delivery | None:
        async def work(channel: Channel) -> Delivery | None:
            if self._pulled is None or self._pulled.channel is not channel:
                self._pulled = Acks(channel)
            got = await channel.basic_get(queue)
            if got.delivery_tag is None:
                return None
            message = Message(got.exchange or "", got.routing_key or "", got.body)
            delivered = with_properties(got.delivery_tag, message, got.header.properties)
            if self._quorum:
                return QuorumDelivery(delivered, self._pulled, queue, self._copier, self._spawn)
            return AmqpDelivery(delivered, self._pulled)

        with failures_as(Unavailable, f"Could not read {queue}"), suppress(aiormq.ChannelNotFoundEntity):
            # A cancelled request would close the channel, and give back all that was pulled before.
            pulling = self._spawn(self._pulling.run(work))
            try:
                delivery: Delivery | None = await asyncio.shield(pulling)
            except asyncio.CancelledError:
                pulling.add_done_callback(_give_back)
                raise
            return delivery
        return None

    async def browse(self, queue: str) -> AsyncGenerator[Delivery]:
        async def count_ready() -> int:
            return depth.ready if (depth := await self.depth(queue)) else 0

        if not (count := await count_ready()):
            return
        acks = Acks(await self._in.channel())
        browser = (
            QuorumBrowser(queue, acks, count_ready, self._spawn, self._copier)
            if self._quorum
            else Browser(queue, acks, count_ready, self._spawn)
        )
        async with aclosing(browser.browse(count)) as deliveries:
            async for delivery in deliveries:
                yield delivery

    async def depth(self, queue: str) -> Depth | None:
        with failures_as(Unavailable, f"Could not look at {queue}"), suppress(aiormq.ChannelNotFoundEntity):
            ok = await self._admin.run(lambda channel: channel.queue_declare(queue, passive=True))
            return Depth(ok.message_count or 0, ok.consumer_count or 0)
        return None

    async def unbind(self, binding: Binding) -> None:
        with failures_as(Unavailable, f"Could not unbind {binding.queue}"):
            await self._admin.run(
                lambda channel: channel.queue_unbind(
                    binding.queue, binding.exchange, binding.key, binding.arguments
                )
            )

    async def delete(self, queue: str) -> None:
        with failures_as(Unavailable, f"Could not delete {queue}"):
            await self._admin.run(lambda channel: channel.queue_delete(queue))

    async def delete_if_idle(self, queue: str) -> bool:
        with (
            failures_as(Unavailable, f"Could not delete {queue}"),
            suppress(aiormq.ChannelPreconditionFailed),
        ):
            await self._admin.run(lambda channel: channel.queue_delete(queue, if_unused=True, if_empty=True))
            return True
        return False

    async def flush(self) -> None:
        for acks in self._all_acks():
            await acks.flush()
            with suppress(Unavailable), failures_as(Unavailable, "Could not flush"):
                # An ack has no answer. This request has one, which comes after the broker has read the acks.
                await acks.channel.basic_qos(prefetch_count=1)

    def _all_acks(self) -> list[Acks]:
        return [*self._channels, self._pulled] if self._pulled else list(self._channels)

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        # The context is empty, or the task would count as the work of whichever handler happened to start it.
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _give_back(pulling: asyncio.Task[Delivery | None]) -> None:
    if not pulling.cancelled() and not pulling.exception() and (delivery := pulling.result()):
        delivery.requeue()
