"""A capability as an agent declared it: a function, its schemas and its policy."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, closing
from typing import Any, Literal

from pydantic import ValidationError
from pydantic_core import to_json

from reach_mq.agents.context import Context, Scope, SyncContext
from reach_mq.agents.policy import Policy
from reach_mq.agents.signature import GivenSchema, Signature
from reach_mq.client.sync import Bridge
from reach_mq.protocol.codec import explain, plain
from reach_mq.protocol.control import Description
from reach_mq.protocol.errors import ConfigError, ReachError, did_you_mean
from reach_mq.protocol.names import digest

InThread = Callable[[Callable[[], Any]], Awaitable[Any]]


class BadResult(ReachError):
    """The handler gave a result or a chunk that cannot be sent."""


class _Chunks:
    """What a generator has yielded. It is the result, so it has the result's limit."""

    def __init__(self, limit: int) -> None:
        self.all: list[Any] = []
        self._limit, self._size = limit, 1

    def add(self, chunk: Any) -> Any:
        self.all.append(chunk := sendable(chunk, "chunk", self._limit))
        self._size += len(to_json(chunk)) + 1
        if self._size > self._limit:
            message = (
                f"The chunks are the result, and pass its {self._limit:,} bytes. Stream more with `ctx.emit`."
            )
            raise BadResult("too_large", message)
        return chunk


