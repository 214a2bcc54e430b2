"""SIGTERM and SIGINT for a worker that has the process to itself."""

from __future__ import annotations

import asyncio
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

SIGNALS = (signal.SIGTERM, signal.SIGINT)
_handling: list[object] = []


@contextmanager
def handled_by(handler: Callable[[int], None]) -> Iterator[None]:
    loop = asyncio.get_running_loop()
    with ExitStack() as stack:
        with suppress(RuntimeError, ValueError):  # only the main thread gets signals, and not on Windows
            for number in SIGNALS:
                loop.add_signal_handler(number, handler, number)
                stack.callback(loop.remove_signal_handler, number)
            _handling.append(handler)
            stack.callback(_handling.remove, handler)
        yield


# A child of `multiprocessing` inherits the pipe by which signals reach our loop, so its SIGTERM would stop us.
# The signals are blocked across the fork, because a pool may end a child before that has run a line.


def _block() -> None:
    if _handling:
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)


def _unblock() -> None:
    if _handling:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)


def _disown() -> None:
    if _handling:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        _unblock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_disown)
