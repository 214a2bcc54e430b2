"""Typed calls: a declaration that callers share, without importing the agent."""

from __future__ import annotations

import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Generator, Iterator
from dataclasses import dataclass, field
from functools import cache, wraps
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, cast, get_args, get_origin, overload

from pydantic import BaseModel, PydanticUserError, ValidationError
from pydantic.fields import FieldInfo

from reach_mq.protocol.aliases import reader_for
from reach_mq.protocol.codec import explain, uncarriable
from reach_mq.protocol.errors import ConfigError
from reach_mq.protocol.messages import ErrorInfo, Reply, Status, TaskError
from reach_mq.protocol.names import check_capability, is_pattern

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


@dataclass(frozen=True)
class Call(Generic[R_co]):
    """What a `@remote` function gives. Nothing is sent until it is passed to `run`, `call` or `submit`."""

    capability: str
    params: Any = field(repr=False)
    result_type: Any


class _Declaring(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> Callable[P, Call[R]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Callable[P, Call[R]]: ...


def remote(capability: str) -> _Declaring:
    """Declare a capability's params and result, by a function whose body never runs."""
    if callable(capability):
        raise ConfigError('`remote` needs a capability\'s name, as in `@remote("book.find")`.')
    if not (isinstance(capability, str) and is_pattern(capability)):
        check_capability(capability, reserved=True)

    def declare(function: Callable[..., Any], /) -> Any:
        if any(p.kind is p.VAR_POSITIONAL for p in inspect.signature(function).parameters.values()):
            raise ConfigError(f"Params have names, so `{function.__qualname__}` cannot take `*args`.")
        # The annotations are read at the first call, when the types that follow the function exist too.
        signature_of = cache(_signature)

        @wraps(function)
        def declared(*args: Any, **kwargs: Any) -> Call[Any]:
            signature = signature_of(function)
            return Call(capability, _params(signature.bind(*args, **kwargs)), signature.return_annotation)

        declared.capability = capability  # type: ignore[attr-defined]
        return declared

    return declare


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        signature = inspect.signature(function, eval_str=True)
        kind: Any = Any if signature.return_annotation is signature.empty else signature.return_annotation
        if get_origin(kind) in (Iterator, AsyncIterator, Generator, AsyncGenerator):
            kind = list[next(iter(get_args(kind)), Any)]  # type: ignore[misc]
        reader_for(kind)  # a wrong type must show before the task runs
        return signature.replace(return_annotation=kind)
    except PydanticUserError as error:
        raise ConfigError(f"`{function.__qualname__}` returns {uncarriable(error)}") from None
    except NameError as error:
        raise ConfigError(
            f"The annotations of `{function.__qualname__}` cannot be read: {error}. "
            "Define or import it at module level."
        ) from None


def _params(bound: inspect.BoundArguments) -> Any:
    bound.apply_defaults()
    parameters = bound.signature.parameters
    params: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        kind = parameters[name].annotation
        if parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
            params |= value
        elif value is ... or isinstance(value, FieldInfo):
            continue  # such a default leaves the param to the handler
        elif len(parameters) == 1 and isinstance(kind, type) and issubclass(kind, BaseModel):
            return value  # as for a handler, the fields of a lone model are the params
        else:
            params[name] = value
    return params


def name_of(capability: str | Callable[..., Call[Any]]) -> str:
    """A name, or that of a `@remote` function's capability."""
    return cast(str, getattr(capability, "capability", capability))


def unpacked(call: Call[Any] | str, params: Any) -> tuple[str, Any]:
    """The capability and the params, for a method that takes a `Call` in their place."""
    if not isinstance(call, Call):
        return call, params
    if params is not None:
        raise ConfigError(f"The call of `{call.capability}` has its params. Pass options by keyword.")
    return call.capability, call.params


def check_is_call(call: object) -> None:
    if not isinstance(call, Call):
        raise ConfigError(
            '`run` takes the call of a `@remote` function, as in `run(find(title="dune"))`. '
            "To ask by name, use `call`."
        )


def result_of(call: Call[R], reply: Reply) -> R:
    """Raises `TaskError` unless the task succeeded with a result of the declared type."""
    try:
        result: R = reply.unwrap(call.result_type)
    except ValidationError as error:
        message = (
            f"The task succeeded, but its result does not fit the declaration of `{call.capability}`: "
            f"{explain(error)}."
        )
        problem = ErrorInfo(code="invalid_result", message=message)
        raise TaskError(reply.model_copy(update={"status": Status.FAILED, "error": problem})) from None
    return result
