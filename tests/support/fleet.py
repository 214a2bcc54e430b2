"""Workers that come and go in the test's own process, and a client that watches them."""

import asyncio
import json
from collections import Counter
from contextlib import asynccontextmanager

import pytest

from reach_mq import Agent, Client
from reach_mq.admin import controls
from reach_mq.settings import Settings
from reach_mq.transport.amqp.transport import AmqpTransport
from reach_mq.transport.base import Message, Refused
from reach_mq.worker.runtime import WorkerRuntime
from tests.support.clock import SkippingClock
from tests.support.waiting import eventually


def echo_agent(
    name="echo", version="1", *, capability="echo", work=None, weight=None, standby=False, **options
):
    """It awaits `work(n)`, if given, and answers `n`. `agent.ran` lists every `n` that it began."""
    agent = Agent(name, version, weight=weight, standby=standby)
    agent.ran = []

    @agent.capability(capability, **options)
    async def echo(n: int = 0) -> int:
        """Give back the number."""
        agent.ran.append(n)
        if work:
            await work(n)
        return n

    return agent


def by_pool(replies):
    """How many each pool answered. All must have succeeded."""
    assert [reply.error for reply in replies if not reply.ok] == []
    return Counter(reply.agent for reply in replies)


class Fleet:
    def __init__(self, where, client, reach):
        self.where, self.client, self._reach = where, client, reach
        self.workers, self.events, self.clock = {}, [], SkippingClock()

    async def start(self, *agents):
        """A worker for each. Returns when the client has heard of them."""
        for agent in agents:
            settings = Settings.load(
                url=self.where["url"], store_url=self.where["store"], namespace=self.where["namespace"]
            )
            worker = WorkerRuntime([agent], settings, grace=5, clock=self.clock)
            worker.event_listeners.append(self.events.append)
            self.workers[agent] = await worker.__aenter__()
        await self._settle()
        return agents[0]

    async def stop(self, *agents):
        await asyncio.gather(*(self.workers.pop(agent).__aexit__() for agent in agents))
        await self._settle()

    async def close(self):
        await asyncio.gather(*(worker.__aexit__() for worker in self.workers.values()))

    async def _settle(self):
        wanted = Counter(f"{agent.name}@{agent.version}" for agent in self.workers)
        heard = self.fabric.directory.heard
        await eventually(lambda: Counter(each.heartbeat.agent for each in heard.values()) == wanted)

    @property
    def fabric(self):
        return self.client._backend.fabric

    async def recorded(self, kind):
        """Wait until a worker has had such an event. Unlike a state, that cannot pass between two looks."""
        await eventually(lambda: any(event["kind"] == kind for event in self.events))

    def states(self, capability="echo"):
        return {
            f"{each.agent}@{each.version}": each.state for each in self.fabric.directory.instances(capability)
        }

    async def depth(self, queue):
        """The ready messages of `cap.echo`, say, or None if there is no such queue."""
        depth = await self.fabric.transport.depth(f"{self.where['namespace']}.{queue}")
        return depth and depth.ready

    async def pause(self, capability="echo"):
        """Returns when no worker reads its queue."""
        await controls.set_paused(self.fabric, capability, True)
        queue = self.fabric.topology.shared_queue(capability)

        async def unread():
            return not (await self.fabric.transport.depth(queue)).consumers

        await eventually(unread)

    async def resume(self, capability="echo"):
        await controls.set_paused(self.fabric, capability, False)

    async def publish(self, capability="echo", reply_to=None, **fields):
        """As a producer in another language does."""
        message = Message(
            self.fabric.topology.tasks, capability, json.dumps(fields).encode(), reply_to=reply_to
        )
        assert await self.fabric.transport.publish(message)

    async def calls(self, count, capability="echo", **options):
        items = ({"n": n} for n in range(count))
        return [reply async for reply in self.client.map(capability, items, timeout=120, **options)]

    @asynccontextmanager
    async def load(self, lanes=16, **options):
        """Calls without a break, each with its own `n`. Gives the growing list of replies."""
        replies, numbers, stop = [], iter(range(10**9)), asyncio.Event()

        async def lane():
            while not stop.is_set():
                replies.append(await self.client.call("echo", {"n": next(numbers)}, timeout=60, **options))

        running = asyncio.gather(*(lane() for _ in range(lanes)))
        try:
            yield replies
        finally:
            stop.set()
            await running

    async def reach(self, *args, exit_code=0, **options):
        """Run the command while the workers go on."""
        done = await asyncio.to_thread(self._reach.run, *args, **options)
        assert done.returncode == exit_code, done.stdout + done.stderr
        return done


async def more(replies, count):
    """The next `count` replies of a `load`."""
    start = len(replies)
    await eventually(lambda: len(replies) >= start + count, timeout=90, longest_pause=0.01)
    return replies[start : start + count]


@pytest.fixture
async def fleet(where, reach):
    async with Client(**where) as client:
        fleet = Fleet(where, client, reach)
        yield fleet
        await fleet.close()


@pytest.fixture
def publishes(monkeypatch):
    """Counts by routing key what this process has begun to publish, and under `refused` what was refused."""
    counts, publish = Counter(), AmqpTransport.publish

    async def counting(transport, message):
        counts[message.routing_key] += 1
        try:
            return await publish(transport, message)
        except Refused:
            counts["refused"] += 1
            raise

    monkeypatch.setattr(AmqpTransport, "publish", counting)
    return counts
