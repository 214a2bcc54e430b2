"""More tasks with deadlines than the workers can serve. `benchmarks/overload.py` measures the shares."""

import asyncio
from collections import Counter
from datetime import timedelta

import pytest

from reach_mq import Status
from reach_mq.agents.policy import Policy
from reach_mq.background import Background
from reach_mq.execution.backlog import Backlog
from reach_mq.execution.decide import Outcome
from reach_mq.protocol.messages import Request, utc_now
from reach_mq.transport.base import Depth
from tests.support import eventually
from tests.support.clock import ManualClock
from tests.support.fleet import echo_agent


def request(given, left, **fields):
    deadline = utc_now() + timedelta(seconds=left)
    return Request(created_at=deadline - timedelta(seconds=given), deadline=deadline, **fields)


@pytest.fixture
async def background():
    yield (background := Background())
    await background.close()


class Queue:
    def __init__(self, ready):
        self.ready = ready

    async def depth(self, _name):
        return Depth(self.ready, 1)


@pytest.mark.parametrize(
    ("runs", "ready", "left", "repeatable", "ends"),
    [
        pytest.param([10], 500, 5, True, True, id="too little time, and others wait"),
        pytest.param([10], 500, 15, True, False, id="time enough"),
        pytest.param([10], 0, 1, True, False, id="nobody else waits"),
        pytest.param([], 500, 1, True, False, id="nothing is measured yet"),
        pytest.param([200], 500, 100, True, False, id="it has not waited"),
        pytest.param([200], 500, 90, True, True, id="no run has ever been short enough"),
        pytest.param([1, 200], 500, 50, True, False, id="runs that could never fit say nothing"),
        pytest.param([1, 60] * 20, 500, 5, True, False, id="half of the runs are quick"),
        pytest.param([1] + [60] * 40, 500, 50, True, True, id="one was quick, long ago"),
        pytest.param([60] * 180 + [1] * 16, 500, 50, True, False, id="the runs have become quick"),
        pytest.param([1] * 50 + [60], 5000, 30, True, False, id="a rare slow run is risked"),
        pytest.param([1] * 50 + [60], 5000, 30, False, True, id="but not if it is unrepeatable"),
        pytest.param([1] * 50 + [60], 5, 30, False, False, id="unless the backlog clears soon"),
    ],
)
async def test_which_tasks_end_unstarted(runs, ready, left, repeatable, ends, background):
    backlog = Backlog(Policy(repeatable=repeatable), Queue(ready), lambda: ["queue"], background)
    for seconds in runs:
        backlog.observe(Request(), Outcome("returned", runtime_ms=seconds * 1000))
    assert await backlog.leaves_no_time_for(request(100, left)) == ends


async def test_a_worker_whose_every_run_is_cut_short_still_learns(background):
    backlog = Backlog(Policy(), Queue(5000), lambda: ["queue"], background)
    backlog.observe(request(100, 0), Outcome("deadline", runtime_ms=10))
    assert [await backlog.leaves_no_time_for(request(100, left)) for left in (30, 70)] == [True, False]


@pytest.mark.parametrize("repeatable", [True, False])
async def test_runs_that_hung_are_forgotten_once_others_succeed_again(repeatable, background):
    backlog = Backlog(Policy(repeatable=repeatable), Queue(5000), lambda: ["queue"], background)
    verdicts = []
    for kind, seconds, count in [("deadline", 40, 200), ("returned", 1, 16)]:
        for _ in range(count):
            backlog.observe(request(100, 0), Outcome(kind, runtime_ms=seconds * 1000))
        verdicts.append(await backlog.leaves_no_time_for(request(100, 30)))
    assert verdicts == [True, False]


async def test_slow_bulk_work_says_nothing_of_urgent_calls(background):
    backlog = Backlog(Policy(), Queue(5000), lambda: ["queue"], background)
    backlog.observe(Request(priority=0), Outcome("returned", runtime_ms=60_000))
    assert [await backlog.leaves_no_time_for(request(100, 30, priority=p)) for p in (0, 9)] == [True, False]


async def test_old_runs_are_forgotten(background):
    clock = ManualClock()
    backlog = Backlog(Policy(repeatable=False), Queue(5000), lambda: ["queue"], background, clock)
    backlog.observe(Request(), Outcome("returned", runtime_ms=60_000))
    assert await backlog.leaves_no_time_for(request(100, 30))
    clock.now += 3600
    assert not await backlog.leaves_no_time_for(request(100, 30))


async def test_tasks_that_are_taken_during_a_look_count_against_what_it_found(background):
    class SlowQueue(Queue):
        async def depth(self, name):
            found = await super().depth(name)
            looking.set()
            await answered.wait()
            return found

    queue, looking, answered = SlowQueue(1), asyncio.Event(), asyncio.Event()
    backlog = Backlog(Policy(), queue, lambda: ["queue"], background)
    backlog.observe(Request(), Outcome("returned", runtime_ms=60_000))
    first = asyncio.create_task(backlog.leaves_no_time_for(request(100, 30)))
    await looking.wait()
    queue.ready = 0
    last = asyncio.create_task(backlog.leaves_no_time_for(request(100, 30)))
    answered.set()
    await first
    assert not await last


async def test_under_a_backlog_a_doomed_payment_never_starts_and_an_idle_worker_starts_any(
    fleet, monkeypatch
):
    observe = Backlog.observe
    monkeypatch.setattr(  # every run counts as one of ten minutes
        Backlog, "observe", lambda self, task, _: observe(self, task, Outcome("returned", runtime_ms=600_000))
    )
    agent = await fleet.start(echo_agent(repeatable=False, concurrency=1))
    assert (await fleet.client.call("echo", {"n": 0}, idempotency_key="paid")).ok
    await fleet.pause()
    tasks = {
        "doomed": request(3600, 60, params={"n": 1}),
        "known": request(3600, 60, params={"n": 0}, idempotency_key="paid"),
        "in time": request(3600, 3000, params={"n": 2}),
        "last": request(3600, 60, params={"n": 3}),
    }
    for task_id, task in tasks.items():
        await fleet.publish(**task.model_dump(mode="json") | {"task_id": task_id, "capability": "echo"})
    await fleet.resume()

    await eventually(lambda: 3 in agent.ran)
    replies = {task_id: await fleet.client.task(task_id).result(30) for task_id in tasks}
    doomed = replies.pop("doomed")
    assert (doomed.status, doomed.attempts, "never started" in doomed.error.message) == (
        Status.TIMEOUT,
        0,
        True,
    )
    assert all(reply.ok for reply in replies.values())
    assert agent.ran == [0, 2, 3]


async def test_overdue_tasks_take_no_turns_of_a_rate(fleet):
    agent = await fleet.start(echo_agent(rate="1/h"))
    await fleet.stop(agent)
    tasks = [await fleet.client.submit("echo", expires=0) for _ in range(5)]
    tasks.append(await fleet.client.submit("echo", {"n": 1}))
    await fleet.start(agent)
    replies = await asyncio.gather(*(task.result(30) for task in tasks))
    assert Counter(reply.status for reply in replies) == {Status.TIMEOUT: 5, Status.SUCCEEDED: 1}
