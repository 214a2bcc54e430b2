"""Makes pamqp tolerate what other AMQP clients send.

pamqp raises on a property that is not UTF-8 and on a timestamp in microseconds. That closes the connection
before any callback runs, and again at each redelivery, so one such message would stop a whole fleet.
pamqp has no option for this. Only input that it would have refused is treated differently.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pamqp import decode, encode

# Stands in for headers with a name that is not UTF-8.
GARBLED: dict[str, Any] = {}

Decoder = Callable[[bytes], tuple[int, Any]]


def _read_short_string(data: bytes) -> tuple[int, str]:
    return data[0] + 1, data[1 : data[0] + 1].decode(errors="surrogateescape")


def _write_short_string(value: str) -> bytes:
    data = value.encode(errors="surrogateescape")  # so that a binary correlation id is echoed as it came
    return bytes([len(data)]) + data


def _or_nothing(decoder: Decoder, size: Callable[[bytes], int]) -> Decoder:
    def lenient(data: bytes) -> tuple[int, Any]:
        try:
            return decoder(data)
        except UnicodeDecodeError:
            return size(data), GARBLED
        except (ValueError, ArithmeticError, OSError, RecursionError):
            return size(data), None

    return lenient


def install() -> None:
    decode.METHODS["shortstr"] = _read_short_string
    decode.METHODS["timestamp"] = _or_nothing(decode.timestamp, lambda _: 8)
    decode.METHODS["table"] = _or_nothing(decode.field_table, lambda data: 4 + int.from_bytes(data[:4]))
    encode.METHODS["shortstr"] = _write_short_string
