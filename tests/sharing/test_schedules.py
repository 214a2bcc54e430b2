"""Schedules: one task for each tick, through restarts, outages and changes of the clocks."""

from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from reach_mq import Agent, ConfigError, Context, Fail, Unavailable, Worker
from reach_mq.protocol.schedule import Timing
from reach_mq.store import schedules
from reach_mq.testing import Fabric
from tests.support import eventually

HOUR, DAY = 3600, 86400
NOON = datetime(2031, 5, 5, 12, tzinfo=UTC)
OSLO = ZoneInfo("Europe/Oslo")


def reporter(work=None, **schedule):
    agent = Agent("reports")
    agent.ticks = []

    @agent.capability("report", durable=bool(work))
    async def report(ctx: Context):
        if not work:
            agent.ticks.append(ctx.scheduled_at)
            return
        await ctx.step("note", agent.ticks.append, ctx.scheduled_at)
        await work(ctx)

    if schedule:
        agent.schedule("report", **schedule)
    return agent


def hours(agent):
    return [(tick - NOON) / timedelta(hours=1) for tick in agent.ticks]


@asynccontextmanager
async def from_noon():
    """`async with fabric.running(agent):` runs a worker for a while."""
    keeper = Agent("keeper")
    keeper.capability("idle")(lambda: None)
    async with Fabric(keeper, clock="manual", start=NOON) as fabric:

        @asynccontextmanager
        async def running(agent):
            outer, count = fabric._stack, len(fabric._workers)
            async with type(outer)() as fabric._stack:
                await fabric._start(agent)
                fabric._stack = outer
                await fabric.advance(0)
                yield fabric._workers[count]
            del fabric._workers[count]

        async def standing():
            return await fabric._workers[0].store.change(schedules.look, "report")

        fabric.running, fabric.standing = running, standing
        yield fabric


async def test_several_workers_make_one_task_for_each_tick(site):
    agents = [reporter(every=0.2, overlap=True) for _ in range(3)]
    for agent in agents:
        await site.start(agent)
    await eventually(lambda: sum(len(agent.ticks) for agent in agents) >= 6)
    await site.stop()
    ticks = sorted(tick.timestamp() for agent in agents for tick in agent.ticks)[:5]
    assert [round(tick - ticks[0], 3) for tick in ticks] == [0, 0.2, 0.4, 0.6, 0.8]


async def test_a_failing_job_runs_once_for_its_tick():
    agent, runs = Agent("a"), []

    @agent.capability("job")
    async def job(n: int):
        runs.append(n)
        raise Fail("NO")

    agent.schedule("job", {"n": 1}, cron="@daily")
    async with Fabric(agent, agent, agent, clock="manual") as fabric:
        await fabric.advance(2 * DAY)
    assert runs == [1, 1]


@pytest.mark.parametrize(
    ("start", "cron", "local_times"),
    [
        ("2031-03-29T12:00", "30 2 * * *", ["30 03:00+0200", "31 02:30+0200"]),
        ("2031-10-25T12:00", "30 2 * * *", ["26 02:30+0200", "27 02:30+0100"]),
        ("2031-10-25T12:00", "0 30 2 * * *", ["26 02:30+0200", "27 02:30+0100"]),
        ("2031-10-26T01:10", "30 2 * * *", ["27 02:30+0100", "28 02:30+0100"]),
    ],
    ids=["a missing time", "a repeated time", "with seconds", "started within the repeated hour"],
)
async def test_both_changes_of_daylight_saving(start, cron, local_times):
    agent = reporter(cron=cron, timezone="Europe/Oslo")
    async with Fabric(agent, clock="manual", start=datetime.fromisoformat(f"{start}Z")) as fabric:
        await fabric.advance(2 * DAY + HOUR)
    assert [f"{tick.astimezone(OSLO):%d %H:%M%z}" for tick in agent.ticks] == local_times
    assert {tick.utcoffset() for tick in agent.ticks} == {timedelta()}


@pytest.mark.parametrize("start", ["2031-03-29T23:10", "2031-10-25T23:10", "2031-10-26T01:10"])
async def test_an_hourly_schedule_keeps_to_real_time_through_both_changes(start):
    agent, began = reporter(cron="30 * * * *", timezone="Europe/Oslo"), datetime.fromisoformat(f"{start}Z")
    async with Fabric(agent, clock="manual", start=began) as fabric:
        await fabric.advance(4 * HOUR)
    assert agent.ticks == [began + timedelta(hours=n, minutes=20) for n in range(4)]


