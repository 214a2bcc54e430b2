"""Where a file's bytes are: in memory, on this machine's disk, or in the storage. All reading here blocks."""

from __future__ import annotations

import hashlib
import itertools
import stat
import threading
import weakref
from collections.abc import Generator, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import BinaryIO, Protocol

from reach_mq.files.reference import MAX_INLINE, sha256
from reach_mq.files.storage import CHUNK, Storage
from reach_mq.protocol.errors import ConfigError, ReachError

# A file is held open, so that it outlasts a temporary folder. But a process may open only so many.
MAX_HELD_OPEN = 128
_held_open: weakref.WeakSet[OnDisk] = weakref.WeakSet()


class Content(Protocol):
    size: int

    def digest(self) -> str: ...
    def chunks(self) -> Iterator[bytes]: ...


def at(path: Path) -> Held | OnDisk:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ConfigError(
            f"{path} is not a regular file. Pack a folder, and save a stream, before sending it."
        )
    return (
        Held(path.read_bytes()) if status.st_size <= MAX_INLINE else OnDisk(path.absolute(), status.st_size)
    )


class Held:
    def __init__(self, data: bytes) -> None:
        self.data, self.size = data, len(data)
        self._digest: str | None = None

    def digest(self) -> str:
        self._digest = self._digest or sha256(self.data)
        return self._digest

    def chunks(self) -> Iterator[bytes]:
        return (self.data[start : start + CHUNK] for start in range(0, self.size, CHUNK))


class OnDisk:
    def __init__(self, path: Path, size: int) -> None:
        self._path, self.size = path, size
        self._digest: str | None = None
        self._open: BinaryIO | None = None
        self._position = threading.Lock()
        if len(_held_open) < MAX_HELD_OPEN:
            self._open = path.open("rb")
            weakref.finalize(self, self._open.close)
            _held_open.add(self)

    def digest(self) -> str:
        if self._digest is None:
            for _ in self.chunks():
                pass
        assert self._digest
        return self._digest

    def chunks(self) -> Iterator[bytes]:
        changed = ConfigError(f"{self._path} has changed since `File.from_path`. Finish writing it first.")
        self._digest = yield from _verified(self._read(), self.size, self._digest, changed)

    def _read(self) -> Iterator[bytes]:
        with nullcontext(self._open) if self._open else self._path.open("rb") as source:
            yield from iter(partial(self._read_next, source, itertools.count(0, CHUNK)), b"")

    def _read_next(self, source: BinaryIO, offsets: Iterator[int]) -> bytes:
        with self._position:  # several tasks may be sending it at once
            source.seek(next(offsets))
            return source.read(CHUNK)


class Stored:
    def __init__(self, digest: str, size: int, storage: Storage | None) -> None:
        self._digest, self.size, self._storage = digest, size, storage

    def digest(self) -> str:
        return self._digest

    def chunks(self) -> Iterator[bytes]:
        damaged = ReachError(
            "file_damaged", f"The content of the file {self._digest} does not match its size and digest."
        )
        storage = self._storage or Storage.from_environment()
        yield from _verified(storage.read(self._digest), self.size, self._digest, damaged)


def _verified(
    chunks: Iterable[bytes], size: int, digest: str | None, error: ReachError
) -> Generator[bytes, None, str]:
    """Passes on no more than `size` bytes, and gives their digest."""
    hashing, seen = hashlib.sha256(), 0
    for chunk in chunks:
        if (seen := seen + len(chunk)) > size:
            raise error
        hashing.update(chunk)
        yield chunk
    if seen != size or digest not in (None, hashing.hexdigest()):
        raise error
    return hashing.hexdigest()
