"""One capability as one instance serves it."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from reach_mq.agents.agent import Agent, handlers
from reach_mq.agents.handler import Handler
from reach_mq.agents.lifespan import lifespan_of
from reach_mq.agents.policy import Policy
from reach_mq.execution.threads import HandlerThreads
from reach_mq.protocol.messages import Request
from reach_mq.settings import Settings
from reach_mq.store.parts import Grouping
from reach_mq.topology import SHARED_QUEUE

if TYPE_CHECKING:
    from reach_mq.isolation.pool import ProcessPool


class ServedCapability:
    """A declared handler, with what the worker adds: the instance, the agent's state, and threads or processes."""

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
        self.grouping = Grouping(by=policy.group_by, limit=policy.per_group)
        self._threads = HandlerThreads(self.name)
        self._processes: ProcessPool | None = None

    @property
    def processes(self) -> ProcessPool | None:
        """None unless the handler is isolated. A test's stub that takes its place is not."""
        return self._processes if self.handler.policy.isolate else None

    def make_processes(self, settings: Settings) -> ProcessPool:
        from reach_mq.isolation.pool import ProcessPool  # few workers need it

        self._processes = ProcessPool(self.agent, self.handler, settings)
        return self._processes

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
    state = None
    # An isolated handler has the state of its own process, and the worker need not load a model for nothing.
    if not all(handler.policy.isolate for handler in handlers(agent).values()):
        state = await stack.enter_async_context(lifespan_of(agent.name, agent.lifespan))
    capabilities = []
    for handler in handlers(agent).values():
        policy = handler.policy.with_defaults(settings.default_timeout, settings.max_retry)
        capabilities.append(ServedCapability(agent, handler, policy, instance, state))
        stack.callback(capabilities[-1].close)
    if pools := [each.make_processes(settings) for each in capabilities if each.policy.isolate]:
        await _open_pools(pools, stack)
    return capabilities


async def _open_pools(pools: list[ProcessPool], stack: AsyncExitStack) -> None:
    """They open and close side by side, because each may take as long as a model takes to load."""

    async def close() -> None:
        await asyncio.gather(*(pool.close() for pool in pools))

    stack.push_async_callback(close)
    for error in await asyncio.gather(*(pool.open() for pool in pools), return_exceptions=True):
        if error is not None:
            raise error
