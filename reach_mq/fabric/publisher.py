"""Puts requests on their way: to the shared queue, to a lane, or onto the delay ladder."""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from reach_mq.protocol.codec import encode
from reach_mq.protocol.control import Delaying
from reach_mq.protocol.errors import Unavailable
from reach_mq.protocol.messages import Request
from reach_mq.topology import Layout, Topology
from reach_mq.transport.base import Message, Refused, Transport

# An operator can delete anything, so a declaration is trusted only this long.
TRUST_SECONDS = 15
WHILE_FULL = (0.5, 1.875)  # the seconds after which a task tries a full queue again
# When many wait for one queue, they come back at this rate, so that workers keep up with them.
TRIES_PER_SECOND = 200


class Publisher:
    def __init__(self, transport: Transport, topology: Topology) -> None:
        self._transport, self._topology = transport, topology
        self._declared: dict[str, float] = {}
        self._declaring, self._declaring_base = asyncio.Lock(), asyncio.Lock()
        self._must_declare_base = False
        self._last_try: dict[str, float] = {}  # by capability, the latest turn that was given out

    def message_for(self, request: Request, reply_to: str | None = None) -> Message:
        return Message(
            self._topology.tasks,
            request.capability,
            encode(request),
            request.priority,
            reply_to,
            request.task_id,
        )

    def copy_of(self, received: Message, capability: str) -> Message:
        """For a task that is moved unread. Its headers are left behind: the broker's own would get it dropped."""
        return Message(
            self._topology.tasks,
            capability,
            received.body,
            received.priority,
            received.reply_to,
            received.correlation_id,
        )

    async def send(self, message: Message, *, pool: str | None = None, delay: float = 0) -> bool:
        """Send an envelope, whose routing key is a capability. False if no queue has that name."""
        if delay > 0:
            return await self._send_later(message, pool, delay)
        lane = pool and self._topology.lane_queue(message.routing_key, pool)
        if lane and await self.publish(replace(message, exchange="", routing_key=lane)):
            return True
        return await self.publish(message)

    async def forward(self, message: Message, *, pools: Sequence[str | None], delay: float = 0) -> bool:
        """Send a task that was accepted long ago, to the first of these lanes that has room; None is the
        shared queue. If all are full it waits on the ladder, since a worker that waited would drain nothing.
        Gives whether one had room."""
        for pool in pools:
            with suppress(Refused):
                if await self.send(message, pool=pool, delay=delay):
                    return True
                await self._transport.declare(self._topology.capability(message.routing_key), urgent=True)
                raise Unavailable(f"The queue of `{message.routing_key}` was missing.")
        if not await self._send_later(message, pools[0], delay or self._until_next_try(message.routing_key)):
            raise Unavailable("The delay ladder was missing.")
        return False

    def _until_next_try(self, capability: str) -> float:
        now = time.monotonic()
        turn = self._last_try[capability] = max(now, self._last_try.get(capability, 0) + 1 / TRIES_PER_SECOND)
        return turn - now + random.uniform(*WHILE_FULL)

    async def _send_later(self, message: Message, pool: str | None, delay: float) -> bool:
        topology, capability = self._topology, message.routing_key
        rungs = topology.rungs(delay)
        for rung in rungs:
            await self.ensure_declared(f"rung {rung}", partial(topology.rung, rung))
        if await self.ensure_declared(f"due {capability}", partial(topology.due, capability)):
            with suppress(Refused):  # as while a listener's node is down; the others still get it
                news = encode(Delaying(capability=capability))
                await self.publish(Message(topology.control, "workers", news, persistent=False))
        if pool:
            # A 0.1.0 pool has not bound its lane behind the due queue. If the lane is gone, so is the need.
            with suppress(Unavailable):
                await self.ensure_declared(
                    f"lane {capability}@{pool}", partial(topology.ways_into_lane, capability, pool)
                )
        headers = topology.ladder_headers(rungs, capability, pool)
        return await self.publish(replace(message, exchange=topology.rung_queue(rungs[0]), headers=headers))

    async def publish(self, message: Message) -> bool:
        if self._must_declare_base:
            await self._declare_base()
        try:
            return await self._transport.publish(message)
        except Refused:
            raise  # so the queue is there
        except Unavailable:
            self.forget_declarations()
            raise

    async def _declare_base(self) -> None:
        """After an outage, hundreds of messages go at once. A declaration for each would hold up all others."""
        async with self._declaring_base:
            if self._must_declare_base:
                await self._transport.declare(self._topology.base(), urgent=True)
                self._must_declare_base = False

    async def ensure_declared(self, name: str, layout: Callable[[], Layout]) -> bool:
        """Declare it, unless that was done lately. True if it was done now."""
        if self._declared.get(name, 0) > time.monotonic():
            return False
        async with self._declaring:
            if self._declared.get(name, 0) > time.monotonic():
                return False
            await self._transport.declare(layout(), urgent=True)
            self._declared[name] = time.monotonic() + TRUST_SECONDS
            return True

    def forget_declarations(self) -> None:
        """Declare everything again before its next use."""
        self._declared.clear()
        self._must_declare_base = True
