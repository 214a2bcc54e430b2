"""The frames that every task needs, as bytes: a publish, a delivery and a confirm.

pamqp builds and checks an object for each frame, which costs more than all else that a message needs here.
Headers and the rarer properties are still left to it. A property test holds the two to the same bytes.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import pamqp.encode
import pamqp.frame
from pamqp.commands import Basic
from pamqp.constants import FRAME_BODY, FRAME_END_CHAR, FRAME_HEADER

from reach_mq.transport.amqp.lenient import GARBLED, Verbatim, read_frame
from reach_mq.transport.base import Message

# A frame is its type, its channel and the size of its payload, then that payload, and then an end mark.
START = struct.Struct(">BHI")
# The payload of a header begins with a class, a weight, the size of the body, and a flag for each property.
HEADER = struct.Struct(">HHQH")
# The payload of a method begins with a number that says which it is.
METHOD_SIZE = 4
TAG_AND_FLAG = struct.Struct(">QB")

_FLAGS = Basic.Properties.flags
CONTENT_TYPE, HEADERS, DELIVERY_MODE = _FLAGS["content_type"], _FLAGS["headers"], _FLAGS["delivery_mode"]
PRIORITY, CORRELATION_ID = _FLAGS["priority"], _FLAGS["correlation_id"]
REPLY_TO, MESSAGE_ID = _FLAGS["reply_to"], _FLAGS["message_id"]
_USUAL = CONTENT_TYPE | DELIVERY_MODE | PRIORITY | CORRELATION_ID | REPLY_TO | MESSAGE_ID
_JSON = pamqp.encode.short_string("application/json")


class Delivered(NamedTuple):
    tag: int
    message: Message
    properties: Callable[[], Basic.Properties]  # all of them, which only a copy needs


def publish(channel: int, message: Message, message_id: str, largest_part: int) -> list[bytes]:
    """The pieces of a mandatory publish. Raises `ValueError` or `TypeError` for what AMQP cannot carry."""
    flags, properties = CONTENT_TYPE | DELIVERY_MODE | MESSAGE_ID, _JSON
    if message.headers is not None:
        flags |= HEADERS
        properties += pamqp.encode.field_table(message.headers)
    properties += b"\2" if message.persistent else b"\1"
    if message.priority is not None:
        flags |= PRIORITY
        properties += bytes([message.priority])
    if message.correlation_id:
        flags |= CORRELATION_ID
        properties += _short(message.correlation_id)
    if message.reply_to:
        flags |= REPLY_TO
        properties += _short(message.reply_to)
    body = message.body
    header = HEADER.pack(Basic.frame_id, 0, len(body), flags) + properties + _short(message_id)
    pieces = [
        _publish_method(channel, message.exchange, message.routing_key),
        START.pack(FRAME_HEADER, channel, len(header)),
        header,
        FRAME_END_CHAR,
    ]
    for start in range(0, len(body), largest_part):
        part = body[start : start + largest_part]
        pieces += START.pack(FRAME_BODY, channel, len(part)), part, FRAME_END_CHAR
    return pieces


@lru_cache(maxsize=1024)
def _publish_method(channel: int, exchange: str, routing_key: str) -> bytes:
    method = Basic.Publish(exchange=exchange, routing_key=Verbatim(routing_key), mandatory=True)
    return pamqp.frame.marshal(method, channel)


def _short(text: str) -> bytes:
    # It can come from another client's message, where it need not have been UTF-8.
    data = text.encode(errors="surrogateescape")
    if len(data) > 255:
        raise ValueError("A property of a message takes up to 255 bytes.")
    return bytes([len(data)]) + data


def delivered(method: bytes, header: bytes, body: bytes) -> Delivered:
    """From the whole frames of a `Basic.Deliver` and of its header."""
    at = START.size + METHOD_SIZE
    at += 1 + method[at]  # past the consumer's tag
    tag, _redelivered = TAG_AND_FLAG.unpack_from(method, at)
    exchange, at = _text(method, at + TAG_AND_FLAG.size)
    routing_key, _ = _text(method, at)
    message = Message(exchange, routing_key, body)
    *_, flags = HEADER.unpack_from(header, START.size)
    if flags & ~_USUAL:
        return with_properties(tag, message, properties_in(header))
    at = START.size + HEADER.size
    if flags & CONTENT_TYPE:
        at += 1 + header[at]
    if flags & DELIVERY_MODE:
        at += 1
    if flags & PRIORITY:
        message.priority, at = header[at], at + 1
    if flags & CORRELATION_ID:
        message.correlation_id, at = _text(header, at)
    if flags & REPLY_TO:
        message.reply_to, _ = _text(header, at)
    return Delivered(tag, message, lambda: properties_in(header))


def with_properties(tag: int, message: Message, properties: Basic.Properties) -> Delivered:
    message.priority, message.headers = properties.priority, properties.headers
    message.reply_to, message.correlation_id = properties.reply_to, properties.correlation_id
    if properties.headers is GARBLED:
        message.damage = "The message has a header whose name is not UTF-8."
    return Delivered(tag, message, lambda: properties)


def properties_in(header: bytes) -> Basic.Properties:
    frame: Any = read_frame(header)[2]
    properties: Basic.Properties = frame.properties
    return properties


def body_size(header: bytes) -> int:
    size: int = HEADER.unpack_from(header, START.size)[2]
    return size


def confirmed(method: bytes) -> tuple[int, bool]:
    """The tag of a `Basic.Ack` or a `Basic.Nack`, and whether it also stands for all earlier tags."""
    tag, flags = TAG_AND_FLAG.unpack_from(method, START.size + METHOD_SIZE)
    return tag, bool(flags & 1)


def _text(frame: bytes, at: int) -> tuple[str, int]:
    """Gives the short string that begins there, and where the next field begins."""
    end = at + 1 + frame[at]
    return frame[at + 1 : end].decode(errors="surrogateescape"), end
