"""Sends events to the stream in batches. Nothing here may slow or fail a task."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pydantic_core import to_json

from reach_mq.background import TICK
from reach_mq.history import spans
from reach_mq.protocol.errors import ConfigError, ReachError, Unavailable
from reach_mq.protocol.events import Kind
from reach_mq.protocol.log import get_logger
from reach_mq.protocol.messages import Request
from reach_mq.protocol.meta import public
from reach_mq.transport.base import Message, Transport

log = get_logger("reach_mq.events")

FLUSH_INTERVAL = TICK
BATCH = 1000
BUFFER = 20_000  # beyond this, the oldest events are dropped


@contextmanager
def explaining_refusal(stream: str) -> Iterator[None]:
    """Add the way out to an error in which the broker refuses the stream."""
    try:
        yield
    except ConfigError as error:
        if stream not in error.message:
            raise
        raise ConfigError(
            f"{error.message} `{stream}` is the stream that keeps the history. "
            "If this broker allows no streams, set REACH_HISTORY=false for every process.",
            error.code,
        ) from None


class EventLog:
    """Events are plain dicts with the fields of `protocol.events.Event`: a model each would cost too much."""

    def __init__(self, transport: Transport, stream: str | None) -> None:
        """Without a `stream`, only the listeners hear the events."""
        self._transport, self._stream = transport, stream
        self._buffer: deque[dict[str, Any]] = deque(maxlen=BUFFER)
        #: Called with each event of this process, as it happens.
        self.listeners: list[Callable[[dict[str, Any]], None]] = []

    def emit(self, kind: Kind, **fields: Any) -> None:
        fields["kind"], fields["at"] = kind, time.time()
        if self._stream:
            self._buffer.append(fields)
        for listener in self.listeners:
            try:
                listener(fields)
            except Exception:
                log.exception("an event listener failed")

    def about(self, request: Request, kind: Kind, **fields: Any) -> None:
        # Each event says where its task belongs, because a foreign producer sends no `created`.
        if request.parent_id:
            fields.update(
                parent_id=request.parent_id,
                caller=next(reversed(request.path), None),
                called_by=request.called_by,
                step=request.step,
            )
        if request.idempotency_key:
            fields.update(idempotency_key=request.idempotency_key, replay_of=request.replay_of)
        if request.meta and (shown := public(request.meta)):
            fields["meta"] = shown
        if kind == "wait_opened":
            spans.note_wait(fields["name"])
        self.emit(
            kind, task_id=request.task_id, trace_id=request.trace_id, capability=request.capability, **fields
        )

    async def flush(self) -> None:
        while self._stream and self._buffer and self._transport.connected:
            batch = [self._buffer.popleft() for _ in range(min(BATCH, len(self._buffer)))]
            body = to_json({"version": 1, "type": "events", "events": batch})
            try:
                await self._transport.publish(Message("", self._stream, body))
            except (Unavailable, asyncio.CancelledError):
                room = BUFFER - len(self._buffer)
                self._buffer.extendleft(reversed(batch[-room:] if room else []))
                raise
            if len(batch) < BATCH:
                return

    async def close(self) -> None:
        with suppress(ReachError, TimeoutError):
            async with asyncio.timeout(1):
                await self.flush()
