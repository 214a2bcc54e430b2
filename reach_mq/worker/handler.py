"""A capability as an agent declared it: a function, its schemas and its policy."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, closing
from typing import Any, Literal

from pydantic_core import to_json

from reach_mq.client.sync import Bridge
from reach_mq.protocol.codec import plain
from reach_mq.protocol.control import Description
from reach_mq.protocol.errors import ConfigError, ReachError, did_you_mean
from reach_mq.protocol.names import digest
from reach_mq.worker.context import Context, SyncContext
from reach_mq.worker.policy import Policy
from reach_mq.worker.signature import Signature

InThread = Callable[[Callable[[], Any]], Awaitable[Any]]


class BadResult(ReachError):
    """The handler gave a result or a chunk that cannot be sent."""


class _Schema:
    """A JSON Schema that was given as such."""

    def __init__(self, schema: dict[str, Any], option: str) -> None:
        import jsonschema  # slow to import, and few agents need it
        from referencing import Registry

        kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        try:
            kind.check_schema(schema)
        except jsonschema.SchemaError as error:
            raise ConfigError(f"`{option}` is not a JSON Schema: {error.message:.200}") from None
        self._validator = kind(schema, registry=Registry())  # an empty registry fetches no remote `$ref`

    def problem(self, value: Any) -> str | None:
        try:
            error = next(iter(self._validator.iter_errors(value)), None)
        except Exception as broken:
            return f"the schema cannot be applied ({broken!s:.200})"
        if error is None:
            return None
        place = ".".join(map(str, error.absolute_path)) or "value"
        if error.validator == "additionalProperties":
            known = error.schema.get("properties", {})  # type: ignore[union-attr]
            name = min(set(error.instance) - set(known))  # type: ignore[arg-type]
            return f"{place:.200}: unknown `{name:.100}`.{did_you_mean(name, known)}".removesuffix(".")
        # The library's other messages quote the value, which may be secret.
        wanted = f"must have {error.validator} {error.validator_value!r:.200}"
        return f"{place:.200}: {error.message if error.validator == 'required' else wanted}"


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
        self._input = None if input_schema is None else _Schema(input_schema, "input_schema")
        self._output = None if output_schema is None else _Schema(output_schema, "output_schema")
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
        """Validate the params. Raises `ReachError`."""
        if self._input and (problem := self._input.problem(params)):
            raise ReachError("invalid_params", f"Wrong params: {problem}.")
        return self._signature.bind(params)

    async def invoke(
        self, arguments: dict[str, Any], context: Context, in_thread: InThread, limit: int
    ) -> Any:
        """Run the function and give its result as plain JSON data."""
        if self.is_async:
            result = await self._on_the_loop(arguments, context, limit)
        else:
            sync_context = SyncContext(context, Bridge(asyncio.get_running_loop()))
            result = await in_thread(lambda: self._in_a_thread(arguments, sync_context, limit))
        result = sendable(result if self.is_generator else self._checked(result), "result", limit)
        if self._output and (problem := self._output.problem(result)):
            raise BadResult("invalid_result", f"The result does not fit the output schema: {problem}.")
        return result

    async def _on_the_loop(self, arguments: dict[str, Any], context: Context, limit: int) -> Any:
        positional, keywords = self._signature.arrange(arguments, context)
        if not self.is_generator:
            return await self.function(*positional, **keywords)
        chunks = _Chunks(limit)
        async with aclosing(self.function(*positional, **keywords)) as generator:
            async for chunk in generator:
                await context.emit(chunks.add(self._checked(chunk)))
        return chunks.all

    def _in_a_thread(self, arguments: dict[str, Any], context: SyncContext, limit: int) -> Any:
        positional, keywords = self._signature.arrange(arguments, context)
        try:
            result = self.function(*positional, **keywords)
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
        try:
            return self._signature.check_result(value)
        except ReachError as error:
            raise BadResult(error.code, error.message) from None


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
