"""A capability as an agent declared it: a function, its schemas and its policy."""

from __future__ import annotations

import warnings
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Literal

from pydantic import ValidationError
from pydantic_core import to_json

from reach_mq.agents.context import Context, Scope
from reach_mq.agents.function import Function
from reach_mq.agents.group_by import check_group_by
from reach_mq.agents.hooks import Hook
from reach_mq.agents.invocation import Invocation
from reach_mq.agents.policy import Policy
from reach_mq.agents.signature import Signature
from reach_mq.agents.steps import InThread
from reach_mq.protocol.codec import explain
from reach_mq.protocol.control import Description
from reach_mq.protocol.errors import ConfigError, ReachError, did_you_mean
from reach_mq.protocol.files import mentions_files
from reach_mq.protocol.given_schema import GivenSchema
from reach_mq.protocol.names import digest

#: Runs a handler within a budget. It gets the context, and a function that starts the run.
Meter = Callable[[Context, Callable[[], Awaitable[Any]]], Awaitable[Any]]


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
        hooks: list[Hook] | None = None,
    ) -> None:
        """`hooks` is the agent's own list, which may still grow."""
        self.name, self.function, self.policy, self.aliases = name, function, policy, list(aliases)
        self.hooks = [] if hooks is None else hooks
        #: Set when a manifest gives the capability a `spend`. A hook could not do that, since it sees no result.
        self.meter: Meter | None = None
        self.callable = Function(function, gets_every_param=input_schema is None)
        #: Whether it runs on the event loop, and so can be cancelled. Otherwise it runs in a thread.
        self.is_async = self.callable.starts_on_loop
        if self.is_async and policy.isolate:
            raise ConfigError(
                f"`{name}` is an `async def`, and only a `def` can be isolated. Make it a `def`, "
                "which may call `asyncio.run`, or remove `isolate`."
            )
        self.signature = Signature(
            self.callable, typed_params=input_schema is None, typed_result=output_schema is None
        )
        if self.callable.has_async_core and self.signature.wants_sync_context:
            raise ConfigError(
                f"`{name}` is an `async def`, so annotate its context as `Context`, and await its methods."
            )
        self._input = None if input_schema is None else GivenSchema(input_schema, "input_schema")
        self.given_output = None if output_schema is None else GivenSchema(output_schema, "output_schema")
        self._warn_of_bound_keywords(input_schema or {})
        input_schema = self.signature.input_schema if input_schema is None else input_schema
        if policy.group_by:
            check_group_by(name, policy.group_by, input_schema)
        self.description = Description(
            name=name,
            description=self.callable.doc if description is None else description,
            input_schema=input_schema,
            output_schema=self.signature.output_schema if output_schema is None else output_schema,
            examples=list(examples),
            text_param=None if text_param is False else _text_param(name, text_param, input_schema),
        )
        self.has_files = mentions_files([self.description.input_schema, self.description.output_schema])

    def _warn_of_bound_keywords(self, given_schema: dict[str, Any]) -> None:
        known = self.signature.known_params
        names = [name for name in self.callable.bound if known is None or name in known]
        if given_schema.get("additionalProperties") is False:
            names = [name for name in names if name in given_schema.get("properties", {})]
        if names:
            warnings.warn(
                f"Callers of `{self.name}` can override {', '.join(f'`{name}`' for name in names)}, bound by "
                "keyword in a `partial`. To forbid that, bind by position, or register a function of your own "
                "that takes only the callers' params.",
                stacklevel=4,
            )

    def describe(self) -> Description:
        return self.description.model_copy(
            update={"digest": digest(self.description.model_dump(mode="json"))}
        )

    def bind(self, params: dict[str, Any]) -> dict[str, Any]:
        """The function's arguments, but for the context. Raises `ReachError` for wrong params."""
        signature = self.signature
        if self._input and (problem := self._input.problem(params)):
            raise ReachError("invalid_params", f"Wrong params: {problem}.")
        unknown = signature.known_params is not None and params.keys() - signature.known_params
        if unknown and params.keys() != signature.written_params:
            name, known = min(unknown), sorted(signature.known_params or ())
            hint = did_you_mean(name, known) or f" It takes: {', '.join(known) or 'no params'}."
            raise ReachError("invalid_params", f"Unknown param `{name:.100}`.{hint}")
        try:
            # They are validated as JSON, so that strict types accept the only form in which they can travel.
            model = signature.params.validate_json(to_json(params))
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

    def invoke(
        self, arguments: dict[str, Any], scope: Scope, in_thread: InThread, limit: int
    ) -> Awaitable[Any]:
        """Run the function within its hooks, and give its result as plain JSON data of up to `limit` bytes."""
        invocation = Invocation(self, arguments, scope, limit)
        if self.meter:
            run = self.meter(Context(scope), partial(self._start, invocation, in_thread))
        else:
            run = self._start(invocation, in_thread)
        return scope.steps.around(run) if scope.steps else run

    def _start(self, invocation: Invocation, in_thread: InThread) -> Awaitable[Any]:
        if not self.is_async:
            return in_thread(invocation.in_thread)
        return invocation.on_loop_within_hooks(in_thread) if self.hooks else invocation.on_loop(in_thread)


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
