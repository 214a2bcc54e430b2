"""Capabilities as tools, for any framework of agents."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Unpack

from reach_mq.client.options import CallOptions
from reach_mq.directory.tool_names import tool_names
from reach_mq.protocol.errors import ConfigError, Unavailable, did_you_mean
from reach_mq.protocol.json_schema import Schema
from reach_mq.protocol.messages import Reply, Status, TaskError
from reach_mq.protocol.names import is_capability, is_pattern, matches
from reach_mq.protocol.tool_schema import decoded, standalone

if TYPE_CHECKING:
    from reach_mq.directory.views import Capability


@dataclass(frozen=True)
class Listing:
    """What a model is told of a tool."""

    name: str
    capability: str
    description: str
    schema: Schema

    @classmethod
    def of(cls, capability: Capability, name: str) -> Listing:
        schema = {"properties": {}, **standalone(capability.input_schema), "type": "object"}
        return cls(name, capability.name, capability.description, schema)

    def params(self, arguments: Any) -> Any:
        """The arguments, with JSON text read where the schema takes no text."""
        return decoded(arguments or {}, self.schema)


@dataclass(frozen=True)
class Tool(Listing):
    """A capability with a `name` that providers accept, its `description`, its `schema` and a `function`."""

    _call: Callable[..., Awaitable[Reply]] = field(repr=False, compare=False)

    async def function(self, /, **arguments: Any) -> Any:
        """What to tell the model: the result, or `{"error": ...}`. Raises `TaskError` if the outcome is open."""
        return for_model(await self.call(arguments))

    async def call(
        self, arguments: Any = None, *, step: str | None = None, **options: Unpack[CallOptions]
    ) -> Reply:
        """As `call` of the client or the context. The arguments may be JSON text, as models send them."""
        return await self._call(self.capability, self.params(arguments), **_with_step(step, options))


@dataclass(frozen=True)
class SyncTool(Listing):
    """As `Tool`, from a `SyncClient` or a `SyncContext`."""

    _call: Callable[..., Reply] = field(repr=False, compare=False)

    def function(self, /, **arguments: Any) -> Any:
        return for_model(self.call(arguments))

    def call(
        self, arguments: Any = None, *, step: str | None = None, **options: Unpack[CallOptions]
    ) -> Reply:
        return self._call(self.capability, self.params(arguments), **_with_step(step, options))


def _with_step(step: str | None, options: CallOptions) -> dict[str, Any]:
    return {**options, "step": step} if step else {**options}  # a client's `call` has no such option


def facts_of(listing: Listing) -> dict[str, Any]:
    return {each.name: getattr(listing, each.name) for each in fields(Listing)}


def for_model(reply: Reply) -> Any:
    if not (error := reply.error):
        return reply.result
    # A model that is told of a failure calls again, which must not happen while the first call may have an effect.
    is_open = error.code == "outcome_unknown" or (error.details or {}).get("final") is False
    if is_open or reply.status is Status.TIMEOUT:
        raise TaskError(reply)
    return {"error": error.model_dump(exclude_none=True)}


def is_offered(name: str, patterns: Sequence[str]) -> bool:
    """No pattern means all. Our own capabilities are never offered."""
    return not name.startswith("reach.") and any(matches(pattern, name) for pattern in patterns or ["*"])


def check_tool_patterns(patterns: Sequence[str]) -> None:
    for pattern in patterns:
        if not isinstance(pattern, str) or not (is_capability(pattern) or is_pattern(pattern)):
            raise ConfigError(
                f'`tools` takes capabilities and patterns, as in tools("order.*", "text.slug"), not {pattern!r:.100}.'
            )


def listings(live: Sequence[Capability], patterns: Sequence[str]) -> list[Listing]:
    """Raises `Unavailable` for a pattern that gives no tool, since a model without it would make up an answer."""
    chosen = [each for each in live if is_offered(each.name, patterns)]
    for pattern in patterns:
        if not any(matches(pattern, each.name) for each in chosen):
            hint = did_you_mean(pattern, [each.name for each in live])
            hint = hint or " Start its worker. A handler also needs it in its agent's `calls`."
            message = f"No capability that you may call matches `{pattern}` and has a live instance.{hint}"
            raise Unavailable(message, "no_agent")
    names = tool_names([each.name for each in chosen])
    return [Listing.of(each, names[each.name]) for each in chosen]
