"""Streams with a slow reader, a task that starts over, or a stale worker."""

import asyncio
import gc
import pickle
from contextlib import AsyncExitStack, aclosing

import pytest
from mcp import Client as Host

from reach_mq import Agent, Client, Context, Retry, SyncClient, TaskError, Worker
from reach_mq.protocol.messages import Update
from tests.support import eventually
from tests.support.gateway import gateway

SIZE, COUNT = 100_000, 60


@pytest.fixture
def agent():
    agent = Agent("talker", calls=["pay"])
    agent.paid, agent.gate = [], asyncio.Event()

    @agent.capability("flood")
    async def flood(ctx: Context):
        for n in range(COUNT):
            await ctx.emit(f"{n:<{SIZE}}")

    @agent.capability("pay")
    async def pay(ctx: Context) -> str:
        agent.paid.append(ctx.task_id)
        return "paid"

    @agent.capability("order")
    async def order(ctx: Context, ends: bool):
        yield (await ctx.call("pay")).unwrap()
        if not agent.gate.is_set():
            if ctx.attempt == 1:
                raise Retry(after=0)
            if not ends:
                await asyncio.Event().wait()
        yield "sent"

    return agent


@pytest.fixture
async def way(request, where, agent, monkeypatch):
    """The arguments of a client, with a worker behind them."""
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(Worker(agent, **where, grace=0))
        if request.param == "gateway":
            yield {"url": (await stack.enter_async_context(gateway(where))).url}
        elif request.param == "no store":
            monkeypatch.setattr("reach_mq.settings.LOOPBACK", ())  # a remote broker has no default store
            yield where | {"store": None}
        else:
            yield where


def chunks_in_memory():
    gc.collect()
    return sum(type(each) is Update and each.data is not None for each in gc.get_objects())


def spooled(client):
    """How many blocks the client has on disk. Here each chunk fills one."""
    return sum(len(mailbox.updates._blocks) for mailbox in client._backend.inbox._mailboxes.values())


@pytest.mark.parametrize("way", ["direct", "no store"], indirect=True)
async def test_a_slow_reader_holds_few_chunks_loses_none_and_stalls_no_call(way, agent):
    before = chunks_in_memory()
    async with Client(**way) as client, aclosing(client.stream("flood")) as stream:
        numbers = [int(await anext(stream))]
        await eventually(lambda: spooled(client) == COUNT)
        assert (await client.call("pay", timeout=30)).ok
        assert chunks_in_memory() - before <= 10
        numbers += [int(await anext(stream)) for _ in range(COUNT - 10)]
        assert spooled(client) <= 12
        assert numbers + [int(chunk) async for chunk in stream] == list(range(COUNT))


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("way", ["direct"], indirect=True)
@pytest.mark.in_memory
async def test_unread_updates_take_no_memory_and_are_read_a_few_at_a_time(way, stored):
    before = chunks_in_memory()
    async with Client(**way) as client:
        task = await client.submit("flood", updates=stored)
        await task.result(60)
        assert chunks_in_memory() - before <= 3
        async for update in task.updates():
            if update.seq in (1, 20):
                assert chunks_in_memory() - before <= 15
        assert [int(update.data) async for update in task.updates()] == list(range(COUNT))


async def test_a_tool_gives_as_many_chunks_as_fit_a_message_and_says_so(agent, namespace):
    memory = {"url": f"memory://{namespace}"}
    async with (
        Worker(agent, **memory),
        gateway(memory, max_message_bytes=SIZE * 7 // 2) as served,
        Host(served.url + "/mcp") as host,
    ):
        result = await host.call_tool("flood")
    assert not result.is_error and len(result.content[0].text) < SIZE * 7 // 2
    assert f"only the first 3 of its {COUNT} chunks" in result.content[1].text


@pytest.mark.parametrize(("ends", "key"), [(False, None), (True, None), (False, "order-7")])
@pytest.mark.parametrize("way", ["direct", "gateway"], indirect=True)
@pytest.mark.in_memory
async def test_following_the_advice_of_restarted_pays_once(way, agent, ends, key):
    async with Client(**way) as client:
        with pytest.raises(TaskError, match="restarted") as raised:
            async for _ in client.stream("order", {"ends": ends}, idempotency_key=key):
                pass
        error = pickle.loads(pickle.dumps(raised.value))
        assert error.idempotency_key == (key or error.task_id)
        assert f"with the idempotency key `{error.idempotency_key}`" in error.message
        assert ends or await client.task(error.task_id).status() == "cancelled"
        agent.gate.set()
        again = client.stream("order", {"ends": ends}, idempotency_key=error.idempotency_key)
        assert ([chunk async for chunk in again], len(agent.paid)) == (["paid", "sent"], 1)


async def test_the_other_errors_of_a_stream_have_the_key_too(agent, namespace):
    def use():
        with SyncClient(f"memory://{namespace}") as client, pytest.raises(TaskError) as raised:
            list(client.stream("never", timeout=0.1))
        return raised.value

    @agent.capability("never")
    async def never():
        await asyncio.Event().wait()

    async with Worker(agent, url=f"memory://{namespace}"):
        error = await asyncio.to_thread(use)
    assert (error.code, error.idempotency_key) == ("timeout", error.task_id)


@pytest.mark.in_memory
async def test_a_stale_workers_updates_are_skipped_and_leave_no_hole_in_a_stream(where, agent, monkeypatch):
    @agent.capability("letters")
    async def letters(ctx: Context):
        if ctx.attempt == 1:
            raise Retry(after=0)
        await agent.gate.wait()
        for letter in "abcd":
            yield letter

    monkeypatch.setattr("reach_mq.client.requests.new_task_id", lambda: "t")
    async with (
        Worker(agent, **where),
        gateway(where) as served,
        Client(served.url) as remote,
        Client(**where) as client,
    ):
        # What a 0.1.0 worker that has lost its lease leaves in the store.
        rows = [(2, "a"), (1, "stale"), (1, "stale"), (2, "d")]
        updates = [Update(seq=n, attempt=a, kind="chunk", data=d) for n, (a, d) in enumerate(rows, 1)]

        async def stored(self, task_id, after=0, limit=1000):
            return updates[after : after + limit]

        monkeypatch.setattr(type(await client._backend.fabric.store()), "updates", stored)
        agent.gate.set()
        assert [chunk async for chunk in remote.stream("letters")] == list("abcd")
        for after, expected in enumerate(["ad", "d"]):
            assert [update.data async for update in client.task("t").updates(after)] == list(expected)
