"""A tool call that needs approval is a wait."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, Field
from pydantic_ai import RunContext, ToolApproved, ToolDenied
from pydantic_ai.messages import ToolCallPart
from pydantic_core import to_json

from reach_mq.protocol.errors import WaitTimeout
from reach_mq.pydantic_ai.runs import Run

LONGEST_ARGUMENTS, LONGEST_TEXT = 10_000, 1000


class Approval(BaseModel):
    """The signal that answers a tool call's wait."""

    ok: bool = Field(description="Whether the tool may run.")
    reason: str = Field("", description="If not, what the model is told.")


async def ask(
    run: Run, ctx: RunContext[Any], call: ToolCallPart, timeout: float | None
) -> ToolApproved | ToolDenied:
    # These are the model's own arguments, which the journal keeps. Validated ones may differ from run to run.
    shown = to_json(arguments := call.args_as_dict()).decode()
    if len(shown) > LONGEST_ARGUMENTS:
        shown = to_json(_shortened(arguments)).decode()
    if len(shown) > LONGEST_ARGUMENTS:
        return ToolDenied("The arguments are too long for a person to approve. Split the call.")
    # The tool comes first in the name, so that a token can be granted the approvals of one tool.
    name = run.step_name(ctx, call.tool_call_id, f"approval/{call.tool_name}/")
    try:
        question = f"Allow `{call.tool_name}` with {shown}?"
        answer = await run.steps.wait(name, Approval, timeout, question, in_framework=True)
    except WaitTimeout:
        return ToolDenied("Nobody approved this call in time.")
    if answer.ok:
        return ToolApproved()
    return ToolDenied(answer.reason) if answer.reason else ToolDenied()


def _shortened(value: Any) -> Any:
    """Each long text by itself, so that none hides the arguments after it."""
    if isinstance(value, str) and len(value) > LONGEST_TEXT:
        return f"{value[:LONGEST_TEXT]}… and {len(value) - LONGEST_TEXT:,} more characters"
    if isinstance(value, dict):
        return {name: _shortened(inner) for name, inner in value.items()}
    return list(map(_shortened, value)) if isinstance(value, list) else value
