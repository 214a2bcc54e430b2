"""Reads frames, and tolerates what other AMQP clients send.

pamqp raises on a string that is not UTF-8 and on a timestamp in microseconds. That closes the connection
before any callback runs, and again at each redelivery, so one such message would stop a whole fleet.
pamqp has no option for this, and its decoders are shared with the host program. So a frame that it has
refused is read again here.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable
from typing import Any

import aiormq
import pamqp.frame
from aiormq.connection import ReceivedFrame
from pamqp import commands, constants, decode
from pamqp.base import BasicProperties, Frame
from pamqp.exceptions import PAMQPException
from pamqp.header import ContentHeader

# This very object stands in for headers with a name that is not UTF-8.
GARBLED: dict[str, Any] = {}
BAD_VALUE = (ValueError, ArithmeticError, OSError, RecursionError)


def read_frame(data: bytes) -> ReceivedFrame:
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
