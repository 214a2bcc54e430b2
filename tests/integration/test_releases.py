"""Weights, canary releases, rolling upgrades, and the lanes that they leave behind."""

import asyncio
import json
import random
from collections import Counter

import pytest

from reach_mq import Client
from reach_mq.admin.controls import set_weight, shares
from reach_mq.worker import janitor
from tests.support import eventually
from tests.support.fleet import by_pool, echo_agent, more

STUCK_CANARY = """
import asyncio
from reach_mq import Agent

agent = Agent("echo", "2", weight=100)

@agent.capability("echo", concurrency=2)
async def echo(n: int = 0) -> int:
    await asyncio.Event().wait()
"""


@pytest.fixture(autouse=True)
def fixed_dice(monkeypatch):
    """By chance alone, one run in a thousand would miss 80/20 by three points."""
    monkeypatch.setattr("reach_mq.directory.roster.random", random.Random(1))


def ran_once_each(replies, *agents):
    return Counter(n for agent in agents for n in agent.ran) == Counter(range(len(replies)))


@pytest.mark.in_memory
async def test_80_20_holds_within_three_points(fleet):
    await fleet.start(echo_agent(version="1", weight=80), echo_agent(version="2", weight=20))
    assert by_pool(await fleet.calls(2000))["echo@2"] / 2000 == pytest.approx(0.2, abs=0.03)


async def test_delayed_tasks_follow_the_weights(fleet):
    await fleet.start(echo_agent(version="1", weight=90), echo_agent(version="2", weight=10))
    tasks = [await fleet.client.submit("echo", {"n": n}, delay=0.1) for n in range(200)]
    assert by_pool([await task.result(30) for task in tasks])["echo@2"] / 200 == pytest.approx(0.1, abs=0.07)


async def test_a_new_client_follows_the_weights_from_its_first_call(fleet, monkeypatch):
    await fleet.start(
        echo_agent(version="1", weight=0.001, preferred=True), echo_agent(version="2", weight=1e6)
    )
    monkeypatch.setattr(type(fleet.fabric.transport), "echo_time", 15)  # so that a busy machine is in time
    async with Client(**fleet.where) as newcomer:
        assert (await newcomer.call("echo")).agent == "echo@2"


@pytest.mark.in_memory
async def test_changing_weights_under_load_loses_and_repeats_nothing(fleet):
    v1, v2 = echo_agent(version="1", weight=80), echo_agent(version="2", weight=20)
    await fleet.start(v1, v2)
    async with fleet.load() as replies:
        for weight, share in ((720, 0.9), (0, 0), (80, 0.5)):
            await set_weight(fleet.fabric, "echo@2", weight)
            await eventually(lambda share=share: shares(fleet.fabric)[1].share == share)
            await more(replies, 100)
            assert by_pool(await more(replies, 300))["echo@2"] / 300 == pytest.approx(share, abs=0.15)
    assert by_pool(replies).total() == len(replies)
    assert ran_once_each(replies, v1, v2)


async def test_weight_0_is_a_full_rollback(fleet):
    gate = asyncio.Event()
    v2 = echo_agent(version="2", weight=100, work=lambda _: gate.wait(), concurrency=2)
    await fleet.start(echo_agent(version="1"), v2)
    backlog = [await fleet.client.submit("echo", {"n": n}) for n in range(60)]
    await eventually(lambda: len(v2.ran) == 2)
    assert await fleet.depth("cap.echo@echo@2") > 10

    printed = await fleet.reach("weight", "echo@2", "0", "--json")
    assert [(each["pool"], each["share"]) for each in json.loads(printed.stdout)] == [
        ("echo@1", 1),
        ("echo@2", 0),
    ]
    gate.set()
    assert by_pool([await task.result(30) for task in backlog]) == {"echo@1": 58, "echo@2": 2}
    assert by_pool(await fleet.calls(100)) == {"echo@1": 100}
    assert (await fleet.client.call("echo", agent="echo@2")).agent == "echo@2"


@pytest.mark.in_memory
async def test_a_failing_pools_share_falls_by_itself(fleet):
    async def mostly_fail(n):
        if n % 10:
            raise ValueError("a bad release")

    await fleet.start(
        echo_agent(version="1"), echo_agent(version="2", weight=100, work=mostly_fail, breaker=None)
    )
    assert [each.share for each in shares(fleet.fabric)] == [0.5, 0.5]
    async with fleet.load() as replies:
        await eventually(lambda: shares(fleet.fabric)[1].share < 0.2, longest_pause=0.01)
        await more(replies, 50)
        later = await more(replies, 400)
    assert 0 < sum(reply.agent == "echo@2" for reply in later) < 400 * 0.3


