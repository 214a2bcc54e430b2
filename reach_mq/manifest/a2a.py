"""Makes a capability of a manifest's `a2a`."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any

from reach_mq.agents.agent import Agent, handlers
from reach_mq.agents.context import Context
from reach_mq.agents.handler import Handler
from reach_mq.agents.policy import Policy
from reach_mq.manifest.endpoint import Endpoint
from reach_mq.manifest.function import Function
from reach_mq.manifest.model import Entry
from reach_mq.manifest.schemas import with_defaults
from reach_mq.protocol.errors import ConfigError
from reach_mq.protocol.names import digest
from reach_mq.settings import Settings

CANCEL_RETRIES = 12


class Delegations:
    """The `a2a` capabilities of one manifest.

    Each gets a second capability that cancels the outside task, because an undo must be a task.
    """

    def __init__(self, agent_name: str) -> None:
        self._agent_name = agent_name
        self._cancellers: dict[str, Function] = {}

    def handler(self, entry: Entry, endpoint: Endpoint) -> Function:
        if not find_spec("a2a"):
            raise ConfigError("`a2a` needs an extra: pip install 'reach-mq[a2a]'")
        from reach_mq.manifest.a2a_client import OutsideAgent
        from reach_mq.manifest.a2a_task import Delegate

        canceller = f"reach.a2a.cancel.{digest(self._agent_name, endpoint.capability)[:12]}"
        seconds = entry.timeout_ms / 1000 if entry.timeout_ms else Settings.load().default_timeout
        text_param = entry.text_param or "text"
        delegate = Delegate(OutsideAgent(endpoint), entry.skill, text_param, canceller, seconds)
        self._cancellers[canceller] = delegate.cancel

        async def ask(ctx: Context, /, **params: Any) -> Any:
            return await delegate.run(with_defaults(entry.input_schema, params), ctx)

        return ask

    def add_cancellers(self, agent: Agent) -> None:
        for name, cancel in self._cancellers.items():
            agent.calls.append(name)
            handlers(agent)[name] = Handler(name, cancel, Policy(retries=CANCEL_RETRIES), text_param=False)
