"""What handlers can declare and raise, on a real broker."""

import asyncio
import threading
import time
from contextlib import asynccontextmanager
from datetime import date

import pytest
from pydantic import BaseModel, ConfigDict, Field

from reach_mq import Agent, Client, Context, Fail, Retry, SyncContext, Worker
from reach_mq.admin import dead
from reach_mq.fabric.connection import FabricConnection
from reach_mq.settings import Settings
from tests.support import eventually

pytestmark = pytest.mark.in_memory


@pytest.fixture
def agent():
    return Agent("test", "1")


@pytest.fixture
def running(where):
    @asynccontextmanager
    async def running(agent, grace=5):
        async with Worker(agent, **where, grace=grace), Client(**where) as client:
            yield client

    return running


@pytest.fixture
async def fabric(where):
    async with FabricConnection(
        Settings.load(url=where["url"], store_url=where["store"], namespace=where["namespace"])
    ) as fabric:
        yield fabric


class Booking(BaseModel):
    model_config = ConfigDict(strict=True)
    day: date
    guests: int = Field(1, alias="guestCount")


async def test_one_model_is_the_params_and_awkward_names_are_ordinary(agent, running):
    @agent.capability("book")
    def book(booking: Booking, context: SyncContext) -> Booking:
        assert threading.current_thread() is not threading.main_thread()
        return booking

    @agent.capability("odd")
    async def odd(json: int, /, _id: str, *, schema: list[int] = Field(default_factory=list), **rest):  # noqa: B008
        return [json, _id, schema, rest]

    async with running(agent) as client:
        booking = Booking(day=date(2027, 1, 2), guestCount=3)
        assert (await client.call("book", booking)).unwrap(Booking) == booking
        assert "`guestCount`" in (await client.call("book", {"day": "2027-01-02", "guests": 2})).error.message
        assert (await client.call("odd", {"json": "1", "_id": "x", "more": None})).result == [
            1,
            "x",
            [],
            {"more": None},
        ]


async def test_lifespan_surrounds_the_work(running):
    log = []

    @asynccontextmanager
    async def lifespan():
        log.append("open")
        yield "model"
        log.append("close")

    agent = Agent("test", lifespan=lifespan)

    @agent.capability("use")
    async def use(ctx: Context):
        log.append(ctx.state)

    async with running(agent) as client:
        await client.call("use")
    assert log == ["open", "model", "close"]


@pytest.mark.parametrize(
    ("error", "options", "attempts", "code", "is_dead"),
    [
        (Fail("NO"), {"retry_on": Exception}, 1, "NO", False),
        (KeyError("k"), {}, 1, "handler_error", True),
        (KeyError("k"), {"retry_on": [LookupError]}, 3, "handler_error", True),
        (KeyError("k"), {"retry_on": lambda error: error.args == ("k",)}, 3, "handler_error", True),
        (ConnectionResetError(), {}, 3, "handler_error", True),
        (Retry(), {"repeatable": False}, 3, "handler_error", True),
        (ConnectionResetError(), {"repeatable": False}, 1, "outcome_unknown", True),
    ],
)
async def test_what_is_raised_decides_retries_and_dead_letters(
    agent, running, fabric, error, options, attempts, code, is_dead
):
    seen = []

    @agent.capability("work", retries=2, backoff=0.01, **options)
    async def work(ctx: Context):
        seen.append((ctx.attempt, ctx.idempotency_key))
        raise error

    async with running(agent) as client:
        reply = await client.call("work")
    assert (reply.status, reply.error.code, reply.attempts) == ("failed", code, attempts)
    assert seen == [(attempt + 1, reply.task_id) for attempt in range(attempts)]
    assert [letter.task_id for letter in await dead.letters(fabric)] == [reply.task_id] * is_dead


@pytest.mark.on_broker
async def test_a_retry_waits_its_delay_and_frees_its_slot(agent, running):
    starts = []

    @agent.capability("work", concurrency=1, backoff=[0.3])
    async def work(ctx: Context, other: bool = False):
        starts.append((other, time.monotonic()))
        if not other and ctx.attempt < 3:
            raise Retry(after=1.5 if ctx.attempt == 1 else None)

    async with running(agent) as client:
        task, _ = await client.submit("work"), await client.submit("work", {"other": True})
        assert (await task.result(30)).attempts == 3
    (_, first), (between, _), (_, second), (_, third) = starts
    assert (between, second - first >= 1.49, third - second >= 0.29) == (True, True, True)


async def test_progress_does_not_extend_a_timeout_and_a_chunk_ends_retries(agent, running):
    @agent.capability("work", timeout=0.2, retries=1, backoff=0)
    async def work(ctx: Context, emit: bool):
        while True:
            await (ctx.emit("x") if emit else ctx.progress())
            await asyncio.sleep(0.01)

    async with running(agent) as client:
        replies = [await client.call("work", {"emit": emit}) for emit in (False, True)]
    assert [(reply.status, reply.attempts) for reply in replies] == [("timeout", 2), ("timeout", 1)]
    assert replies[0].instance in replies[0].error.message