class Handler:
    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        policy: Policy,
        *,
        aliases: Sequence[str] = (),
        description: str | None = None,
        examples: Sequence[str] = (),
        text_param: str | Literal[False] | None = None,
        input_schema: dict[str, Any] | None = None,
        output_schema: dict[str, Any] | None = None,
    ) -> None:
        self.name, self.function, self.policy, self.aliases = name, function, policy, list(aliases)
        faces = (function, inspect.unwrap(function), type(function).__call__)
        is_async_generator = any(map(inspect.isasyncgenfunction, faces))
        self.is_async = is_async_generator or any(map(inspect.iscoroutinefunction, faces))
        self.is_generator = is_async_generator or any(map(inspect.isgeneratorfunction, faces))
        self._signature = Signature(
            function,
            is_generator=self.is_generator,
            typed_params=input_schema is None,
            typed_result=output_schema is None,
        )
        if self.is_async and self._signature.context and self._signature.context.annotation is SyncContext:
            raise ConfigError(
                f"`{name}` is an `async def`, so annotate its context as `Context`, and await its methods."
            )
        self._input = None if input_schema is None else GivenSchema(input_schema, "input_schema")
        self._output = None if output_schema is None else GivenSchema(output_schema, "output_schema")
        input_schema = self._signature.input_schema if input_schema is None else input_schema
        self.description = Description(
            name=name,
            description=inspect.cleandoc(function.__doc__ or "") if description is None else description,
            input_schema=input_schema,
            output_schema=self._signature.output_schema if output_schema is None else output_schema,
            examples=list(examples),
            text_param=None if text_param is False else _text_param(name, text_param, input_schema),
        )

    def describe(self) -> Description:
        return self.description.model_copy(
            update={"digest": digest(self.description.model_dump(mode="json"))}
        )

    def bind(self, params: dict[str, Any]) -> dict[str, Any]:
        """The function's arguments, but for the context. Raises `ReachError` for wrong params."""
        signature = self._signature
        if self._input and (problem := self._input.problem(params)):
            raise ReachError("invalid_params", f"Wrong params: {problem}.")
        if signature.known_params is not None and (unknown := params.keys() - signature.known_params):
            name, known = min(unknown), sorted(signature.known_params)
            hint = did_you_mean(name, known) or f" It takes: {', '.join(known) or 'no params'}."
            raise ReachError("invalid_params", f"Unknown param `{name:.100}`.{hint}")
        try:
            # They are validated as JSON, so that strict types accept the only form in which they can travel.
            model = signature.model.model_validate_json(to_json(params))
        except ValidationError as error:
            raise ReachError("invalid_params", f"Wrong params: {explain(error)}.") from None
        except Exception as error:
            raise ReachError("invalid_params", f"A validator raised {type(error).__name__}.") from None
        if signature.model_param:
            return {signature.model_param: model}
        if not signature.typed_params:
            return params
        named = {param: model.__dict__[field] for field, param in signature.param_of_field.items()}
        return named | (model.__pydantic_extra__ or {})

    async def invoke(self, arguments: dict[str, Any], scope: Scope, in_thread: InThread, limit: int) -> Any:
        """Run the function and give its result as plain JSON data of up to `limit` bytes."""
        if not self.is_async:
            context = SyncContext(Context(scope), Bridge(asyncio.get_running_loop()))
            result = await in_thread(lambda: self._run_in_thread(arguments, context, limit))
        elif self.is_generator:
            result = await self._run_async_generator(arguments, Context(scope), limit)
        else:
            result = await self._call(arguments, Context(scope) if self._signature.context else None)
        result = sendable(result if self.is_generator else self._checked(result), "result", limit)
        if self._output and (problem := self._output.problem(result)):
            raise BadResult("invalid_result", f"The result does not fit the output schema: {problem}.")
        return result

    def _call(self, arguments: dict[str, Any], context: Context | SyncContext | None) -> Any:
        signature = self._signature
        if not signature.context and not signature.positional:
            return self.function(**arguments)
        keywords, positional = dict(arguments), []
        context_name = signature.context.name if signature.context else None
        for name in signature.positional:
            positional.append(context if name == context_name else keywords.pop(name))
        if context_name and context_name not in signature.positional:
            keywords[context_name] = context
        return self.function(*positional, **keywords)

    async def _run_async_generator(self, arguments: dict[str, Any], context: Context, limit: int) -> Any:
        chunks = _Chunks(limit)
        async with aclosing(self._call(arguments, context)) as generator:
            async for chunk in generator:
                await context.emit(chunks.add(self._checked(chunk)))
        return chunks.all

    def _run_in_thread(self, arguments: dict[str, Any], context: SyncContext, limit: int) -> Any:
        try:
            result = self._call(arguments, context)
        except StopIteration as error:  # a future cannot hold it, and would never end
            raise RuntimeError("The handler raised StopIteration") from error
        if not self.is_generator:
            return result
        chunks = _Chunks(limit)
        with closing(result):
            for chunk in result:
                if context.cancelled:
                    raise asyncio.CancelledError
                context.emit(chunks.add(self._checked(chunk)))
        return chunks.all

    def _checked(self, value: Any) -> Any:
        """The result, or one chunk of a generator, as its annotation has it."""
        if (adapter := self._signature.result) is None:
            return value
        try:
            return adapter.dump_python(adapter.validate_python([value]), mode="json", by_alias=True)[0]
        except ValidationError as error:
            # The value was wrapped in a list, so each problem's place begins with its index.
            problems = explain(error).replace("0.", "", 1).removeprefix("0: ")
            message = f"The result does not fit its annotation: {problems}."
        except Exception as error:
            message = f"The result cannot be written as JSON: {error!s:.200}"
        raise BadResult("invalid_result", message)


def sendable(value: Any, what: str, limit: int) -> Any:
    try:
        return plain(value, what=what, code="invalid_result", limit=limit)
    except ReachError as error:
        raise BadResult(error.code, error.message) from None


def _text_param(capability: str, chosen: str | None, schema: dict[str, Any]) -> str | None:
    properties = schema.get("properties", {})
    if chosen and properties and chosen not in properties:
        raise ConfigError(
            f"`{capability}` has no param `{chosen}` for `text_param`.{did_you_mean(chosen, properties)}"
        )
    specs = {name: properties.get(name) for name in schema.get("required", [])}
    strings = [
        name for name, spec in specs.items() if isinstance(spec, dict) and spec.get("type") == "string"
    ]
    return chosen or (strings[0] if len(strings) == 1 else None)
