"""Each of Pydantic AI's durable operations is a step, whose output alone is recorded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic_ai import RunContext, ToolDefinition, durable_exec
from pydantic_ai.durable_exec import DurableOperation, DurableOperationBackend, durable_unit_scope

from reach_mq.agents.budget import Budget
from reach_mq.protocol.errors import ConfigError
from reach_mq.pydantic_ai import failures
from reach_mq.pydantic_ai.failures import ModelFailed
from reach_mq.pydantic_ai.runs import Run, run_of
from reach_mq.pydantic_ai.spending import within_budget
from reach_mq.store.journal import OUR_OWN

#: The key of a tool's metadata that holds the options of its step.
OPTIONS = "reach"
# It marks a step's value as ours. Any other is what a person has given to `reach settle`.
_RECORDED = "pydantic_ai"


class Settled(Exception):
    """Carries a result that a person gave with `reach settle` to `Durable.wrap_tool_execute`."""

    def __init__(self, result: Any) -> None:
        self.result = result


def is_repeatable(tool: ToolDefinition) -> bool:
    options = (tool.metadata or {}).get(OPTIONS, {})
    if not isinstance(options, dict) or options.keys() - {"repeatable"}:
        example = f'{{"{OPTIONS}": {{"repeatable": False}}}}'
        raise ConfigError(f"The metadata of the tool `{tool.name}` must be like {example}.")
    return bool(options.get("repeatable", True))


@dataclass
class Backend(DurableOperationBackend[dict[str, Any]]):
    budget: Budget | None
    records_events: bool

    def bind(self, operation: DurableOperation[Any, Any, Any]) -> _Step:
        return _Step(self, operation)

    def config_for_tool(
        self, operation: DurableOperation[Any, Any, Any], *, tool: Any, tool_name: str
    ) -> dict[str, Any]:
        is_a_call = tool and isinstance(operation.operation_id, durable_exec.ToolsetCallToolId)
        if not is_a_call or is_repeatable(tool.tool_def):
            return {}
        if tool.tool_def.timeout is not None or getattr(tool.toolset, "timeout", None) is not None:
            raise ConfigError(
                f"The tool `{tool_name}` is not repeatable, and after a timeout the model would call it again. "
                "Remove its `timeout` and the agent's `tool_timeout`, and put the time limit inside the tool."
            )
        return {"repeatable": False}

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()


class _Step:
    def __init__(self, backend: Backend, operation: DurableOperation[Any, Any, Any]) -> None:
        self._backend, self._operation, self._kind = backend, operation, operation.operation_id

    @property
    def operation(self) -> DurableOperation[Any, Any, Any]:
        return self._operation

    async def __call__(self, params: Any, *, config: Any = None) -> Any:
        ctx: RunContext[Any] | None = getattr(params, "run_context", None) or getattr(params, "ctx", None)
        is_only_ours = (
            isinstance(self._kind, durable_exec.EventStreamHandlerId) and not self._backend.records_events
        )
        if not ctx or not (run := run_of(ctx)) or is_only_ours:
            return await self._operation.handler(params)
        repeatable = (config or {}).get("repeatable", True)
        try:
            value = await run.context.step(
                self._name(run, ctx, params), self._perform, run, params, repeatable=repeatable
            )
        except ModelFailed as failure:
            # As the cause, the step's failure does not stand if it ends the handler.
            raise failure.error() from failure
        if not (isinstance(value, dict) and _RECORDED in value):
            raise Settled(value)
        return self._operation.result_codec.load(value[_RECORDED])

    def _name(self, run: Run, ctx: RunContext[Any], params: Any) -> str:
        match self._kind:
            case durable_exec.ModelRequestId():
                return run.step_name(ctx, "model")
            case durable_exec.ToolsetCallToolId():
                return run.step_name(ctx, params.name)
            case durable_exec.EventStreamHandlerId():
                # Tools that run side by side end in another order on each run.
                call = getattr(params.event, "tool_call_id", "")
                return run.step_name(ctx, f"{params.event.event_kind}:{call}", OUR_OWN)
        name = durable_exec.JournalOperationNamer("").operation_name(self._kind)
        return run.step_name(ctx, name.strip("_"), OUR_OWN)

    async def _perform(self, run: Run, params: Any) -> Any:
        perform = partial(self._operation.handler, params)
        try:
            with durable_unit_scope():
                if isinstance(self._kind, durable_exec.ModelRequestId) and (budget := self._backend.budget):
                    result = await within_budget(run.context, budget, params, perform)
                else:
                    result = await perform()
        except failures.KNOWN as error:
            if isinstance(self._kind, durable_exec.ToolsetCallToolId):
                raise  # a `Fail` would vouch that the tool has had no effect
            raise ModelFailed.of(error) from error
        return {_RECORDED: self._operation.result_codec.dump(result)}
