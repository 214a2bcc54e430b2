"""Schedules, where they meet clocks that jump, versions side by side and agents in other languages."""

import time
from datetime import timedelta

import pytest

from reach_mq import Agent
from reach_mq.protocol.codec import decode_request
from reach_mq.store import schedules
from reach_mq.store.sqlite_tables import Tables
from reach_mq.testing import Fabric
from reach_mq.worker import scheduler
from tests.sharing.test_schedules import DAY, HOUR, NOON, from_noon, hours, reporter
from tests.support import eventually


async def test_an_agent_without_a_store_gets_each_tick_once():
    ticker, ticks = Agent("ticker"), []
    ticker.schedule("report", every=HOUR)
    async with from_noon() as fabric:
        transport, topology = fabric._workers[0].fabric.transport, fabric._workers[0].fabric.topology
        await transport.declare(topology.capability("report"))
        async with fabric.running(ticker):
            for _ in range(5):
                await fabric.advance(HOUR / 2)
                while delivery := await transport.pull(topology.shared_queue("report")):
                    ticks.append(decode_request(delivery.message.body).scheduled_at)
                    delivery.ack()
    assert ticks == [NOON + timedelta(hours=1), NOON + timedelta(hours=2)]


@pytest.mark.parametrize("jump", [HOUR, -HOUR])
async def test_a_worker_whose_clock_jumps_loses_no_tick(site, jump):
    agent = reporter(every=0.2, overlap=True)
    await site.start(agent)
    await eventually(lambda: agent.ticks)
    site.workers[0].fabric.now = lambda: time.time() + jump
    count = len(agent.ticks)
    await eventually(lambda: len(agent.ticks) >= count + 5)
    ticks = sorted(tick.timestamp() for tick in agent.ticks)[: count + 3]
    assert [round(tick - ticks[0], 3) for tick in ticks] == [round(0.2 * n, 3) for n in range(count + 3)]


async def test_a_schedule_goes_on_when_a_store_s_clock_that_was_ahead_is_set_right(monkeypatch):
    agent, ahead, begin = reporter(every=0.2, overlap=True), [DAY], Tables.__init__

    def begin_ahead(tables, *arguments):
        begin(tables, *arguments)
        tables.now += ahead[0]

    monkeypatch.setattr(Tables, "__init__", begin_ahead)
    async with Fabric(agent) as fabric:
        await eventually(lambda: agent.ticks)
        ahead[0] = 0
        await fabric._workers[0].scheduler.declare()
        await eventually(lambda: agent.ticks[-1].timestamp() < time.time())


async def test_a_slow_answer_of_the_store_does_not_put_a_worker_s_clock_back(site, monkeypatch):
    await site.start(reporter(every=HOUR))
    (worker,) = site.workers
    read, passed = worker.store.now, [0]

    class Later:
        monotonic = staticmethod(lambda: time.monotonic() + passed[0])

    async def slowly():
        now = await read()
        passed[0] = 10
        return now

    monkeypatch.setattr(scheduler, "time", Later)
    monkeypatch.setattr(worker.store, "now", slowly)
    await worker.scheduler.declare()
    assert worker.scheduler._now() == pytest.approx(time.time() + 10, abs=1)


async def test_two_timings_of_one_name_in_one_worker_both_fire():
    agent, other = reporter(cron="0 * * * *"), Agent("other")
    other.schedule("report", cron="30 * * * *")
    async with Fabric(agent, other, clock="manual", start=NOON) as fabric:
        for _ in range(2):
            await fabric.advance(HOUR)
            await fabric._workers[0].scheduler.declare()
    assert hours(agent) == [0.5, 1, 1.5, 2]


async def test_a_timing_to_which_a_deploy_is_rolled_back_has_missed_none():
    old, new = reporter(cron="0 * * * *"), reporter(cron="0 0 * * *")
    async with from_noon() as fabric, fabric.running(new) as first, fabric.running(new):
        async with fabric.running(old):
            await fabric.advance(HOUR)
        await first.scheduler.declare()
        await fabric.advance(2.5 * HOUR)
        async with fabric.running(old):
            assert (hours(old) + hours(new), (await fabric.standing()).skipped) == ([1], {})


async def test_a_worker_that_starts_just_after_a_tick_does_not_take_it_from_one_that_saw_it():
    agent = reporter(cron="@hourly", catch_up=0)
    async with from_noon() as fabric, fabric.running(agent) as worker:
        schedule, tick = worker.scheduler._all[0].schedule, NOON.timestamp() + HOUR
        fabric._script.clock._now = tick + 0.5
        await worker.store.change(schedules.fire, schedule, tick, False, True)
        await fabric.advance(0)
        assert (hours(agent), (await fabric.standing()).skipped) == ([1], {"missed": 0})
