"""Between models and bytes, within the limits of size and nesting."""

from __future__ import annotations

import base64
import math
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import SchemaSerializer, core_schema, from_json, to_json

from reach_mq.protocol.errors import ReachError
from reach_mq.protocol.messages import DeadLetter, Reply, Request, utc_now
from reach_mq.protocol.names import CALLBACK

MAX_NESTING = 100
# Room for our own fields around params or a result of the largest size.
ENVELOPE = 64 * 1024
_ANYTHING = SchemaSerializer(core_schema.any_schema())


def encode(message: BaseModel) -> bytes:
    # A reply spells out `result` and `error`, so that no reader must test whether they are there.
    return message.__pydantic_serializer__.to_json(message, exclude_none=not isinstance(message, Reply))


def plain(value: Any, *, what: str, code: str, limit: int) -> Any:
    """`value` as plain JSON data. Raises `ReachError` with `code`, or with `too_large`."""
    try:
        text = to_json(value, by_alias=True, inf_nan_mode="constants", round_trip=what == "params")
        if len(text) > limit:
            raise ReachError(
                "too_large",
                f"The {what} would take {len(text):,} bytes and the limit is {limit:,}. "
                "Send a reference to the data instead, or raise REACH_MAX_MESSAGE_BYTES.",
            )
        data = from_json(text, allow_inf_nan=False)
        if (b"null" in text or b"**********" in text) and (type(value) is not type(data) or value != data):
            _check_nothing_lost(_ANYTHING.to_python(value), secrets=what == "params")
    except ValueError as error:
        raise ReachError(
            code,
            f"The {what} cannot be written as JSON ({error!s:.200}). JSON has no NaN, infinity or "
            f"raw bytes, and may be nested {MAX_NESTING} levels deep.",
        ) from None
    if _too_deep(text, data):
        raise ReachError(code, f"The {what} may be nested {MAX_NESTING} levels deep at most.")
    return data


def _check_nothing_lost(value: Any, *, secrets: bool) -> None:
    """A pydantic model writes a NaN as null and a secret as stars, without a word."""
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"it holds {value}")
    if secrets and hasattr(value, "get_secret_value"):
        raise ValueError(
            "a secret would arrive as stars; send its `get_secret_value()` if the broker may see it"
        )
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _check_nothing_lost(item, secrets=secrets)


def _too_deep(text: bytes, data: Any) -> bool:
    if text.count(b"{") + text.count(b"[") <= MAX_NESTING:
        return False
    level = [data]
    for _ in range(MAX_NESTING):
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
    return bool(level)


def decode_request(body: bytes) -> Request | str:
    """The request in `body`, or why there is none. Never raises."""
    try:
        data = from_json(body, allow_inf_nan=False)
        if not isinstance(data, dict):
            return 'The message is not a JSON object. A whole request is {"params": {...}}.'
        if None in data.values():  # many languages write null for a field that they leave out
            data = {name: value for name, value in data.items() if value is not None}
        request = Request.model_validate(data)
        # A callback wraps a result, which may itself be as deep as the limit.
        if request.capability != CALLBACK and _too_deep(body, request.params):
            return f"The params may be nested {MAX_NESTING} levels deep at most."
        if b"Infinity" in (text := to_json(request.params)):  # as from 1e999
            from_json(text, allow_inf_nan=False)
        return request
    except ValidationError as error:
        return f"The message is not a version 1 request: {explain(error)}."
    except ValueError as error:
        return f"The message is not UTF-8 JSON: {error}."


def explain(error: ValidationError) -> str:
    """The first few problems, without the values, which may be secret."""
    problems = error.errors(include_input=False, include_url=False, include_context=False)
    lines = [f"{'.'.join(map(str, p['loc'])) or 'value':.200}: {p['msg']:.300}" for p in problems[:5]]
    return "; ".join(lines) + (f"; and {len(problems) - 5} more" if len(problems) > 5 else "")


def dead_letter(reply: Reply, key: str | None, body: bytes) -> DeadLetter:
    assert reply.error is not None
    letter = DeadLetter(
        task_id=reply.task_id,
        trace_id=reply.trace_id,
        capability=reply.capability,
        idempotency_key=key,
        status=reply.status,
        error=reply.error,
        attempts=reply.attempts,
        dead_at=utc_now(),
    )
    try:
        letter.body = body.decode()
    except UnicodeDecodeError:
        letter.body, letter.encoding = base64.b64encode(body).decode(), "base64"
    return letter


def original_body(letter: DeadLetter) -> bytes:
    return base64.b64decode(letter.body) if letter.encoding == "base64" else letter.body.encode()
