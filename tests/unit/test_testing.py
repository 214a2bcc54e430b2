"""`reach_mq.testing`, as a user's tests would use it."""

import asyncio
import threading
from contextlib import asynccontextmanager

import pytest
from pydantic import BaseModel

from reach_mq import Agent, Context, Fail, ReachError, SyncClient, SyncContext
from reach_mq.testing import Fabric, SyncFabric, fake_context
from tests.support.waiting import eventually_sync

agent = Agent("shop", calls=["price"])


@agent.capability("quote", retries=1, backoff=3600)
async def quote(sku: str, ctx: Context) -> int:
    await ctx.progress(0.5)
    return 2 * (await ctx.call("price", {"sku": sku})).unwrap()


@agent.capability("charge", repeatable=False)
def charge(ctx: SyncContext) -> str:
    ctx.emit(ctx.state)
    return ctx.idempotency_key


async def test_stubs_answer_and_record_and_can_be_replaced():
    async with Fabric(agent) as fabric:
        for stub, result in [(5, 10), (lambda sku: len(sku), 6)]:
            fabric.stub("price", stub)
            assert (await fabric.client.call("quote", {"sku": "abc"})).result == result
        fabric.stub("price", Fail("NO_PRICE"))
        assert (await fabric.client.call("quote", {"sku": "x"})).error.code == "NO_PRICE"
        assert fabric.calls("price") == [{"sku": "abc"}, {"sku": "abc"}, {"sku": "x"}]
        fabric.stub("quote", 1)
        assert [(await fabric.client.call("quote", params)).result for params in ({"sku": "x"}, {})] == [
            1,
            None,
        ]
        with pytest.raises(ReachError, match="Did you mean `price`"):
            fabric.calls("prize")


@pytest.mark.parametrize(
    ("kind", "times", "code", "attempts"),
    [
        ("slow", 1, None, 2),
        ("slow", 2, "timeout", 2),
        ("garbled", 1, "invalid_result", 1),
        ("crash", 2, None, 3),
        ("crash", 3, "crashed", 3),
    ],
)
async def test_faults_meet_the_real_rules_without_the_waits(kind, times, code, attempts):
    async with Fabric(agent) as fabric:
        fabric.stub("price", 5)
        fabric.fault("quote", kind, times)
        reply = await fabric.client.call("quote", {"sku": "x"})
        assert (reply.error and reply.error.code, reply.attempts) == (code, attempts)
        assert len(fabric.calls("price")) <= 1  # a child that succeeded is not run again


async def test_silence_times_the_caller_out_and_a_crash_leaves_a_charge_unknown():
    async with Fabric(agent) as fabric:
        fabric.fault("charge", "silent")
        assert (await fabric.client.call("charge", timeout=1)).status == "timeout"
        fabric.fault("charge", "crash")
        assert (await fabric.client.call("charge")).error.code == "outcome_unknown"
        with pytest.raises(ReachError, match="silent, slow"):
            fabric.fault("charge", "boom")


async def test_a_crash_waits_for_no_lease(monkeypatch):
    monkeypatch.setenv("REACH_LEASE", "3600")
    async with Fabric() as fabric:
        fabric.stub("job", "done")
        fabric.fault("job", "crash")
        assert (await fabric.client.call("job", timeout=30)).attempts == 2


async def test_delays_are_skipped_and_nothing_outlives_a_fabric():
    tasks = asyncio.all_tasks()
    async with Fabric() as fabric:
        fabric.stub("later", "now")
        assert (await (await fabric.client.submit("later", delay=86400)).result(30)).result == "now"
    assert asyncio.all_tasks() == tasks
    assert "reach-lease" not in [thread.name for thread in threading.enumerate()]


def test_a_sync_fabric_serves_blocking_code_and_leaves_no_thread():
    threads = set(threading.enumerate())
    with SyncFabric(agent) as fabric:
        assert isinstance(fabric.client, SyncClient)
        fabric.stub("price", 5)
        fabric.fault("quote", "slow")
        reply = fabric.client.call("quote", {"sku": "x"}, timeout=30)
        assert (reply.result, reply.attempts, fabric.calls("price")) == (10, 2, [{"sku": "x"}])
        fabric.client.close()  # as the code under test may
        assert fabric.client.submit("price", delay=86400).result(30).result == 5
    eventually_sync(lambda: set(threading.enumerate()) <= threads)


def test_a_sync_fabric_ends_a_lifespan_in_the_task_that_began_it():
    tasks = []

    @asynccontextmanager
    async def lifespan():
        tasks.append(asyncio.current_task())
        yield
        tasks.append(asyncio.current_task())

    careful = Agent("careful", lifespan=lifespan)
    careful.capability("charge")(charge)
    with SyncFabric(careful):
        pass
    began, ended = tasks
    assert began is ended


def test_a_sync_fabric_that_cannot_start_says_why_and_leaves_no_thread():
    @asynccontextmanager
    async def broken():
        raise OSError("no model")
        yield

    failing, threads = Agent("failing", lifespan=broken), set(threading.enumerate())
    failing.capability("charge")(charge)
    with pytest.raises(Exception, match="no model"), SyncFabric(failing):
        pass
    eventually_sync(lambda: set(threading.enumerate()) <= threads)


async def test_a_fake_context_serves_a_handler_called_as_a_function():
    ctx = fake_context(stubs={"price": 4})
    assert await quote("x", ctx) == 8
    assert (ctx.reports, ctx.calls) == ([(0.5, None)], [("price", {"sku": "x"})])
    ctx = fake_context(sync=True, state="model", idempotency_key="k")
    assert (charge(ctx), ctx.chunks) == ("k", ["model"])


class Price(BaseModel):
    fen: int


def by_model(price: Price, ctx: SyncContext):
    return price.fen + ctx.attempt


@pytest.mark.parametrize(
    ("stub", "expected"),
    [
        (Price(fen=3), ("succeeded", {"fen": 3}, None)),
        (by_model, ("succeeded", 3, None)),
        (Fail("NO_PRICE"), ("failed", None, "NO_PRICE")),
        (ConnectionError, ("failed", None, "handler_error")),
        (object(), ("failed", None, "invalid_result")),
        (lambda sku: 1, ("rejected", None, "invalid_params")),
    ],
)
async def test_a_stub_answers_a_fake_context_as_it_does_in_a_fabric(stub, expected):
    async with Fabric() as fabric:
        fabric.stub("price", stub)
        for caller in (fabric.client, fake_context(stubs={"price": stub})):
            reply = await caller.call("price", Price(fen=2))
            assert (reply.status, reply.result, reply.error and reply.error.code) == expected
