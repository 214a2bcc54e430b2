"""Brings one capability's messages to its executor, as far as its state, slots and rate allow."""

from __future__ import annotations

import asyncio
import contextvars
import heapq
import itertools
import random
from functools import partial

from reach_mq.background import until_next_tick, wait
from reach_mq.execution.backlog import Backlog
from reach_mq.execution.executor import Executor
from reach_mq.protocol.errors import ReachError
from reach_mq.protocol.log import get_logger
from reach_mq.store.base import Store
from reach_mq.transport.base import Consumer, Delivery, Subscription, Transport
from reach_mq.worker.availability import Availability

log = get_logger("reach_mq.worker")
IDLE_POLL = 0.1
SHEDDING_PREFETCH = 4  # times the slots
# Tasks that start together also end together, and their producer idles meanwhile. So they start in waves,
# each about as many iterations of the loop after the last as a quick task needs to reach its reply.
WAVE, ITERATIONS_BETWEEN_WAVES = 32, 10


class Intake:
    """The broker pushes messages. Under a rate they are pulled one by one instead,
    so that what must wait does so in the queue, in order of priority."""

    def __init__(
        self,
        executor: Executor,
        availability: Availability,
        backlog: Backlog,
        transport: Transport,
        store: Store,
    ) -> None:
        self.capability, self.health, self.availability = executor.capability, executor.health, availability
        self._executor, self._backlog, self._transport, self._store = executor, backlog, transport, store
        self._policy = self.capability.policy
        #: The asyncio task in which each delivery is being executed.
        self.executions: dict[asyncio.Task[bool], Delivery] = {}
        self.slots_taken: set[Delivery] = set()
        self._prefetch = self._policy.concurrency
        self._subscriptions: dict[str, Subscription] = {}
        # The shared queue and the lane each push as many messages as there are slots, so some must wait here.
        # This is a heap, by priority and then by arrival.
        self._waiting: list[tuple[int, int, Delivery]] = []
        backlog.waiting_here = self._waiting
        self._arrivals = itertools.count()
        self._wave = max(WAVE, self._prefetch // 4)
        self._in_wave = 0
        self._unused_rate_turns = 0
        self._poked, self._is_resting = asyncio.Event(), False
        self._adjusting = asyncio.Lock()
        self._context = contextvars.copy_context()
        self._context.run(executor.prepare_context)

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
                log.debug("cannot take tasks", capability=self.capability.name, reason=error.message)
                pause = 0.5
            self._is_resting = pause is None and self._has_nothing_to_watch()
            await wait(
                self._poked, None if self._is_resting else until_next_tick() if pause is None else pause
            )

    def _has_nothing_to_watch(self) -> bool:
        """Whether `keep` may sleep until it is poked. A new task and a change of state both poke it."""
        is_idle = not self.executions and self._prefetch == self._policy.concurrency
        return is_idle and bool(self._subscriptions) and not self.availability.shutdown.begun

    async def adjust(self) -> None:
        """Consume from exactly the queues that the capability's state calls for."""
        async with self._adjusting:
            before, self._prefetch = self._prefetch, self._fitting_prefetch()
            resized = before != self._prefetch
            uses_consumers = (
                self._prefetch > 0 and not self._policy.rate and not self.availability.why_halted()
            )
            wanted = self.availability.queues() if uses_consumers else {}
            for queue in [queue for queue in self._subscriptions if resized or queue not in wanted]:
                await self._subscriptions.pop(queue).cancel()
            # These go back only after the consumers are gone, or the broker would push them to us again.
            while self._waiting and not self._subscriptions:
                *_, delivery = self._waiting.pop()
                delivery.requeue()
            arguments = {"x-priority": 10} if self._policy.preferred else None
            for queue, layout in wanted.items():
                if queue not in self._subscriptions:
                    consumer = Consumer(layout, self._accept, self._prefetch, arguments)
                    self._subscriptions[queue] = await self._transport.subscribe(consumer)
            self._fill_slots()

    def _fitting_prefetch(self) -> int:
        """The prefetch to ask for: the slots, less the runs whose messages the broker no longer counts.

        It stops counting them after a reconnect, or when it cancels a consumer, as RabbitMQ 4.3 does at the
        consumer timeout. A full prefetch would then hold tasks here while other workers are idle.
        """
        slots = self._policy.concurrency
        if self._backlog.shedding:
            # Most messages now end unstarted. With some in hand, a slot need not wait for the next that can run.
            return slots * SHEDDING_PREFETCH
        if not self._waiting and self._prefetch == slots:
            return slots
        uncounted = sum(not (each.in_prefetch or task.done()) for task, each in self.executions.items())
        room = slots - uncounted
        # A change of prefetch restarts the consumers, so it is made only when it matters.
        holds_too_many = self._waiting and room < self._prefetch
        has_much_more_room = room >= min(slots, 2 * self._prefetch)
        return room if holds_too_many or has_much_more_room else self._prefetch

    def _accept(self, delivery: Delivery) -> None:
        if self._is_resting:
            self.poke()
        heapq.heappush(self._waiting, (-(delivery.message.priority or 0), next(self._arrivals), delivery))
        self._fill_slots()

    def _fill_slots(self) -> None:
        slots = self._policy.concurrency
        while self._waiting and len(self.slots_taken) < slots and self._in_wave < self._wave:
            if self.availability.why_halted():
                self.poke()
                return
            _, _, delivery = heapq.heappop(self._waiting)
            if delivery.held:
                self._start(delivery)
                self._in_wave += 1
                if self._in_wave == self._wave:
                    self._next_wave(ITERATIONS_BETWEEN_WAVES)

    def _next_wave(self, iterations: int) -> None:
        if iterations:
            asyncio.get_running_loop().call_soon(self._next_wave, iterations - 1)
        else:
            self._in_wave = 0
            self._fill_slots()

    def _start(self, delivery: Delivery) -> None:
        self.slots_taken.add(delivery)
        work = self._executor.execute(delivery, free_slot=partial(self._free_slot, delivery))
        execution = asyncio.create_task(work, context=self._context.copy())
        self.executions[execution] = delivery
        if recycling := self.availability.recycling:
            recycling.reserve(execution)
        if self.health.breaker_open:
            # This task is the breaker's trial. No other is started until it has ended.
            execution.add_done_callback(lambda _: self.health.end_trial())
            self.health.begin_trial()
        execution.add_done_callback(self._ended)

    def _ended(self, execution: asyncio.Task[bool]) -> None:
        delivery = self.executions.pop(execution)
        if execution.cancelled():
            delivery.requeue()  # the worker stops, and had no time left to settle it
        elif error := execution.exception():
            log.error("a task's execution failed", exc_info=error)
            asyncio.get_running_loop().call_later(1, delivery.requeue)  # at once, the message would spin
        elif self._policy.rate and not execution.result():
            self._unused_rate_turns += 1
        self._free_slot(delivery)
        if not self._subscriptions:
            self.poke()

    def _free_slot(self, delivery: Delivery) -> None:
        if delivery in self.slots_taken:
            self.slots_taken.remove(delivery)
            self._fill_slots()

    async def _pull(self) -> float | None:
        """Pull what may start now. Gives the time until the next look, or None if nothing is due."""
        free, rate = self._policy.concurrency - len(self.slots_taken), f"rate:{self.capability.name}"
        if self.availability.why_halted() or not (interval := self._policy.interval) or free <= 0:
            return None
        # The rate limits runs, so a task that ended unstarted gives its turn back.
        # Otherwise a backlog of overdue tasks would take every turn.
        if unused := self._unused_rate_turns:
            self._unused_rate_turns = 0
            await self._store.return_turns(rate, interval * unused)
        queues = self.availability.queues()
        depths = {queue: depth.ready for queue in queues if (depth := await self._transport.depth(queue))}
        if not (count := min(free, sum(depths.values()))):
            return IDLE_POLL
        count, pause = await self._store.take_turns(rate, interval, count)
        # The queues are drawn in proportion to their depths, so that neither of them starves.
        for queue in random.sample(list(depths), count, counts=list(depths.values())):
            if delivery := await self._transport.pull(queue):
                if self.availability.why_halted():
                    delivery.requeue()
                else:
                    self._start(delivery)
        return pause
