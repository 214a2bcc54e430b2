"""Logging for the `reach` command: readable on a terminal, JSON otherwise, and always on stderr."""

from __future__ import annotations

import logging
import sys
from datetime import UTC, datetime
from typing import Any

import structlog
from structlog.typing import EventDict

from reach_mq.cli import log_routing
from reach_mq.protocol.errors import redact
from reach_mq.protocol.log import Line, hand_over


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
    """Route structlog and stdlib `logging` through one formatter, which adds the current task's ids.

    Call it before an app is imported. What the app then sets up works beside it.
    """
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
    log_routing.install(handler, logging.getLevelNamesMapping()[level.upper()])
    logging.captureWarnings(True)
    for chatty in ("aio_pika", "aiormq"):  # they repeat what our transport reports, with tracebacks
        logging.getLogger(chatty).setLevel(logging.CRITICAL)
    logging.getLogger("a2a").setLevel(logging.CRITICAL)  # it logs whole URLs, and the params that it refuses
    for chatty in ("httpx", "watchfiles"):  # httpx logs whole URLs, with any key in their query
        logging.getLogger(chatty).setLevel(logging.WARNING)
    _configure_structlog()


def _configure_structlog() -> None:
    """Send the app's structlog lines to `logging`, until the app configures structlog itself.

    It may then replace only the processors or only the loggers. So each of ours, without the other, does as
    structlog's default does.
    """
    structlog.reset_defaults()
    default_processors = structlog.get_config()["processors"]
    stdlib_loggers = structlog.stdlib.LoggerFactory(ignore_frame_names=[__name__])
    our_processors: list[Any] = [
        structlog.stdlib.PositionalArgumentsFormatter(),
        structlog.contextvars.merge_contextvars,
        hand_over,
    ]

    def process(logger: Any, method: str, event: Any) -> Any:
        for processor in our_processors if isinstance(logger, logging.Logger) else default_processors:
            event = processor(logger, method, event)
        return event

    def new_logger(*args: Any) -> Any:
        still_ours = process in structlog.get_config()["processors"]
        return stdlib_loggers(*args) if still_ours else structlog.PrintLogger()

    structlog.configure(
        processors=[process], logger_factory=new_logger, wrapper_class=structlog.stdlib.BoundLogger
    )
