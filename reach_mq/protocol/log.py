"""The library's logger: structlog in front of stdlib `logging`, silent until the program sets that up."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import structlog

from reach_mq.protocol.errors import redact

Logger = structlog.stdlib.BoundLogger

LIBRARY = logging.getLogger("reach_mq")
LIBRARY.addHandler(logging.NullHandler())


class Line(dict[str, Any]):
    """A record's message: fields for a formatter that knows it, and readable text for any other."""

    def __str__(self) -> str:
        fields = " ".join(f"{name}={value}" for name, value in self.items() if name != "event")
        return redact(f"{self.get('event', '')} {fields}".rstrip())


class _NeverDisabled(Logger):
    """`dictConfig` and `fileConfig` disable every logger that exists already, unless they are told not to.

    Ours exist from the import on, so that would hide each failure. A level still quiets them.
    """

    def isEnabledFor(self, level: int) -> bool:
        self._logger.disabled = False
        return self._logger.isEnabledFor(level)


def _enable(logger: Any, _method: str, event: MutableMapping[str, Any]) -> Any:
    logger.disabled = False
    return event


def hand_over(_logger: Any, _method: str, event: MutableMapping[str, Any]) -> Any:
    """The last of structlog's processors. It gives the arguments for the stdlib logger."""
    exc_info = event.pop("exc_info", None)
    return (Line(event),), {"exc_info": exc_info}


def _redact_traceback(record: logging.LogRecord) -> bool:
    """The program's formatters know nothing of passwords, but they use a traceback that is written already."""
    if record.exc_info:
        text = logging.Formatter().formatException(record.exc_info)
        if (redacted := redact(text)) != text:
            record.exc_text = redacted
    return True


def get_logger(name: str) -> Logger:
    processors = [
        _enable,
        structlog.stdlib.filter_by_level,
        structlog.stdlib.PositionalArgumentsFormatter(),
        structlog.contextvars.merge_contextvars,
        hand_over,
    ]
    logger = logging.getLogger(name)
    logger.addFilter(_redact_traceback)
    return _NeverDisabled(logger, processors, {})  # type: ignore[arg-type]


def lineage(logger: logging.Logger) -> Iterator[logging.Logger]:
    """The loggers whose handlers get this one's records."""
    yield logger
    while logger.propagate and logger.parent:
        logger = logger.parent
        yield logger


class _LastResort(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        handlers = [each for logger in lineage(logging.getLogger(record.name)) for each in logger.handlers]
        others = [each for each in handlers if not isinstance(each, logging.NullHandler | _LastResort)]
        first_of_its_kind = next((each for each in handlers if isinstance(each, _LastResort)), None)
        if self is first_of_its_kind and not others:
            logging.StreamHandler(sys.stderr).emit(record)


@contextmanager
def warnings_on_stderr() -> Iterator[None]:
    """Print our warnings and errors for as long as the program has no handler for them."""
    handler = _LastResort(logging.WARNING)
    LIBRARY.addHandler(handler)
    try:
        yield
    finally:
        LIBRARY.removeHandler(handler)
