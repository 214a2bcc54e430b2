"""Why a worker stops, and how long its running tasks then get."""

from __future__ import annotations

import asyncio
import math
import signal
import time
from collections.abc import Sequence
from contextlib import suppress

from reach_mq.execution.attempt import Attempt
from reach_mq.execution.running import RunningTasks
from reach_mq.protocol.log import get_logger
from reach_mq.worker.intake import Intake

log = get_logger("reach_mq.worker")

LAST_WRITES = 3.0  # seconds, after the grace period, for recording and handing back


class Stopping:
    def __init__(self, grace: float) -> None:
        self._grace = grace
        self.asked = asyncio.Event()
        #: Whether it stops of its own accord, to be replaced. A signal ends that.
        self.retiring = False
        self._signalled = self._skips_grace = False
        self._grace_ends = -math.inf

    def on_signal(self, number: int) -> None:
        # A second SIGTERM skips nothing: a service manager signals parent and children, so a child gets two.
        if self._signalled and number == signal.SIGINT:
            self._skips_grace = True
        self._signalled, self.retiring = True, False
        self.asked.set()

    def retire(self, reason: str) -> None:
        if not self.asked.is_set():
            log.info("worker makes way for a new process", reason=reason)
            self.retiring = True
            self.asked.set()

    @property
    def grace_left(self) -> float:
        """After the stop, the seconds of its grace period that it has not used."""
        return 0 if self._skips_grace else max(0, self._grace_ends - time.monotonic())

    async def let_tasks_finish(self, intakes: Sequence[Intake]) -> None:
        # Nobody waits for a worker that retires. Were its tasks cut short, a long one might never finish anywhere.
        while self.retiring and len(_executions(intakes)) > sum(intake.health.hung for intake in intakes):
            await asyncio.wait(_executions(intakes), timeout=0.1)
        self._grace_ends = time.monotonic() + self._grace
        if self.retiring:
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(self._grace):
                while (executions := _executions(intakes)) and not self._skips_grace:
                    await asyncio.wait(executions, timeout=0.1)


async def hand_back(intakes: Sequence[Intake], running: RunningTasks) -> list[Attempt]:
    """End what still runs. Gives the attempts that outlasted that."""
    executions, attempts = _executions(intakes), running.attempts.values()
    give_up_at = time.monotonic() + LAST_WRITES
    while executions and time.monotonic() < give_up_at:
        # This is done in every round, because a claim may have just been granted.
        for attempt in attempts:
            if not attempt.interruption or attempt.interruption == "timeout":
                attempt.interrupt("shutdown")
            attempt.cut_clean_up_short()
        _, executions = await asyncio.wait(executions, timeout=0.1)
    outlasting = list(attempts)
    for execution in executions:
        execution.cancel()
    await asyncio.gather(*executions, return_exceptions=True)
    return outlasting


def _executions(intakes: Sequence[Intake]) -> set[asyncio.Task[bool]]:
    return {execution for intake in intakes for execution in intake.executions}
