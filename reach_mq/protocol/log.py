"""The library's logger: structlog in front of stdlib `logging`, silent until the program sets that up."""

from __future__ import annotations

import logging
from collections.abc import MutableMapping
from typing import Any

import structlog

from reach_mq.protocol.errors import redact

Logger = structlog.stdlib.BoundLogger

logging.getLogger("reach_mq").addHandler(logging.NullHandler())


class Line(dict[str, Any]):
    """A record's message: fields for a formatter that knows it, and readable text for any other."""

    def __str__(self) -> str:
        fields = " ".join(f"{name}={value}" for name, value in self.items() if name != "event")
        return redact(f"{self.get('event', '')} {fields}".rstrip())


def _hand_over(_logger: Any, _method: str, event: MutableMapping[str, Any]) -> Any:
    exc_info = event.pop("exc_info", None)
    return (Line(event),), {"exc_info": exc_info}


def get_logger(name: str) -> Logger:
    processors = [
        structlog.stdlib.filter_by_level,
        structlog.stdlib.PositionalArgumentsFormatter(),
        structlog.contextvars.merge_contextvars,
        _hand_over,
    ]
    return Logger(logging.getLogger(name), processors, {})  # type: ignore[arg-type]
