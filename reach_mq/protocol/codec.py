"""Between models and bytes, within the limits of size and nesting."""

from __future__ import annotations

import base64
import math
from typing import Any

from pydantic import BaseModel, PydanticUserError, ValidationError
from pydantic_core import SchemaSerializer, core_schema, from_json, to_json

from reach_mq.protocol.aliases import VARIANTS, reader_for
from reach_mq.protocol.errors import ReachError
from reach_mq.protocol.files import SIGN, Referable, inline_bytes
from reach_mq.protocol.messages import DeadLetter, Reply, Request, utc_now
from reach_mq.protocol.meta import Meta, without_private_meta
from reach_mq.protocol.names import CALLBACK

MAX_NESTING = 100
# Room for our own fields around params or a result of the largest size.
OVERHEAD_BYTES = 64 * 1024
_SQUARE = bytes.maketrans(b"{}", b"[]")
_NO_MARKS = bytes(set(range(256)) - set(b'"[]{}'))
_ANYTHING = SchemaSerializer(core_schema.any_schema())


def encode(message: BaseModel) -> bytes:
    # A reply spells out `result` and `error`, so that no reader must test whether they are there.
    return message.__pydantic_serializer__.to_json(message, exclude_none=not isinstance(message, Reply))


def plain(
    value: Any, *, what: str, code: str, limit: int, with_files: bool = False, read_back: bool = False
) -> Any:
    """`value` as plain JSON data. Raises `ReachError` with `code`, or with `too_large`.

    `with_files` says that the data goes on to `files.sending`, which moves inline files out if they do not fit.
    What is `read_back`, as params are, must give the same value again when it is read through its type.
    """
    try:
        text = to_json(
            value,
            by_alias=True,
            inf_nan_mode="constants",
            round_trip=read_back,
            fallback=as_known_type,
        )
        if len(text) > limit and not (with_files and _fits_without_files(text, limit)):
            raise too_large(what, len(text), limit)
        data = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise unwritable(what, code, value, error) from None
    # A pydantic model writes a NaN as null and a secret as stars, without a word.
    may_have_lost = (b"null" in text or b"**********" in text) and not _is_same(value, data)
    if may_have_lost and (fault := _fault_in(value, secrets=read_back)):
        raise ReachError(code, f"The {what} cannot be written as JSON: {fault}")
    if _too_deep(text):
        raise ReachError(code, f"The {what} may be nested {MAX_NESTING} levels deep at most.")
    return data


