"""Puts requests on their way: to the shared queue, to a lane, or onto the delay ladder."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace

from reach_mq.protocol.codec import encode
from reach_mq.protocol.errors import Unavailable
from reach_mq.protocol.messages import Request
from reach_mq.topology import Layout, Topology
from reach_mq.transport.base import Message, Transport

# An operator can delete anything, so a declaration is trusted only this long.
TRUST_SECONDS = 15


class Post:
    def __init__(self, transport: Transport, topology: Topology) -> None:
        self._transport, self._topology = transport, topology
        self._declared: dict[str, float] = {}
        self._in_doubt = False

    def envelope(self, request: Request, reply_to: str | None = None) -> Message:
        return Message(
            self._topology.tasks,
            request.capability,
            encode(request),
            request.priority,
            reply_to,
            request.task_id,
        )

    async def send(self, message: Message, *, pool: str | None = None, delay: float = 0) -> bool:
        """Send an envelope, whose routing key is a capability. False if no queue has that name."""
        lane = pool and self._topology.lane_queue(message.routing_key, pool)
        if delay > 0:
            rungs = self._topology.rungs(delay)
            for rung in rungs:
                await self.ensure(f"rung {rung}", lambda rung=rung: self._topology.rung(rung))  # type: ignore[misc]
            headers = {self._topology.rung_header(rung): "1" for rung in rungs} | (
                {"lane": lane} if lane else {}
            )
            return await self.publish(
                replace(message, exchange=self._topology.rung_queue(rungs[0]), headers=headers)
            )
        if lane and await self.publish(replace(message, exchange="", routing_key=lane)):
            return True
        return await self.publish(message)

    async def publish(self, message: Message) -> bool:
        if self._in_doubt:
            await self._transport.declare(self._topology.base())
            self._in_doubt = False
        try:
            return await self._transport.publish(message)
        except Unavailable:
            self.distrust()
            raise

    async def ensure(self, name: str, layout: Callable[[], Layout]) -> None:
        if self._declared.get(name, 0) < time.monotonic():
            await self._transport.declare(layout())
            self._declared[name] = time.monotonic() + TRUST_SECONDS

    def distrust(self) -> None:
        """Declare everything again before its next use."""
        self._declared.clear()
        self._in_doubt = True
