"""One capability as one instance serves it."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from reach_mq.agents.agent import Agent, handlers
from reach_mq.agents.handler import Handler
from reach_mq.agents.lifespan import lifespan_of
from reach_mq.agents.policy import Policy
from reach_mq.execution.threads import HandlerThreads
from reach_mq.protocol.messages import Request
from reach_mq.settings import Settings
from reach_mq.topology import SHARED_QUEUE


class ServedCapability:
    """A declared handler, with what the worker adds: the instance, the agent's state and the threads."""

    def __init__(
        self, agent: Agent, handler: Handler, policy: Policy, instance: str, agent_state: Any
    ) -> None:
        """`policy` is the handler's, with the defaults from the settings filled in."""
        self.agent, self.handler, self.policy = agent, handler, policy
        self.instance, self.agent_state = instance, agent_state
        self.name = handler.name
        self.pool = f"{agent.name}@{agent.version}"
        self.lane = f"{self.name}@{self.pool}"
        self.description = handler.describe()
        self._threads = HandlerThreads(self.name)

    def way_back(self, request: Request) -> list[str | None]:
        """The `Again.pools` for a task that stays ours: our lane if it is directed, else the shared queue."""
        return [self.pool if request.agent else SHARED_QUEUE]

    def in_thread(self, work: Callable[[], Any]) -> Awaitable[Any]:
        return asyncio.wrap_future(self._threads.submit(partial(contextvars.copy_context().run, work)))

    @property
    def threads_busy(self) -> bool:
        return self._threads.busy

    def close(self) -> None:
        self._threads.close()


async def open_agent(
    agent: Agent, instance: str, settings: Settings, stack: AsyncExitStack
) -> list[ServedCapability]:
    """Enter the agent's lifespan, and make its capabilities. They last until `stack` is closed."""
    state = await stack.enter_async_context(lifespan_of(agent.name, agent.lifespan))
    capabilities = []
    for handler in handlers(agent).values():
        policy = handler.policy.with_defaults(settings.default_timeout, settings.max_retry)
        capabilities.append(ServedCapability(agent, handler, policy, instance, state))
        stack.callback(capabilities[-1].close)
    return capabilities
