"""Ends a worker's process although threads still run in it. Python would wait for them, however long they take."""

from __future__ import annotations

import atexit
import logging
import os
import sys
import threading
from contextlib import suppress
from typing import NoReturn

from reach_mq.cli.programs import Programs
from reach_mq.protocol.log import get_logger

log = get_logger("reach_mq.worker")

LEAST_PATIENCE = 2.0  # seconds for idle pools to wind up, even if the grace period is over


def exit_now(code: int) -> NoReturn:
    logging.shutdown()
    with suppress(OSError, ValueError):  # it may be closed, which must not keep the process alive
        sys.stdout.flush()
    os._exit(code)


def exit_within(seconds: float, code: int, programs: Programs) -> None:
    """Let Python wait this long for what the agents have left running. Exit handlers get all the time they need."""
    exit_handlers_began = threading.Event()
    atexit.register(exit_handlers_began.set)  # the last to be registered runs first

    def watch() -> None:
        if not exit_handlers_began.wait(max(seconds, LEAST_PATIENCE)):
            others = [each for each in threading.enumerate() if each is not threading.main_thread()]
            names = [each.name for each in others if not each.daemon]
            log.warning("the grace period is over; exiting although work still runs", threads=names)
            programs.end(at_once=True)
            exit_now(code)

    threading.Thread(target=watch, name="reach-exit", daemon=True).start()
