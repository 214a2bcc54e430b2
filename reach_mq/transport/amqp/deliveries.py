"""Deliveries and their acks."""

from __future__ import annotations

import asyncio
import itertools
import math
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from aiormq import Channel

from reach_mq.protocol.errors import ReachError, Unavailable
from reach_mq.transport.amqp.connection import failures_as
from reach_mq.transport.amqp.copying import COPIED_BY, FIRST_EXCHANGE, FIRST_ROUTING_KEY, Copier
from reach_mq.transport.amqp.frames import Delivered
from reach_mq.transport.base import Delivery

Spawn = Callable[[Coroutine[Any, Any, Any]], asyncio.Task[Any]]
Settlement = Literal["ack", "requeue", "reject"]

LINGER = 0.02


class Acks:
    """Settles one channel's deliveries. Those that end together share one frame where they can.

    While most of the prefetch is free, an ack waits a moment for company. Sent at once, it would get in the
    way of the next message, and add a fifth to a lone call's time.
    """

    def __init__(self, channel: Channel, prefetch: int = 0) -> None:
        self.channel = channel
        self.cancelled = False  # The broker can cancel the consumer and leave the channel open.
        # With more deliveries unacked than this, an ack that lingered could hold up the next message.
        self._linger_limit = prefetch // 4
        self._timer: asyncio.TimerHandle | None = None
        # The unsettled tags, in order of delivery. A quorum queue's deliveries are kept with their tags,
        # because closing must copy them.
        self.held: dict[int, QuorumDelivery | None] = {}
        self.returning: set[asyncio.Task[None]] = set()
        self.idle = asyncio.Event()
        self.idle.set()
        self._unsent: dict[int, Settlement] = {}
        self._sender: asyncio.Task[None] | None = None

    def hold(self, tag: int) -> None:
        self.held[tag] = None
        self.idle.clear()
        if self._timer and len(self.held) + len(self._unsent) > self._linger_limit:
            self._start_sending()

    def settle(self, tag: int, settlement: Settlement) -> None:
        if tag in self.held:
            del self.held[tag]
            self._unsent[tag] = settlement
            if settlement != "ack" or len(self.held) + len(self._unsent) > self._linger_limit:
                self._start_sending()
            elif not self._timer:
                self._timer = asyncio.get_running_loop().call_later(LINGER, self._start_sending)

    def _start_sending(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._sender is None:
            self._sender = asyncio.create_task(self._send())

    def requeue_copies(self) -> None:
        for delivery in list(self.held.values()):
            if delivery is not None:
                delivery.requeue()

    async def flush(self) -> None:
        if self.returning:
            await asyncio.wait(self.returning)
        if self._timer:
            self._start_sending()
        if self._sender:
            await asyncio.wait([self._sender])

    async def _send(self) -> None:
        # If the channel has closed, the broker has taken them all back.
        with suppress(Unavailable), failures_as(Unavailable, "Could not ack"):
            while self._unsent:
                unsent, self._unsent = self._unsent, {}
                oldest_held = next(iter(self.held), math.inf)
                for tag, multiple in _frames(unsent, oldest_held):
                    if unsent[tag] == "ack":
                        await self.channel.basic_ack(tag, multiple=multiple, wait=False)
                    else:
                        requeue = unsent[tag] == "requeue"
                        await self.channel.basic_nack(tag, multiple=multiple, requeue=requeue, wait=False)
        self._sender = None
        if not self.held:
            self.idle.set()


def _frames(unsent: dict[int, Settlement], oldest_held: float) -> list[tuple[int, bool]]:
    """The tags to send, each with its `multiple` flag.

    A frame with that flag also settles every earlier tag, so it can only be used below the oldest delivery
    that is still held. There, neighbours that are settled in the same way share the frame of the last one.
    """
    tags = sorted(unsent)
    neighbours = itertools.groupby((tag for tag in tags if tag < oldest_held), key=unsent.get)
    shared = [(max(group), True) for _, group in neighbours]
    return shared + [(tag, False) for tag in tags if tag > oldest_held]


class AmqpDelivery(Delivery):
    __slots__ = ("_acks", "_tag")

    def __init__(self, delivered: Delivered, acks: Acks, *, needs_ack: bool = True) -> None:
        self.message, self._tag, self._acks = delivered.message, delivered.tag, acks
        if needs_ack:
            acks.hold(self._tag)

    @property
    def held(self) -> bool:
        return self._tag in self._acks.held and not self._acks.channel.is_closed

    @property
    def in_prefetch(self) -> bool:
        return self.held and not self._acks.cancelled

    def ack(self) -> None:
        self._acks.settle(self._tag, "ack")

    def requeue(self) -> None:
        self._acks.settle(self._tag, "requeue")

    def reject(self) -> None:
        if self.held:
            self._acks.settle(self._tag, "reject")


class QuorumDelivery(AmqpDelivery):
    """Goes back as a copy, which does not count against the delivery limit. Failing that, it is nacked."""

    __slots__ = ("_copier", "_delivered", "_queue", "_returning", "_spawn", "copied_by")

    def __init__(self, delivered: Delivered, acks: Acks, queue: str, copier: Copier, spawn: Spawn) -> None:
        super().__init__(delivered, acks)
        self._delivered, self._queue, self._copier, self._spawn = delivered, queue, copier, spawn
        self._returning = False
        acks.held[self._tag] = self
        self.copied_by = None
        if self.message.headers and COPIED_BY in self.message.headers:
            message = self.message = replace(self.message, headers=dict(self.message.headers))
            assert message.headers is not None
            self.copied_by = message.headers.pop(COPIED_BY)
            message.exchange = str(message.headers.pop(FIRST_EXCHANGE, message.exchange))
            message.routing_key = str(message.headers.pop(FIRST_ROUTING_KEY, message.routing_key))

    @property
    def held(self) -> bool:
        return not self._returning and super().held

    def ack(self) -> None:
        if not self._returning:
            super().ack()

    def requeue(self) -> None:
        if self.in_prefetch:
            self._returning = True
            returning = self._spawn(self._return())
            self._acks.returning.add(returning)
            returning.add_done_callback(self._acks.returning.discard)
        elif self.held:  # The broker has cancelled its consumer, and has requeued or deleted the message.
            super().requeue()

    async def copy(self, copied_by: str = "") -> bool:
        return await self._copier.copy(self._delivered, self._queue, copied_by)

    async def _return(self) -> None:
        copied = False
        with suppress(ReachError):
            copied = await self.copy()
        self._acks.settle(self._tag, "ack" if copied else "requeue")
