"""A tool call that needs approval is a wait."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, Field
from pydantic_ai import RunContext, ToolApproved, ToolDenied
from pydantic_ai.messages import ToolCallPart
from pydantic_core import to_json

from reach_mq.protocol.errors import WaitTimeout
from reach_mq.pydantic_ai.runs import Run

LONGEST_ARGUMENTS = 10_000


class Approval(BaseModel):
    """The signal that answers a tool call's wait."""

    ok: bool = Field(description="Whether the tool may run.")
    reason: str = Field("", description="If not, what the model is told.")


async def ask(
    run: Run, ctx: RunContext[Any], call: ToolCallPart, arguments: Any, timeout: float | None
) -> ToolApproved | ToolDenied:
    # The tool comes first in the name, so that a token can be granted the approvals of one tool.
    name = run.step_name(ctx, call.tool_call_id, f"approval/{call.tool_name}/")
    shown = to_json(arguments).decode()
    if len(shown) > LONGEST_ARGUMENTS:
        shown = f"{shown[:LONGEST_ARGUMENTS]}… and {len(shown) - LONGEST_ARGUMENTS:,} more characters"
    try:
        question = f"Allow `{call.tool_name}` with {shown}?"
        answer = await run.steps.wait(name, Approval, timeout, question, in_framework=True)
    except WaitTimeout:
        return ToolDenied("Nobody approved this call in time.")
    if answer.ok:
        return ToolApproved()
    return ToolDenied(answer.reason) if answer.reason else ToolDenied()
