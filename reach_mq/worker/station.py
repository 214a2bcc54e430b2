"""The state that a worker's parts share: one `Site` for the process, one `Station` for each capability."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from reach_mq.client.broker import BrokerBackend
from reach_mq.client.link import Link
from reach_mq.protocol.control import Offer, State
from reach_mq.protocol.log import get_logger
from reach_mq.protocol.messages import Request
from reach_mq.store.base import Store
from reach_mq.topology import Layout
from reach_mq.worker.agent import Agent
from reach_mq.worker.backlog import Backlog
from reach_mq.worker.breaker import Breaker, Vitals
from reach_mq.worker.decide import Outcome
from reach_mq.worker.handler import Handler
from reach_mq.worker.lease import Lease

if TYPE_CHECKING:
    from reach_mq.worker.attempt import Attempt

log = get_logger("reach_mq.worker")


@dataclass
class Site:
    backend: BrokerBackend
    link: Link
    store: Store
    lease: Lease
    grace: float
    attempts: dict[str, Attempt] = field(default_factory=dict)  # by token, while their handlers run
    suspects: list[str] = field(default_factory=list)  # the trace of each that runs; all the same
    awaited: dict[str, str] = field(default_factory=dict)  # our handlers' child calls: id and capability
    stopping: bool = False
    out_of_time: bool = False
    # The operator's settings, as last read from the store.
    weights: dict[str, float] = field(default_factory=dict)
    paused: dict[str, Any] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)

    def can_wait(self) -> bool:
        """Whether to hold a message through a hiccup of the store. Otherwise another worker should get it."""
        return self.lease.held and not self.stopping


class Station:
    """One capability on one instance."""

    def __init__(self, site: Site, agent: Agent, handler: Handler, instance: str, agent_state: Any) -> None:
        settings = site.link.settings
        self.site, self.agent, self.handler, self.instance = site, agent, handler, instance
        self.agent_state = agent_state
        self.name = handler.name
        self.pool = f"{agent.name}@{agent.version}"
        self.lane = f"{self.name}@{self.pool}"
        self.policy = handler.policy.with_defaults(settings.default_timeout, settings.max_retry)
        self.description = handler.describe()
        self.threads = ThreadPoolExecutor(self.policy.concurrency, thread_name_prefix=self.name)
        self.breaker = Breaker(self.policy.breaker)
        self.vitals = Vitals()
        self.backlog = Backlog(self.policy, site.link.transport, self.queues, site.link.background)
        self.busy = 0
        self.unfinished: set[Future[Any]] = set()  # what its threads are working on
        self.stuck = 0  # handlers that still run a grace period after they were told to stop
        self.on_change: Callable[[], None] = lambda: None

    @property
    def weight(self) -> float | None:
        return self.site.weights.get(self.pool, self.agent.weight)

    @property
    def halted(self) -> State | None:
        """Why it takes no task at all, if it does not."""
        if self.site.stopping and not self._owes_a_child():
            return "stopping"
        if not self.site.lease.held or self.stuck >= self.policy.concurrency:
            return "stalled"
        if self.name in self.site.paused:
            return "paused"
        return "open" if self.breaker.open and not self.breaker.wants_trial else None

    @property
    def reserved(self) -> State | None:
        """Why it takes only directed tasks, if it does."""
        if self.weight == 0:
            return "directed"
        return "standby" if self.agent.standby and self._others_may_serve() else None

    @property
    def state(self) -> State:
        if self.site.stopping:
            return "stopping"
        return self.halted or self.reserved or ("trial" if self.breaker.open else "serving")

    def _owes_a_child(self) -> bool:
        """Whether a handler here waits for a child that nobody else would run during the grace period."""
        site = self.site
        wanted = {task_id for task_id, capability in site.awaited.items() if capability == self.name}
        if site.out_of_time or not wanted - {attempt.request.task_id for attempt in site.attempts.values()}:
            return False
        return not self._others_may_serve()

    def _others_may_serve(self) -> bool:
        directory = self.site.link.directory
        providers = directory.providers.get(self.name)
        pools = providers.pools.values() if providers else ()
        others = (
            directory.heard[i].heartbeat for p in pools for i, o in p.offers.items() if o.state == "serving"
        )
        return not directory.warm or any(other.healthy and not other.standby for other in others)

    @property
    def aliases(self) -> list[str]:
        stored = (name for name, target in self.site.names.items() if target == self.name != name)
        return sorted({*self.handler.aliases, *stored})

    def lane_for(self, request: Request) -> str | None:
        """The pool whose lane takes a task that goes round again. None is the shared queue."""
        return self.pool if request.agent else None

    def queues(self) -> dict[str, Callable[[], Layout]]:
        """The queues that it reads now, each with its layout."""
        topology = self.site.link.topology
        lane = {topology.lane_queue(self.name, self.pool): self.lane_layout}
        return {**lane} if self.reserved else {**lane, topology.shared_queue(self.name): self.shared_layout}

    def shared_layout(self) -> Layout:
        topology = self.site.link.topology
        bindings = [topology.name_binding(alias, self.name) for alias in self.aliases]
        return [*topology.base(), *topology.capability(self.name), *bindings]

    def lane_layout(self) -> Layout:
        topology = self.site.link.topology
        return [*topology.base(), *topology.lane(self.name, self.pool)]

    def in_thread(self, work: Callable[[], Any]) -> Awaitable[Any]:
        future = self.threads.submit(contextvars.copy_context().run, work)
        self.unfinished.add(future)
        future.add_done_callback(self.unfinished.discard)
        return asyncio.wrap_future(future)

    def offer(self) -> Offer:
        return Offer(
            digest=self.description.digest,
            aliases=self.aliases,
            state=self.state,
            running=self.busy,
            concurrency=self.policy.concurrency,
            completed=self.vitals.completed,
            latency_ms=self.vitals.latency_ms and round(self.vitals.latency_ms, 2),
            error_rate=self.vitals.error_rate(),
        )

    def observe(self, task_id: str, outcome: Outcome) -> None:
        if (good := outcome.verdict_on_agent) is None:
            return
        self.vitals.observe(outcome.runtime_ms, failed=not good)
        was_open = self.breaker.open
        if good:
            self.breaker.succeeded()
        else:
            self.breaker.failed(task_id)
        if self.breaker.open != was_open:
            about = {"capability": self.name, "agent": self.pool, "instance": self.instance}
            self.site.link.events.emit("breaker_closed" if was_open else "breaker_opened", **about)
            log.warning(
                "breaker closed" if was_open else "breaker opened; taking no tasks but a trial", **about
            )
            self.on_change()
