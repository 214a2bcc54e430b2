"""Publishes, confirms and deliveries on aiormq's connection, past its queues, locks and tasks.

This file and `sockets.py` use what aiormq keeps private, so `pyproject.toml` pins its minor version.
Opening and closing, heartbeats and every request that has an answer remain aiormq's work.
"""

from __future__ import annotations

import asyncio
import os
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from typing import Any, Literal

import aio_pika
import aiormq
from aio_pika.abc import TimeoutType, UnderlayConnection
from aiormq.connection import FrameReceiver, ReceivedFrame
from pamqp.commands import Basic
from pamqp.constants import FRAME_BODY, FRAME_END, FRAME_HEADER, FRAME_METHOD
from yarl import URL

from reach_mq.protocol.log import get_logger
from reach_mq.transport.amqp import frames
from reach_mq.transport.amqp.frames import METHOD_SIZE, START, Delivered
from reach_mq.transport.amqp.lenient import read_frame
from reach_mq.transport.amqp.sockets import Sockets
from reach_mq.transport.base import Message

log = get_logger("reach_mq.transport")

Confirm = Literal["taken", "unroutable", "refused"]
READ_SIZE = 2**18
# aiormq may queue any number of frames. With a limit, a publish or the closing of a channel could find no room.
# Prefetch and confirms already bound what is under way.
FRAME_BUFFER = 0
_METHOD = slice(START.size, START.size + METHOD_SIZE)
_ACK, _NACK, _DELIVER, _RETURN = (
    method.index.to_bytes(METHOD_SIZE) for method in (Basic.Ack, Basic.Nack, Basic.Deliver, Basic.Return)
)


class _FastChannel:
    """Gets the frames of its channel before aiormq does, and puts together the messages among them."""

    def __init__(self, channel: Any) -> None:
        self.channel = channel
        self._method = self._header = b""  # of the message that is arriving
        self._parts: list[bytes] = []
        self._missing = 0
        channel.fast_path = self

    def take(self, kind: int, frame: bytes) -> bool:
        """False for a frame that is aiormq's."""
        if kind == FRAME_METHOD:
            return self._take_method(frame)
        if not self._method:
            return False
        if kind == FRAME_HEADER:
            self._header, self._missing = frame, frames.body_size(frame)
        elif kind == FRAME_BODY:
            self._parts.append(frame[START.size : -1])
            self._missing -= len(self._parts[-1])
        if not self._missing:
            method, body, self._method, self._parts = self._method, b"".join(self._parts), b"", []
            self._arrived(method, self._header, body)
        return True

    def _take_method(self, frame: bytes) -> bool:
        if frame[_METHOD] not in (_DELIVER, _RETURN):
            return False
        self._method = frame
        return True

    def _arrived(self, method: bytes, header: bytes, body: bytes) -> None:
        raise NotImplementedError


class Receiving(_FastChannel):
    """Hands over what the channel's consumer gets. Start that with `consume`."""

    def __init__(self, channel: aiormq.Channel, deliver: Callable[[Delivered], None]) -> None:
        super().__init__(channel)
        self._deliver = deliver

    async def consume(self, queue: str, **options: Any) -> str:
        """Gives the consumer's tag."""
        # aiormq wants a callback, which it will never have cause to call.
        return str((await self.channel.basic_consume(queue, _ignore, **options)).consumer_tag)

    def _arrived(self, method: bytes, header: bytes, body: bytes) -> None:
        delivered = frames.delivered(method, header, body)
        try:
            if not self.channel.is_closed:
                self._deliver(delivered)
        except Exception:  # it would close the connection, under every other consumer
            log.exception("a delivery could not be handed over")


async def _ignore(_: object) -> None:
    pass


class _Outgoing:
    """Stands in aiormq's queue as one frame, and gathers all that is published until the writer asks for it."""

    should_close = should_drain = False

    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self.is_written = False

    @property
    def payload(self) -> bytes:
        self.is_written, pieces, self.pieces = True, self.pieces, []
        return b"".join(pieces)


