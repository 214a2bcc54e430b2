"""SIGTERM and SIGINT go to the running workers. When the last has ended, the program gets its handlers back."""

from __future__ import annotations

import asyncio
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

SIGNALS = (signal.SIGTERM, signal.SIGINT)
_handlers: set[Callable[[int], None]] = set()
# Workers can end in any order, so the last one undoes the takeovers of all.
_takeovers = ExitStack()


@contextmanager
def handled_by(handler: Callable[[int], None]) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(RuntimeError, ValueError):  # Only the main thread gets signals, and not on Windows.
            for number in SIGNALS:
                _takeovers.callback(_take_over(number))
            _handlers.add(handler)
            stack.callback(_leave, handler)
        yield


def _leave(handler: Callable[[int], None]) -> None:
    _handlers.discard(handler)
    if not _handlers:
        _takeovers.close()


def _tell_workers(number: int) -> None:
    for handler in _handlers:
        handler(number)


def _take_over(number: int) -> Callable[[], None]:
    """Send this signal to the workers. Gives the function that undoes it."""
    loop = asyncio.get_running_loop()
    # asyncio has no public way to read a loop's handlers. On a loop without this table, such as uvloop,
    # the program's `add_signal_handler` is lost and the signal gets its default action back.
    loop_handlers = getattr(loop, "_signal_handlers", {})
    found_in_loop, found_in_process = loop_handlers.get(number), signal.getsignal(number)
    loop.add_signal_handler(number, _tell_workers, number)
    ours_in_loop, loops_own = loop_handlers.get(number), signal.getsignal(number)

    def give_back() -> None:
        # A handler that the program has set in the meantime stays, whichever way it was set.
        if loop_handlers.get(number) is not ours_in_loop:
            return
        current = signal.getsignal(number)
        wanted = found_in_process if current == loops_own else current
        if found_in_loop:
            loop_handlers[number] = found_in_loop
        else:
            loop.remove_signal_handler(number)
        # None stands for a handler that was set outside Python, which Python cannot set again.
        if wanted is not None and wanted != loops_own:
            signal.signal(number, wanted)

    return give_back


# A child of `multiprocessing` inherits the pipe by which signals reach our loop, so its SIGTERM would stop us.
# The signals are blocked across the fork, because a pool may end a child before that has run a line.


def _block() -> None:
    if _handlers:
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)


def _unblock() -> None:
    if _handlers:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)


def _disown() -> None:
    if _handlers:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        _unblock()
        # The child may run a worker of its own, which must not wait for the parent's workers to end.
        _handlers.clear()
        _takeovers.pop_all()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_disown)
