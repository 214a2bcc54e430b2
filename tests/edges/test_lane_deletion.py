"""A pool returns at the worst moment: while another worker deletes its lane."""

import asyncio

import pytest

from reach_mq.transport.amqp.transport import AmqpTransport
from reach_mq.transport.base import Message
from reach_mq.worker import janitor
from tests.support import eventually
from tests.support.fleet import echo_agent


@pytest.fixture(autouse=True)
def hasty_janitor(monkeypatch):
    monkeypatch.setattr(janitor, "LINGER", 0)
    monkeypatch.setattr(janitor, "ROUND", 0.2)


class Held:
    """Holds the first call of a transport's method until `go` is set."""

    def __init__(self, monkeypatch, name):
        self.reached, self.go, self.done = asyncio.Event(), asyncio.Event(), asyncio.Event()
        method = getattr(AmqpTransport, name)

        async def held(*args):
            monkeypatch.setattr(AmqpTransport, name, method)
            self.reached.set()
            await self.go.wait()
            try:
                return await method(*args)
            finally:
                self.done.set()

        monkeypatch.setattr(AmqpTransport, name, held)


@pytest.mark.parametrize("lane_has", ["a waiting task", "a running task", "nothing"])
async def test_a_deletion_that_comes_late_loses_nothing(fleet, monkeypatch, lane_has):
    finish, deletion = asyncio.Event(), Held(monkeypatch, "delete_if_idle")
    await fleet.start(echo_agent("bystander", capability="other"))
    await fleet.stop(await fleet.start(echo_agent()))
    await deletion.reached.wait()

    back = await fleet.start(echo_agent(work=lambda _: finish.wait()))
    if lane_has == "a waiting task":
        await fleet.pause()
    task = None if lane_has == "nothing" else await fleet.client.submit("echo", agent="echo")
    if lane_has == "a running task":
        await eventually(lambda: back.ran)
    deletion.go.set()
    await deletion.done.wait()

    assert await fleet.depth("cap.echo@echo@1") == (1 if lane_has == "a waiting task" else 0)
    finish.set()
    await fleet.resume()
    assert (await (task or await fleet.client.submit("echo", agent="echo")).result(30)).ok
    assert "echo@echo@1" in await (await fleet.fabric.store()).entries("lanes")


async def test_a_worker_that_starts_slowly_finds_its_lane_deleted_and_goes_on(fleet, monkeypatch):
    await fleet.start(echo_agent("bystander", capability="other"))
    subscribe = AmqpTransport.subscribe

    async def lane_is_gone():
        return await fleet.depth("cap.echo@echo@1") is None

    async def slowly(transport, consumer):
        if consumer.prefetch == 3:
            monkeypatch.setattr(AmqpTransport, "subscribe", subscribe)
            await eventually(lane_is_gone)
        return await subscribe(transport, consumer)

    monkeypatch.setattr(AmqpTransport, "subscribe", slowly)
    await fleet.start(echo_agent(concurrency=3))
    assert (await fleet.client.call("echo", agent="echo", timeout=30)).ok
    assert "echo@echo@1" in await (await fleet.fabric.store()).entries("lanes")


@pytest.fixture
def quorum(monkeypatch):
    monkeypatch.setenv("REACH_QUEUE_TYPE", "quorum")


async def test_a_quorum_lane_is_kept_and_what_comes_late_still_runs(quorum, fleet, monkeypatch):
    unbinding = Held(monkeypatch, "unbind")
    unbinding.go.set()
    staying = await fleet.start(echo_agent(version="2"))
    await fleet.stop(await fleet.start(echo_agent(version="1")))
    await unbinding.done.wait()

    lane = fleet.fabric.topology.lane_queue("echo", "echo@1")
    assert await fleet.fabric.transport.publish(Message("", lane, b'{"params": {"n": 7}}'))
    await eventually(lambda: staying.ran == [7])
    assert await fleet.depth("cap.echo@echo@1") == 0
