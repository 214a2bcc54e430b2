"""A fabric's time, when it moves only as the test says."""

from __future__ import annotations

import asyncio
import heapq
import itertools
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from datetime import datetime
from weakref import WeakSet

from reach_mq.execution.attempt import Attempt
from reach_mq.fabric.connection import FabricConnection
from reach_mq.store.sqlite_tables import Tables
from reach_mq.topology import RUNGS
from reach_mq.worker.intake import Intake
from reach_mq.worker.runtime import WorkerRuntime

Release = Callable[[], Awaitable[object]]
# A message that is on its way between two parts shows in neither. That lasts a few turns of the loop at most.
QUIET_LOOKS, PAUSE = 3, 0.001


class ManualClock:
    """It holds the messages of delayed tasks in place of the ladder."""

    def __init__(self, start: datetime | None = None) -> None:
        # It starts on a whole second, so that sums of delays are exact.
        self._now = float(int(start.timestamp() if start else time.time()))
        self._held: list[tuple[float, int, Release]] = []
        self._numbers = itertools.count()
        self._advancing = asyncio.Lock()
        #: All that keep to this clock. Any of them may be relaying a parked task.
        self.connections: WeakSet[FabricConnection] = WeakSet()

    def __call__(self) -> float:
        return self._now

    def hold(self, until: float, release: Release) -> None:
        heapq.heappush(self._held, (until, next(self._numbers), release))

    async def advance(self, seconds: float, workers: Sequence[WorkerRuntime]) -> None:
        """It stops at each time at which something is due, since what runs then may delay something else."""
        async with self._advancing:
            target = round(self._now + seconds, 6)
            await self._settle(workers)
            while (due := await self._next_due(workers)) is not None and round(due, 6) <= target:
                self._now = max(self._now, due)
                while self._held and self._held[0][0] <= self._now:
                    await heapq.heappop(self._held)[-1]()
                await self._settle(workers)
            self._now = max(self._now, target)

    async def _next_due(self, workers: Sequence[WorkerRuntime]) -> float | None:
        marks = [self._now + due_in for worker in workers[:1] for _, due_in in await worker.store.marks(1)]
        ticks = [worker.scheduler.next_due for worker in workers]
        budgets = [room.fits_at for worker in workers for room in worker.budgets.rooms.values()]
        return min(
            filter(None, [*marks, *ticks, *budgets, *(until for until, *_ in self._held[:1])]), default=None
        )

    async def _settle(self, workers: Sequence[WorkerRuntime]) -> None:
        for worker in workers:
            worker.scheduler.look()
            for name in worker.budgets.rooms:
                worker.budgets.look_again(name)
        quiet = 0
        while quiet < QUIET_LOOKS:
            has_swept = bool(workers) and await workers[0].fabric.parked.sweep() <= 0
            is_relaying = has_swept or any(each.parked.busy for each in list(self.connections))
            quiet = 0 if is_relaying or await _is_busy(workers) else quiet + 1
            for _ in range(20):
                await asyncio.sleep(0)
            await asyncio.sleep(PAUSE)


class TablesOnClock(Tables):
    """Records follow the manual clock. Leases and rates keep to real time, in which workers renew and wait."""

    def follow(self, clock: ManualClock) -> TablesOnClock:
        self._ahead, self.now = clock() - self.now, clock()
        return self

    def next_turn(self, name: str) -> float:
        return super().next_turn(name) + self._ahead

    def set_next_turn(self, name: str, at: float) -> None:
        super().set_next_turn(name, at - self._ahead)


async def _is_busy(workers: Sequence[WorkerRuntime]) -> bool:
    rooms = [room for worker in workers for room in worker.budgets.rooms.values()]
    if any(worker.scheduler.busy for worker in workers) or not all(room.fits_at for room in rooms):
        return True
    intakes = [(worker, intake) for worker in workers for intake in worker.intakes]
    waiting = [each for worker in workers for each in worker.attempts if await _is_held_up(worker, each)]
    if sum(len(intake.executions) for _, intake in intakes) > len(waiting):
        return True
    if any([await _can_start_one(worker, intake) for worker, intake in intakes]):
        return True
    # What circles on the real ladder waits for a task that runs. If that awaits a child, it may circle for ever.
    for worker in () if waiting else workers:
        topology = worker.fabric.topology
        due = [topology.due_queue(intake.capability.name) for intake in worker.intakes]
        if await _any_ready(worker, [*map(topology.rung_queue, range(RUNGS)), *due]):
            return True
    return False


async def _is_held_up(worker: WorkerRuntime, attempt: Attempt) -> bool:
    """Whether it awaits a budget or a child, and so may be unable to go on until the time has moved."""
    if (spender := attempt.started_spender) and not all(admitted.done() for admitted in spender.waiting):
        return True
    awaited = list(attempt.started_children.waiting_for) if attempt.started_children else []
    records = await worker.store.records(awaited)
    return bool(awaited) and not any(record.reply for record in records.values())


async def _can_start_one(worker: WorkerRuntime, intake: Intake) -> bool:
    has_room = len(intake.slots_taken) < intake.capability.policy.concurrency
    takes_tasks = has_room and not intake.availability.why_halted()
    return takes_tasks and await _any_ready(worker, intake.availability.queues())


async def _any_ready(worker: WorkerRuntime, queues: Iterable[str]) -> bool:
    depths = [await worker.fabric.transport.depth(queue) for queue in queues]
    return any(depth and depth.ready for depth in depths)