@pytest.mark.parametrize("cron", ["30 2 * * *", "*/20 * * * *", "0,30 1-3 * * *", "10,40 30 2 * * *"])
@pytest.mark.parametrize("day", ["2031-03-29", "2031-10-25"])
def test_the_latest_tick_and_the_next_agree_with_the_whole_sequence(cron, day):
    timing, start = Timing.of(cron, None, OSLO), datetime.fromisoformat(f"{day}T00:00Z").timestamp()
    sequence = timing.ticks(start - 2 * DAY)
    ticks = [next(sequence) for _ in range(400)]
    for now in range(int(start + DAY - 2 * HOUR), int(start + DAY + 4 * HOUR), 290):
        assert timing.latest(now) == max(tick for tick in ticks if tick <= now)
        assert timing.after(now) == min(tick for tick in ticks if tick > now)


@pytest.mark.parametrize(("down", "ran"), [(1, [1, 2, 3]), (3.2, [1, 4, 5]), (3.7, [1, 5])])
async def test_after_downtime_only_the_latest_tick_runs_if_it_is_young(down, ran):
    agent = reporter(cron="@hourly", catch_up=1800)
    async with from_noon() as fabric:
        await fabric.advance(60)  # a new schedule has missed none
        async with fabric.running(agent):
            await fabric.advance(HOUR - 60)
        await fabric.advance(down * HOUR)
        async with fabric.running(agent):
            await fabric.advance(HOUR)
        assert hours(agent) == ran
        assert (await fabric.standing()).skipped.get("missed", 0) == ran[-1] - len(ran)


async def test_a_machine_that_wakes_fires_no_burst_and_repeats_nothing():
    agent = reporter(every="10min", overlap=True)
    async with from_noon() as fabric, fabric.running(agent), fabric.running(agent) as sleeper:
        fabric._script.clock._now += HOUR + 30
        await fabric.advance(0)
        assert hours(agent) == [1]
        sleeper.scheduler._all[0].next -= HOUR  # this one has slept even longer
        await fabric.advance(0)
        assert hours(agent) == [1]


async def test_the_ticks_of_a_short_outage_are_not_lost(site, monkeypatch):
    agent = reporter(every=0.2, overlap=True)
    await site.start(agent)
    await eventually(lambda: agent.ticks)
    (worker,) = site.workers
    commit = worker.store._commit

    async def while_down(changes, durable):
        if len(worker.scheduler._all[0].due) < 4:
            raise Unavailable("The store is away.")
        monkeypatch.setattr(worker.store, "_commit", commit)
        return await commit(changes, durable=durable)

    monkeypatch.setattr(worker.store, "_commit", while_down)
    await eventually(lambda: len(agent.ticks) >= 12)
    ticks = sorted(tick.timestamp() for tick in agent.ticks)[:7]
    assert [round(tick - ticks[0], 3) for tick in ticks] == [round(0.2 * n, 3) for n in range(7)]


@pytest.mark.parametrize(("overlap", "ran"), [(False, [1, 4]), (True, [1, 2, 3, 4])])
async def test_a_tick_is_skipped_visibly_while_the_last_task_has_not_ended(overlap, ran):
    agent = reporter(lambda ctx: ctx.sleep("slow", 2.5 * HOUR), every=HOUR, overlap=overlap)
    async with from_noon() as fabric, fabric.running(agent) as worker:
        worker.fabric.events.listeners.append((events := []).append)
        await fabric.advance(4 * HOUR)
        assert (await fabric.standing()).skipped == ({} if overlap else {"overlap": 2})
    assert hours(agent) == ran
    assert [event["code"] for event in events if event["kind"] == "tick_skipped"] == ["overlap"] * (
        4 - len(ran)
    )


async def test_a_pause_outlasts_a_restart_and_is_not_caught_up():
    agent = reporter(every=HOUR)
    async with from_noon() as fabric:
        store = fabric._workers[0].store
        async with fabric.running(agent):
            await store.change(schedules.set_paused, "report", True)
        async with fabric.running(agent):
            await fabric.advance(2.25 * HOUR)
            await store.change(schedules.run_now, "report", "by hand")
            await fabric.advance(0)
        await store.change(schedules.set_paused, "report", False)
        async with fabric.running(agent):
            await fabric.advance(HOUR)
    assert hours(agent) == [2.25, 3]


