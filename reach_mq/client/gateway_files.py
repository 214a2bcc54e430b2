"""The storage for files, as a client reaches it through a gateway."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx

from reach_mq.client.gateway import Addresses, error_in
from reach_mq.client.real_thread import gevent_has_patched
from reach_mq.files.storage import CHUNK
from reach_mq.protocol.errors import FileGone, Unavailable
from reach_mq.settings import Settings

# After the last byte of an upload, the gateway has yet to put all of it into the storage.
TIMEOUT = httpx.Timeout(60, connect=5, read=1800)


class GatewayFiles:
    def __init__(self, settings: Settings) -> None:
        self._addresses = Addresses(settings)
        # gevent ties a socket to its thread, and uploads run in another thread than reads do.
        limits = httpx.Limits(
            max_connections=100, max_keepalive_connections=0 if gevent_has_patched() else 20
        )
        # It is not closed with the client, because a file may be read later.
        self._http = httpx.Client(headers=self._addresses.headers, timeout=TIMEOUT, limits=limits)
        weakref.finalize(self, self._http.close)

    def renew(self, digest: str) -> bool:
        """It comes before every `put` and `read`, so those go to a gateway that has just answered."""
        for _ in self._addresses.urls[1:]:
            with suppress(Unavailable):
                return self._renew_at_first(digest)
        return self._renew_at_first(digest)

    def _renew_at_first(self, digest: str) -> bool:
        try:
            with self._ask("GET", f"/v1/files/{digest}"):
                return True  # an answer to HEAD would not say why it is a refusal
        except FileGone:
            return False

    def put(self, digest: str, chunks: Iterator[bytes]) -> None:
        with self._ask("POST", "/v1/files", chunks):
            pass

    def read(self, digest: str) -> Iterator[bytes]:
        with self._ask("GET", f"/v1/files/{digest}") as response:
            yield from response.iter_bytes(CHUNK)

    def remove_unused(self, since: float) -> None:
        """Workers do that."""

    @contextmanager
    def _ask(self, method: str, path: str, body: Iterator[bytes] | None = None) -> Iterator[httpx.Response]:
        headers = {"Content-Type": "application/octet-stream"} if body else {}
        with (
            self._addresses.first() as url,
            self._http.stream(method, url + path, content=body, headers=headers) as response,
        ):
            if not response.is_success:
                response.read()
                error = error_in(response)
                raise FileGone(path.rpartition("/")[2]) if error.code == "file_gone" else error
            yield response
