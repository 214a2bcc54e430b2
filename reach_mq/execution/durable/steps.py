"""Journals the steps of one run. Their functions run in `agents/steps.py`."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Coroutine
from typing import Any

from reach_mq.agents.journal import Begun, StepOutcome
from reach_mq.execution.durable.gate import Gate, RunningStep
from reach_mq.execution.durable.transcript import Transcript
from reach_mq.fabric.connection import FabricConnection
from reach_mq.protocol.messages import Status
from reach_mq.store import journal
from reach_mq.store.journal import FAILURE, STEP, StepEntry, Writing
from reach_mq.store.settling import SETTLED_FAILED


class StepKeeper:
    """A name has at most one value. Before that it may have failures, one for each use."""

    def __init__(self, gate: Gate, transcript: Transcript, fabric: FabricConnection) -> None:
        self._gate, self._book, self._transcript, self._fabric = gate, gate.book, transcript, fabric
        self._failed_uses: Counter[tuple[RunningStep | None, str]] = Counter()

    async def begin(self, name: str, repeatable: bool) -> Begun:
        gate = self._gate
        await gate.enter()
        gate.take(name)
        outer = gate.within
        ticket = f"{outer.ticket + '/' if outer else ''}{name}#{self._failed_uses[outer, name] + 1}"
        try:
            if recorded := await self._recorded(name, ticket, outer):
                return Begun(ticket, recorded)
            await gate.need_room()
        except BaseException:
            gate.release(name)
            raise
        running = gate.running_steps[ticket] = RunningStep(name, ticket, repeatable, outer)
        if not repeatable:
            await self._note_beginning(running)
        return Begun(ticket, None)

    async def _recorded(self, name: str, ticket: str, outer: RunningStep | None) -> StepOutcome | None:
        if failure := self._book.read(StepEntry, "outputs", FAILURE + ticket):
            self._failed_uses[outer, name] += 1
            self._gate.release(name)
            self._book.receive(ticket, ("outputs", FAILURE + ticket), stands=None)
            return StepOutcome("failure", failure.value)
        if not (entry := self._book.read(StepEntry, "outputs", STEP + name)):
            return None
        if entry.settled_failed:
            await asyncio.sleep(0)  # it fails at every use, and the handler may try it in a loop
            self._gate.release(name)
            return StepOutcome("failure", SETTLED_FAILED, settled=True)
        await self._transcript.replay(name, outer)
        return StepOutcome("value", entry.value, needs_type=bool(entry.needs_type))

    async def _note_beginning(self, running: RunningStep) -> None:
        writing = self._fabric.background.spawn(self._book.write(Writing(begins=running.name)))
        try:
            await asyncio.shield(writing)
            await self._gate.check()
        except BaseException:
            self._fabric.background.spawn(self._write_then_end(running, self._never_began(running, writing)))
            raise

    async def _never_began(self, running: RunningStep, writing: asyncio.Task[None]) -> None:
        await asyncio.wait([writing])
        await self._book.write(Writing(ends=running.name))
        self._gate.release(running.name)

    async def end(self, ticket: str, outcome: StepOutcome) -> None:
        running = self._gate.running_steps[ticket]
        # Its effect has happened. So it is recorded even if its branch is cancelled now.
        await asyncio.shield(
            self._fabric.background.spawn(self._write_then_end(running, self._end(running, outcome)))
        )
        if self._gate.stopped:
            await self._gate.check()

    async def _write_then_end(self, running: RunningStep, last_writes: Coroutine[Any, Any, None]) -> None:
        try:
            await last_writes
        finally:
            self._gate.end_step(running)

    async def _end(self, running: RunningStep, outcome: StepOutcome) -> None:
        gate = self._gate
        if gate.stopped and running.repeatable:
            return  # it may have seen `ctx.cancelled`, and returned half of its work
        if not running.name.startswith(journal.OUR_OWN):
            self._report(running, outcome)
        if outcome.kind == "value":
            await self._record_value(running, outcome)
        elif outcome.kind == "lost" and not running.repeatable:
            gate.halt("outcome_unknown", outcome.data)
        else:
            await self._transcript.void(
                [running.name, *(name for name, undo in running.inner_names if not undo)]
            )
            if outcome.kind == "failure":
                await self._record_failure(running, outcome)
            gate.release(running.name, *running.inner_names)

    async def _record_value(self, running: RunningStep, outcome: StepOutcome) -> None:
        writing = Writing(progress=True, ends=None if running.repeatable else running.name)
        entry = StepEntry(ended_at=time.time(), value=outcome.data, needs_type=outcome.needs_type or None)
        (data,) = writing.put("outputs", STEP + running.name, entry).entries.values()
        if running.repeatable and self._book.size + len(data or b"") > journal.MAX_BYTES:
            self._gate.halt_as_full()
        else:
            await self._transcript.finish(running, writing)

    async def _record_failure(self, running: RunningStep, outcome: StepOutcome) -> None:
        if not running.repeatable:
            await self._book.write(Writing(ends=running.name))
        await self._book.let_go(outcome.ended_with)
        self._failed_uses[running.outer, running.name] += 1
        entry = StepEntry(ended_at=time.time(), value=outcome.data)
        self._book.receive(running.ticket, ("outputs", FAILURE + running.ticket), entry)

    def _report(self, running: RunningStep, outcome: StepOutcome) -> None:
        request = self._book.envelope.request
        facts: dict[str, Any] = {"status": Status.SUCCEEDED}
        if outcome.kind != "value":
            facts = {"status": Status.FAILED, "code": (outcome.code or "")[:200]}
        runtime_ms = round((time.monotonic() - running.began) * 1000, 3)
        self._fabric.events.about(
            request,
            "step_finished",
            name=running.name,
            attempt=request.attempt,
            runtime_ms=runtime_ms,
            **facts,
        )
