"""What the parent of `--processes` does for a child in which a handler holds the GIL or blocks the event loop.

It keeps the child's lease, so that no task runs twice, and kills the child once that handler is past its limit.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil

from reach_mq.agents.policy import Policy
from reach_mq.background import Background, in_our_thread, until_next_tick
from reach_mq.cli import board, culprits
from reach_mq.cli.board import LeaseTerms, Row
from reach_mq.execution.decide import Outcome, decide
from reach_mq.protocol.errors import ReachError, Unavailable
from reach_mq.protocol.log import get_logger
from reach_mq.protocol.messages import Status
from reach_mq.store import store_for
from reach_mq.store.base import Store

log = get_logger("reach_mq.processes")

FROZEN_AFTER = 2.0  # seconds without a pulse
REMEDY = (
    "Give the capability `isolate=True`, so that it runs in a process of its own: docs/how-to/isolation.md"
)


@dataclass
class Kill:
    """The verdict that the child must go. It may be that no attempt is known to be at fault."""

    at_fault: list[Row]


class Guardian:
    def __init__(
        self, process: asyncio.subprocess.Process, notes: board.Reader, stop_by: Callable[[], float]
    ) -> None:
        """`stop_by` gives the end of the child's grace period, once it was told to stop."""
        self._process, self._notes, self._stop_by = process, notes, stop_by
        self._reported_pulse = 0.0
        self._ending = asyncio.create_task(process.wait())

    async def watch(self) -> None:
        """Returns when the child has ended."""
        while not (terms := self._notes.lease()):
            if not await self._lives_to_next_tick():
                return
        store, chores = store_for(terms.store_url, terms.namespace, terms.result_ttl), Background()
        chores.spawn(self._keep_lease(store, terms))
        try:
            while await self._lives_to_next_tick():
                is_frozen = self._silent_for(FROZEN_AFTER)
                if kill := await self._check_frozen(terms) if is_frozen else self._check_blocked_loop():
                    await self._kill(kill.at_fault, store, terms)
        finally:
            await chores.close()
            await store.close()

    async def _lives_to_next_tick(self) -> bool:
        await asyncio.wait([self._ending], timeout=until_next_tick())
        return self._process.returncode is None

    def _silent_for(self, seconds: float) -> bool:
        """A child that was stopped, as by SIGSTOP, is not ours to keep. Its tasks are taken over."""
        if time.monotonic() - self._notes.pulse()[0] > seconds and self._process.returncode is None:
            with suppress(psutil.Error):
                return psutil.Process(self._process.pid).status() != psutil.STATUS_STOPPED
        return False

    async def _keep_lease(self, store: Store, terms: LeaseTerms) -> None:
        period = terms.seconds / 5
        while True:
            await asyncio.sleep(period)
            if self._silent_for(max(period, 2 * board.PULSE)):
                with suppress(Unavailable):
                    await in_our_thread(store.renew, terms.owner, terms.seconds)

    def _check_blocked_loop(self) -> Kill | None:
        _, loop_is_blocked = self._notes.pulse()
        blockers = [row for row in self._notes.rows() if row.blocks_loop] if loop_is_blocked else []
        if guilty := _overdue(blockers):
            return Kill(at_fault=guilty)
        return Kill(at_fault=[]) if blockers and time.monotonic() > self._stop_by() else None

    async def _check_frozen(self, terms: LeaseTerms) -> Kill | None:
        pulse, _ = self._notes.pulse()
        rows = self._notes.rows()
        holders = await culprits.possible_holders(self._process.pid, rows)
        if self._notes.pulse()[0] != pulse or not self._silent_for(FROZEN_AFTER):
            return None  # it has woken meanwhile
        if pulse != self._reported_pulse:
            self._reported_pulse = pulse
            log.warning(
                "a worker process is frozen, as by a handler that holds the GIL; keeping its lease",
                pid=self._process.pid,
                tasks=[row.task_id for row in holders],
                remedy=REMEDY,
            )
        # Those on the event loop share one thread, so of several none can be blamed.
        if guilty := _overdue([row for row in holders if row.threads or len(holders) == 1]):
            return Kill(at_fault=guilty)
        # No attempt can be blamed, so we wait for the latest limit among those that may hold the GIL. If none
        # may, we take the latest finite limit of any attempt, or else the default.
        default = pulse + terms.patience
        limits = [row.hung_at for row in holders] or [row.hung_at for row in rows if row.hung_at < math.inf]
        is_over = time.monotonic() > min(max(limits, default=default), self._stop_by())
        return Kill(at_fault=[]) if is_over else None

    async def _kill(self, guilty: list[Row], store: Store, terms: LeaseTerms) -> None:
        log.error(
            "killing a frozen worker process, whose time is up",
            pid=self._process.pid,
            tasks=[row.task_id for row in guilty],
            remedy=REMEDY,
        )
        with suppress(ProcessLookupError):
            self._process.kill()
        await self._process.wait()
        try:
            await store.open()
            for row in guilty:
                await _end_as_timeout(row, store, terms.owner)
        except ReachError as error:
            log.warning("the timeout could not be recorded, so it counts as a crash", reason=error.message)


def _overdue(rows: list[Row]) -> list[Row]:
    return [row for row in rows if time.monotonic() > row.hung_at]


async def _end_as_timeout(row: Row, store: Store, owner: str) -> None:
    """As the child would have ended a handler that does not stop. Whoever gets its message sends the reply.

    The claim lasts until the child's lease lapses, by when the programs that it started have ended too.
    """
    record = await store.record(row.task_id)
    if not record or record.owner != owner or record.status is not Status.RUNNING:
        return
    runtime_ms = round((time.monotonic() - row.began) * 1000, 3)
    outcome = Outcome("timeout" if row.timeout else "deadline", runtime_ms=runtime_ms, lingering=True)
    policy = Policy(timeout=row.timeout or None, repeatable=record.repeatable)
    await store.release(record, decide(outcome, policy, record, now=time.time(), jitter=0), lingering=True)
