"""Processes that share one thread and a clock which skips to the next timer.

Each has an event loop of its own. One that is killed is never stepped again, so no `finally` of it runs.
"""

import asyncio
import heapq
import inspect
import math
import os
import random
import time
from contextlib import contextmanager

import pytest

from reach_mq.client import requests
from reach_mq.directory.roster import Roster
from reach_mq.protocol.messages import Request
from reach_mq.worker import runtime
from reach_mq.worker.lease import Lease

EPOCH = 1_750_000_000.0
FULL = 10**6  # more messages than any consumer may hold
TURN = 0.0001  # seconds that pass with each turn of a loop


class Process(asyncio.BaseEventLoop):
    def __init__(self, machine):
        super().__init__()
        self.machine, self.alive, self.frozen_until, self.was_frozen = machine, True, 0, False
        self.transports = []
        self.set_exception_handler(self._note)

    def _note(self, _, context):
        if self.alive:
            self.machine.errors.append(f"{context['message']}: {context.get('exception')!r}")

    def _write_to_self(self):
        """No other thread has to wake it."""

    @property
    def due(self):
        soonest = 0 if self._ready else self._scheduled[0].when() if self._scheduled else math.inf
        return max(soonest, self.frozen_until)

    def step(self):
        while self._scheduled and self._scheduled[0].when() <= self.machine.now:
            self._ready.append(heapq.heappop(self._scheduled))
        was_alive = self.alive
        asyncio._set_running_loop(self)
        try:
            for _ in range(len(self._ready)):
                if self.alive == was_alive and not (handle := self._ready.popleft()).cancelled():
                    handle._run()
        finally:
            asyncio._set_running_loop(None)

    def kill(self):
        """The broker notices at once, and the store when the lease has run out."""
        self.alive = False
        for transport in self.transports:
            for each in transport.subscriptions:
                each.queue.consumers.remove(each)
                if each.queue.spec.exclusive:
                    transport.broker.delete(each.queue.spec.name)
            transport.subscriptions.clear()
            _hand_back(transport)

    def freeze(self, seconds):
        """The broker gives its tasks to others meanwhile, as after missed heartbeats."""
        self.frozen_until, self.was_frozen = self.machine.now + seconds, True
        for transport in self.transports:
            for each in transport.subscriptions:
                if ".cap." in each.queue.spec.name:
                    each.unacked += FULL
                    self.call_later(seconds, _make_room, transport, each)
            _hand_back(transport)


def _make_room(transport, subscription):
    subscription.unacked -= FULL
    transport.broker.dispatch(subscription.queue)


def _hand_back(transport):
    for delivery in sorted(transport.held, key=lambda each: each._entry[:2]):
        delivery.requeue()


class Machine:
    def __init__(self, seed):
        self.now, self.random, self.processes, self.errors = 0.0, random.Random(seed), [], []

    def spawn(self, work):
        self.processes.append(process := Process(self))
        process.main = process.create_task(work)
        return process

    def run(self, work):
        main = self.spawn(work).main
        while not main.done():
            dues = [(each.due, each) for each in self.processes if each.alive]
            self.now = max(self.now + TURN, min(due for due, _ in dues))
            self.random.choice([each for due, each in dues if due <= self.now]).step()
        return main.result()

    def clear_up(self):
        """Let every coroutine end, or the collector would complain of it in some later test."""
        for process in self.processes:
            process.kill()
        for process in self.processes:
            while tasks := asyncio.all_tasks(process):
                for task in tasks:
                    # One that is cancelled before it has begun would leave its arguments unawaited.
                    if inspect.getcoroutinestate(task.get_coro()) != inspect.CORO_CREATED:
                        task.cancel()
                self.now += 1
                process.step()
            process.step()
        for process in self.processes:
            process.close()


class LeaseOnTheLoop(Lease):
    """A thread would neither keep to the machine's time nor die with its process."""

    async def take(self):
        self._renew()
        self.takes_over_from = self._clock() + self._period
        self._renewing = asyncio.create_task(self._keep_renewing())

    async def _keep_renewing(self):
        while True:
            await asyncio.sleep(self._period)
            self._try_to_renew()

    async def give_up(self, still_needed):
        while still_needed():
            await asyncio.sleep(self._period)
        self._renewing.cancel()
        self.end_in(0)


@contextmanager
def simulated(seed):
    """Gives a `Machine`, and a `MonkeyPatch` that lasts as long."""
    machine, chance = Machine(seed), random.Random(seed)
    clocks = {time.monotonic: lambda: machine.now, time.time: lambda: EPOCH + machine.now}
    with pytest.MonkeyPatch.context() as patch:
        for real, ours in clocks.items():
            patch.setattr(time, real.__name__, ours)
        patch.setattr(time, "time_ns", lambda: int(time.time() * 1e9))
        patch.setattr(os, "urandom", chance.randbytes)
        patch.setattr(os, "getpid", lambda: 1)
        patch.setattr(random, "random", chance.random)
        patch.setattr(runtime, "Lease", LeaseOnTheLoop)
        # These have the real clocks as their defaults.
        for function in (Lease.__init__, Roster.__init__, Request.seconds_left):
            patch.setattr(function, "__defaults__", (clocks[function.__defaults__[0]],))
        for function in (runtime.WorkerRuntime.__init__, requests.build_request):
            patch.setitem(function.__kwdefaults__, "clock", clocks[function.__kwdefaults__["clock"]])
        try:
            yield machine, patch
        finally:
            machine.clear_up()
