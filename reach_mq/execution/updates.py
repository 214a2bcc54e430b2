"""Carries an attempt's progress and chunks to the store and the caller, while the handler goes on."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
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


class Reporter:
    def __init__(
        self,
        fabric: FabricConnection,
        request: Request,
        origin: Message,
        last_seq: int,
        store: StoreUpdates,
    ) -> None:
        self._request, self._attempt, self._seq = request, request.attempt, last_seq
        self._events, self._next_event_at = fabric.events, 0.0
        self.too_large: TooLarge | None = None  # set if the caller can never get one of the updates

        async def send(updates: list[Update]) -> None:
            body = encode(Updates(task_id=request.task_id, updates=updates))
            try:
                await fabric.publisher.publish(
                    Message("", origin.reply_to or "", body, correlation_id=origin.correlation_id)
                )
            except TooLarge as error:
                if len(updates) > 1:
                    for update in updates:
                        await send([update])
                elif not request.updates:  # otherwise its readers have it from the store
                    self.too_large = error

        self._stored = _Sender(fabric.background, store) if request.updates else None
        caller_listens = origin.reply_to and (request.live or request.updates)
        self._live = _Sender(fabric.background, send) if caller_listens else None

    def add(self, kind: Literal["progress", "chunk"], data: Any) -> None:
        self._seq += 1
        for sender in filter(None, (self._stored, self._live)):
            sender.add(Update(seq=self._seq, attempt=self._attempt, kind=kind, data=data))
        if kind == "progress" and time.monotonic() >= self._next_event_at:
            self._next_event_at = time.monotonic() + PROGRESS_EVENT_INTERVAL
            self._events.about(self._request, "progress", attempt=self._attempt, fraction=data["fraction"])

    @property
    def behind(self) -> bool:
        """Whether so much is unsent that the handler should wait."""
        return any(sender and sender.backlog > BACKLOG_BYTES for sender in (self._stored, self._live))

    async def drain(self) -> None:
        if self._stored:
            await self._stored.drain(None)
        if self._live:
            await self._live.drain(LIVE_PATIENCE)
