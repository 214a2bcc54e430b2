"""Capabilities as an agent's tools. A call of one is a child task, not a step."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

from pydantic_ai import RunContext, ToolDefinition
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool
from pydantic_core import SchemaValidator, core_schema, to_json

from reach_mq.client.tools import Tool, check_tool_patterns, for_model, is_offered
from reach_mq.protocol.given_schema import GivenSchema
from reach_mq.protocol.names import matches
from reach_mq.pydantic_ai.runs import context_here, run_of

_ANY_ARGUMENTS = SchemaValidator(core_schema.dict_schema())  # the child's worker validates them


class Capabilities(AbstractToolset[Any]):
    """The tools of `ctx.tools(*patterns)`. Those that match `approve` wait for a person's approval."""

    def __init__(self, *patterns: str, approve: str | Sequence[str] = ()) -> None:
        self._patterns, self._approve = patterns, [approve] if isinstance(approve, str) else list(approve)
        check_tool_patterns([*self._patterns, *self._approve])
        self._tools: dict[str, Tool] | None = None

    @property
    def id(self) -> None:
        return None

    async def for_run(self, ctx: RunContext[Any]) -> Capabilities:
        return copy.copy(self)

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        if self._tools is None:
            # A misspelt name in `approve` would let its tool run unasked, so it too must match a tool.
            tools = await context_here("Capabilities").tools(*self._patterns or ["*"], *self._approve)
            tools = [tool for tool in tools if is_offered(tool.capability, self._patterns)]
            self._tools = {tool.name: tool for tool in tools}
        return {
            name: ToolsetTool(
                toolset=self,
                tool_def=self._definition(tool),
                max_retries=ctx.max_retries,
                args_validator=_ANY_ARGUMENTS,
                args_validator_func=partial(_check, tool) if self._asks(tool) else None,
            )
            for name, tool in self._tools.items()
        }

    def _asks(self, tool: Tool) -> bool:
        return any(matches(pattern, tool.capability) for pattern in self._approve)

    def _definition(self, tool: Tool) -> ToolDefinition:
        return ToolDefinition(
            name=tool.name,
            description=tool.description or None,
            parameters_json_schema=copy.deepcopy(tool.schema),
            kind="unapproved" if self._asks(tool) else "function",
        )

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        assert self._tools
        run = run_of(ctx)
        reply = await self._tools[name].call(tool_args, step=run.step_name(ctx, name) if run else None)
        told = for_model(reply)
        if error := reply.error:
            details = f" {to_json(error.details).decode()}" if error.details else ""
            raise ToolFailed(f"{error.code}: {error.message}{details}")
        return told


def _check(tool: Tool, _: RunContext[Any], /, **arguments: Any) -> None:
    """Nobody should be asked to approve a call that the worker would refuse."""
    if problem := GivenSchema(tool.schema, "input_schema").problem(tool.params(arguments)):
        raise ToolFailed(f"invalid_params: Wrong params: {problem}.")
