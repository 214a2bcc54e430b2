"""Keeps the updates that a client has received on disk, so that a slow reader costs little memory.

The client cannot leave them with the broker, because the replies to its other calls are in the same queue.
"""

from __future__ import annotations

import tempfile
import weakref
from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from reach_mq.protocol.codec import encode
from reach_mq.protocol.log import get_logger
from reach_mq.protocol.messages import Update

log = get_logger("reach_mq.client")

BLOCK_BYTES = 64 * 1024
FILE_BYTES = 64 * 2**20


class _File:
    """An unlinked file. It is closed, and its space is free, once nobody holds a block of it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.size = 0
        weakref.finalize(self, self._file.close).atexit = False  # a `SyncClient` still runs during the exit

    def append(self, data: bytes) -> Callable[[], bytes]:
        self._file.seek(self.size)
        if self._file.write(data) != len(data):
            raise OSError("The disk is full.")
        start, self.size = self.size, self.size + len(data)
        return partial(self._read, start, len(data))

    def _read(self, start: int, length: int) -> bytes:
        self._file.seek(start)
        return self._file.read(length)


class SpoolFiles:
    """All of a client's tasks share these, so that a thousand tasks do not need a thousand descriptors."""

    def __init__(self) -> None:
        self._newest: weakref.ref[_File] | None = None
        self._warned = False

    def keep(self, data: bytes) -> Callable[[], bytes]:
        """Gives the function that reads the data back. What the disk refuses stays in memory."""
        file = self._newest() if self._newest else None
        try:
            if file is None or file.size >= FILE_BYTES:
                file = _File()
                self._newest = weakref.ref(file)
            return file.append(data)
        except OSError as error:
            if not self._warned:
                self._warned = True
                log.warning(
                    "updates are kept in memory; set TMPDIR to a writable folder with room", reason=str(error)
                )
            return lambda: data


class _Block(NamedTuple):
    last_seq: int
    read: Callable[[], bytes]  # one update on each line


class Spool:
    """The updates of one task. The newest stay in memory until they fill a block."""

    def __init__(self, files: SpoolFiles) -> None:
        self.last_seq = 0
        self._files = files
        self._blocks: list[_Block] = []
        self._newest: list[bytes] = []
        self._newest_bytes = 0

    def add(self, update: Update) -> None:
        """Numbers the update anew, because a worker without stored updates counts from 1 in each attempt."""
        update.seq = self.last_seq = self.last_seq + 1
        self._newest.append(encode(update))
        self._newest_bytes += len(self._newest[-1])
        if self._newest_bytes >= BLOCK_BYTES:
            self._blocks.append(_Block(self.last_seq, self._files.keep(b"\n".join(self._newest))))
            self._newest, self._newest_bytes = [], 0

    def read(self, after: int) -> list[Update]:
        """The next updates, up to a block of them. Empty only if there are none."""
        if after >= self.last_seq:
            return []
        lines, last_seq = self._newest, self.last_seq
        if (index := self._first_block_after(after)) < len(self._blocks):
            block = self._blocks[index]
            lines, last_seq = block.read().split(b"\n"), block.last_seq
        return [Update.model_validate_json(line) for line in lines[after - last_seq :]]

    def forget(self, up_to: int) -> None:
        del self._blocks[: self._first_block_after(up_to)]

    def _first_block_after(self, seq: int) -> int:
        return bisect_right(self._blocks, seq, key=attrgetter("last_seq"))
