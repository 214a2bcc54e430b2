"""An aio-pika connection that tolerates what other AMQP clients send.

pamqp raises on a string that is not UTF-8 and on a timestamp in microseconds. That closes the connection
before any callback runs, and again at each redelivery, so one such message would stop a whole fleet.
pamqp has no option for this, and its decoders are shared with the host program. So our connections have a
frame receiver of their own, which reads a frame again if pamqp has refused it.
"""

from __future__ import annotations

import asyncio
import struct
from collections.abc import Iterable
from typing import Any

import aio_pika
import aiormq
import pamqp.frame
from aio_pika.abc import TimeoutType, UnderlayConnection
from aiormq.connection import FrameReceiver, ReceivedFrame
from pamqp import commands, constants, decode
from pamqp.base import BasicProperties, Frame
from pamqp.exceptions import PAMQPException
from pamqp.header import ContentHeader
from yarl import URL

from reach_mq.transport.amqp.sockets import Sockets

# aiormq's buffers of 10 frames let three messages through per turn of the loop, so none would share a
# commit or a reply.
FRAME_BUFFER = 1024
# This very object stands in for headers with a name that is not UTF-8.
GARBLED: dict[str, Any] = {}
BAD_VALUE = (ValueError, ArithmeticError, OSError, RecursionError)


class LenientConnection(aio_pika.Connection):
    """Neither library has an option for the class below it, so it takes three subclasses to reach the receiver."""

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
        return super()._Connection__reader(_Receiver(receiver.reader))  # type: ignore[misc]


class _Receiver(FrameReceiver):
    async def __anext__(self) -> ReceivedFrame:
        if self.reader.at_eof():
            raise StopAsyncIteration
        try:
            # A frame is its type (1 byte), channel (2), payload size (4), payload and end mark (1).
            data = await self.reader.readexactly(constants.FRAME_HEADER_SIZE)
            data += await self.reader.readexactly(int.from_bytes(data[3:]) + 1)
        except asyncio.IncompleteReadError as error:
            raise aiormq.AMQPConnectionError("Server connection unexpectedly closed") from error
        except OSError as error:
            raise aiormq.AMQPConnectionError(f"Server communication error: {error!r}") from error
        try:
            return pamqp.frame.unmarshal(data)
        except (PAMQPException, *BAD_VALUE) as refusal:
            try:
                return _read_refused_frame(data)
            except (ValueError, LookupError, struct.error):
                raise aiormq.InvalidFrameError(str(refusal)) from refusal


def _read_refused_frame(data: bytes) -> ReceivedFrame:
    """Only bad values are forgiven. If the frame itself is broken, the rest of the stream cannot be trusted."""
    frame_type, channel, _ = pamqp.frame.frame_parts(data)
    payload = data[constants.FRAME_HEADER_SIZE : -1]
    if data[-1] != constants.FRAME_END:
        raise ValueError("The frame has no end mark.")
    if frame_type == constants.FRAME_METHOD:
        method = commands.INDEX_MAPPING[int.from_bytes(payload[:4])]()
        _read_fields(method, method.attributes(), payload[4:])
        return len(data), channel, method
    if frame_type == constants.FRAME_HEADER:
        _class_id, weight, body_size, flags = struct.unpack_from(">HHQH", payload)
        properties = commands.Basic.Properties()
        present = [name for name in properties.attributes() if flags & properties.flags[name]]
        _read_fields(properties, present, payload[14:])
        return len(data), channel, ContentHeader(weight, body_size, properties)
    raise ValueError("The frame is of an unknown type.")


def _read_fields(target: Frame | BasicProperties, names: Iterable[str], data: bytes) -> None:
    bits_read = 0  # Neighbouring bits share one byte.
    for name in names:
        kind = target.amqp_type(name)
        if kind == "bit":
            setattr(target, name, decode.bit(data, bits_read)[1])
            bits_read += 1
            continue
        if bits_read:
            data, bits_read = data[1:], 0
        size, value = _read_value(kind, data)
        setattr(target, name, value)
        data = data[size:]


def _read_value(kind: str, data: bytes) -> tuple[int, Any]:
    """Gives the number of bytes that the value takes up, and the value."""
    if kind == "shortstr":
        size = 1 + data[0]
        return size, data[1:size].decode(errors="surrogateescape")
    try:
        return decode.by_type(data, kind)
    except BAD_VALUE as error:
        if kind == "timestamp":
            return 8, None
        if kind == "table":
            return 4 + int.from_bytes(data[:4]), GARBLED if isinstance(error, UnicodeDecodeError) else None
        raise


class Verbatim(str):
    """A string that is sent as the bytes that it was read from, even if those were not UTF-8.

    pamqp writes a string by calling its `encode`, so a binary correlation id is echoed as it came.
    """

    def encode(self, encoding: str = "utf-8", errors: str = "surrogateescape") -> bytes:
        return super().encode(encoding, errors)
