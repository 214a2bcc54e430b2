"""What kind of callable a handler is, beneath its decorators and partials, and how it must be called."""

from __future__ import annotations

import dis
import inspect
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, get_origin

from reach_mq.protocol.errors import ConfigError

Parameter = inspect.Parameter
# The names by which a wrapper runs a coroutine to its end.
_RUNS = {("asyncio", "run"), ("anyio", "run")}
_BLOCKS = {"run_until_complete", "async_to_sync"}
_ASYNC_STREAMS = (AsyncIterator, AsyncIterable, AsyncGenerator)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Function:
    def __init__(self, function: Callable[..., Any], *, gets_every_param: bool) -> None:
        """With an `input_schema` it gets only the params that were sent, and otherwise every one."""
        if not callable(function) or isinstance(function, classmethod):
            raise ConfigError(
                f"A handler must be a function, not a {type(function).__name__}. For a method, register it "
                'once there is an object: `agent.capability("name")(service.method)`.'
            )
        self._function = function
        layers = list(_layers(function))
        named = next((layer for layer in layers if hasattr(layer, "__qualname__")), type(layers[-1]))
        # The `repr` of a partial would show what is bound, which may be secret.
        self.name: str = named.__qualname__
        self.doc = next((inspect.cleandoc(doc) for layer in layers if (doc := _own_doc(layer))), "")
        #: What partials have bound by keyword.
        self.bound: dict[str, Any] = {}
        for layer in layers:
            self.bound = (layer.keywords if isinstance(layer, partial) else {}) | self.bound
        faces = [face for layer in (layers[0], layers[-1]) for face in (layer, type(layer).__call__)]
        self.signature = self._read_signature()
        returns_stream = get_origin(self.signature.return_annotation) in _ASYNC_STREAMS
        self.is_generator = returns_stream or any(map(_is_generator, faces))
        #: Whether its own code is an `async def`, whatever wraps it.
        self.has_async_core = any(map(_is_async, faces))
        #: Whether it is itself one, and so cannot block.
        self.is_async_def = any(map(_is_async, faces[:2]))
        self._runs_a_loop = any(_runs_a_loop(layer) for layer in layers if not _is_async(layer))
        if all(map(inspect.isfunction, layers)):
            self._check_is_no_method()
        self._by_position = self._names_to_pass_by_position(gets_every_param)

    @property
    def starts_on_loop(self) -> bool:
        """A plain wrapper of an `async def` may need the running loop, unless it runs one itself."""
        return self.is_async_def or (self.has_async_core and not self._runs_a_loop)

    def call(self, params: dict[str, Any], context: dict[str, Any]) -> Any:
        """`context` maps the name of the context's parameter to the context, and is empty if the handler takes none.

        If that parameter is passed by position, a caller's param may have the same name.
        """
        if not self._by_position:
            return self._function(**params | context)
        keywords, context, positional = dict(params), dict(context), []
        for name in self._by_position:
            given = context if name in context else keywords
            default = self.signature.parameters[name].default
            positional.append(given.pop(name) if default is Parameter.empty else given.pop(name, default))
        return self._function(*positional, **keywords | context)

    def _read_signature(self) -> inspect.Signature:
        function = self._function
        if isinstance(function, partial):  # after `update_wrapper`, its signature would ignore what is bound
            function = partial(function.func, *function.args, **function.keywords)
        try:
            return inspect.signature(function, eval_str=True)
        except NameError as error:
            raise ConfigError(
                f"The annotations of `{self.name}` cannot be read: {error}. Define or import it at module level."
            ) from None
        except ValueError:
            raise ConfigError(
                f"The parameters of `{self.name}` cannot be read. Check what a partial binds, "
                "or wrap it in a function of your own."
            ) from None

    def _check_is_no_method(self) -> None:
        first = next(iter(self.signature.parameters.values()), None)
        owner = self.name.rpartition(".")[0]
        if not first or not owner or owner.endswith("<locals>"):
            return
        if first.name == "self" or (first.name == "cls" and first.annotation is Parameter.empty):
            raise ConfigError(
                f"`{self.name}` is a method, and has no object yet. Register it once there is one: "
                f'`agent.capability("name")(service.{self.name.rpartition(".")[2]})`.'
            )

    def _names_to_pass_by_position(self, gets_every_param: bool) -> list[str]:
        """A decorator's wrapper shows the signature of what it wraps, but takes only what it declares itself."""
        kinds = {name: parameter.kind for name, parameter in self.signature.parameters.items()}
        named = [name for name, kind in kinds.items() if kind not in _VARIADIC]
        must = [name for name in named if kinds[name] is Parameter.POSITIONAL_ONLY]
        may = [name for name in named if kinds[name] is not Parameter.KEYWORD_ONLY]
        if not inspect.isfunction(self._function) or not hasattr(self._function, "__wrapped__"):
            return must
        own = inspect.signature(self._function, follow_wrapped=False)
        for by_position in (must, may):
            try:
                own.bind(*by_position, **{name: None for name in named if name not in by_position})
            except TypeError:
                continue
            return by_position
        if not gets_every_param:
            return must
        raise ConfigError(
            f"The decorator of `{self.name}` takes ({', '.join(own.parameters)}), but `@wraps` says "
            f"that it takes ({', '.join(named)}). Register a function of your own that calls it."
        )


def _layers(function: Any) -> Iterator[Any]:
    """From the outside in."""
    seen = set()
    while function is not None and id(function) not in seen:
        seen.add(id(function))
        yield function
        function = function.func if isinstance(function, partial) else getattr(function, "__wrapped__", None)


def _own_doc(layer: Any) -> str | None:
    return vars(layer).get("__doc__") if isinstance(layer, partial) else layer.__doc__


def _is_async(face: Any) -> bool:
    return inspect.iscoroutinefunction(face) or inspect.isasyncgenfunction(face)


def _is_generator(face: Any) -> bool:
    return inspect.isgeneratorfunction(face) or inspect.isasyncgenfunction(face)


def _runs_a_loop(wrapper: Any) -> bool:
    """Only if its code leaves no doubt. One with a branch may run a loop just when there is none."""
    code = getattr(wrapper, "__code__", None)
    if code is None or code.co_exceptiontable:
        return False
    instructions = list(dis.get_instructions(code))
    if any("_IF_" in each.opname for each in instructions):
        return False
    names = [
        each.argval for each in instructions if each.opname.startswith("LOAD") and type(each.argval) is str
    ]
    return not (_RUNS.isdisjoint(pairwise(names)) and _BLOCKS.isdisjoint(names))
