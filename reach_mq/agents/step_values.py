"""A step's value or failure as it is recorded, and as it comes back on every run."""

from __future__ import annotations

import asyncio
import dataclasses
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType
from typing import Any, get_args, get_origin

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import to_json

from reach_mq.agents.policy import Policy
from reach_mq.agents.raised import Raised
from reach_mq.agents.reports import printable
from reach_mq.agents.results import BadResult, send_result_files
from reach_mq.protocol.aliases import once_per_type, reader_for
from reach_mq.protocol.codec import OVERHEAD_BYTES, explain, plain, uncarriable
from reach_mq.protocol.errors import ConfigError, Fail, ReachError, Retry, StepError
from reach_mq.protocol.files import Referable, keep_written_files, mentions_files
from reach_mq.protocol.names import check_step_name


def work_of(name: str, function: Callable[..., Any], args: tuple[Any, ...]) -> partial[Any]:
    check_step_name(name, "a step")
    if not callable(function):
        if inspect.iscoroutine(function):
            function.close()
        raise ConfigError(
            f'The step `{name}` needs a function, not what it returns: `ctx.step("{name}", function, *args)`.'
        )
    if inspect.isasyncgenfunction(function) or inspect.isgeneratorfunction(function):
        raise ConfigError(f"The step `{name}` is a generator. Stream with `ctx.emit`, and return one value.")
    return partial(function, *args)


def check_arguments(name: str, work: partial[Any]) -> None:
    """In an unrepeatable step, such a mistake would pass for an unknown outcome."""
    try:
        with suppress(ValueError):  # some builtins have no signature
            inspect.signature(work.func, follow_wrapped=False).bind(*work.args, **work.keywords)
    except TypeError as error:
        raise ConfigError(f"The function of the step `{name}` cannot take its arguments: {error}.") from None


def type_of_step(name: str, function: Callable[..., Any], given: Any) -> Any:
    """The type through which its value comes back, or None. A wrong one is refused before the step runs."""
    while isinstance(function, partial):
        function = function.func
    kind = given
    if given is None:
        inner = getattr(function, "__func__", function)
        kind = _annotation_of(inner if inspect.isroutine(inner) else type(inner).__call__)
    if kind is None or kind is Any:
        return None
    try:
        reader_for(kind)
    except PydanticUserError as error:
        raise ConfigError(f"The step `{name}` returns {uncarriable(error)} Or pass `type=`.") from None
    return kind


def _annotation_of(function: Callable[..., Any]) -> Any:
    """The parameters' annotations are not read, since they may name what only type checkers import."""
    function = inspect.unwrap(function)
    kind = getattr(function, "__annotations__", {}).get("return")
    if isinstance(kind, str):
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        try:
            names = {name: cell.cell_contents for name, cell in cells if name in kind}
            kind = eval(_compiled(kind), function.__globals__, names)  # as `typing.get_type_hints` does
        except (NameError, ValueError):
            return None
    return next(reversed(get_args(kind)), None) if get_origin(kind) in (Awaitable, Coroutine) else kind


@lru_cache(512)
def _compiled(annotation: str) -> CodeType:
    return compile(annotation, "<annotation>", "eval")


async def as_data(name: str, value: Any, limit: int) -> Any:
    """Raises `BadResult`."""
    what = f"value of the step `{name}`"
    keep_written_files()
    try:
        data = plain(value, what=what, code="invalid_result", limit=limit, with_files=True, read_back=True)
    except ReachError as error:
        fix = " Return plain data, a model or a `File`." if error.code == "invalid_result" else ""
        raise BadResult(error.code, error.message + fix) from None
    if mentions_files(data):
        await send_result_files(data, what, limit)
    return data


def holds_a_model(value: Any) -> bool:
    """Such a value would come back as a dict, and only on later runs would that be noticed."""
    stack = [value]
    while stack:
        node = stack.pop()
        if isinstance(node, dict | list | tuple | set | frozenset):
            stack += node.values() if isinstance(node, dict) else node
        elif isinstance(node, BaseModel | Referable) or dataclasses.is_dataclass(node):
            return True
    return False


