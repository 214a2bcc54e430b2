"""Which stored files belong to a space.

Content is stored once, whoever sends it. A grant is an empty file beside it, so it is renewed and pruned alike.
"""

from __future__ import annotations

import hashlib
from contextlib import suppress
from typing import Any

from pydantic_core import to_jsonable_python

from reach_mq.background import in_our_thread
from reach_mq.files.storage import Storage
from reach_mq.protocol.errors import ConfigError, FileGone
from reach_mq.protocol.files import mentions_files, references


async def grant(storage: Storage, space: str, digest: str) -> None:
    await in_our_thread(storage.keep, _name(space, digest), lambda: iter([b""]))


async def check(storage: Storage, space: str, digest: str) -> None:
    """Raises `FileGone`, as for content that is not there."""
    try:
        await in_our_thread(storage.renew, _name(space, digest))
    except FileGone:
        raise FileGone(f"{digest:.64}") from None


async def grant_all(storage: Storage, space: str, data: Any) -> None:
    with suppress(ConfigError):  # without a storage, there is nothing to download
        for digest in _stored_in(data):
            await grant(storage, space, digest)


async def check_all(storage: Storage, space: str, data: Any) -> None:
    for digest in _stored_in(data):
        await check(storage, space, digest)


def _stored_in(data: Any) -> set[str]:
    found = references(to_jsonable_python(data)) if mentions_files(data) else []
    return {str(each["digest"]) for each in found if each.get("data") is None and each.get("digest")}


def _name(space: str, digest: str) -> str:
    # Content is named by its SHA-256. If grants were too, anyone could forge one by uploading this text as a file.
    return hashlib.blake2s(f"{space} {digest}".encode()).hexdigest()
