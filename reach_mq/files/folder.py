"""Storage in a folder. The time at which a file was last modified is that of its last use."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from reach_mq.files.storage import CHUNK
from reach_mq.files.transfers import PARTIAL, write_whole
from reach_mq.protocol.errors import ConfigError, FileGone, Unavailable

if TYPE_CHECKING:
    from reach_mq.settings import Settings

_HEX = "[0-9a-f]"


class Folder:
    def __init__(self, settings: Settings) -> None:
        url = settings.files or ""
        root = Path(unquote(url.removeprefix("file://")) if url.startswith("file://") else url).expanduser()
        if not root.is_absolute():
            raise ConfigError(
                "REACH_FILES_URL needs a whole path, as in /var/reach/files, so all find the same."
            )
        self._root = root / settings.namespace
        # Like the default store, the default folder is private. Who may use another is the operator's choice.
        self._mode = 0o777 if settings.files_url else 0o700

    def renew(self, digest: str) -> bool:
        with self._reaching(), suppress(FileNotFoundError):
            os.utime(self._path(digest))
            return True
        return False

    def put(self, digest: str, chunks: Iterator[bytes]) -> None:
        with self._reaching():
            self._root.mkdir(self._mode, parents=True, exist_ok=True)
            self._path(digest).parent.mkdir(exist_ok=True)
            write_whole(self._path(digest), chunks, durable=True)

    def read(self, digest: str) -> Iterator[bytes]:
        with self._reaching():
            try:
                source = self._path(digest).open("rb")
            except FileNotFoundError:
                raise FileGone(digest) from None
            with source:
                yield from iter(partial(source.read, CHUNK), b"")

    def remove_unused(self, since: float) -> None:
        """Only names of our own making are touched, in case the folder holds more."""
        with self._reaching():
            for name in (_HEX * 64, f".{_HEX * 16}{PARTIAL}"):
                for path in self._root.glob(f"{_HEX * 2}/{name}"):
                    with suppress(FileNotFoundError):  # another worker was quicker
                        if path.stat().st_mtime < since:
                            _remove_unless_renewed(path, since)

    def _path(self, digest: str) -> Path:
        return self._root / digest[:2] / digest

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            problem = f"The folder for files, {self._root}, cannot be used: {error.strerror}."
            if isinstance(error, PermissionError | NotADirectoryError | FileExistsError):
                raise ConfigError(f"{problem} Set REACH_FILES_URL to one that this user may write.") from None
            raise Unavailable(f"{problem} Check that it is mounted and has room.") from None


def _remove_unless_renewed(path: Path, since: float) -> None:
    # A sender that renews it before the move is seen after the move. One that comes later uploads it again.
    aside = path.rename(path.with_name(f".{os.urandom(8).hex()}{PARTIAL}"))
    if aside.stat().st_mtime < since:
        aside.unlink()
    else:
        aside.replace(path)