def read_back(name: str, data: Any, kind: Any, *, needs_type: bool) -> Any:
    """Raises `BadResult`."""
    if kind is None and needs_type:
        raise BadResult(
            "invalid_result",
            f"The step `{name}` gives a model, but names no type by which to read it on a later run. "
            "Pass `type=`, or annotate what its function returns.",
        )
    try:
        return data if kind is None else reader_for(kind).validate_json(to_json(data))
    except Exception as error:
        message = (
            f"The value of the step `{name}` does not fit its type: {misfit(error)}. Mend it, or `type=`."
        )
        raise BadResult("invalid_result", message) from None


def misfit(error: Exception) -> str:
    return (
        explain(error) if isinstance(error, ValidationError) else f"a validator raised {type(error).__name__}"
    )


@once_per_type
def schema_of(kind: Any) -> tuple[dict[str, Any], bool]:
    """A wait's schema, and whether that says all that the type checks."""
    try:
        adapter = TypeAdapter(kind)
        schema = adapter.json_schema()
    except PydanticUserError as error:
        raise ConfigError(f"A wait asks for {uncarriable(error)}") from None
    core = repr(adapter.core_schema)
    goes_beyond = any(sign in core for sign in ("'function-", "'decimal'", "'strict': True", "'post_init'"))
    return schema, not goes_beyond and b'"format":' not in to_json(schema)


def why_lost(step: str, error: BaseException) -> str:
    if isinstance(error, BadResult):
        return error.message
    if isinstance(error, asyncio.CancelledError):
        return f"The step `{step}` was cancelled while it ran."
    return str(StepError(step, type(error).__name__, printable(error, 1000)))


def failure_data(error: Exception, policy: Policy) -> dict[str, Any]:
    raised = Raised.by_handler(error, policy)
    cause = raised.cause and dataclasses.replace(raised.cause, traceback="")
    data: dict[str, Any] = {"raised": dataclasses.replace(raised, traceback="", cause=cause)}
    if isinstance(error, Fail):
        data |= {"class": _name_of(type(error)), "fields": _plain_fields(error)}
    elif isinstance(error, StepError):
        data |= {"type": error.type, "message": error.message}
    else:
        text = "" if isinstance(error, Retry) else printable(error, 1000)
        data |= {"type": type(error).__name__, "message": text}
    return dict(plain(data, what="failure", code="invalid_result", limit=4 * OVERHEAD_BYTES))


def failure_from(step: str, data: dict[str, Any], real: Exception | None = None) -> Exception:
    """What the handler gets. `real` is the exception, on the run in which it was raised."""
    if "class" in data:
        return real or _same_fail(data)
    error = StepError(step, data["type"], data["message"])
    error.__cause__ = error._counts_as = real or reader_for(Raised).validate_python(data["raised"]).stand_in()
    return error


def _same_fail(data: dict[str, Any]) -> Fail:
    """Of the same class, so that the same `except` catches it. No module is imported for that."""
    kinds: list[type[Fail]] = [Fail]
    for each in kinds:
        kinds += each.__subclasses__()
    kind = next((each for each in reversed(kinds) if _name_of(each) == data["class"]), Fail)
    code, message, details = data["raised"]["arguments"]
    error = Exception.__new__(kind, code, message, details)
    vars(error).update(data["fields"], code=code, message=message, details=details)
    return error


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _plain_fields(error: Fail) -> dict[str, Any]:
    fields, room = {}, OVERHEAD_BYTES
    for name, value in vars(error).items():
        if name not in ("code", "message", "details") and not name.startswith("__"):
            with suppress(ReachError):
                fields[name] = plain(value, what="field", code="invalid_result", limit=room)
                room -= len(to_json(fields[name]))
    return fields
