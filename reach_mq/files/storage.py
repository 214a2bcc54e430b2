"""The storage: content by its digest, kept for a while after its last use. Every method blocks."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Protocol

from reach_mq.protocol.errors import ConfigError, FileGone, ReachError

if TYPE_CHECKING:
    from reach_mq.settings import Settings

CHUNK = 2**20
PARALLEL_UPLOADS = 4  # each holds buffers, and more would only share the same line
FOLDER, BUCKET = "reach_mq.files.folder:Folder", "reach_mq.files.bucket:Bucket"
SCHEMES = {"file": FOLDER, "s3": BUCKET, "gs": BUCKET, "az": BUCKET}
GATEWAY = "reach_mq.client.gateway_files:GatewayFiles"


def check_file_size(size: int, limit: int) -> None:
    if size > limit:
        message = f"The file is over the limit of {limit:,} bytes. Split it, or raise REACH_MAX_FILE_BYTES."
        raise ReachError("too_large", message)


class StorageBackend(Protocol):
    """One kind of storage, made from the settings. It raises `Unavailable` while it is out of reach."""

    def renew(self, digest: str) -> bool:
        """Note a use. False if there is no such content."""

    def put(self, digest: str, chunks: Iterator[bytes]) -> None:
        """Nothing is kept if `chunks` raises."""

    def read(self, digest: str) -> Iterator[bytes]:
        """Raises `FileGone`."""

    def remove_unused(self, since: float) -> None: ...


class Storage:
    """It is opened on first use, so a program that sends no files pays nothing."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.max_message_bytes = settings.max_message_bytes
        self._over_http = settings.over_http
        self._uploads = threading.BoundedSemaphore(PARALLEL_UPLOADS)

    @classmethod
    def from_environment(cls) -> Storage:
        from reach_mq.settings import Settings  # slow to import

        return cls(Settings.load())

    @property
    def is_set(self) -> bool:
        return self._over_http or self._settings.files is not None

    def open(self) -> StorageBackend:
        """Raises `ConfigError` for a wrong setting."""
        return self._place

    @cached_property
    def _place(self) -> StorageBackend:
        try:
            place: StorageBackend = resolve_name(self._kind())(self._settings)
        except ModuleNotFoundError:
            raise ConfigError("This REACH_FILES_URL needs an extra: pip install 'reach-mq[files]'.") from None
        return place

    def _kind(self) -> str:
        if self._over_http:
            return GATEWAY
        if self._settings.files is None:
            raise ConfigError(
                "The broker is not on this machine, so large files have no default place. Set REACH_FILES_URL "
                "to one that all callers and workers share, such as s3://bucket/reach.",
                "no_files",
            )
        scheme, is_url, _ = self._settings.files.partition("://")
        if is_url and scheme not in SCHEMES:
            raise ConfigError(
                "REACH_FILES_URL must be a folder's path, or a file://, s3://, gs:// or az:// URL."
            )
        return SCHEMES[scheme] if is_url else FOLDER

    def check_size(self, size: int) -> None:
        # A gateway has its own limit, which its clients cannot know.
        if not self._over_http:
            check_file_size(size, self._settings.max_file_bytes)

    def keep(self, digest: str, chunks: Callable[[], Iterator[bytes]]) -> None:
        if not self._place.renew(digest):
            with self._uploads:
                self._place.put(digest, chunks())

    def renew(self, digest: str) -> None:
        if not self._place.renew(digest):
            raise FileGone(digest)

    def read(self, digest: str) -> Iterator[bytes]:
        self.renew(digest)
        return self._place.read(digest)

    def prune(self) -> None:
        self._place.remove_unused(time.time() - self._settings.files_ttl)
