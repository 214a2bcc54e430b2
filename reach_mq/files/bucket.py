"""Storage in S3, Google Cloud Storage or Azure.

An object's time cannot be renewed, so each content has an empty marker, which is written again at every use.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING

import obstore
from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError
from obstore.store import from_url

from reach_mq.files.reference import DIGEST
from reach_mq.protocol.errors import ConfigError, FileGone, Unavailable

if TYPE_CHECKING:
    from reach_mq.settings import Settings

PART = 8 * 2**20


class Bucket:
    def __init__(self, settings: Settings) -> None:
        self._url = settings.files or ""
        self._content, self._used = f"{settings.namespace}/content/", f"{settings.namespace}/used/"
        try:
            # The library would try again for minutes. Our callers know better how long to wait.
            self._bucket = from_url(
                self._url, retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=30)}
            )
        except (BaseError, ValueError) as error:
            raise ConfigError(f"REACH_FILES_URL cannot be used: {_first_line(error)}") from None

    def renew(self, digest: str) -> bool:
        with self._reaching():
            if self._modified(self._content + digest) is None:
                return False
            obstore.put(self._bucket, self._used + digest, b"")
            return True

    def put(self, digest: str, chunks: Iterator[bytes]) -> None:
        with self._reaching():
            obstore.put(self._bucket, self._content + digest, chunks, chunk_size=PART, max_concurrency=2)

    def read(self, digest: str) -> Iterator[bytes]:
        """In ranges, so that no request outlasts the library's time limit, and each can be tried again."""
        path = self._content + digest
        with self._reaching():
            try:
                for start in range(0, obstore.head(self._bucket, path)["size"], PART):
                    yield obstore.get_range(self._bucket, path, start=start, length=PART).to_bytes()
            except FileNotFoundError:
                raise FileGone(digest) from None

    def remove_unused(self, since: float) -> None:
        with self._reaching():
            for page in obstore.list(self._bucket, self._content):
                for entry in page:
                    digest = entry["path"].rpartition("/")[2]
                    old = re.fullmatch(DIGEST, digest) and entry["last_modified"].timestamp() < since
                    if old and (self._modified(self._used + digest) or 0) < since:
                        for path in (self._content + digest, self._used + digest):
                            with suppress(FileNotFoundError):
                                obstore.delete(self._bucket, path)

    def _modified(self, path: str) -> float | None:
        try:
            return obstore.head(self._bucket, path)["last_modified"].timestamp()
        except FileNotFoundError:
            return None

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (PermissionDeniedError, UnauthenticatedError, FileNotFoundError) as error:
            raise ConfigError(
                f"{self._url} refuses: {_first_line(error)} Check that the bucket exists, and that this "
                "process has credentials to list, read, write and delete in it."
            ) from None
        except BaseError as error:
            raise Unavailable(f"{self._url} is out of reach: {_first_line(error)}") from None


def _first_line(error: Exception) -> str:
    line, _, _ = str(error).partition("\n")
    return f"{line:.300}."
