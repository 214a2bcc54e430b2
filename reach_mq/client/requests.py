"""Turns a caller's arguments into a request, or refuses them before anything is published."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from pydantic import ValidationError

from reach_mq.background import Clock, retry_while_unavailable
from reach_mq.files.storage import Storage
from reach_mq.history.spans import current_trace_id
from reach_mq.protocol.codec import explain, plain
from reach_mq.protocol.errors import ConfigError, ReachError, Unavailable
from reach_mq.protocol.files import KIND, keep_written_files, mentions_files, references
from reach_mq.protocol.messages import (
    MAX_DELAY,
    Request,
    Status,
    TaskError,
    error_reply,
    new_task_id,
    new_trace_id,
    rejection,
)
from reach_mq.protocol.names import CALLBACK

# An id is also a correlation id, and a part of the gateway's paths, where these would mean something else.
_UNFIT_ID = re.compile(r"[\x00-\x1f\ud800-\udfff]|/(reply|events)$|^\.\.?$")
MAX_TIMEOUT = 10 * 365 * 86400


def build_request(
    capability: str,
    params: Any,
    *,
    limit: int,
    timeout: float | None = None,
    delay: float | None = None,
    task_id: str | None = None,
    trace_id: str | None = None,
    meta: Mapping[str, str] | None = None,
    clock: Clock = time.time,
    **fields: Any,
) -> Request:
    """Raises `TaskError` for what is wrong with the task, and `ConfigError` for a wrong option."""
    if callable(capability):
        raise ConfigError(
            'Give a capability\'s name, or the call of a `@remote` function, as in `find(title="dune")`. '
            "`map` takes only a name."
        )
    check_seconds("`delay`", delay, MAX_DELAY)
    check_seconds("A time limit", timeout, MAX_TIMEOUT)
    if task_id and (_UNFIT_ID.search(str(task_id)) or len(str(task_id).encode()) > 200):
        raise ConfigError(
            "A `task_id` is one line of up to 200 bytes that does not end in /reply or /events."
        )
    if fields.get("idempotency_key") == "":
        raise ConfigError("`idempotency_key` is empty, so it would protect nothing. Give a key, or None.")
    now = datetime.fromtimestamp(clock(), UTC)
    start = now + timedelta(seconds=delay) if delay else now
    try:
        request = Request(
            task_id=task_id or new_task_id(),
            capability=capability,
            trace_id=trace_id or current_trace_id() or new_trace_id(),
            created_at=now,
            not_before=start if delay else None,
            deadline=None if timeout is None else start + timedelta(seconds=timeout),
            meta=meta or None,
            **fields,
        )
    except ValidationError as error:
        raise ConfigError(f"Wrong option: {explain(error)}.") from None
    if request.meta:
        request.require("meta")
    if capability == CALLBACK:
        raise rejection(
            request, "forbidden", f"Only workers publish `{CALLBACK}`. Submit with `callback_url`."
        )
    try:
        keep_written_files()
        given = {} if params is None else params
        data = plain(
            given, what="params", code="invalid_params", limit=limit, with_files=True, read_back=True
        )
    except ReachError as error:
        raise rejection(request, error.code, error.message) from None
    if not isinstance(data, dict):
        message = f"The params must be a mapping of names to values, not a {type(params).__name__}."
        raise rejection(request, "invalid_params", message)
    request.params = data
    if mentions_files(data) and references(data):
        if data.get("kind") == KIND:
            message = 'A file is one of the params, and needs a name, as in `{"document": file}`.'
            raise rejection(request, "invalid_params", message)
        request.require("files")
    return request


async def attach_files(request: Request, storage: Storage) -> None:
    """Do this before its params are sent or digested. Raises `TaskError`, `ConfigError` or `Unavailable`."""
    if not request.has_files:
        return
    from reach_mq.files.sending import send_files  # few programs need it

    try:
        limit = storage.max_message_bytes
        await send_files(request.params, storage, what="params", code="invalid_params", limit=limit)
    except (ConfigError, Unavailable):
        raise
    except ReachError as error:
        raise rejection(request, error.code, error.message) from None


async def attach_files_in_time(request: Request, storage: Storage, now: Clock = time.time) -> None:
    """For a handler's child. An outage is not the handler's failure, so it is waited out until the deadline."""
    try:
        await retry_while_unavailable(
            lambda: attach_files(request, storage), lambda: request.seconds_left(now) != 0
        )
    except Unavailable as error:
        raise TaskError(error_reply(request, Status.FAILED, "unavailable", error.message)) from None


async def signal_data(data: Any, storage: Storage) -> Any:
    """As plain data, with its files sent. Raises `ReachError`."""
    limit = storage.max_message_bytes
    keep_written_files()
    data = plain(data, what="signal", code="invalid_params", limit=limit, with_files=True, read_back=True)
    if mentions_files(data):
        from reach_mq.files.sending import send_files  # few programs need it

        await send_files(data, storage, what="signal", code="invalid_params", limit=limit)
    return data


def check_seconds(what: str, seconds: object, most: int) -> None:
    if seconds is not None and not (isinstance(seconds, int | float) and 0 <= seconds <= most):
        raise ConfigError(f"{what} is a number of seconds from 0 to {most:,}, or None, not {seconds!r:.60}.")
