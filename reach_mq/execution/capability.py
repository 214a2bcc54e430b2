"""One capability as one instance serves it."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from reach_mq.agents.agent import Agent
from reach_mq.agents.handler import Handler
from reach_mq.agents.policy import Policy
from reach_mq.protocol.messages import Request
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
        self._threads = ThreadPoolExecutor(policy.concurrency, thread_name_prefix=self.name)
        self._thread_work: set[Future[Any]] = set()

    def way_back(self, request: Request) -> list[str | None]:
        """The `Again.pools` for a task that stays ours: our lane if it is directed, else the shared queue."""
        return [self.pool if request.agent else SHARED_QUEUE]

    def in_thread(self, work: Callable[[], Any]) -> Awaitable[Any]:
        future = self._threads.submit(contextvars.copy_context().run, work)
        self._thread_work.add(future)
        future.add_done_callback(self._thread_work.discard)
        return asyncio.wrap_future(future)

    @property
    def threads_busy(self) -> bool:
        return bool(self._thread_work)

    def close(self) -> None:
        self._threads.shutdown(wait=False)
