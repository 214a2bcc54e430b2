"""Durable handlers in real workers, on each store, with a broker in memory."""

from contextlib import AsyncExitStack

import pytest

from reach_mq import Agent, Client, Status
from reach_mq.execution.durable import idling
from reach_mq.settings import Settings
from reach_mq.store import settling
from reach_mq.transport.memory import BROKERS
from reach_mq.worker.runtime import WorkerRuntime
from tests.support import eventually


class Site:
    """`agent` is for the test to give capabilities. `did` is for those to note their effects in."""

    def __init__(self, where):
        self.where = where
        self.agent, self.did, self.events = Agent("site", calls=["*"]), [], []
        self.client, self.workers = Client(**where), []

    def durable(self, name="job", agent=None, **options):
        return (agent or self.agent).capability(name, **{"durable": True, "backoff": 0, **options})

    def effect(self, name, *outcomes):
        """A function for a step. Each call gives or raises the next of `outcomes`, and then the last again."""

        async def function():
            outcome = outcomes[min(self.did.count(name), len(outcomes) - 1)] if outcomes else name
            self.did.append(name)
            if isinstance(outcome, BaseException):
                raise outcome
            return outcome

        return function

    def capability(self, name, *outcomes, **options):
        """As `effect`, for a child."""
        effect = self.effect(name, *outcomes)

        @self.agent.capability(name, **{"backoff": 0, **options})
        async def handler(n: int = 0):
            return await effect()

    async def start(self, *agents):
        where = self.where
        settings = Settings.load(url=where["url"], store_url=where["store"], namespace=where["namespace"])
        worker = WorkerRuntime(agents or [self.agent], settings, grace=1)
        worker.event_listeners.append(self.events.append)
        self.workers.append(await worker.__aenter__())
        self.store = await self.client._backend.fabric.store()
        return self.client

    async def stop(self):
        while self.workers:
            await self.workers.pop().__aexit__()

    async def submit(self, name="job", params=None, **options):
        if not self.workers:
            await self.start()
        return await self.client.submit(name, params, **options)

    async def run(self, name="job", params=None, **options):
        return await (await self.submit(name, params, **options)).result(30)

    async def suspended(self, task, on=None):
        """Returns when it is parked, and nothing is on its way to wake it."""

        async def parked():
            record = await self.store.record(task.id)
            assert not record.reply, record.reply
            is_parked = record.status is Status.WAITING and record.parking and record.parking.until != 0
            return is_parked and (on is None or on in record.parking.on)

        await eventually(parked)

    async def settle(self, task_id, result=None, *, happened=True, step=None):
        return await self.store.change(settling.settle, task_id, step, happened, result)

    async def undone(self, task):
        async def done():
            return (await self.store.record(task.id)).journal.undoing == "done"

        await eventually(done)


@pytest.fixture(params=["sqlite", "redis", "postgres"])
async def site(request, namespace, url_of_store, monkeypatch):
    monkeypatch.setattr(idling, "LINGER", 0.05)
    monkeypatch.setattr(idling, "LINGER_FOR_CHILDREN", 0.1)
    store = url_of_store(request.param)
    async with AsyncExitStack() as stack:
        site = Site({"url": f"memory://{namespace}", "store": store, "namespace": namespace})
        stack.callback(BROKERS.pop, namespace, None)
        stack.push_async_callback(site.client.close)
        stack.push_async_callback(site.stop)
        yield site