async def test_no_retry_starts_beside_a_thread_that_has_timed_out(agent, running):
    log = []

    @agent.capability("work", timeout=0.3, retries=1, backoff=0)
    def work(ctx: SyncContext):
        log.append(f"start {ctx.attempt}")
        if ctx.attempt == 1:
            while not ctx.cancelled:
                time.sleep(0.01)
            time.sleep(0.6)  # slow to wind down
        log.append(f"end {ctx.attempt}")
        return ctx.attempt

    async with running(agent) as client:
        assert (await client.call("work")).result == 2
    assert log == ["start 1", "end 1", "start 2", "end 2"]


async def test_a_thread_that_never_stops_ends_its_task_keeps_its_key_and_makes_the_instance_unhealthy(
    agent, running
):
    release, runs = threading.Event(), []

    @agent.capability("work", timeout=0.3)
    def work():
        runs.append(release.is_set())
        release.wait(100)

    async with running(agent, grace=0.3) as client:

        async def healthy():
            return (await client.discover())[0].instances[0].healthy

        async def unhealthy():
            return not await healthy()

        reply = await client.call("work", idempotency_key="k")
        assert (reply.status, reply.attempts) == ("timeout", 1)
        second = await client.submit("work", idempotency_key="k")
        await eventually(unhealthy)
        release.set()
        assert (await second.result(30)).ok
        await eventually(healthy)
    assert runs == [False, True]


@pytest.mark.parametrize("stop", ["timeout", "cancel"])
async def test_an_unrepeatable_task_is_unknown_until_its_late_success_settles_the_key(agent, running, stop):
    release, charges = threading.Event(), []

    @agent.capability("charge", timeout=0.3 if stop == "timeout" else None, repeatable=False)
    def charge():
        charges.append(1)
        release.wait(100)
        return "receipt"

    async with running(agent) as client:

        async def again():
            return await client.call("charge", idempotency_key="k")

        async def settled():
            return (await again()).result

        task = await client.submit("charge", idempotency_key="k")
        await eventually(lambda: charges)
        if stop == "cancel":
            await task.cancel()
        assert (await task.result(30)).error.code == (await again()).error.code == "outcome_unknown"
        release.set()
        assert await eventually(settled) == "receipt"
        assert await task.status() == "failed"
    assert charges == [1]


@pytest.mark.on_broker
async def test_only_a_forced_replay_runs_an_unknown_outcome_again(agent, running, fabric):
    keys = []

    @agent.capability("charge", repeatable=False)
    async def charge(ctx: Context):
        keys.append(ctx.idempotency_key)
        return 1 / (len(keys) - 1)

    async with running(agent) as client:
        first = await client.call("charge")
        assert [handled.outcome for handled in await dead.replay(fabric, [first.task_id])] == ["kept"]
        (handled,) = await dead.replay(fabric, [first.task_id], force=True)
        reply = await client.task(handled.new_task_id).result(30)
    assert (reply.result, reply.trace_id, keys) == (1, first.trace_id, [first.task_id] * 2)
    assert await dead.letters(fabric) == []


async def test_a_result_must_fit_its_annotation(agent, running):
    @agent.capability("work")
    async def work() -> Booking:
        return {"day": "secret"}

    async with running(agent) as client:
        error = (await client.call("work")).error
    assert (error.code, "day" in error.message, "secret" in error.message) == ("invalid_result", True, False)


@pytest.mark.on_broker
async def test_a_cancel_while_no_worker_is_up_holds(agent, running, where):
    runs = []

    @agent.capability("work", concurrency=1)
    async def work(n: int):
        runs.append(n)

    async with running(agent):
        pass
    async with Client(**where) as client:
        first, second = [await client.submit("work", {"n": n}) for n in (1, 2)]
        assert await client.task(first.id).cancel() == "cancelled"
        async with running(agent):
            assert (await second.result(30)).ok
    assert runs == [2]


async def test_a_worker_removes_expired_records_and_the_key_protects_no_longer(
    agent, running, fabric, monkeypatch
):
    monkeypatch.setenv("REACH_RESULT_TTL", "0.5")
    agent.capability("work")(lambda: None)
    async with running(agent) as client:
        reply, store = await client.call("work", idempotency_key="k"), await fabric.store()

        async def removed():
            return not await store._use(lambda tables: tables.value('SELECT count(*) FROM "$.tasks"'))

        await eventually(removed)
        assert (reply.ok, (await client.call("work", idempotency_key="k")).replayed) == (True, False)


@pytest.mark.on_broker
async def test_a_caller_gets_a_reply_that_was_lost_with_its_queue(agent, running, fabric):
    gate, started = asyncio.Event(), asyncio.Event()

    @agent.capability("work")
    async def work():
        started.set()
        await gate.wait()
        return "kept"

    async with running(agent) as client:
        call = asyncio.create_task(client.call("work", timeout=None))
        await started.wait()
        await fabric.transport.delete(client._backend.inbox.queue)
        gate.set()
        assert (await asyncio.wait_for(call, 30)).result == "kept"
