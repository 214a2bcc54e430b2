"""Makes the files in params or in a result ready to travel."""

from __future__ import annotations

from collections import deque
from typing import Any

from pydantic_core import to_json

from reach_mq.background import in_our_thread
from reach_mq.files.file import File, chunks_of, file_for
from reach_mq.files.storage import Storage
from reach_mq.files.transfers import Transfer
from reach_mq.protocol.codec import too_large
from reach_mq.protocol.errors import ReachError
from reach_mq.protocol.files import references, written_files


async def send_files(data: Any, storage: Storage, *, what: str, code: str, limit: int) -> None:
    """Upload what is large, renew what is stored, and complete the references within `data`.

    Raises `ReachError` with `code`, `too_large` or `file_gone`. After `Unavailable` it may be repeated.
    """
    files = [(reference, _checked(reference, storage, what, code)) for reference in references(data)]
    renewed = set()
    for reference, file in files:
        _rewrite(reference, file._reference())
        if "unsent" in reference:
            _rewrite(reference, await store_file(file, storage))
        elif "data" not in reference and storage.is_set and file.digest not in renewed:
            await in_our_thread(storage.renew, file.digest)
            renewed.add(file.digest)
    size = len(to_json(data))
    for reference, file in reversed(files):
        if size > limit and "data" in reference:
            await store_file(file, storage)
            size -= len(reference.pop("data")) + len(',"data":""')
    written_files.set(None)
    if size > limit:
        raise too_large(what, size, limit)


async def store_file(file: File, storage: Storage) -> dict[str, Any]:
    """Gives its reference."""
    transfer = Transfer()

    def work() -> None:
        storage.open()  # a wrong setting is refused before the long read
        # This finds the digest, or that the file has changed since. Unlike `digest`, it can be cancelled.
        deque(transfer.while_wanted(chunks_of(file)), maxlen=0)
        storage.keep(file.digest, lambda: transfer.while_wanted(chunks_of(file)))

    await transfer.run(work)
    return file._stored_reference()


async def renew_files(data: Any, storage: Storage) -> None:
    """For data that has been received. Raises `FileGone`."""
    for reference in references(data):
        try:
            file = file_for(reference)
        except ValueError:
            continue  # the handler has accepted it as plain data
        if "data" not in reference:
            await in_our_thread(storage.renew, file.digest)


def _checked(reference: dict[str, Any], storage: Storage, what: str, code: str) -> File:
    try:
        file = file_for(reference)
    except ValueError as error:
        raise ReachError(code, f"A file in the {what} cannot be sent: {error}.") from None
    storage.check_size(file.size)
    return file


def _rewrite(reference: dict[str, Any], fields: dict[str, Any]) -> None:
    reference.clear()
    reference.update(fields)
