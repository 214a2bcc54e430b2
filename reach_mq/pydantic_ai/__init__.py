"""Runs an agent of Pydantic AI in a durable handler. Install `reach-mq[pydantic-ai]`."""

from reach_mq.pydantic_ai.approval import Approval
from reach_mq.pydantic_ai.durable import Durable
from reach_mq.pydantic_ai.runs import step_key
from reach_mq.pydantic_ai.toolset import Capabilities

__all__ = ["Approval", "Capabilities", "Durable", "step_key"]
