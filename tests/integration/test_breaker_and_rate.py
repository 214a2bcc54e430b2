"""The two things that hold work back: an instance's breaker, and a capability's rate."""

import asyncio
import time

import pytest

from reach_mq import Fail, Retry
from reach_mq.execution import health
from tests.support import eventually
from tests.support.fleet import by_pool, echo_agent


def sick_agent(**options):
    async def work(_):
        if agent.sick:
            raise RuntimeError("the model is not loaded")

    agent = echo_agent("sick", work=work, **options)
    agent.sick = True
    return agent


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(health, "FIRST_PAUSE", 0.5)
    monkeypatch.setattr(health, "LONGEST_PAUSE", 0.5)


@pytest.fixture
def no_trials(monkeypatch):
    monkeypatch.setattr(health, "FIRST_PAUSE", 600)


@pytest.mark.in_memory
async def test_one_failing_instance_of_three_fails_few_tasks_and_works_again_once_healed(fleet, caplog):
    sick = await fleet.start(sick_agent(), echo_agent("one"), echo_agent("two"))
    assert 10 <= sum(not reply.ok for reply in await fleet.calls(2000)) < 40
    assert "breaker opened" in caplog.text
    [found] = await fleet.client.discover()
    assert {each.agent for each in found.instances if not each.healthy} == {"sick"}

    sick.sick = False
    fleet.clock.skip(health.LONGEST_PAUSE)
    async with fleet.load(1) as replies:  # so light that no task ever waits in the queue
        await eventually(lambda: by_pool(replies)["sick@1"] > 10, timeout=60)
    assert fleet.states()["sick@1"] == "serving"


@pytest.mark.parametrize("options", [{}, {"rate": "100/s"}], ids=["pushed", "under a rate"])
async def test_calls_alone_can_close_the_only_breaker(fleet, short_pauses, options):
    sick = await fleet.start(sick_agent(breaker=2, **options))
    await fleet.calls(2)
    await fleet.recorded("breaker_opened")
    sick.sick = False

    async def succeeds():
        return (await fleet.client.call("echo")).ok

    await eventually(succeeds)


@pytest.mark.in_memory
async def test_a_weighted_pool_gets_a_task_for_its_trial(fleet, short_pauses):
    sick = await fleet.start(sick_agent(breaker=2, weight=50), echo_agent("well"))
    await fleet.calls(2, agent="sick")
    await fleet.recorded("breaker_opened")
    sick.sick = False
    async with fleet.load(1):
        await fleet.recorded("breaker_closed")
    await eventually(lambda: fleet.states()["sick@1"] == "serving")


@pytest.mark.in_memory
async def test_a_trial_is_one_task(fleet, short_pauses):
    began = []

    async def fail(_):
        began.append(time.monotonic())
        await asyncio.sleep(0.05)
        raise RuntimeError("still broken")

    await fleet.start(echo_agent(work=fail, breaker=1))
    await fleet.calls(1)
    await asyncio.gather(*(fleet.client.submit("echo") for _ in range(20)))
    await eventually(lambda: len(began) >= 4)
    assert min(began[n + 1] - began[n] for n in range(3)) >= 0.5


@pytest.mark.in_memory
async def test_while_all_are_open_a_call_is_refused_and_a_submit_queues(fleet, no_trials):
    sick = await fleet.start(sick_agent(breaker=3))
    await fleet.calls(3)
    await eventually(lambda: fleet.states() == {"sick@1": "open"})
    refused = await fleet.client.call("echo")
    assert (refused.status, refused.error.code) == ("rejected", "circuit_open")
    task = await fleet.client.submit("echo")

    await fleet.start(echo_agent("spare", standby=True))
    assert (await task.result(30)).agent == "spare@1"
    assert len(sick.ran) == 3


@pytest.mark.in_memory
async def test_what_counts_towards_the_breaker(fleet, no_trials):
    raised = {1: Fail("NO", "no"), 2: Retry(), 3: ValueError(), 4: ConnectionError()}

    async def work(n):
        if n in raised:
            raise raised[n]
        await asyncio.sleep(60 if n == 5 else 0)

    await fleet.start(echo_agent(work=work, breaker=3, retries=3, backoff=[0], timeout=0.3))
    # 4 fails on each of its attempts, but is one task. 1 and 0 start the count again.
    for n in (3, 4, 1, 3, 3, 0, 3, 2, "invalid", 3):
        assert (await fleet.client.call("echo", {"n": n}, timeout=30)).status != "timeout"
    assert fleet.states() == {"echo@1": "serving"}
    await fleet.client.submit("echo", {"n": 5})
    await eventually(lambda: fleet.states() == {"echo@1": "open"})


@pytest.mark.in_memory
async def test_none_turns_the_breaker_off(fleet, no_trials):
    await fleet.start(sick_agent(breaker=None))
    assert {reply.error.code for reply in await fleet.calls(40, window=2)} == {"handler_error"}


async def test_a_rate_holds_across_three_workers_and_an_urgent_task_goes_first(fleet):
    began = []

    async def note(n):
        began.append(n)

    agents = [echo_agent(work=note, rate="10/s") for _ in range(3)]
    await fleet.start(*agents)
    start = time.monotonic()
    backlog = await asyncio.gather(*(fleet.client.submit("echo", {"n": n}) for n in range(200)))
    urgent = await fleet.client.submit("echo", {"n": -1}, priority=9)
    ahead = len(began)
    assert (await urgent.result(30)).ok
    assert began.index(-1) <= ahead + 3  # each worker may have had one in hand

    def fifty_within_the_rate():
        assert len(began) <= 2 + 10 * (time.monotonic() - start)
        return len(began) >= 50

    await eventually(fifty_within_the_rate)
    assert sum(bool(agent.ran) for agent in agents) > 1
    assert await fleet.depth("cap.echo") >= len(backlog) - len(began) - 3  # what waits is in the queue
