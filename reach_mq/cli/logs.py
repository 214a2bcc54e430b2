"""Logging for the `reach` command: readable on a terminal, JSON otherwise, and always on stderr."""

from __future__ import annotations

import logging
import sys
from datetime import UTC, datetime
from typing import Any

import structlog
from structlog.typing import EventDict

from reach_mq.protocol.errors import redact
from reach_mq.protocol.log import Line


class _Formatter(structlog.stdlib.ProcessorFormatter):
    def format(self, record: logging.LogRecord) -> str:
        if isinstance(record.msg, Line) and not record.exc_info:
            # Our own lines have their fields already. There is one for every task, so the chain is skipped.
            when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="microseconds")[:-6] + "Z"
            about = {"level": record.levelname.lower(), "logger": record.name, "timestamp": when}
            text = str(self.processors[-1](None, about["level"], {**record.msg, **about}))
        else:
            text = super().format(record)
        return redact(text)  # last of all, so that it covers tracebacks and other libraries' lines too


def _unpack(_logger: Any, _method: str, event: EventDict) -> EventDict:
    message = event["_record"].msg
    return {**event, **message} if isinstance(message, Line) else event


def configure(log_format: str = "auto", level: str = "info") -> None:
    """Route structlog and stdlib `logging` through one formatter, which adds the current task's ids."""
    shared: list[Any] = [
        structlog.contextvars.merge_contextvars,
        structlog.stdlib.add_log_level,
        structlog.stdlib.add_logger_name,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,  # plain, because a rich traceback shows the values of locals
    ]
    as_text = log_format == "text" or (log_format == "auto" and sys.stderr.isatty())
    renderer: Any = structlog.processors.JSONRenderer(ensure_ascii=False)
    if as_text:
        renderer = structlog.dev.ConsoleRenderer(
            colors=sys.stderr.isatty(), exception_formatter=structlog.dev.plain_traceback
        )
    handler = logging.StreamHandler()
    handler.setFormatter(
        _Formatter(
            foreign_pre_chain=[_unpack, structlog.stdlib.ExtraAdder(), *shared],
            processors=[_Formatter.remove_processors_meta, renderer],
        )
    )
    logging.basicConfig(handlers=[handler], level=level.upper(), force=True)
    logging.captureWarnings(True)
    for chatty in ("aio_pika", "aiormq"):  # they repeat what our transport reports, with tracebacks
        logging.getLogger(chatty).setLevel(logging.CRITICAL)
    for chatty in ("httpx", "watchfiles"):  # httpx logs whole URLs, with any key in their query
        logging.getLogger(chatty).setLevel(logging.WARNING)
    structlog.configure(
        processors=[
            structlog.stdlib.filter_by_level,
            structlog.stdlib.PositionalArgumentsFormatter(),
            *shared,
            _Formatter.wrap_for_formatter,
        ],
        logger_factory=structlog.stdlib.LoggerFactory(),
        wrapper_class=structlog.stdlib.BoundLogger,
    )
