"""Moving a file's content without blocking the event loop, and without leaving half of it behind."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from reach_mq.background import in_our_thread

T = TypeVar("T")
PARTIAL = ".partial"


class Transfer:
    """Blocking work in a thread, which can be cancelled between two chunks."""

    def __init__(self) -> None:
        self._given_up = False

    async def run(self, work: Callable[[], T]) -> T:
        try:
            return await in_our_thread(work)
        finally:
            self._given_up = True

    def while_wanted(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Ends the work soon after `run` is cancelled."""
        for chunk in chunks:
            if self._given_up:
                raise CancelledError
            yield chunk


def write_whole(path: Path, chunks: Iterable[bytes], *, durable: bool = False) -> None:
    path = path.expanduser().resolve()
    if path.exists() and not path.is_file():  # a pipe or a device must not be replaced, and a folder fails
        with path.open("wb") as target:
            target.writelines(chunks)
        return
    partial = path.with_name(f".{os.urandom(8).hex()}{PARTIAL}")
    try:
        with partial.open("xb") as target:
            target.writelines(chunks)
            if durable:
                target.flush()
                os.fsync(target.fileno())
        partial.replace(path)
    except OSError as error:
        if error.filename == str(partial):
            error.filename = str(path)  # the caller has never heard of the other
        raise
    finally:
        with suppress(OSError):
            partial.unlink()
