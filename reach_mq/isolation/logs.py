"""Sends a child process's log lines to the worker, where they meet the filters, format and handlers of its own."""

from __future__ import annotations

import contextvars
import json
import logging
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NoReturn

import structlog
from structlog.contextvars import bind_contextvars, get_contextvars
from structlog.typing import EventDict

from reach_mq.agents.raised import Raised
from reach_mq.protocol.log import Line, get_logger

log = get_logger("reach_mq.worker")
Tell = Callable[..., None]


def plain_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """What JSON cannot carry becomes its `repr`, as it would in a JSON log."""
    return {name: _plain(value) for name, value in fields.items()}


def _plain(value: Any) -> Any:
    if value is None or type(value) in (str, int, float, bool):
        return value
    try:
        return json.loads(json.dumps(value, default=repr))
    except (TypeError, ValueError, RecursionError):
        return repr(value)


def _loggers() -> list[logging.Logger]:
    known = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(logger for logger in known if isinstance(logger, logging.Logger))]


def levels() -> dict[str, int]:
    """The worker's, so that a child does not send what would be dropped."""
    return {logger.name: logger.level for logger in _loggers() if logger.level or logger is logging.root}


def forward(tell: Tell, workers_levels: dict[str, int]) -> None:
    """In the child. It undoes what an import has set up, since the worker has that too and would write twice."""
    forwarder = _Forwarder(tell)
    for logger in _loggers():
        logger.handlers, logger.filters, logger.propagate, logger.disabled = [], [], True, False
    for name, level in workers_levels.items():
        logging.getLogger(name).setLevel(level)
    logging.root.addHandler(forwarder)
    logging.captureWarnings(True)
    structlog.configure(
        processors=[structlog.stdlib.PositionalArgumentsFormatter(), forwarder.send_event],
        logger_factory=structlog.stdlib.LoggerFactory(),
        wrapper_class=structlog.stdlib.BoundLogger,
    )


class _Forwarder(logging.Handler):
    """A line is sent before the call returns, so that a crash just afterwards does not lose it."""

    def __init__(self, tell: Tell) -> None:
        super().__init__()
        self._tell, self._pid = tell, os.getpid()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            fields = plain_fields(vars(record) | {"msg": None, "args": None, "exc_info": None})
            is_ours = isinstance(record.msg, Line)
            fields["msg"] = Line(plain_fields(record.msg)) if is_ours else record.getMessage()  # type: ignore[arg-type]
            self._send("log_record", fields["msg"], fields, _raised(record.exc_info))
        except Exception:
            self.handleError(record)

    def send_event(self, logger: Any, method: str, event: EventDict) -> NoReturn:
        raised, fields = _raised(event.pop("exc_info", None)), plain_fields(event)
        self._send("log_event", Line(fields), logger.name, method, fields, raised)
        raise structlog.DropEvent

    def _send(self, method: str, text: object, *arguments: Any) -> None:
        if os.getpid() == self._pid:
            self._tell(method, plain_fields(get_contextvars()), *arguments)
        else:  # The handler has forked, and two writers would garble the channel.
            print(text, file=sys.stderr)


def _raised(exc_info: Any) -> Raised | None:
    if isinstance(exc_info, tuple):
        exc_info = exc_info[1]
    elif exc_info and not isinstance(exc_info, BaseException):
        exc_info = sys.exception()
    return Raised.of(exc_info) if isinstance(exc_info, BaseException) else None


class LogReceiver:
    """In the worker. `bound` is what the child had in `structlog.contextvars`, such as the task's fields."""

    def log_record(self, bound: dict[str, Any], fields: dict[str, Any], raised: Raised | None) -> None:
        record = logging.makeLogRecord(fields)
        if raised:
            error = raised.stand_in()
            record.exc_info = type(error), error, None
        if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
            _write(bound, lambda: logger.handle(record))

    def log_event(
        self, bound: dict[str, Any], name: str, method: str, fields: dict[str, Any], raised: Raised | None
    ) -> None:
        if raised:
            fields["exc_info"] = raised.stand_in()
        event = fields.pop("event", None)
        _write(bound, lambda: getattr(structlog.get_logger(name), method)(event, **fields))


def _write(bound: dict[str, Any], write: Callable[[], object]) -> None:
    context = contextvars.Context()
    context.run(bind_contextvars, **bound)
    try:
        context.run(write)
    except Exception:  # A filter that raises must not cost the child its channel.
        with suppress(Exception):
            log.exception("a line of an isolated handler could not be logged")