async def test_a_deploy_changes_a_schedule_and_then_drops_it():
    old, new, without = reporter(cron="0 * * * *"), reporter(cron="30 * * * *"), reporter()
    async with from_noon() as fabric:
        for agent in (old, new, without):
            async with fabric.running(agent):
                await fabric.advance(1.75 * HOUR)
        assert (hours(old), hours(new), hours(without)) == ([1], [2.5, 3.5], [])
        await fabric.advance(29 * DAY)
        assert (standing := await fabric.standing()).declared_by == []
        assert standing.last_run == NOON.timestamp() + 3.5 * HOUR
        await fabric.advance(2 * DAY)
        assert await fabric.standing() is None


async def test_a_purged_queue_does_not_stop_a_schedule():
    ticker, agent = Agent("ticker"), reporter()
    ticker.schedule("report", every=HOUR)
    async with from_noon() as fabric:
        async with fabric.running(agent) as worker:
            queue = worker.fabric.topology.shared_queue("report")
        async with fabric.running(ticker) as worker:
            await fabric.advance(HOUR)
            (await worker.fabric.transport.pull(queue)).ack()
            async with fabric.running(agent):
                await fabric.advance(HOUR)
    assert hours(agent) == [1, 2]


async def test_a_restart_at_the_tick_neither_loses_nor_doubles_it():
    agent = reporter(cron="@hourly")
    async with from_noon() as fabric:
        async with fabric.running(agent):
            await fabric.advance(HOUR - 0.5)
        await fabric.advance(1)
        async with fabric.running(agent):  # it was away at the tick
            assert hours(agent) == [1]
            await fabric.advance(HOUR - 0.5)
        async with fabric.running(agent):  # it went just after the tick
            await fabric.advance(1)
    assert hours(agent) == [1, 2]


async def test_a_worker_that_dies_between_a_tick_and_its_message_loses_nothing(monkeypatch):
    agent = reporter(cron="@hourly")
    async with from_noon() as fabric:
        async with fabric.running(agent) as dying:
            monkeypatch.setattr(dying.store, "on_alert", lambda _: None)
            await fabric.advance(HOUR)
        assert hours(agent) == []
        async with fabric.running(agent):
            await fabric.advance(10)
    assert hours(agent) == [1]


@pytest.mark.parametrize("late_by", [0, 5, 8 * DAY])
async def test_a_stale_worker_doubles_no_tick_even_once_its_record_is_gone(late_by):
    agent = reporter(cron="@hourly", overlap=True, catch_up=20 * DAY)
    async with from_noon() as fabric:
        async with fabric.running(agent) as worker:
            schedule, tick = worker.scheduler._all[0].schedule, NOON.timestamp() + HOUR
            await fabric.advance(HOUR)
        await fabric.advance(late_by)
        await (store := fabric._workers[0].store).prune()
        record = await store.record(schedule.task_id(tick))
        assert (record is None) == (late_by > DAY)
        assert await store.change(schedules.fire, schedule, tick, True, True) == {}
        assert await store.record(schedule.task_id(tick)) == record


async def test_a_tick_for_a_capability_that_nobody_knows_is_skipped_visibly():
    ticker = Agent("ticker")
    ticker.schedule("reprot", every=HOUR, name="report")
    async with from_noon() as fabric, fabric.running(ticker):
        await fabric.advance(HOUR)
        assert (await fabric.standing()).skipped == {"capability_not_found": 1}


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({}, "either `cron`"),
        ({"cron": "@daily", "every": 5}, "either `cron`"),
        ({"cron": "0 25 * * *"}, "bad hour"),
        ({"cron": "0 9 * *"}, "wrong number of fields"),
        ({"cron": "0 0 30 2 *"}, "bad day-of-month"),
        ({"cron": "@reboot"}, "@hourly"),
        ({"cron": "@daily", "timezone": "oslo"}, "`Europe/Oslo`"),
        ({"cron": "@daily", "timezone": "../etc"}, "no time zone"),
        ({"every": 0}, "from 0.1 seconds"),
        ({"every": "often"}, '"5min"'),
        ({"every": DAY, "timezone": "Europe/Oslo"}, "use `cron`"),
        ({"every": 5, "catch_up": -1}, "`catch_up`"),
        ({"every": 5, "params": [1]}, "a mapping"),
    ],
)
def test_a_wrong_schedule_is_refused_with_the_fix(options, fix):
    with pytest.raises(ConfigError, match=fix):
        Agent("a").schedule("report", **options)


def test_a_name_is_used_once_and_params_are_checked_at_the_start():
    agent = reporter(every=5)
    with pytest.raises(ConfigError, match="Give one a `name`"):
        agent.schedule("report", every=7)
    agent.schedule("report", {"day": 1}, every=7, name="other")
    with pytest.raises(ConfigError, match=r"`other` could never run.*`day`"):
        Worker(agent)