class Publishing(_FastChannel):
    """For a channel in confirm mode on which nothing else publishes."""

    def __init__(self, channel: aiormq.Channel) -> None:
        super().__init__(channel)
        self._tag = 0
        # A returned message does not say which tag it had, so its id does.
        self._id_prefix = os.urandom(6).hex()
        self._unconfirmed: OrderedDict[int, asyncio.Future[Confirm]] = OrderedDict()
        self._outgoing: _Outgoing | None = None
        channel.closing.add_done_callback(self._closed)

    def publish(self, message: Message) -> asyncio.Future[Confirm]:
        """If the channel closes first, the future has the reason."""
        channel, tag = self.channel, self._tag + 1
        # The event is set once our last frame on this channel is queued. One more would close the connection.
        if channel.is_closed or channel._Channel__close_event.is_set():
            raise aiormq.ChannelInvalidStateError("the channel has closed")
        pieces = frames.publish(channel.number, message, f"{self._id_prefix}-{tag}", channel.max_content_size)
        if self._outgoing is None or self._outgoing.is_written:
            channel.write_queue.put_nowait(outgoing := _Outgoing())
            self._outgoing = outgoing
        self._outgoing.pieces += pieces
        self._tag = tag
        confirm = self._unconfirmed[tag] = channel.loop.create_future()
        return confirm  # type: ignore[no-any-return]

    def _take_method(self, frame: bytes) -> bool:
        if (method := frame[_METHOD]) not in (_ACK, _NACK):
            return super()._take_method(frame)
        confirm: Confirm = "taken" if method == _ACK else "refused"
        last, with_earlier = frames.confirmed(frame)
        while with_earlier and (first := next(iter(self._unconfirmed), last)) < last:
            self._settle(first, confirm)
        self._settle(last, confirm)
        return True

    def _arrived(self, method: bytes, header: bytes, body: bytes) -> None:
        _, _, tag = str(frames.properties_in(header).message_id).partition("-")
        self._settle(int(tag), "unroutable")

    def _settle(self, tag: int, confirm: Confirm) -> None:
        if (future := self._unconfirmed.pop(tag, None)) and not future.done():
            future.set_result(confirm)

    def _closed(self, closing: asyncio.Future[Any]) -> None:
        reason = None if closing.cancelled() else closing.exception()
        if not isinstance(reason, Exception):
            reason = aiormq.ChannelInvalidStateError("the connection closed")
        while self._unconfirmed:
            if not (future := self._unconfirmed.popitem(last=False)[1]).done():
                future.set_exception(reason)


class FastConnection(aio_pika.Connection):
    """Neither library has an option for the class below it, so it takes three subclasses to reach the frames."""

    async def connect(self, timeout: TimeoutType = None) -> None:
        self.transport = await _Underlay.connect(self.url, self._on_connection_close, timeout, **self.kwargs)
        await self._on_connected()


class _Underlay(UnderlayConnection):
    @classmethod
    async def make_connection(
        cls, url: URL, timeout: TimeoutType = None, **options: Any
    ) -> aiormq.Connection:
        connection = _AiormqConnection(url, transport_factory=Sockets(), **options)
        async with asyncio.timeout(timeout):
            await connection.connect()
        return connection


class _AiormqConnection(aiormq.Connection):
    FRAME_BUFFER_SIZE = FRAME_BUFFER

    # This overrides aiormq's private `__reader`, which gets every frame after the handshake.
    def _Connection__reader(self, receiver: FrameReceiver) -> Any:
        return super()._Connection__reader(self._other_frames(receiver.reader))  # type: ignore[misc]

    async def _other_frames(self, reader: asyncio.StreamReader) -> AsyncIterator[ReceivedFrame]:
        """Gives the frames that no fast channel has taken."""
        data = b""
        while True:
            data += await _read(reader)
            self._Connection__last_frame_time = self.loop.time()  # or a busy connection would count as stuck
            at = 0
            while len(data) - at >= START.size:
                kind, number, size = START.unpack_from(data, at)
                end = at + START.size + size + 1
                if end > len(data):
                    break
                frame, at = data[at:end], end
                if frame[-1] != FRAME_END:
                    raise aiormq.InvalidFrameError("A frame has no end mark.")
                fast_path = getattr(self.channels.get(number), "fast_path", None)
                if not (fast_path and fast_path.take(kind, frame)):
                    yield read_frame(frame)
            data = data[at:]


async def _read(reader: asyncio.StreamReader) -> bytes:
    try:
        data = await reader.read(READ_SIZE)
    except OSError as error:
        raise aiormq.AMQPConnectionError(f"Server communication error: {error!r}") from error
    if not data:
        raise aiormq.AMQPConnectionError("Server connection unexpectedly closed")
    return data