async def test_a_killed_canary_strands_nothing(fleet, reach, tmp_path):
    v1 = await fleet.start(echo_agent(version="1"))
    (tmp_path / "canary.py").write_text(STUCK_CANARY)
    canary = reach.spawn("worker", "canary.py")
    await eventually(lambda: "echo@2" in fleet.states(), timeout=60)
    tasks = [await fleet.client.submit("echo", {"n": n}) for n in range(400)]
    assert await fleet.depth("cap.echo@echo@2") > janitor.BATCH

    canary.kill()
    tasks += [await fleet.client.submit("echo", {"n": n}) for n in range(400, 440)]  # it is not missed yet
    replies = [await task.result(90) for task in tasks]
    assert by_pool(replies) == {"echo@1": 440}
    assert ran_once_each(replies, v1)


@pytest.mark.parametrize(
    "options", [{}, {"weight": 50}, {"agent": "echo"}], ids=["shared", "weighted", "directed"]
)
async def test_a_rolling_upgrade_under_load_fails_no_call(fleet, options):
    def instance(version):
        return echo_agent(
            version=version, weight=options.get("weight"), work=lambda _: asyncio.sleep(0.01), concurrency=4
        )

    old, new = [instance("1"), instance("1")], [instance("2"), instance("2")]
    await fleet.start(*old)
    async with fleet.load(32, agent=options.get("agent")) as replies:
        for leaving, coming in zip(old, new, strict=True):
            await more(replies, 50)
            await fleet.start(coming)
            await more(replies, 50)
            await fleet.stop(leaving)
        await more(replies, 50)
    assert by_pool(replies).keys() == {"echo@1", "echo@2"}
    assert ran_once_each(replies, *old, *new)


async def test_a_task_directed_at_a_pool_that_is_gone_waits_for_it(fleet, monkeypatch):
    monkeypatch.setattr(janitor, "LINGER", 1)
    other, wanted = echo_agent("other"), echo_agent("wanted")
    await fleet.start(other, wanted)
    await (await fleet.fabric.store()).put("paused", "echo", True)
    await eventually(lambda: set(fleet.states().values()) == {"paused"})
    task = await fleet.client.submit("echo", agent="wanted")
    await fleet.stop(wanted)
    await (await fleet.fabric.store()).put("paused", "echo", None)

    async def deleted():
        return await fleet.depth("cap.echo@wanted@1") is None

    await eventually(deleted)
    await fleet.start(echo_agent("wanted"))
    assert (await task.result(30)).agent == "wanted@1"
    assert other.ran == []


async def test_deploys_leave_no_lanes_behind(fleet, broker, namespace, monkeypatch):
    monkeypatch.setattr(janitor, "LINGER", 1)
    current = await fleet.start(echo_agent(version="0", capability="dropped"))
    for version in range(1, 11):
        previous, current = current, await fleet.start(echo_agent(version=str(version)))
        await fleet.stop(previous)
    store = await fleet.fabric.store()

    async def tidy():
        return list(await store.entries("lanes")) == ["echo@echo@10"]

    await eventually(tidy)
    queues = await asyncio.to_thread(broker.names, "queues", namespace)
    assert [name for name in queues if "@" in name] == [f"{namespace}.cap.echo@echo@10"]


async def test_a_lane_with_tasks_is_kept_while_nobody_can_run_them(fleet, monkeypatch):
    monkeypatch.setattr(janitor, "LINGER", 0)
    gone = await fleet.start(echo_agent(version="1"), echo_agent("bystander", capability="other"))
    await (await fleet.fabric.store()).put("paused", "echo", True)
    await eventually(lambda: fleet.states() == {"echo@1": "paused"})
    task = await fleet.client.submit("echo", agent="echo")
    await fleet.stop(gone)
    await fleet.stop(await fleet.start(echo_agent(version="empty")))

    async def swept():
        return await fleet.depth("cap.echo@echo@empty") is None

    await eventually(swept)
    assert await fleet.depth("cap.echo@echo@1") == 1
    await (await fleet.fabric.store()).put("paused", "echo", None)
    await fleet.start(echo_agent(version="2"))
    assert (await task.result(30)).agent == "echo@2"
