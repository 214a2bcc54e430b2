"""Carries an attempt's progress and chunks to the store and the caller, while the handler goes on."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, Literal

from reach_mq.background import persist
from reach_mq.client.link import Link
from reach_mq.protocol.codec import encode
from reach_mq.protocol.messages import Request, Update, Updates
from reach_mq.transport.base import Message, TooLarge

BATCH_BYTES = 256 * 1024
BACKLOG_BYTES = 8 * 2**20
LIVE_PATIENCE = 5  # a missing broker must not keep a result from being recorded


class _Pump:
    """Sends in order. What has piled up while one batch was on its way makes the next."""

    def __init__(self, link: Link, send: Callable[[list[Update]], Awaitable[object]]) -> None:
        self._link, self._send = link, send
        self._pending: deque[tuple[Update, int]] = deque()
        self.backlog = 0
        self._task: asyncio.Task[None] | None = None

    def add(self, update: Update) -> None:
        size = len(encode(update))
        self._pending.append((update, size))
        self.backlog += size
        if self._task is None or self._task.done():
            self._task = self._link.background.spawn(self._run())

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
            await persist(lambda batch=batch: self._send(batch))  # type: ignore[misc]


class Reporter:
    def __init__(
        self,
        link: Link,
        request: Request,
        origin: Message,
        last_seq: int,
        keep: Callable[[list[Update]], Awaitable[None]],
    ) -> None:
        self._attempt, self._seq = request.attempt, last_seq
        self.too_large: TooLarge | None = None  # set if the caller can never get one of the updates

        async def send(updates: list[Update]) -> None:
            body = encode(Updates(task_id=request.task_id, updates=updates))
            try:
                await link.post.publish(
                    Message("", origin.reply_to or "", body, correlation_id=origin.correlation_id)
                )
            except TooLarge as error:
                if len(updates) > 1:
                    for update in updates:
                        await send([update])
                elif not request.updates:  # otherwise its readers have it from the store
                    self.too_large = error

        self._stored = _Pump(link, keep) if request.updates else None
        self._live = _Pump(link, send) if origin.reply_to and (request.live or request.updates) else None

    def add(self, kind: Literal["progress", "chunk"], data: Any) -> None:
        self._seq += 1
        for pump in filter(None, (self._stored, self._live)):
            pump.add(Update(seq=self._seq, attempt=self._attempt, kind=kind, data=data))

    @property
    def behind(self) -> bool:
        """Whether so much is unsent that the handler should wait."""
        return any(pump and pump.backlog > BACKLOG_BYTES for pump in (self._stored, self._live))

    async def drain(self) -> None:
        if self._stored:
            await self._stored.drain(None)
        if self._live:
            await self._live.drain(LIVE_PATIENCE)
