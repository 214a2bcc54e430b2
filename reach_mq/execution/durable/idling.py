"""What a run is blocked on, and when that is reason to suspend it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Literal, Protocol

from reach_mq.background import TICK, retry_while_unavailable, wait
from reach_mq.execution.durable.branches import Doing
from reach_mq.execution.durable.gate import Gate
from reach_mq.fabric.connection import FabricConnection
from reach_mq.store.records import Suspend

# Seconds for which a run that has nothing to do keeps its slot, in case it can go on soon.
LINGER, LINGER_FOR_CHILDREN = 1.0, 5.0
# Seconds for which it does so if it is not certain that it has nothing to do.
PATIENCE = 30.0
SHORTEST_POLL = 0.005


@dataclass(eq=False, slots=True)
class Blocker:
    """One branch's reason to do nothing. Its owner looks at the store, pauses, and looks again."""

    kind: Literal["sleep", "wait", "child"]
    on: str  # in words for people
    due: float | None = None  # when it must look again, even without news
    holds: bool = False  # the store could not wake the task for it, so it must not be suspended
    slow: bool = False  # a child that waits itself
    in_own_group: bool = False  # a child that needs a place in this task's group
    has_mailbox: bool = False  # so it needs no nudge
    in_framework: bool = False  # see `Question`
    woken: bool = False
    paused: asyncio.Future[None] | None = None

    def wake(self) -> None:
        self.woken = True
        if self.paused and not self.paused.done():
            self.paused.set_result(None)


class Host(Protocol):
    """The attempt."""

    @property
    def crowded(self) -> bool:
        """Whether its slot is wanted."""

    def time_to_spare(self) -> float: ...
    def doing(self, blocked: Container[object]) -> tuple[Doing, Doing]: ...
    def suspend(self, decision: Suspend) -> None: ...


class Idling:
    def __init__(self, gate: Gate, fabric: FabricConnection, host: Host) -> None:
        self._gate, self._fabric, self._host = gate, fabric, host
        self.blockers: dict[Blocker, None] = {}
        #: The run is about to be suspended, so each look must leave word in the store that it wants to be woken.
        self.leaving = False
        self._news = gate.book.record.news
        self._changed = asyncio.Event()
        self._keeper: asyncio.Task[None] | None = None
        self._nudged = False

    @contextmanager
    def blocked(self, blocker: Blocker) -> Iterator[Blocker]:
        self.blockers[blocker] = None
        self._gate.note_activity()
        try:
            yield blocker
        finally:
            del self.blockers[blocker]
            self._gate.note_activity()

    async def pause(self, blocker: Blocker, at_most: float | None = None) -> None:
        """Until there may be news for it, or it is due."""
        await self._gate.check()
        if blocker.due is not None:
            left = blocker.due - self._fabric.now() if self._fabric.time_passes else 2 * SHORTEST_POLL
            at_most = left if at_most is None else min(left, at_most)
        if not blocker.woken:
            self._keeper = self._keeper or self._fabric.background.spawn(self._suspend_when_idle())
            if blocker.kind != "child" or not self._fabric.time_passes:
                self._changed.set()
            loop = asyncio.get_running_loop()
            blocker.paused = loop.create_future()
            timer = None if at_most is None else loop.call_later(at_most, blocker.wake)
            try:
                await blocker.paused
            finally:
                blocker.paused = None
                if timer:
                    timer.cancel()
        blocker.woken = False
        await self._gate.check()

    def hear(self, news: int | None) -> None:
        """A nudge can be missed, so the worker reads the record now and then."""
        if news != self._news:
            self._news = news
            self.nudge()

    def nudge(self) -> None:
        """Wake the blockers once for a burst of nudges. Otherwise each child's end would make us look at all others."""
        if not self._nudged:
            self._nudged = True
            asyncio.get_running_loop().call_later(len(self.blockers) // 16 * 0.02, self._wake_for_news)

    def _wake_for_news(self) -> None:
        self._nudged = False
        for blocker in self.blockers:
            if blocker.kind != "sleep" and not blocker.has_mailbox:
                blocker.wake()

    def wake_all(self) -> None:
        for blocker in self.blockers:
            blocker.wake()

    def close(self) -> None:
        if self._keeper:
            self._keeper.cancel()

    async def _suspend_when_idle(self) -> None:
        while not self._gate.stopped and not self._gate.closed:
            self._changed.clear()
            if self._should_suspend():
                await self._suspend_unless_news()
            idle = time.monotonic() - self._gate.active_at
            is_prompt = not self._fabric.time_passes or any(each.kind != "child" for each in self.blockers)
            await wait(self._changed, min(max(idle / 2, SHORTEST_POLL), TICK) if is_prompt else TICK)

    def _should_suspend(self) -> bool:
        blockers, spare, now = self.blockers, self._host.time_to_spare(), self._fabric.now()
        if (
            not blockers
            or self._gate.running_steps
            or any(each.holds or not each.paused for each in blockers)
        ):
            return False
        soon = now + min(LINGER, spare) if self._fabric.time_passes else now
        if any(each.due is not None and each.due <= soon for each in blockers):
            return False
        idle = time.monotonic() - self._gate.active_at
        if idle < min(max(map(self._linger, blockers)), spare):
            return False
        handler, others = self._host.doing({each.paused for each in blockers})
        if handler is Doing.WORK or (handler is Doing.QUEUEING and others is Doing.WORK):
            return False
        # Calls are often kept in step by a semaphore or a queue, and then the end of a child frees those.
        frees_queues = any(each.kind == "child" or each.in_framework for each in blockers)
        most = Doing.QUEUEING if frees_queues else Doing.NOTHING
        return max(handler, others) <= most or idle >= min(PATIENCE, spare)

    def _linger(self, blocker: Blocker) -> float:
        if not self._fabric.time_passes:
            return 10 * SHORTEST_POLL if blocker.kind == "child" and not blocker.slow else 0
        if blocker.kind == "child" and not blocker.slow:
            return LINGER if self._host.crowded else LINGER_FOR_CHILDREN
        return 0 if blocker.kind == "sleep" or self._host.crowded else LINGER

    async def _suspend_unless_news(self) -> None:
        """The count of news is read before the last looks. So the store can tell if any has come after them."""
        gate, activity = self._gate, self._gate.activity
        await gate.book.catch_up()
        record = await retry_while_unavailable(partial(gate.book.store.record, gate.book.record.task_id))
        self.leaving = True
        self.wake_all()
        pause = 0.0
        while gate.activity == activity and any(each.woken or not each.paused for each in self.blockers):
            await asyncio.sleep(pause)
            pause = min(pause + 0.0002, SHORTEST_POLL)
        self.leaving = False
        if record and gate.activity == activity and not gate.closed and self._should_suspend():
            self._host.suspend(self._suspension(record.news))

    def _suspension(self, news: int | None) -> Suspend:
        due = min((each.due for each in self.blockers if each.due is not None), default=None)
        return Suspend(
            envelope=self._gate.book.envelope,
            seconds=None if due is None else due - self._fabric.now(),
            on=list(dict.fromkeys(each.on for each in self.blockers))[:10],
            news=news,
            asks=any(each.kind == "wait" for each in self.blockers),
            awaits_children=any(each.kind == "child" for each in self.blockers),
            awaits_own_group=any(each.in_own_group for each in self.blockers),
        )
