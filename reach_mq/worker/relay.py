"""Moves a capability's tasks from the end of the delay ladder to their queue.

The broker does so by itself a moment later. But if that queue is full, the broker tries again only after
three minutes, whereas a worker hears the refusal and lets the task come round again.
"""

from __future__ import annotations

from functools import partial

from reach_mq.background import Background, persist
from reach_mq.client.post import Post
from reach_mq.topology import Topology
from reach_mq.transport.base import Consumer, Delivery, Message, Subscription, Transport

PREFETCH = 64


class Relay:
    def __init__(self, transport: Transport, topology: Topology, post: Post, background: Background) -> None:
        self._transport, self._topology, self._post, self._background = transport, topology, post, background
        self._capabilities: set[str] = set()
        self._subscriptions: list[Subscription] = []

    async def serve(self, capability: str) -> None:
        if capability in self._capabilities:
            return
        self._capabilities.add(capability)
        consumer = Consumer(
            lambda: self._topology.base() + self._topology.due(capability),
            partial(self._accept, capability),
            PREFETCH,
        )
        try:
            self._subscriptions.append(await self._transport.subscribe(consumer))
        except BaseException:
            self._capabilities.remove(capability)
            raise

    async def close(self) -> None:
        while self._subscriptions:
            await self._subscriptions.pop().cancel()

    def _accept(self, capability: str, delivery: Delivery) -> None:
        self._background.spawn(self._move(capability, delivery))

    async def _move(self, capability: str, delivery: Delivery) -> None:
        due = delivery.message
        message = Message(
            self._topology.tasks, capability, due.body, due.priority, due.reply_to, due.correlation_id
        )
        pool = self._topology.pool_in(due.headers or {})
        try:
            await persist(lambda: self._post.hand_on(message, pools=[pool]), lambda: delivery.held)
            delivery.ack()
        finally:
            delivery.requeue()  # unless it was acked