def as_text(value: Any) -> str:
    """For a reader: text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else to_json(value).decode()


def as_known_type(value: Any) -> Any:
    """For what pydantic cannot write by itself: a `File`, and the scalars and arrays of numpy and its like."""
    if isinstance(value, Referable):
        return value._reference()
    if getattr(getattr(value, "dtype", None), "kind", None) == "M":
        value = value.astype(str)  # a time in nanoseconds would become a bare number
    if hasattr(value, "tolist") and type(listed := value.tolist()) is not type(value):
        return listed
    raise ValueError(f"Unable to serialize unknown type: {type(value)}")


def too_large(what: str, size: int, limit: int) -> ReachError:
    return ReachError(
        "too_large",
        f"The {what} would take {size:,} bytes and the limit is {limit:,}. "
        "Send the data as a `File`, or raise REACH_MAX_MESSAGE_BYTES.",
    )


def unwritable(what: str, code: str, value: Any, error: Exception) -> ReachError:
    reason = _fault_in(value, secrets=False) or (
        f"{error!s:.200}. JSON has no NaN, infinity or raw bytes, and may be nested {MAX_NESTING} levels deep."
    )
    return ReachError(code, f"The {what} cannot be written as JSON: {reason}")


def uncarriable(error: PydanticUserError) -> str:
    """The end of a sentence about an annotation, and the fix."""
    cause, _, _ = error.message.partition("\n")[0].partition(". ")
    return f"a type that JSON cannot carry: {cause:.200}. Annotate what travels, such as `list[float]` for an array."


def _fits_without_files(text: bytes, limit: int) -> bool:
    return SIGN in text and len(text) - inline_bytes(from_json(text)) <= limit


def _is_same(value: Any, data: Any) -> bool:
    try:
        return type(value) is type(data) and bool(value == data)
    except (ValueError, RuntimeError):  # comparing an array gives an array, which is neither true nor false
        return False


def _fault_in(value: Any, *, secrets: bool) -> str | None:
    """Sentences that name a field which JSON cannot carry, and the fix."""
    try:
        stack: list[tuple[tuple[Any, ...], Any]] = [((), _ANYTHING.to_python(value, fallback=as_known_type))]
    except Exception:
        return None  # a serializer of the user's has raised, or a type is unknown
    seen = set()  # a value may hold itself
    while stack:
        path, node = stack.pop()
        if not isinstance(node, dict | list | tuple):
            if fault := _fault_of(node, secrets):
                return f"`{'.'.join(map(str, path)):.200}` {fault}" if path else f"it {fault}"
        elif id(node) not in seen and len(path) <= MAX_NESTING:
            seen.add(id(node))
            items = node.items() if isinstance(node, dict) else enumerate(node)
            stack += reversed([((*path, key), item) for key, item in items])
    return None


def _fault_of(value: Any, secrets: bool) -> str | None:
    if isinstance(value, float) and not math.isfinite(value):
        return f"is {value}, and JSON has no NaN or infinity. Send None or a number."
    if secrets and hasattr(value, "get_secret_value"):
        return (
            "is a secret, and would arrive as stars. Send its `get_secret_value()` if the broker may see it."
        )
    if isinstance(value, bytes | bytearray) and value.decode(errors="ignore").encode() != value:
        return "is binary data, and JSON has no raw bytes. Send `File.from_bytes(data)`."
    return None


def _too_deep(text: bytes) -> bool:
    """It works on the bytes, since a walk through many small rows would cost more than parsing them."""
    if len(text) <= 2 * MAX_NESTING or text.count(b"{") + text.count(b"[") <= MAX_NESTING:
        return False
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Most strings hold no bracket, and leave two quotes side by side.
    marks = unescaped.translate(_SQUARE, _NO_MARKS).replace(b'""', b"")
    brackets = b"".join(marks.split(b'"')[::2])
    for _ in range(MAX_NESTING):
        brackets = brackets.replace(b"[]", b"")  # the innermost level
    return bool(brackets)


def decode_request(body: bytes) -> Request | str:
    """The request in `body`, or why there is none. Never raises."""
    try:
        data = from_json(body, allow_inf_nan=False)
        if not isinstance(data, dict):
            return 'The message is not a JSON object. A whole request is {"params": {...}}.'
        if None in data.values():  # many languages write null for a field that they leave out
            data = {name: value for name, value in data.items() if value is not None}
        if "meta" in data and not _is_meant_as_meta(data):
            del data["meta"]
        request = Request.model_validate(data)
        text = to_json(request.params)
        # A callback wraps a result, which may itself be as deep as the limit.
        if request.capability != CALLBACK and _too_deep(text):
            return f"The params may be nested {MAX_NESTING} levels deep at most."
        if b"Infinity" in text:  # as from 1e999
            from_json(text, allow_inf_nan=False)
        return request
    except ValidationError as error:
        return f"The message is not a version 1 request: {explain(error)}."
    except ValueError as error:
        return f"The message is not UTF-8 JSON: {error}."


def _is_meant_as_meta(data: dict[str, Any]) -> bool:
    """A producer may have had a `meta` of its own, which 0.1.0 ignored. Its tasks must still run."""
    if isinstance(requires := data.get("requires"), list) and "meta" in requires:
        return True
    try:
        reader_for(Meta).validate_python(data["meta"])
    except ValidationError:
        return False
    return True


def explain(error: ValidationError) -> str:
    """The first few problems, without the values, which may be secret."""
    problems = error.errors(include_input=False, include_url=False, include_context=False)
    lines = [
        f"{_place(p['loc']) or 'value':.200}: {p['msg'].removeprefix('Value error, '):.300}"
        for p in problems[:5]
    ]
    return "; ".join(lines) + (f"; and {len(problems) - 5} more" if len(problems) > 5 else "")


def _place(path: tuple[int | str, ...]) -> str:
    return ".".join(str(part) for part in path if part not in VARIANTS)


def dead_letter(reply: Reply, key: str | None, body: bytes) -> DeadLetter:
    assert reply.error is not None
    body = without_private_meta(body)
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
