"""Reads the stream into the index, from where the index left off."""

from __future__ import annotations

import asyncio
import hashlib
import os
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from pydantic_core import to_json

from reach_mq.background import in_our_thread, wait
from reach_mq.history import index
from reach_mq.history.events import explaining_refusal
from reach_mq.history.index import Index, Position
from reach_mq.protocol.errors import ReachError, Unavailable
from reach_mq.protocol.events import Event
from reach_mq.protocol.log import get_logger
from reach_mq.topology import Topology
from reach_mq.transport.base import Consumer, Delivery, Message, Transport

log = get_logger("reach_mq.history")

PREFETCH = 128
WRITE_BYTES = 4 * 2**20  # of events in one transaction
PATIENCE = 5.0
IDLE = 1.0
PAUSE = 0.05  # lets the messages of many processes share a transaction


class _StartOver(Exception):
    """The stream or the file may no longer be the one that was being read."""


class Indexer:
    """It does nothing while history is off."""

    def __init__(self, transport: Transport, topology: Topology, file: Index) -> None:
        self._transport, self._topology, self._index = transport, topology, file
        #: Called, in a thread, with each event that is read. After a reconnect some may come again.
        self.listeners: list[Callable[[Event], None]] = []
        #: Whether the index has reached what was the stream's end when reading began.
        self.current = False
        self.following = False

    async def catch_up(self) -> None:
        """Index all that the stream holds now."""
        while self._topology.history and not await self._read(stay=False):
            pass

    async def follow(self) -> None:
        """Until cancelled."""
        self.following, complaint = True, None
        while self._topology.history:
            try:
                await self._read(stay=True)
            except ReachError as error:
                if self._transport.connected and error.message != complaint:
                    log.warning("history is falling behind", reason=error.message)
                complaint = error.message
                await asyncio.sleep(IDLE)

    async def _read(self, *, stay: bool) -> bool:
        """False if it has to start over."""
        self.current = False
        try:
            # In this order, or another process could move the position past the end that we found.
            saved = await self._index.read(index.position)
            end = await self._end()
            if saved.offset is not None and saved.offset >= end:  # a new stream, shorter than the old
                saved = Position(saved.file, None, None)
            async with self._reading("first" if saved.offset is None else saved.offset) as reader:
                while stay or not self.current:
                    if deliveries := await reader.take(IDLE if self.current else PATIENCE):
                        await self._add(deliveries, saved)
                        self.current = self.current or _offset(deliveries[-1]) >= end
                    elif not self.current:
                        raise Unavailable("The broker has stopped sending the stream of events.")
                    elif (await self._index.read(index.position)).file != saved.file:
                        raise _StartOver
                    if stay and self.current and not reader.waiting:
                        await asyncio.sleep(PAUSE)
        except _StartOver:
            return False
        return True

    async def _add(self, deliveries: list[Delivery], saved: Position) -> None:
        first, last = deliveries[0], deliveries[-1]
        if _offset(first) == saved.offset and _fingerprint(first) != saved.fingerprint:
            # A new, longer stream.
            await self._index.write(index.add, [], Position(saved.file, None, None))
            raise _StartOver
        events = await in_our_thread(self._decode, [delivery.message.body for delivery in deliveries])
        if not await self._index.write(
            index.add, events, Position(saved.file, _offset(last), _fingerprint(last))
        ):
            raise _StartOver
        for delivery in deliveries:
            delivery.ack()

    def _decode(self, bodies: list[bytes]) -> list[Event]:
        events = list(index.decode(bodies))
        for listener in self.listeners:
            for event in events:
                listener(event)
        return events

    async def _end(self) -> int:
        """AMQP cannot ask where a stream ends, so add an empty batch and see where it lands."""
        mark = to_json({"version": 1, "type": "events", "events": [], "mark": os.urandom(8).hex()})
        try:
            async with asyncio.timeout(PATIENCE), self._reading("next") as reader:
                await self._transport.publish(Message("", self._topology.events, mark))
                while True:
                    for delivery in await reader.take(PATIENCE):
                        if delivery.message.body == mark:
                            return _offset(delivery)
                        delivery.ack()
        except TimeoutError:
            raise Unavailable("The broker takes no messages just now. `reach doctor` may say why.") from None

    @asynccontextmanager
    async def _reading(self, start: int | str) -> AsyncIterator[_Reader]:
        reader = _Reader()
        consumer = Consumer(
            self._topology.base, reader.put, PREFETCH, {"x-stream-offset": start}, reader.started
        )
        with explaining_refusal(self._topology.events):
            subscription = await self._transport.subscribe(consumer)
        try:
            yield reader
        finally:
            await subscription.cancel()
            reader.close()


class _Reader:
    """One subscription's deliveries. Each is held until it is acked, which keeps the broker from sending more."""

    def __init__(self) -> None:
        self.waiting: deque[Delivery] = deque()
        self._taken: list[Delivery] = []
        self._news = asyncio.Event()
        self._starts = 0
        self._closed = False

    def started(self) -> None:
        self._starts += 1
        self._news.set()

    def put(self, delivery: Delivery) -> None:
        if self._closed:
            return delivery.ack()
        self.waiting.append(delivery)
        return self._news.set()

    async def take(self, seconds: float) -> list[Delivery]:
        if not self.waiting and self._starts <= 1:
            self._news.clear()
            await wait(self._news, seconds)
        if self._starts > 1:
            raise _StartOver
        self._taken, size = [], 0
        while self.waiting and size < WRITE_BYTES:
            self._taken.append(self.waiting.popleft())
            size += len(self._taken[-1].message.body)
        return self._taken

    def close(self) -> None:
        self._closed = True
        for delivery in (*self._taken, *self.waiting):
            delivery.ack()  # a stream loses nothing by it, and the channel can close


def _offset(delivery: Delivery) -> int:
    return int((delivery.message.headers or {})["x-stream-offset"])


def _fingerprint(delivery: Delivery) -> str:
    return hashlib.sha256(delivery.message.body).hexdigest()[:16]
