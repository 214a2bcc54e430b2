"""What is added to an agent's `capabilities`, in Pydantic AI's sense of that word."""

from __future__ import annotations

from collections.abc import AsyncIterable, Mapping
from dataclasses import replace
from typing import Any

from pydantic_ai import (
    AgentRunResult,
    DeferredToolRequests,
    DeferredToolResults,
    RunContext,
    ToolDefinition,
    messages,
)
from pydantic_ai.agent import EventStreamHandler
from pydantic_ai.capabilities import AbstractCapability, WrapRunHandler
from pydantic_ai.durable_exec import JSON_CODEC, BaseDurabilityCapability, DurabilityEngineSpec
from pydantic_ai.models import Model

from reach_mq.agents.budget import Budget
from reach_mq.agents.place import current_place
from reach_mq.client.requests import MAX_TIMEOUT, check_seconds
from reach_mq.protocol.errors import ConfigError
from reach_mq.pydantic_ai import approval, failures
from reach_mq.pydantic_ai.backend import OPTIONS, Backend, Settled, is_repeatable
from reach_mq.pydantic_ai.runs import begin_run, run_of

BETWEEN_TURNS = "\n\n"


class Durable(BaseDurabilityCapability[Any]):
    """In a durable handler, each model request and each tool call is a step. Outside handlers it does nothing."""

    engine_spec = DurabilityEngineSpec(
        engine_name="reach-mq",
        durable_unit_noun="step",
        durable_container_noun="handler",
        codec=JSON_CODEC,
        serialization_failure=lambda error: ConfigError(
            f"A step's value cannot be recorded ({type(error).__name__}). Let tools return plain data or models."
        ),
        # A handler that only replays its journal then connects to no MCP server.
        toolset_lifecycles={
            "function": "enter-always",
            "mcp": "enter-in-durable-unit",
            "dynamic": "enter-never",
        },
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
        tool_config_key=OPTIONS,
    )

    def __init__(
        self,
        *,
        budget: Budget | None = None,
        stream: bool = True,
        approval_timeout: float | None = None,
        name: str | None = None,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[Any] | None = None,
    ) -> None:
        """The last three are Pydantic AI's own options for every durable engine."""
        check_seconds("`approval_timeout`", approval_timeout, MAX_TIMEOUT)
        if not isinstance(budget, Budget | None):
            raise ConfigError('`budget` takes a budget, such as `Budget("openai", tokens="200000/min")`.')
        self.budget, self.stream, self.approval_timeout = budget, stream, approval_timeout
        self._events = _Events(event_stream_handler)
        handler = self._events if stream else event_stream_handler
        super().__init__(models=models, event_stream_handler=handler, name=name)

    @property
    def in_durable_context(self) -> bool:
        return current_place.get() is not None

    @property
    def has_wrap_run_event_stream(self) -> bool:
        return bool(self._events.handler) or (self.stream and self.in_durable_context)

    def get_durable_operation_backend(self) -> Backend:
        return Backend(self.budget, records_events=bool(self._events.handler))

    async def for_run(self, ctx: RunContext[Any]) -> AbstractCapability[Any]:
        if self.in_durable_context:
            begin_run(ctx, self.name)
        return await super().for_run(ctx)

    async def wrap_run(self, ctx: RunContext[Any], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        try:
            return await super().wrap_run(ctx, handler=handler)
        except Exception as error:
            if failures.is_transient(error):
                failures.ask_for_retry(error)
            raise

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: Any, response: messages.ModelResponse
    ) -> messages.ModelResponse:
        if response.text and (run := run_of(ctx)):
            run.has_spoken = True
        return response

    async def prepare_tools(
        self, ctx: RunContext[Any], tool_defs: list[ToolDefinition]
    ) -> list[ToolDefinition]:
        """A tool's failure cancels those beside it, which would leave an unrepeatable one's outcome unknown."""
        tools = await super().prepare_tools(ctx, tool_defs)
        return [
            each if is_repeatable(each) or not run_of(ctx) else replace(each, sequential=True)
            for each in tools
        ]

    async def wrap_tool_execute(self, ctx: RunContext[Any], **arguments: Any) -> Any:
        try:
            return await super().wrap_tool_execute(ctx, **arguments)
        except Settled as settled:
            return settled.result

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        if not requests.approvals or not (run := run_of(ctx)):
            return None
        timeout = self.approval_timeout
        answers = {
            call.tool_call_id: await approval.ask(run, ctx, call, timeout) for call in requests.approvals
        }
        return requests.build_results(approvals=answers)


class _Events:
    """Emits the model's text from within its step, and passes every event on to the user's handler."""

    def __init__(self, handler: EventStreamHandler[Any] | None) -> None:
        self.handler = handler

    async def __call__(self, ctx: RunContext[Any], events: AsyncIterable[messages.AgentStreamEvent]) -> None:
        emitting = _emitting(ctx, events)
        if self.handler:
            await self.handler(ctx, emitting)
        async for _ in emitting:
            pass


async def _emitting(
    ctx: RunContext[Any], events: AsyncIterable[messages.AgentStreamEvent]
) -> AsyncIterable[messages.AgentStreamEvent]:
    run = run_of(ctx)
    before = BETWEEN_TURNS if run and run.has_spoken else ""
    async for event in events:
        if run and (text := _text_in(event)):
            await run.context.emit(before + text)
            before = ""
        yield event


def _text_in(event: messages.AgentStreamEvent) -> str:
    match event:
        case messages.PartStartEvent(part=messages.TextPart(content=text)):
            return text
        case messages.PartDeltaEvent(delta=messages.TextPartDelta(content_delta=text)):
            return text
    return ""
