"""A worker with many capabilities does their chores in turns, and none of them is left out."""

import asyncio
import time
from collections import Counter
from types import SimpleNamespace

from reach_mq import Agent
from reach_mq.protocol.messages import Request
from reach_mq.transport.amqp import declaring
from reach_mq.worker import presence, supervisor
from tests.support import eventually
from tests.support.fleet import echo_agent


def many(count):
    async def nothing() -> None:
        pass

    agent = Agent("many")
    for number in range(count):
        agent.capability(f"c{number}")(nothing)
    return agent


async def test_what_all_queues_share_is_not_declared_for_each(fleet, monkeypatch):
    declared, declare = Counter(), declaring._declare

    def counting(channel, part):
        declared[getattr(part, "name", None)] += 1
        return declare(channel, part)

    monkeypatch.setattr(declaring, "_declare", counting)
    await fleet.start(many(30))
    assert declared[fleet.fabric.topology.tasks] < 30
    assert all(reply.ok for reply in await asyncio.gather(*(fleet.client.call(f"c{n}") for n in range(30))))


async def test_each_capability_gets_its_binding_back_in_its_turn(fleet, monkeypatch):
    monkeypatch.setattr(presence, "REGISTERED_AGAIN", 2)
    worker = fleet.workers[await fleet.start(many(5))]
    names = [f"c{number}" for number in range(5)]
    for name in names:
        await fleet.fabric.transport.unbind(fleet.fabric.topology.name_binding(name, name))
    for _ in range(3):
        await worker._presence.register_again()
    for name in names:
        await fleet.publish(name)


async def test_every_running_task_is_audited_in_its_turn(fleet, monkeypatch):
    monkeypatch.setattr(supervisor, "MOST_AUDITED", 2)
    agent = await fleet.start(echo_agent(work=lambda _: asyncio.Event().wait()))
    tasks = [await fleet.client.submit("echo", {"n": n}) for n in range(3)]
    await eventually(lambda: len(agent.ran) == 3)
    await (await fleet.fabric.store()).cancel(
        tasks[-1].id
    )  # in the store alone, as if the broadcast were lost
    await eventually(lambda: len(fleet.workers[agent].attempts) == 2)
    await asyncio.gather(*(task.cancel() for task in tasks))


async def test_new_tasks_do_not_keep_an_old_one_from_being_audited(fleet, monkeypatch):
    monkeypatch.setattr(supervisor, "MOST_AUDITED", 1)
    now, store = time.monotonic(), await fleet.fabric.store()

    def running(began, audited_at):
        request = Request(capability="echo")
        return SimpleNamespace(
            request=request, began=began, audited_at=audited_at, own_outcome=None, interruption=None
        )

    old, new = running(now - 100, now - 50), running(now - 2, 0.0)
    await supervisor.audit([new, old], store)
    assert (old.audited_at > now - 50, new.audited_at) == (True, 0)
