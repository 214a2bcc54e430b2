"""Leafs through a queue. AMQP cannot peek, so messages are taken in batches and then put back."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress

from aiormq import ChannelNotFoundEntity

from reach_mq.protocol.errors import Unavailable
from reach_mq.transport.amqp.connection import RPC_TIMEOUT, close_quietly, failures_as
from reach_mq.transport.amqp.copying import Copier
from reach_mq.transport.amqp.deliveries import Acks, AmqpDelivery, QuorumDelivery, Spawn
from reach_mq.transport.amqp.fast_path import Receiving
from reach_mq.transport.amqp.frames import Delivered
from reach_mq.transport.base import Delivery

# Batches start at one message and double up to these, going by the largest message of the last batch.
BATCH_MESSAGES, BATCH_BYTES = 256, 16 * 2**20
SILENCE = 0.5
SLOWEST_RETURN = 2000  # messages a second


class Browser:
    """For a classic queue. It holds what it has read, without the bodies, and returns it with one nack."""

    def __init__(
        self, queue: str, acks: Acks, count_ready: Callable[[], Awaitable[int]], spawn: Spawn
    ) -> None:
        self._queue, self._acks, self._count_ready, self._spawn = queue, acks, count_ready, spawn
        self._unread = 0
        self._batch_size = 1

    async def browse(self, count: int) -> AsyncGenerator[Delivery]:
        # Each step is shielded. Cancelled, it would close the channel, which counts as a delivery.
        self._unread = count
        step = self._spawn(self._next_batch())
        try:
            while batch := await asyncio.shield(step):
                for delivery in batch:
                    if not delivery.held:
                        raise Unavailable(f"Could not read {self._queue}: the connection closed")
                    yield delivery
                step = self._spawn(self._next_batch())
        finally:
            await asyncio.shield(self._spawn(self._finish_after(step)))

    async def _next_batch(self) -> list[AmqpDelivery]:
        batch = [AmqpDelivery(delivered, self._acks) for delivered in await self._take()]
        self._unread -= len(batch)
        return batch

    async def _put_back_the_rest(self) -> None:
        held = list(self._acks.held)
        for tag in held:
            self._acks.settle(tag, "requeue")
        # A nack has no answer, and a reader that came before it had taken effect would miss messages.
        with suppress(Unavailable):
            give_up_at = time.monotonic() + SILENCE + len(held) / SLOWEST_RETURN
            while held and await self._count_ready() < len(held) and time.monotonic() < give_up_at:
                await asyncio.sleep(0.02)

    async def _finish_after(self, step: asyncio.Task[list[AmqpDelivery]]) -> None:
        await asyncio.gather(step, return_exceptions=True)
        await self._put_back_the_rest()
        await self._acks.flush()
        await close_quietly(self._acks.channel, timeout=RPC_TIMEOUT)

    async def _take(self) -> list[Delivered]:
        """One short-lived consumer for each batch: a prefetch does not move on while messages are held."""
        channel, size = self._acks.channel, min(self._batch_size, self._unread)
        batch: list[Delivered] = []
        if size <= 0:
            return batch
        complete = asyncio.Event()

        def deliver(delivered: Delivered) -> None:
            batch.append(delivered)
            if len(batch) == size:
                complete.set()

        with failures_as(Unavailable, f"Could not read {self._queue}"), suppress(ChannelNotFoundEntity):
            await channel.basic_qos(prefetch_count=size, timeout=RPC_TIMEOUT)
            tag = await Receiving(channel, deliver).consume(self._queue, timeout=RPC_TIMEOUT)
            await self._wait_for(complete, batch)
            await channel.basic_cancel(tag, timeout=RPC_TIMEOUT)
        largest = max((len(delivered.message.body) for delivered in batch), default=0)
        self._batch_size = max(1, min(2 * size, BATCH_MESSAGES, BATCH_BYTES // (largest + 1)))
        return batch

    async def _wait_for(self, complete: asyncio.Event, batch: list[Delivered]) -> None:
        """The batch stays short if another reader has taken the rest."""
        give_up_at = time.monotonic() + RPC_TIMEOUT
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(SILENCE):
                    await complete.wait()
            if complete.is_set() or not await self._count_ready():
                return
            if time.monotonic() > give_up_at:
                if batch:
                    return
                raise Unavailable(f"The broker delivers nothing from {self._queue}. Try again.")


class QuorumBrowser(Browser):
    """Puts each batch back as copies before it takes the next."""

    def __init__(
        self, queue: str, acks: Acks, count_ready: Callable[[], Awaitable[int]], spawn: Spawn, copier: Copier
    ) -> None:
        super().__init__(queue, acks, count_ready, spawn)
        self._copier = copier
        self._id = os.urandom(8).hex()
        self._to_copy: list[QuorumDelivery] = []
        # A copy with a high priority overtakes what is unread. We hold it to the end, or it would do so again.
        self._met_again: list[QuorumDelivery] = []
        self._refusing = self._failed = False

    async def _next_batch(self) -> list[AmqpDelivery]:
        await self._copy_back()
        while taken := await self._take():
            batch = [QuorumDelivery(d, self._acks, self._queue, self._copier, self._spawn) for d in taken]
            self._met_again += [delivery for delivery in batch if delivery.copied_by == self._id]
            if new := [delivery for delivery in batch if delivery.copied_by != self._id]:
                self._to_copy += new
                self._unread -= len(new)
                return list(new)
        return []

    async def _copy_back(self) -> None:
        """What the queue refuses stays held. Nacked, it would be read again at once, and counted again."""
        waiting = [delivery for delivery in self._to_copy if delivery.held]
        still_refusing = False
        if self._refusing and waiting:
            # One copy shows whether the queue has room again, and spares it all the others if not.
            await self._copy([waiting[-1]])
            still_refusing = waiting[-1].held
        if not still_refusing:
            await self._copy(waiting)
        self._to_copy = [delivery for delivery in waiting if delivery.held]
        self._refusing = bool(self._to_copy)

    async def _copy(self, deliveries: list[QuorumDelivery]) -> None:
        held = [delivery for delivery in deliveries if delivery.held]
        copied = await asyncio.gather(*(delivery.copy(self._id) for delivery in held), return_exceptions=True)
        for delivery, outcome in zip(held, copied, strict=True):
            if outcome is True:
                delivery.ack()
        if error := next((outcome for outcome in copied if isinstance(outcome, BaseException)), None):
            self._failed = True
            raise error

    async def _put_back_the_rest(self) -> None:
        with suppress(Unavailable):
            if not self._failed:
                await self._copy_back()
                # A full queue takes messages again only once a good part of it has been taken out.
                while self._refusing and await self._next_batch():
                    await self._copy_back()
                await self._copy(self._to_copy + self._met_again)
        await super()._put_back_the_rest()
