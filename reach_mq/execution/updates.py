"""Carries an attempt's progress and chunks to the store and the caller, while the handler goes on."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import groupby
from typing import Any, Literal

from reach_mq.background import Background, retry_while_unavailable
from reach_mq.fabric.connection import FabricConnection
from reach_mq.protocol.codec import encode
from reach_mq.protocol.messages import Request, Update, Updates
from reach_mq.transport.base import Message, TooLarge

BATCH_BYTES = 256 * 1024
BACKLOG_BYTES = 8 * 2**20
LIVE_PATIENCE = 5  # a missing broker must not keep a result from being recorded
PROGRESS_EVENT_INTERVAL = 1

StoreUpdates = Callable[[list[Update]], Awaitable[None]]


class _Sender:
    """Sends updates in order. Those that pile up while one batch is on its way form the next batch."""

    def __init__(self, background: Background, send: Callable[[list[Update]], Awaitable[object]]) -> None:
        self._background, self._send = background, send
        self._pending: deque[tuple[Update, int]] = deque()
        self.backlog = 0
        self._task: asyncio.Task[None] | None = None

    def add(self, update: Update) -> None:
        size = len(encode(update))
        self._pending.append((update, size))
        self.backlog += size
        if self._task is None or self._task.done():
            self._task = self._background.spawn(self._run())

    async def drain(self, patience: float | None) -> None:
        if self._task:
            await asyncio.wait([self._task], timeout=patience)
            self._task.cancel()

    async def _run(self) -> None:
        while self._pending:
            batch, size = [], 0
            while self._pending and size < BATCH_BYTES:
                update, length = self._pending.popleft()
                batch.append(update)
                size += length
            self.backlog -= size
            await retry_while_unavailable(partial(self._send, batch))


class Audience:
    """Those who hear of an attempt's updates at once: its caller, if that listens, and the event stream."""

    def __init__(self, fabric: FabricConnection, request: Request, origin: Message) -> None:
        self._fabric, self._request, self._origin = fabric, request, origin
        self.listens = bool(origin.reply_to and (request.live or request.updates))
        self.delivered = 0  # the number of the last update that the broker has confirmed
        self.too_large: TooLarge | None = None  # set if the caller can never get one of the updates
        self._sender = _Sender(fabric.background, self._publish)
        self._next_event_at = 0.0

    def send(self, update: Update) -> None:
        if self.listens:
            self._sender.add(update)

    def note_progress(self, data: dict[str, Any]) -> None:
        if data["message"] and self._fabric.settings.history:
            self._fabric.progress.add(self._request, data["fraction"], str(data["message"]))
        if time.monotonic() >= self._next_event_at:
            self._next_event_at, request = time.monotonic() + PROGRESS_EVENT_INTERVAL, self._request
            self._fabric.events.about(request, "progress", attempt=request.attempt, fraction=data["fraction"])

    @property
    def behind(self) -> bool:
        return self._sender.backlog > BACKLOG_BYTES

    async def drain(self) -> None:
        await self._sender.drain(LIVE_PATIENCE)

    async def _publish(self, updates: list[Update]) -> None:
        # A 0.1.0 reader drops a whole message for one kind that it does not know.
        for _, alike in groupby(updates, lambda update: update.kind in ("progress", "chunk")):
            await self._publish_together(list(alike))
        self.delivered = updates[-1].seq

    async def _publish_together(self, updates: list[Update]) -> None:
        origin, body = self._origin, encode(Updates(task_id=self._request.task_id, updates=updates))
        try:
            await self._fabric.publisher.publish(
                Message("", origin.reply_to or "", body, correlation_id=origin.correlation_id)
            )
        except TooLarge as error:
            if len(updates) > 1:
                for update in updates:
                    await self._publish_together([update])
            elif not self._request.updates:  # otherwise its readers have it from the store
                self.too_large = error


class Reporter:
    def __init__(
        self,
        fabric: FabricConnection,
        request: Request,
        origin: Message,
        last_seq: int,
        store: StoreUpdates,
    ) -> None:
        self._attempt, self._seq = request.attempt, last_seq
        self.audience = Audience(fabric, request, origin)
        self._stored = _Sender(fabric.background, store) if request.updates else None

    def add(self, kind: Literal["progress", "chunk"], data: Any) -> None:
        self._seq += 1
        if self._stored or self.audience.listens:
            update = Update(seq=self._seq, attempt=self._attempt, kind=kind, data=data)
            if self._stored:
                self._stored.add(update)
            self.audience.send(update)
        if kind == "progress":
            self.audience.note_progress(data)

    @property
    def behind(self) -> bool:
        """Whether so much is unsent that the handler should wait."""
        return self.audience.behind or bool(self._stored and self._stored.backlog > BACKLOG_BYTES)

    async def drain(self) -> None:
        if self._stored:
            await self._stored.drain(None)
        await self.audience.drain()
