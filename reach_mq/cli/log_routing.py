"""Who gets a log line in a process of the `reach` command: the app's handlers, our own on stderr, or both.

An app may set up `logging` at any time. If our handler sat on the root logger, `basicConfig` would then do
nothing, and `dictConfig` would remove it. So it sits on no logger, and the method by which a logger finds
its handlers is replaced.
"""

from __future__ import annotations

import logging
import sys

from reach_mq.protocol.log import LIBRARY, lineage


def install(our_handler: logging.Handler, level: int) -> None:
    def call_handlers(self: logging.Logger, record: logging.LogRecord) -> None:
        is_ours = record.name.partition(".")[0] == LIBRARY.name
        loggers = list(lineage(self))
        handlers = [each for logger in loggers for each in _handlers_for(record, logger, is_ours=is_ours)]
        kept_apart = not is_ours and loggers[-1] is not logging.root
        # What only the app's own set-up has let through is for the app's handlers, if it has any.
        wanted = record.levelno >= level or not handlers
        if wanted and not kept_apart and not any(map(_writes_to_console, handlers)):
            handlers.insert(0, our_handler)  # first, because other formatters add to the record
        for handler in handlers:
            handler.handle(record)

    logging.Logger.callHandlers = call_handlers  # type: ignore[method-assign]
    logging.root.setLevel(level)
    LIBRARY.setLevel(level)  # so that it does not follow the root's, which the app may change


def _handlers_for(
    record: logging.LogRecord, logger: logging.Logger, *, is_ours: bool
) -> list[logging.Handler]:
    handlers = [
        each
        for each in logger.handlers
        if record.levelno >= each.level and not isinstance(each, logging.NullHandler)
    ]
    if logger is not logging.root:
        return handlers
    if is_ours:
        # On the console our lines keep their format, because programs read them.
        return [each for each in handlers if record.levelno >= logger.level and not _writes_to_console(each)]
    return [each for each in handlers if not _is_pythons_default(each)]


def _writes_to_console(handler: logging.Handler) -> bool:
    if isinstance(handler, logging.FileHandler):
        return handler.baseFilename in ("/dev/stdout", "/dev/stderr")
    rich_console = getattr(handler, "console", None)
    stream = getattr(handler, "stream", None) or getattr(rich_console, "file", None)
    return stream is not None and stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)


def _is_pythons_default(handler: logging.Handler) -> bool:
    """A bare `basicConfig()` adds it, and so does any `logging.info()`. Nobody chose it, so ours stands in."""
    has_default_format = getattr(handler.formatter, "_fmt", None) == logging.BASIC_FORMAT
    return type(handler) is logging.StreamHandler and handler.stream is sys.stderr and has_default_format
