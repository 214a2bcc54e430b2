"""The real executor on a broker and a store in memory, with stubs and faults."""

from __future__ import annotations

import asyncio
import copy
import os
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, Literal, Self, get_args

from reach_mq.client.backend import Backend
from reach_mq.client.broker import BrokerBackend
from reach_mq.client.client import Client
from reach_mq.protocol.errors import ConfigError, ReachError, did_you_mean
from reach_mq.protocol.messages import ErrorInfo
from reach_mq.store.records import Again, End
from reach_mq.store.sqlite import DATABASES
from reach_mq.topology import Topology
from reach_mq.transport.memory import BROKERS, Broker
from reach_mq.worker.agent import Agent, BuiltinAgent, handlers
from reach_mq.worker.breaker import Breaker
from reach_mq.worker.decide import Outcome
from reach_mq.worker.executor import Executor
from reach_mq.worker.handler import BadResult, Handler
from reach_mq.worker.job import HandBack, Job, Next
from reach_mq.worker.outbox import Outbox
from reach_mq.worker.station import Station
from reach_mq.worker.worker import Worker

Fault = Literal["silent", "slow", "garbled", "crash"]


class HastyClient(Client):
    """Skips delays, also after it has been closed and used again."""

    @property
    def _backend(self) -> Backend:
        backend = super()._backend
        assert isinstance(backend, BrokerBackend)
        backend.link.pace = 0
        return backend


class Fabric:
    """Agents and a client on a private broker and store in memory, with backoffs and delays skipped."""

    def __init__(self, *agents: Agent) -> None:
        self._name = f"fabric-{os.urandom(4).hex()}"
        url = f"memory://{self._name}"
        self._where = {"url": url, "store": url, "namespace": "reach"}
        self.client: Client = HastyClient(**self._where)
        self._agents = list(agents)
        self._stubs: dict[str, Handler] = {}
        self._calls: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
        self._faults: defaultdict[str, deque[Fault]] = defaultdict(deque)
        self._stack: AsyncExitStack | None = None
        self._starting: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as self._stack:
            self._stack.callback(BROKERS.pop, self._name, None)
            self._stack.callback(DATABASES.pop, self._where["url"], None)
            if self._agents:
                await self._start(*self._agents)
            await self._stack.enter_async_context(self.client)
            self._stack = self._stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        assert self._stack is not None
        async with self._stack:
            await asyncio.gather(*self._starting)
        self._stack = None

    def stub(self, capability: str, result_or_function: Any) -> None:
        """Answer `capability` with a fixed result, an exception, or a handler."""
        agent = BuiltinAgent(f"stub-{len(self._agents)}", calls=["*"])
        agent.capability(self._resolve(capability), breaker=None)(as_function(result_or_function))
        self._stubs |= handlers(agent)
        if not any(self._resolve(capability) in handlers(known) for known in self._agents):
            self._agents.append(agent)
            if self._stack:
                # The queue is there at once, so a call can wait in it while the worker starts.
                topology = Topology("reach", self.client._settings.queue_type)
                BROKERS.setdefault(self._name, Broker()).declare(
                    topology.base() + topology.capability(capability)
                )
                self._starting.append(asyncio.create_task(self._start(agent)))

    def calls(self, capability: str) -> list[dict[str, Any]]:
        """The params of each attempt so far, in order."""
        return list(self._calls[self._known(capability)])

    def fault(self, capability: str, kind: Fault, times: int = 1) -> None:
        """Spoil the next `times` attempts.

        `silent`: nothing ever answers. `slow`: the attempt passes its timeout, without the wait. `garbled`: the
        result is invalid. `crash`: the handler runs, and its worker dies before recording.
        """
        if kind not in get_args(Fault):
            raise ConfigError(f"There is no fault `{kind}`. Use one of: {', '.join(get_args(Fault))}.")
        self._faults[self._known(capability)].extend([kind] * times)

    def _known(self, name: str) -> str:
        names = [known for agent in self._agents for known in handlers(agent)]
        if self._resolve(name) not in names:
            raise ConfigError(f"This fabric has no capability or stub `{name}`.{did_you_mean(name, names)}")
        return self._resolve(name)

    def _resolve(self, name: str) -> str:
        offered = (handler for agent in self._agents for handler in handlers(agent).values())
        return next((handler.name for handler in offered if name in handler.aliases), name)

    async def _start(self, *agents: Agent) -> None:
        assert self._stack is not None
        worker = Worker(*agents, **self._where, grace=0.5)
        worker._executor = partial(_Rigged, self)
        await self._stack.enter_async_context(worker)


class _Rigged(Executor):
    def __init__(self, fabric: Fabric, station: Station, outbox: Outbox) -> None:
        super().__init__(station, outbox)
        self.link.pace = 0
        self._fabric, self._faults = fabric, fabric._faults[station.name]
        self._real = None if station.agent.name.startswith("stub-") else station.handler
        self._spoiled: dict[Job, Fault] = {}

    async def admit(self, job: Job) -> Next | None:
        if stub := self._fabric._stubs.get(self.station.name):
            self.station.handler, self.station.breaker = stub, Breaker(None)
        step = await super().admit(job)
        try:
            if stub and self._real:
                # A stub accepts nothing that the real handler would refuse.
                self._real.bind(job.request.params)
        except ReachError as error:
            job.refusal = ErrorInfo(code=error.code, message=error.message)
        return step

    async def run(self, job: Job) -> Outcome:
        self._fabric._calls[self.station.name].append(copy.deepcopy(job.request.params))
        if not self._faults:
            return await super().run(job)
        fault = self._spoiled[job] = self._faults.popleft()
        if fault == "crash":
            return await super().run(job)
        if fault == "garbled":
            return Outcome(
                "raised", error=BadResult("invalid_result", "The result is garbled (an injected fault).")
            )
        return Outcome("timeout")

    async def record(self, job: Job, outcome: Outcome, decision: End | Again) -> Next:
        fault = self._spoiled.pop(job, None)
        if fault == "silent":
            job.delivery.ack()
        elif fault == "crash":
            self.site.lease.takes_over_from = 0  # a store in memory has had no outage
            await self.store._change(_orphan, job.request.task_id)
        else:
            return await super().record(job, outcome, decision)
        job.released = True
        return HandBack()


def _orphan(ledger: Any, task_id: str) -> None:
    """Leave the claim to a worker that has no lease, as a death would."""
    record = ledger.record(task_id)
    record.owner = "crashed"
    ledger.save(record)


def as_function(result_or_function: Any) -> Callable[..., Any]:
    if callable(result_or_function) and not isinstance(result_or_function, type):
        return result_or_function  # type: ignore[no-any-return]

    async def fixed(**_: Any) -> Any:
        if isinstance(result_or_function, BaseException | type):
            raise result_or_function
        return result_or_function

    return fixed
