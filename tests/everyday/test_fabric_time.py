"""`Fabric`'s manual clock, and its capture of the clients of the code under test."""

import asyncio

import pytest

from reach_mq import Agent, Client, ConfigError, Context, File, Retry, Status, SyncClient
from reach_mq.testing import Fabric, SyncFabric
from tests.support.fleet import echo_agent

DAY = 86400


def later():
    agent = Agent("later", calls=["*"])
    agent.runs = []

    @agent.capability("note")
    def note(name: str) -> str:
        agent.runs.append(name)
        return name

    @agent.capability("flaky", backoff=10, concurrency=1)
    async def flaky(ctx: Context, fails: int) -> int:
        agent.runs.append(f"flaky {ctx.attempt}")
        if ctx.attempt <= fails:
            raise Retry
        return ctx.attempt

    @agent.capability("daily")
    async def daily(ctx: Context, left: int) -> None:
        await asyncio.sleep(0.02)  # it takes real time, which `advance` must wait for
        agent.runs.append(left)
        if left:
            await ctx.submit("daily", {"left": left - 1}, delay=DAY)

    @agent.capability("parent", concurrency=1)
    async def parent(ctx: Context) -> list:
        called = await ctx.call("flaky", {"fails": 1})
        submitted = await ctx.submit("note", {"name": "child"}, delay=DAY)
        return [called.result, (await submitted.result()).result]

    return agent


@pytest.fixture
async def fabric():
    async with Fabric(agent := later(), clock="manual") as fabric:
        fabric.runs = agent.runs
        yield fabric


async def test_delayed_tasks_run_in_order_and_exactly_when_the_time_has_come(fabric):
    for name, delay in (("last", DAY), ("first", 0.1), ("second", 0.3), ("now", None)):
        await fabric.client.submit("note", {"name": name}, delay=delay)
    seen = []
    for seconds in (0, 0.1, 0.1, 0.1, DAY - 1, 1):
        await fabric.advance(seconds)
        seen.append(len(fabric.runs))
    assert (seen, fabric.runs) == ([1, 2, 2, 3, 3, 4], ["now", "first", "second", "last"])


async def test_backoffs_double_without_jitter(fabric):
    task = await fabric.client.submit("flaky", {"fails": 2})
    await fabric.advance(29)
    assert (await task.status(), fabric.runs) == (Status.RETRYING, ["flaky 1", "flaky 2"])
    await fabric.advance(1)
    assert await task.status() is Status.SUCCEEDED


async def test_one_advance_runs_what_falls_due_on_the_way(fabric):
    await fabric.client.submit("daily", {"left": 9})
    await fabric.advance(3 * DAY)
    assert fabric.runs == [9, 8, 7, 6]


async def test_a_parent_that_waits_for_a_held_child_does_not_hold_up_the_clock(fabric):
    tasks = [await fabric.client.submit("parent", idempotency_key=key) for key in "aab"]
    await fabric.advance(DAY)
    assert [await task.status() for task in tasks] == [Status.RUNNING, Status.QUEUED, Status.QUEUED]
    await fabric.advance(DAY + 20)
    assert [await task.status() for task in tasks] == [Status.SUCCEEDED] * 3
    assert [(await task.result()).result for task in tasks] == [[2, "child"]] * 3


async def test_deadlines_follow_the_clock_and_calls_still_work_far_in_the_future(fabric):
    await fabric.advance(400 * DAY)
    assert (await fabric.client.call("note", {"name": "a"}, timeout=5)).ok
    assert [chunk async for chunk in fabric.client.stream("note", {"name": "b"}, timeout=5)] == ["b"]
    task = await fabric.client.submit("flaky", {"fails": 3}, expires=25)
    await fabric.advance(10)
    assert (await task.status(), fabric.runs[2:]) == (Status.TIMEOUT, ["flaky 1", "flaky 2"])


async def test_a_cancel_a_crash_and_a_stub_work_on_it(fabric):
    cancelled = await fabric.client.submit("note", {"name": "never"}, delay=5)
    await cancelled.cancel()
    fabric.stub("new", "stubbed")
    fabric.fault("note", "crash")
    tasks = [await fabric.client.submit(name, {"name": "x"}, delay=DAY) for name in ("note", "new")]
    await fabric.advance(DAY)
    assert ([await task.status() for task in tasks], fabric.runs) == ([Status.SUCCEEDED] * 2, ["x", "x"])


async def test_each_fabric_has_its_own_time(fabric):
    async with Fabric(other := later(), clock="manual") as second:
        await second.client.submit("note", {"name": "x"}, delay=5)
        await fabric.advance(DAY)
        await second.advance(0)
    assert other.runs == []


async def test_wrong_uses_say_what_is_right(fabric):
    with pytest.raises(ConfigError, match='clock="manual"'):
        await Fabric().advance(1)
    with pytest.raises(ConfigError, match="takes seconds"):
        await fabric.advance(-1)
    with pytest.raises(ConfigError, match='is "manual"'):
        Fabric(clock="frozen")


async def test_its_files_never_reach_the_real_storage(monkeypatch, tmp_path):
    monkeypatch.setenv("REACH_FILES_URL", str(tmp_path))
    async with Fabric() as fabric:
        fabric.stub("give", File.from_bytes(bytes(10**6)))
        reply = await fabric.client.call("give")
    assert (len(await reply.unwrap(File).read()), list(tmp_path.iterdir())) == (10**6, [])


def test_a_sync_fabric_has_the_clock_and_captures_on_any_loop():
    async def submit():
        return (await Client().submit("note", {"name": "async"}, delay=60)).id

    with SyncFabric(agent := later(), clock="manual", capture=True) as fabric, SyncClient() as client:
        tasks = [client.submit("note", {"name": "sync"}, delay=30), client.task(asyncio.run(submit()))]
        fabric.advance(59)
        assert agent.runs == ["sync"]
        fabric.advance(1)
        assert [task.status() for task in tasks] == [Status.SUCCEEDED] * 2


async def test_clients_without_a_url_join_it_for_as_long_as_it_is_open(monkeypatch):
    monkeypatch.setenv("REACH_URL", "memory://real")
    async with Client() as early, Client("memory://real") as named:
        blocking = SyncClient()

        async def codes():
            async with Client() as fresh:
                replies = [await each.call("echo") for each in (early, fresh, named)]
            replies.append(await asyncio.to_thread(blocking.call, "echo"))
            return [reply.error and reply.error.code for reply in replies]

        outside = ["capability_not_found"] * 4
        assert await codes() == outside
        for _ in range(2):
            async with Fabric(echo_agent(), capture=True):
                assert await codes() == [None, None, "capability_not_found", None]
        assert await codes() == outside
        async with Fabric(echo_agent()):
            assert await codes() == outside
        blocking.close()


async def test_a_blocking_client_on_the_fabrics_own_loop_is_refused():
    async with Fabric(echo_agent(), capture=True):
        with pytest.raises(ConfigError, match="Use `SyncFabric`"):
            SyncClient().call("echo")
