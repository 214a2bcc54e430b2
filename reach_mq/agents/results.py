"""Turns what a handler gives into data that can be sent."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from pydantic_core import to_json

from reach_mq.background import retry_while_unavailable
from reach_mq.files.sending import send_files
from reach_mq.protocol.codec import plain
from reach_mq.protocol.errors import ReachError
from reach_mq.protocol.files import current_storage, keep_written_files


class BadResult(ReachError):
    """The handler gave a result or a chunk that cannot be sent."""


class Chunks(list[Any]):
    """What a generator has yielded. It is the result, so it has the result's limit."""

    size = 1

    def add(self, chunk: Any, limit: int) -> None:
        self.append(chunk)
        self.size += len(to_json(chunk)) + 1
        if self.size > limit:
            message = f"The chunks are the result, and pass its {limit:,} bytes. Stream more with `ctx.emit`."
            raise BadResult("too_large", message)


def sendable(value: Any, what: str, limit: int, *, with_files: bool = False) -> Any:
    try:
        return plain(value, what=what, code="invalid_result", limit=limit, with_files=with_files)
    except ReachError as error:
        raise BadResult(error.code, error.message) from None


async def send_result_files(
    data: Any, what: str, limit: int, may_wait: Callable[[], bool] = lambda: True
) -> None:
    """The work is done, so a storage that is away is waited for, as long as the attempt may last."""
    if storage := current_storage.get():
        send = partial(send_files, data, storage, what=what, code="invalid_result", limit=limit)
        try:
            await retry_while_unavailable(send, may_wait)
        except ReachError as error:
            raise BadResult(error.code, error.message) from None


async def with_files_sent(chunk: Any) -> Any:
    if not (storage := current_storage.get()):
        return chunk  # as with a fake context
    keep_written_files()
    data = sendable(chunk, "chunk", storage.max_message_bytes, with_files=True)
    await send_result_files(data, "chunk", storage.max_message_bytes)
    return data
