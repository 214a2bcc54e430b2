"""The real executor, with a test's stubs, faults and time between its steps."""

from __future__ import annotations

import copy
from collections import defaultdict, deque
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from reach_mq.agents.handler import Handler
from reach_mq.agents.results import BadResult
from reach_mq.execution.admission import ToClaim
from reach_mq.execution.attempt import Attempt
from reach_mq.execution.decide import Outcome
from reach_mq.execution.executor import Executor
from reach_mq.fabric.connection import FabricConnection
from reach_mq.protocol.errors import ReachError
from reach_mq.protocol.messages import ErrorInfo, Request
from reach_mq.store.records import Again, End
from reach_mq.testing.clock import ManualClock
from reach_mq.transport.base import Delivery, Message
from reach_mq.worker.lease import Lease

Fault = Literal["silent", "slow", "garbled", "crash"]


@dataclass
class Script:
    """What a test has arranged, and what has happened, by capability."""

    clock: ManualClock | None
    stubs: dict[str, Handler] = field(default_factory=dict)
    faults: defaultdict[str, deque[Fault]] = field(default_factory=lambda: defaultdict(deque))
    calls: defaultdict[str, list[dict[str, Any]]] = field(default_factory=lambda: defaultdict(list))

    def rig(self, connection: FabricConnection) -> None:
        connection.joins_transactions, connection.directory.promised = False, self.stubs
        if self.clock:
            connection.now, connection.time_passes = self.clock, False
            self.clock.connections.add(connection)
        else:
            connection.pace = 0


class RiggedExecutor(Executor):
    lease: Lease

    def __init__(self, script: Script, **parts: Any) -> None:
        super().__init__(**parts)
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

    def jitter(self) -> float:
        return 0

    async def send_again(self, delivery: Delivery, request: Request, again: Again) -> None:
        clock = self._script.clock
        record = await self.store.record(request.task_id) if clock else None
        # Any other pause is a worker's own, as while a task with the same key runs, and passes in real time.
        if clock and record and record.not_before and record.not_before > clock():
            clock.hold(record.not_before, self.forwarding(delivery, request, replace(again, delay=0)))
        else:
            await super().send_again(delivery, request, again)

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
