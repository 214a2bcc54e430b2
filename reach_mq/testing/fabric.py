"""The real executor on a broker and a store in memory, with stubs and faults."""

from __future__ import annotations

import asyncio
import copy
import os
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, Self, get_args

from reach_mq.agents.agent import Agent, BuiltinAgent, handlers
from reach_mq.agents.handler import Handler
from reach_mq.agents.results import BadResult
from reach_mq.client.backend import Backend
from reach_mq.client.broker import BrokerBackend
from reach_mq.client.client import Client
from reach_mq.execution.admission import ToClaim
from reach_mq.execution.attempt import Attempt
from reach_mq.execution.decide import Outcome
from reach_mq.execution.executor import Executor
from reach_mq.protocol.errors import ConfigError, ReachError, did_you_mean
from reach_mq.protocol.messages import ErrorInfo, Request
from reach_mq.settings import Settings
from reach_mq.store.records import Again, End
from reach_mq.store.sqlite import DATABASES
from reach_mq.topology import Topology
from reach_mq.transport.base import Delivery, Message
from reach_mq.transport.memory import BROKERS, Broker
from reach_mq.worker.lease import Lease
from reach_mq.worker.runtime import WorkerRuntime

Fault = Literal["silent", "slow", "garbled", "crash"]


class HastyClient(Client):
    """Skips delays, also after it has been closed and used again."""

    @property
    def _backend(self) -> Backend:
        backend = super()._backend
        assert isinstance(backend, BrokerBackend)
        backend.fabric.pace = 0
        return backend


class Fabric:
    """Agents and a client on a private broker and store in memory, with backoffs and delays skipped."""

    def __init__(self, *agents: Agent) -> None:
        self._name = f"fabric-{os.urandom(4).hex()}"
        url = f"memory://{self._name}"
        self._where = {"url": url, "store": url, "namespace": "reach"}
        self.client: Client = HastyClient(**self._where)
        self._agents = list(agents)
        self._script = _Script()
        self._stack: AsyncExitStack | None = None
        self._starting: list[asyncio.Task[None]] = []

    @property
    def _settings(self) -> Settings:
        return Settings.load(url=self._where["url"], store_url=self._where["store"], namespace="reach")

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
        self._script.stubs |= handlers(agent)
        if not any(self._resolve(capability) in handlers(known) for known in self._agents):
            self._agents.append(agent)
            if self._stack:
                # The queue is there at once, so a call can wait in it while the worker starts.
                topology = Topology("reach", self._settings.queue_type)
                BROKERS.setdefault(self._name, Broker()).declare(
                    topology.base() + topology.capability(capability)
                )
                self._starting.append(asyncio.create_task(self._start(agent)))

    def calls(self, capability: str) -> list[dict[str, Any]]:
        """The params of each attempt so far, in order."""
        return list(self._script.calls[self._known(capability)])

    def fault(self, capability: str, kind: Fault, times: int = 1) -> None:
        """Spoil the next `times` attempts.

        `silent`: nothing ever answers. `slow`: the attempt passes its timeout, without the wait. `garbled`: the
        result is invalid. `crash`: the handler runs, and its worker dies before recording.
        """
        if kind not in get_args(Fault):
            raise ConfigError(f"There is no fault `{kind}`. Use one of: {', '.join(get_args(Fault))}.")
        self._script.faults[self._known(capability)].extend([kind] * times)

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
        rigged = partial(_RiggedExecutor, self._script)
        worker = WorkerRuntime(agents, self._settings, grace=0.5, new_executor=rigged)
        await self._stack.enter_async_context(worker)


@dataclass
class _Script:
    """What a test has arranged, and what has happened, by capability."""

    stubs: dict[str, Handler] = field(default_factory=dict)
    faults: defaultdict[str, deque[Fault]] = field(default_factory=lambda: defaultdict(deque))
    calls: defaultdict[str, list[dict[str, Any]]] = field(default_factory=lambda: defaultdict(list))


class _RiggedExecutor(Executor):
    """The real executor, with the script's stubs and faults between its steps."""

    lease: Lease

    def __init__(self, script: _Script, **parts: Any) -> None:
        super().__init__(**parts)
        self.fabric.pace = 0
        self._script, self._name = script, self.capability.name
        self._real = None if self.capability.agent.name.startswith("stub-") else self.capability.handler
        self._spoiled: dict[Attempt, tuple[Fault, Delivery]] = {}

    def decode(self, message: Message) -> tuple[Request, End | Again | None]:
        if stub := self._script.stubs.get(self._name):
            self.capability.handler = stub
            self.health.remove_breaker()
        return super().decode(message)

    async def claim(self, delivery: Delivery, request: Request, to_claim: ToClaim) -> Attempt | End | Again:
        if self._real and self._name in self._script.stubs:
            try:
                # A stub accepts nothing that the real handler would refuse.
                self._real.bind(request.params)
            except ReachError as error:
                to_claim = replace(to_claim, refusal=ErrorInfo(code=error.code, message=error.message))
        return await super().claim(delivery, request, to_claim)

    async def run(self, delivery: Delivery, attempt: Attempt) -> Outcome:
        self._script.calls[self._name].append(copy.deepcopy(attempt.request.params))
        if not (faults := self._script.faults[self._name]):
            return await super().run(delivery, attempt)
        fault = faults.popleft()
        self._spoiled[attempt] = fault, delivery
        if fault == "crash":
            return replace(await super().run(delivery, attempt), lingering=False)
        if fault == "garbled":
            error = BadResult("invalid_result", "The result is garbled (an injected fault).")
            return Outcome("raised", error=error)
        return Outcome("timeout")

    async def record(self, attempt: Attempt, outcome: Outcome, decision: End | Again) -> End | Again:
        match self._spoiled.pop(attempt, None):
            case "silent", delivery:
                delivery.ack()
            case "crash", _:
                self.lease.takes_over_from = 0  # a store in memory has had no outage
                await self.store.change(_orphan, attempt.request.task_id)
            case _:
                return await super().record(attempt, outcome, decision)
        return Again()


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
