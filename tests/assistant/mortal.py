"""A worker that dies just after a given write, without the cost of a process.

It has a thread and an event loop of its own. To die is to block that thread within the write, so nothing of the
worker runs on: no caller hears of the write, and no `finally`, timer or request follows it.
"""

import asyncio
import json
import threading
from collections import Counter
from concurrent.futures import Future

import httpx

from reach_mq.store import rules
from reach_mq.transport import memory
from reach_mq.worker.runtime import WorkerRuntime
from tests.support import eventually

_here = threading.local()


def watch_classes(monkeypatch):
    """Deliveries and HTTP clients are made out of our reach. The thread shows whose they are."""
    ack, send = memory._Delivery.ack, httpx.AsyncClient.send

    def report(what):
        if worker := getattr(_here, "worker", None):
            worker.wrote(what)

    def ack_and_report(delivery):
        was_held = delivery.held
        ack(delivery)
        if was_held:
            report(f"ack {_kind_of(delivery.message)}")

    async def send_and_report(http, request, **options):
        response = await send(http, request, **options)
        report(f"post {request.url.path}")
        return response

    monkeypatch.setattr(memory._Delivery, "ack", ack_and_report)
    monkeypatch.setattr(httpx.AsyncClient, "send", send_and_report)


def _kind_of(message):
    body = json.loads(message.body)
    return f"{body.get('type', 'request')} {body.get('capability', '')}".strip()


class MortalWorker:
    """A write is known by what it is and its count among those, as in `("commit claim", 2)`.

    Commits, publishes, acks and HTTP requests count, and `start` is the moment before the first. Heartbeats,
    events, lease renewals and the janitor's turns come by the clock and change no task, so they do not count.
    """

    def __init__(self, agents, settings, dies_after):
        self.runtime = WorkerRuntime(agents, settings, grace=0)
        self.writes, self._counts, self._dies_after = [], Counter(), dies_after
        self._started, self._done, self.dead = threading.Event(), Future(), False
        self._thread = threading.Thread(target=lambda: asyncio.run(self._work()), daemon=True)

    async def start(self):
        self._thread.start()
        await eventually(lambda: self._started.is_set() or not self._thread.is_alive(), longest_pause=0.01)
        assert self._started.is_set()

    async def catch_up(self):
        """Return once it has reported what it has written so far."""
        reached = threading.Event()
        self._loop.call_soon_threadsafe(reached.set)
        await eventually(lambda: reached.is_set() or self.dead)

    async def be_noticed(self):
        """Do what the store and the broker do about a dead process."""
        lease = self.runtime.lease
        lease._stop.set()  # its thread then ends the lease
        await asyncio.to_thread(lease._thread.join)
        transport = self.runtime.fabric.transport
        for subscription in list(transport.subscriptions):
            await subscription.cancel()
        for delivery in list(transport.held):
            delivery.requeue()

    async def close(self):
        """This lets a dead worker run again so that it can close, so look at everything before."""
        self._done.set_result(None)
        await asyncio.to_thread(self._thread.join)

    def wrote(self, what):
        if self._done.done():
            return
        self._counts[what] += 1
        self.writes.append((what, self._counts[what]))
        if self.writes[-1] == self._dies_after:
            self.dead = True
            self._done.result()

    async def _work(self):
        _here.worker, self._loop = self, asyncio.get_running_loop()
        async with self.runtime:
            self._watch(self.runtime.store, self.runtime.fabric)
            self._started.set()
            await asyncio.wrap_future(self._done)

    def _watch(self, store, fabric):
        commit, publish = store._commit, fabric.transport.publish

        async def commit_singly(changes, *, durable):
            """Changes share a commit only by chance, so a death can come between any two."""
            results = []
            for change in changes:
                counts = change[0] is not rules.take_turns
                if counts and not self.writes:
                    self.wrote("start")
                results += await commit([change], durable=durable)
                if counts:
                    self.wrote(f"commit {change[0].__name__}")
            return results

        async def publish_and_report(message):
            routed = await publish(message)
            if message.exchange != fabric.topology.control and message.routing_key != fabric.topology.events:
                self.wrote(f"publish {_kind_of(message)}")
            return routed

        store._commit, fabric.transport.publish = commit_singly, publish_and_report
