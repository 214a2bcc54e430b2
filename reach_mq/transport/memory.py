"""A broker inside the process, for `memory://name`. It really routes, prioritises, delays and redelivers."""

from __future__ import annotations

import asyncio
import heapq
import itertools
import math
import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

from reach_mq.protocol.errors import ConfigError, Unavailable
from reach_mq.topology import RUNG_MS, Binding, Exchange, Layout, Queue
from reach_mq.transport.base import Consumer, Delivery, Depth, Message, Subscription, Transport

Entry = tuple[int, int, Message]  # minus the priority, the order of arrival, the message
STREAM_LENGTH = 10_000
SHORTEST_TTL = RUNG_MS / 1000  # so nothing that is published between two looks falls due before the second


@dataclass
class _Queue:
    spec: Queue
    ready: list[Entry] = field(default_factory=list)
    consumers: list[_Subscription] = field(default_factory=list)

    @property
    def is_stream(self) -> bool:
        return self.spec.arguments.get("x-queue-type") == "stream"


class Broker:
    """Shared by every thread and event loop that uses its name, hence the lock."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.exchanges: dict[str, Exchange] = {}
        self.queues: dict[str, _Queue] = {}
        self.bindings: list[Binding] = []
        self._arrivals = itertools.count()
        self._expiries: list[tuple[float, int, _Queue]] = []

    def declare(self, layout: Layout) -> None:
        with self.lock:
            for part in layout:
                if isinstance(part, Exchange):
                    self.exchanges.setdefault(part.name, part)
                elif isinstance(part, Queue):
                    if self.queues.setdefault(part.name, _Queue(part)).spec != part:
                        raise ConfigError(f"The queue `{part.name}` already exists with other arguments.")
                elif part.queue not in self.queues:
                    raise Unavailable(f"There is no queue `{part.queue}`.")
                elif part not in self.bindings:
                    self.bindings.append(part)

    def delete(self, name: str) -> None:
        with self.lock:
            queue = self.queues.pop(name, None)
            self.bindings = [binding for binding in self.bindings if binding.queue != name]
            for subscription in queue.consumers if queue else ():
                subscription.start()

    def publish(self, message: Message) -> bool:
        with self.lock:
            queues = [
                self.queues[name] for name in self._route(message.exchange, message) if name in self.queues
            ]
            for queue in queues:
                self._enqueue(queue, message)
            return bool(queues)

    def _route(self, name: str, message: Message) -> set[str]:
        if not name:
            return {message.routing_key}
        if (exchange := self.exchanges.get(name)) is None:
            raise Unavailable(f"There is no exchange `{name}`.")
        found = {b.queue for b in self.bindings if b.exchange == name and _takes(exchange, b, message)}
        alternate = exchange.arguments.get("alternate-exchange")
        return self._route(alternate, message) if alternate and not found else found

    def _enqueue(self, queue: _Queue, message: Message) -> None:
        arguments = queue.spec.arguments
        order = next(self._arrivals)
        if queue.is_stream:
            message = replace(message, headers={"x-stream-offset": order})
            queue.ready = [*queue.ready[-STREAM_LENGTH:], (0, order, message)]
        else:
            priority = min(message.priority or 0, arguments.get("x-max-priority", 0))
            heapq.heappush(queue.ready, (-priority, order, message))
        if "x-message-ttl" in arguments:
            due = time.monotonic() + arguments["x-message-ttl"] / 1000
            heapq.heappush(self._expiries, (due, order, queue))
        self.dispatch(queue)

    def expire(self) -> float:
        """Dead-letter every message whose time in its queue is up. Gives the seconds until the next look."""
        with self.lock:
            while self._expiries and self._expiries[0][0] <= time.monotonic():
                _, order, queue = heapq.heappop(self._expiries)
                if queue.ready and queue.ready[0][1] == order:
                    target = queue.spec.arguments["x-dead-letter-exchange"]
                    self.publish(replace(heapq.heappop(queue.ready)[2], exchange=target))
            next_due = self._expiries[0][0] - time.monotonic() if self._expiries else math.inf
        return min(next_due, SHORTEST_TTL)

    def dispatch(self, queue: _Queue) -> None:
        if queue.is_stream:
            for reader in queue.consumers:
                for entry in queue.ready:
                    if entry[1] >= reader.offset and reader.has_room:
                        reader.offset = entry[1] + 1
                        reader.deliver(entry)
            return
        while queue.ready and (free := [c for c in queue.consumers if c.has_room]):
            chosen = max(free, key=lambda consumer: consumer.priority)
            queue.consumers.remove(chosen)
            queue.consumers.append(chosen)  # so that equals take turns
            chosen.deliver(heapq.heappop(queue.ready))


def _takes(exchange: Exchange, binding: Binding, message: Message) -> bool:
    if exchange.type == "headers":
        headers = message.headers or {}
        return all(headers.get(k) == v for k, v in binding.arguments.items() if not k.startswith("x-"))
    if exchange.type == "topic" and ("*" in binding.key or "#" in binding.key):
        words = {"*": r"\.[^.]*", "#": r"(\.[^.]*)*"}
        pattern = "".join(words.get(word, rf"\.{re.escape(word)}") for word in binding.key.split("."))
        return re.fullmatch(pattern, f".{message.routing_key}") is not None
    return exchange.type == "fanout" or binding.key == message.routing_key


class _Delivery(Delivery):
    def __init__(
        self, transport: MemoryTransport, queue: _Queue, entry: Entry, consumer: _Subscription | None = None
    ) -> None:
        self.message = entry[2]
        self._transport, self._queue, self._entry, self._consumer = transport, queue, entry, consumer
        transport.held.add(self)

    @property
    def held(self) -> bool:
        return self in self._transport.held

    def ack(self) -> None:
        self._settle(requeue=False)

    def requeue(self) -> None:
        self._settle(requeue=not self._queue.is_stream)

    def reject(self) -> None:
        with self._transport.broker.lock:
            if self.held and (target := self._queue.spec.arguments.get("x-dead-letter-exchange")):
                self._transport.broker.publish(replace(self.message, exchange=target))
            self._settle(requeue=False)

    def _settle(self, *, requeue: bool) -> None:
        with self._transport.broker.lock:
            if self.held:
                self._transport.held.remove(self)
                if self._consumer:
                    self._consumer.unacked -= 1
                if requeue:
                    heapq.heappush(self._queue.ready, self._entry)
                self._transport.broker.dispatch(self._queue)


class _Subscription(Subscription):
    def __init__(self, transport: MemoryTransport, consumer: Consumer) -> None:
        self._transport, self._consumer = transport, consumer
        self._loop = asyncio.get_running_loop()
        arguments = consumer.arguments or {}
        offset = arguments.get("x-stream-offset")
        self.offset = offset if isinstance(offset, int) else 0
        self.priority: int = arguments.get("x-priority", 0)
        self.unacked = 0

    def start(self) -> None:
        broker, layout = self._transport.broker, self._consumer.layout()
        with broker.lock:
            broker.declare(layout)
            self.queue = broker.queues[
                next(part.name for part in reversed(layout) if isinstance(part, Queue))
            ]
            self.queue.consumers.append(self)
            broker.dispatch(self.queue)
        if self._consumer.on_start:
            self._loop.call_soon_threadsafe(self._consumer.on_start)

    @property
    def has_room(self) -> bool:
        return self._consumer.prefetch is None or self.unacked < self._consumer.prefetch

    def deliver(self, entry: Entry) -> None:
        self.unacked += 1
        delivery = _Delivery(self._transport, self.queue, entry, self)
        if self._consumer.prefetch is None:
            self._transport.held.remove(delivery)
        with suppress(RuntimeError):  # its event loop ended without closing it
            self._loop.call_soon_threadsafe(self._consumer.on_delivery, delivery)

    @property
    def active(self) -> bool:
        return self in self.queue.consumers

    async def cancel(self) -> None:
        with self._transport.broker.lock:
            if self.active:
                self.queue.consumers.remove(self)
                self._transport.subscriptions.remove(self)
                if self.queue.spec.exclusive:
                    self._transport.broker.delete(self.queue.spec.name)
        await asyncio.sleep(0)  # deliveries that are on their way arrive first


BROKERS: dict[str, Broker] = {}


class MemoryTransport(Transport):
    echo_time = 0.02

    def __init__(self, urls: list[str], name: str) -> None:
        self.broker = BROKERS.setdefault(urlsplit(urls[0]).netloc, Broker())
        self.held: set[_Delivery] = set()
        self.subscriptions: list[_Subscription] = []
        self._clock: asyncio.Task[None] | None = None

    async def open(self) -> None:
        self._clock = asyncio.create_task(self._tick())

    async def close(self) -> None:
        for subscription in list(self.subscriptions):
            await subscription.cancel()
        for delivery in list(self.held):
            delivery.requeue()
        if self._clock:
            self._clock.cancel()
            await asyncio.wait([self._clock])
            self._clock = None

    async def _tick(self) -> None:
        # Time passes through whichever transports are open, so a delay outlasts the one that began it.
        while True:
            await asyncio.sleep(self.broker.expire())

    @property
    def connected(self) -> bool:
        return self._clock is not None

    def about(self) -> dict[str, str]:
        return {"product": "memory", "version": "1"}

    async def declare(self, layout: Layout, *, urgent: bool = False) -> None:
        self.broker.declare(layout)

    async def publish(self, message: Message) -> bool:
        return self.broker.publish(message)

    async def subscribe(self, consumer: Consumer) -> Subscription:
        subscription = _Subscription(self, consumer)
        subscription.start()
        self.subscriptions.append(subscription)
        return subscription

    async def pull(self, queue: str) -> Delivery | None:
        with self.broker.lock:
            found = self.broker.queues.get(queue)
            return _Delivery(self, found, heapq.heappop(found.ready)) if found and found.ready else None

    async def depth(self, queue: str) -> Depth | None:
        found = self.broker.queues.get(queue)
        return Depth(len(found.ready), len(found.consumers)) if found else None

    async def unbind(self, binding: Binding) -> None:
        with self.broker.lock, suppress(ValueError):
            self.broker.bindings.remove(binding)

    async def delete(self, queue: str) -> None:
        self.broker.delete(queue)

    async def delete_if_idle(self, queue: str) -> bool:
        with self.broker.lock:
            found = self.broker.queues.get(queue)
            if found and (found.ready or found.consumers):
                return False
            self.broker.delete(queue)
            return True

    async def flush(self) -> None:
        """Acks take effect at once here."""
