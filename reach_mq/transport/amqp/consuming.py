"""Consumers that start again when their channel closes or the broker cancels them."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from aiormq import ChannelNotFoundEntity

from reach_mq.protocol.errors import ReachError, Unavailable
from reach_mq.protocol.log import get_logger
from reach_mq.topology import Layout, Queue
from reach_mq.transport.amqp.connection import (
    DECLARE_TRIES,
    RPC_TIMEOUT,
    Connection,
    close_quietly,
    failures_as,
)
from reach_mq.transport.amqp.copying import Copier
from reach_mq.transport.amqp.deliveries import Acks, AmqpDelivery, QuorumDelivery, Spawn
from reach_mq.transport.amqp.fast_path import Receiving
from reach_mq.transport.amqp.frames import Delivered
from reach_mq.transport.base import Consumer, Subscription

log = get_logger("reach_mq.transport")


class AmqpSubscription(Subscription):
    """Each start has a channel of its own, on which nothing is published or declared."""

    def __init__(
        self,
        consumer: Consumer,
        connection: Connection,
        declare: Callable[[Layout], Awaitable[None]],
        spawn: Spawn,
        channels: set[Acks],
        copier: Copier,
    ) -> None:
        self._consumer = consumer
        self._connection = connection
        self._declare = declare
        self._spawn = spawn
        self._channels = channels
        self._copier = copier
        self.returns_copies = False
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
        queue = next(part for part in reversed(layout) if isinstance(part, Queue))
        self._queue = queue.name
        needs_ack = consumer.prefetch is not None
        self.returns_copies = needs_ack and queue.arguments.get("x-queue-type") == "quorum"
        channel: Any = await self._connection.channel()
        acks = self._acks = Acks(channel, consumer.prefetch or 0)
        self._channels.add(acks)
        cancelled = asyncio.get_running_loop().create_future()

        def deliver(delivered: Delivered) -> None:
            consumer.on_delivery(
                QuorumDelivery(delivered, acks, queue.name, self._copier, self._spawn)
                if self.returns_copies
                else AmqpDelivery(delivered, acks, needs_ack=needs_ack)
            )

        async def on_cancel(_frame: object) -> None:
            acks.cancelled = True
            cancelled.set_result(None)

        channel.on_consumer_cancel_callbacks.add(on_cancel)
        try:
            async with asyncio.timeout(RPC_TIMEOUT):
                await channel.basic_qos(prefetch_count=min(consumer.prefetch or 0, 65535))
                self._tag = await Receiving(channel, deliver).consume(
                    self._queue, no_ack=not needs_ack, arguments=consumer.arguments
                )
        except BaseException:
            self._retire()
            raise
        if consumer.on_start:
            consumer.on_start()
        return [cancelled, channel.closing]

    async def _keep(self, endings: list[asyncio.Future[Any]]) -> None:
        while True:
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            self._retire()
            endings = await self._consume_again()

    async def _consume_again(self) -> list[asyncio.Future[Any]]:
        pause = 0.1
        while True:
            await asyncio.sleep(pause)
            await self._connection.up.wait()
            try:
                return await self._consume()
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
        await close_quietly(acks.channel, timeout=5)
