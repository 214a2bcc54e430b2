"""Deliveries, their acks, and consumers that start again."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from aiormq import Channel, ChannelNotFoundEntity
from aiormq.abc import DeliveredMessage

from reach_mq.protocol.errors import ReachError, Unavailable
from reach_mq.protocol.log import get_logger
from reach_mq.topology import Layout, Queue
from reach_mq.transport.amqp.connection import DECLARE_TRIES, RPC_TIMEOUT, Connection, failures_as
from reach_mq.transport.amqp.lenient import GARBLED
from reach_mq.transport.base import Consumer, Delivery, Message, Subscription

log = get_logger("reach_mq.transport")

LINGER = 0.02


class Acks:
    """Settles one channel's deliveries. Those that end together share one frame where they can.

    While most of the prefetch is free, an ack waits a moment for company. Sent at once, it would get in the
    way of the next message, and add a fifth to a lone call's time.
    """

    def __init__(self, channel: Channel, prefetch: int = 0) -> None:
        self.channel = channel
        self.cancelled = False  # by the broker, which leaves the channel open
        self._spare = prefetch // 4
        self._timer: asyncio.TimerHandle | None = None
        self.held: dict[int, None] = {}  # in order of delivery
        self.idle = asyncio.Event()
        self.idle.set()
        self._acked: list[int] = []
        self._requeued: list[int] = []
        self._sender: asyncio.Task[None] | None = None

    def hold(self, tag: int) -> None:
        self.held[tag] = None
        self.idle.clear()
        if self._timer and self._crowded:
            self._start_sending()

    def settle(self, tag: int, *, requeue: bool) -> None:
        if tag in self.held:
            del self.held[tag]
            (self._requeued if requeue else self._acked).append(tag)
            if requeue or self._crowded:
                self._start_sending()
            elif not self._timer:
                self._timer = asyncio.get_running_loop().call_later(LINGER, self._start_sending)

    @property
    def _crowded(self) -> bool:
        return len(self.held) + len(self._acked) > self._spare

    def _start_sending(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self._sender = self._sender or asyncio.create_task(self._send())

    async def flush(self) -> None:
        if self._timer:
            self._start_sending()
        if self._sender:
            await asyncio.wait([self._sender])

    async def _send(self) -> None:
        # If the channel has closed, the broker has taken them all back.
        with suppress(Unavailable), failures_as(Unavailable, "Could not ack"):
            while self._acked or self._requeued:
                acked, requeued, self._acked, self._requeued = self._acked, self._requeued, [], []
                oldest_held = next(iter(self.held), float("inf"))
                for tag in requeued:
                    await self.channel.basic_reject(tag, requeue=True, wait=False)
                if up_to := max((tag for tag in acked if tag < oldest_held), default=0):
                    await self.channel.basic_ack(up_to, multiple=True, wait=False)
                for tag in acked:
                    if tag > up_to:
                        await self.channel.basic_ack(tag, wait=False)
        self._sender = None
        if not self.held:
            self.idle.set()


class AmqpDelivery(Delivery):
    __slots__ = ("_acks", "_tag")

    def __init__(self, delivered: DeliveredMessage, acks: Acks, *, needs_ack: bool = True) -> None:
        frame: Any = delivered.delivery
        properties = delivered.header.properties
        self.message = Message(
            frame.exchange,
            frame.routing_key,
            delivered.body,
            properties.priority,
            properties.reply_to,
            properties.correlation_id,
            properties.headers,
        )
        if properties.headers is GARBLED:
            self.message.damage = "The message has a header whose name is not UTF-8."
        self._acks = acks
        self._tag: int = frame.delivery_tag
        if needs_ack:
            acks.hold(self._tag)

    @property
    def held(self) -> bool:
        return self._tag in self._acks.held and not self._acks.channel.is_closed

    @property
    def in_prefetch(self) -> bool:
        return self.held and not self._acks.cancelled

    def ack(self) -> None:
        self._acks.settle(self._tag, requeue=False)

    def requeue(self) -> None:
        self._acks.settle(self._tag, requeue=True)


class AmqpSubscription(Subscription):
    """Each start has a channel of its own, on which nothing is published or declared."""

    def __init__(
        self,
        consumer: Consumer,
        connection: Connection,
        declare: Callable[[Layout], Awaitable[None]],
        spawn: Callable[[Any], asyncio.Task[None]],
        channels: set[Acks],
    ) -> None:
        self._consumer = consumer
        self._connection = connection
        self._declare = declare
        self._spawn = spawn
        self._channels = channels
        self._acks: Acks | None = None
        self._tag = self._queue = ""

    @property
    def active(self) -> bool:
        return self._acks is not None and not self._acks.channel.is_closed

    async def start(self) -> None:
        self._keeper = self._spawn(self._keep(await self._consume()))

    async def cancel(self) -> None:
        self._keeper.cancel()
        await asyncio.wait([self._keeper])
        if self._acks:
            with suppress(Unavailable), failures_as(Unavailable, "Could not cancel"):
                await self._acks.channel.basic_cancel(self._tag, timeout=5)
            self._retire()

    async def _consume(self) -> list[asyncio.Future[Any]]:
        """Start consuming. Gives the futures that say when it has stopped."""
        with failures_as(Unavailable, "Could not consume"):
            # Another process may delete the queue between our declaring and our consuming it.
            for _ in range(DECLARE_TRIES - 1):
                with suppress(ChannelNotFoundEntity):
                    return await self._declare_and_consume()
            return await self._declare_and_consume()

    async def _declare_and_consume(self) -> list[asyncio.Future[Any]]:
        consumer = self._consumer
        layout = consumer.layout()
        await self._declare(layout)
        self._queue = next(part.name for part in reversed(layout) if isinstance(part, Queue))
        channel: Any = await self._connection.channel()
        acks = self._acks = Acks(channel, consumer.prefetch or 0)
        self._channels.add(acks)
        cancelled = asyncio.get_running_loop().create_future()

        async def deliver(delivered: DeliveredMessage) -> None:
            consumer.on_delivery(AmqpDelivery(delivered, acks, needs_ack=consumer.prefetch is not None))

        async def on_cancel(_frame: object) -> None:
            acks.cancelled = True
            cancelled.set_result(None)

        channel.on_consumer_cancel_callbacks.add(on_cancel)
        try:
            async with asyncio.timeout(RPC_TIMEOUT):
                await channel.basic_qos(prefetch_count=min(consumer.prefetch or 0, 65535))
                ok = await channel.basic_consume(
                    self._queue, deliver, no_ack=consumer.prefetch is None, arguments=consumer.arguments
                )
        except BaseException:
            self._retire()
            raise
        self._tag = ok.consumer_tag
        if consumer.on_start:
            consumer.on_start()
        return [cancelled, channel.closing]

    async def _keep(self, endings: list[asyncio.Future[Any]]) -> None:
        while True:
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            self._retire()
            pause = 0.1
            while True:
                await asyncio.sleep(pause)
                await self._connection.up.wait()
                try:
                    endings = await self._consume()
                    break
                except ReachError as error:
                    log.warning("cannot consume yet", queue=self._queue, reason=error.message)
                    pause = min(pause * 2, 3)

    def _retire(self) -> None:
        if self._acks:
            self._spawn(self._close_when_idle(self._acks))
            self._acks = None

    async def _close_when_idle(self, acks: Acks) -> None:
        # Closing at once would hand tasks that still run to another worker.
        idle = asyncio.ensure_future(acks.idle.wait())
        try:
            await asyncio.wait([idle, acks.channel.closing], return_when=asyncio.FIRST_COMPLETED)
        finally:
            idle.cancel()
        self._channels.discard(acks)
        with suppress(Unavailable), failures_as(Unavailable, "Could not close"):
            await acks.channel.close(timeout=5)
