"""Brings one capability's messages to its executor, as far as its state, slots and rate allow."""

from __future__ import annotations

import asyncio
import contextvars
import heapq
import itertools
import random
from functools import partial

from reach_mq.background import wait
from reach_mq.protocol.errors import ReachError
from reach_mq.protocol.log import get_logger
from reach_mq.transport.base import Consumer, Delivery, Subscription
from reach_mq.worker.executor import Executor

log = get_logger("reach_mq.worker")
IDLE_POLL = 0.1
RECHECK = 0.25
SHEDDING_PREFETCH = 4  # times the slots
# Tasks that start together also end together, and their producer idles meanwhile. So they start in waves,
# each about as many turns of the loop after the last as a quick task needs to reach its reply.
WAVE, WAVE_TURNS = 32, 10


class Intake:
    """The broker pushes messages. Under a rate they are pulled one by one instead,
    so that what must wait does so in the queue, in order of priority."""

    def __init__(self, executor: Executor) -> None:
        self.executor, self.station = executor, executor.station
        self.jobs: dict[asyncio.Task[bool], Delivery] = {}
        self._prefetch = self.station.policy.concurrency
        self._link = executor.link
        self._subscriptions: dict[str, Subscription] = {}
        # The shared queue and the lane each push a full load, and they share the slots.
        self._waiting: list[tuple[int, int, Delivery]] = []
        self.station.backlog.waiting_here = self._waiting
        self._slots: set[Delivery] = set()
        self._arrivals = itertools.count()
        self._wave = max(WAVE, self._prefetch // 4)
        self._in_wave = 0
        self._unused_turns = 0
        self._poked = asyncio.Event()
        self._adjusting = asyncio.Lock()
        self._context = contextvars.copy_context()

    @property
    def consuming(self) -> bool:
        return all(subscription.active for subscription in self._subscriptions.values())

    def poke(self) -> None:
        self._poked.set()

    async def keep(self) -> None:
        while True:
            self._poked.clear()
            try:
                await self.adjust()
                pause = await self._pull()
            except ReachError as error:
                log.debug("cannot take tasks", capability=self.station.name, reason=error.message)
                pause = 0.5
            await wait(self._poked, RECHECK if pause is None else pause)

    async def adjust(self) -> None:
        """Consume from exactly the queues that the station's state calls for."""
        async with self._adjusting:
            station = self.station
            before, self._prefetch = self._prefetch, self._fitting_prefetch()
            resized = before != self._prefetch
            wanted = {} if station.halted or station.policy.rate or not self._prefetch else station.queues()
            for queue in [queue for queue in self._subscriptions if resized or queue not in wanted]:
                await self._subscriptions.pop(queue).cancel()
            # Only now, or the broker would push them straight back.
            while self._waiting and not self._subscriptions:
                self._waiting.pop()[2].requeue()
            arguments = {"x-priority": 10} if station.policy.preferred else None
            for queue, layout in wanted.items():
                if queue not in self._subscriptions:
                    consumer = Consumer(layout, self._accept, self._prefetch, arguments)
                    self._subscriptions[queue] = await self._link.transport.subscribe(consumer)
            self._fill_slots()

    def _fitting_prefetch(self) -> int:
        """A run whose message the broker no longer counts, as after a reconnect, still takes a slot.

        So does one whose consumer the broker has cancelled, as RabbitMQ 4.3 does at the consumer timeout.
        A full prefetch would then hold tasks here while other workers are idle.
        """
        slots = self.station.policy.concurrency
        if self.station.backlog.shedding:
            # Most messages now end unstarted. With some in hand, a slot need not wait for the next that can run.
            return slots * SHEDDING_PREFETCH
        if not self._waiting and self._prefetch == slots:
            return slots
        room = slots - sum(not (delivery.in_prefetch or job.done()) for job, delivery in self.jobs.items())
        crowded, ample = self._waiting and room < self._prefetch, room >= min(slots, 2 * self._prefetch)
        return room if crowded or ample else self._prefetch

    def _accept(self, delivery: Delivery) -> None:
        heapq.heappush(self._waiting, (-(delivery.message.priority or 0), next(self._arrivals), delivery))
        self._fill_slots()

    def _fill_slots(self) -> None:
        station = self.station
        while self._waiting and station.busy < station.policy.concurrency and self._in_wave < self._wave:
            if station.halted:
                self.poke()
                return
            if (delivery := heapq.heappop(self._waiting)[2]).held:
                self._start(delivery)
                self._in_wave += 1
                if self._in_wave == self._wave:
                    self._next_wave(WAVE_TURNS)

    def _next_wave(self, turns: int) -> None:
        if turns:
            asyncio.get_running_loop().call_soon(self._next_wave, turns - 1)
        else:
            self._in_wave = 0
            self._fill_slots()

    def _start(self, delivery: Delivery) -> None:
        self.station.busy += 1
        self._slots.add(delivery)
        execution = self.executor.execute(delivery, needs_no_slot=partial(self._free_slot, delivery))
        job = asyncio.create_task(execution, context=self._context.copy())
        self.jobs[job] = delivery
        if (breaker := self.station.breaker).open:
            # Its one trial. Until that has ended the station is halted again.
            breaker.trying = True
            job.add_done_callback(lambda _: setattr(breaker, "trying", False))
            self.station.on_change()
        job.add_done_callback(self._ended)

    def _ended(self, job: asyncio.Task[bool]) -> None:
        if self.station.policy.rate and not job.cancelled() and not job.exception() and not job.result():
            self._unused_turns += 1
        self._free_slot(self.jobs.pop(job))
        if not self._subscriptions:
            self.poke()

    def _free_slot(self, delivery: Delivery) -> None:
        if delivery in self._slots:
            self._slots.remove(delivery)
            self.station.busy -= 1
            self._fill_slots()

    async def _pull(self) -> float | None:
        """Pull what may start now. Gives the time until the next look, or None if nothing is due."""
        station, transport = self.station, self._link.transport
        free = station.policy.concurrency - station.busy
        if station.halted or not (interval := station.policy.interval) or free <= 0:
            return None
        # The rate is one of runs. Otherwise a backlog of overdue tasks would take every turn.
        if unused := self._unused_turns:
            self._unused_turns = 0
            await station.site.store.return_turns(f"rate:{station.name}", interval * unused)
        depths = {queue: depth.ready for queue in station.queues() if (depth := await transport.depth(queue))}
        if not (count := min(free, sum(depths.values()))):
            return IDLE_POLL
        count, pause = await station.site.store.take_turns(f"rate:{station.name}", interval, count)
        # In proportion to their depths, so that neither the lane nor the shared queue starves.
        for queue in random.sample(list(depths), count, counts=list(depths.values())):
            if delivery := await transport.pull(queue):
                if station.halted:
                    delivery.requeue()
                else:
                    self._start(delivery)
        return pause
