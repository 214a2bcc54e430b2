"""Gateways as processes, on one broker and one Redis, and what survives the loss of one."""

import asyncio
import itertools
from contextlib import suppress

import httpx
import pytest

from reach_mq import Agent, Client, Context, File, Worker
from tests.support import eventually, free_port
from tests.support.gateway import Receiver, gateway, server_sent, spawn_gateway


@pytest.fixture
def where(where, redis_server):
    return where | {"store": redis_server.url}


async def test_a_gateway_that_is_killed_under_load_loses_no_task_no_callback_and_no_chunk(where, reach):
    agent, enough = Agent("shop"), asyncio.Event()

    @agent.capability("double")
    async def double(n: int):
        await asyncio.sleep(0.05)
        return 2 * n

    @agent.capability("count")
    async def count(ctx: Context):
        n = 0
        while not enough.is_set():
            await ctx.emit(n)
            await asyncio.sleep(0.02)
            n += 1
        return n

    doomed, survivor = await asyncio.gather(spawn_gateway(reach), spawn_gateway(reach))
    accepted, numbers, raw, streamed = {}, itertools.count(), [], []

    async def load():
        with suppress(httpx.TransportError):
            for n in numbers:
                body = {"capability": "double", "params": {"n": n}, "callback_url": receiver.url}
                response = await http.post(f"{doomed.url}/v1/tasks", json=body)
                assert response.status_code == 202
                accepted[response.json()["task_id"]] = 2 * n

    async def follow(served):
        headers = {"Last-Event-ID": raw[-1].id} if raw else {}
        async with http.stream(
            "GET", f"{served.url}/v1/tasks/{counting.id}/events", headers=headers
        ) as stream:
            async for event in server_sent(stream):
                raw.append(event)

    async def follow_with_the_client():
        async for update in client.task(counting.id).updates():
            streamed.append(update.data)

    async with (
        Worker(agent, **where, grace=0),
        Receiver() as receiver,
        httpx.AsyncClient(timeout=60) as http,
        Client(f"{doomed.url},{survivor.url}") as client,
    ):
        counting = await client.submit("count", updates=True)
        dropped, resuming = asyncio.create_task(follow(doomed)), asyncio.create_task(follow_with_the_client())
        loading = asyncio.gather(*(load() for _ in range(8)))
        await eventually(lambda: len(accepted) >= 150 and receiver.requests and raw and streamed, timeout=90)
        doomed.kill()
        await loading
        with pytest.raises(httpx.TransportError):
            await dropped

        seen = len(streamed)
        await eventually(lambda: len(streamed) > seen + 20)  # so the stream has a gap to make up
        enough.set()
        await asyncio.gather(follow(survivor), resuming)
        *chunks, reply = raw
        assert [chunk.data["data"] for chunk in chunks] == streamed == list(range(reply.data["result"]))

        for task_id, result in accepted.items():
            assert (await http.get(f"{survivor.url}/v1/tasks/{task_id}/reply?wait=50")).json()[
                "result"
            ] == result

        def called_back():
            return {request.json["task_id"]: request.json["result"] for request in receiver.requests}

        await eventually(lambda: accepted.items() <= called_back().items(), timeout=90)


async def test_a_receiver_that_is_down_for_30_seconds_gets_its_callback_afterwards(where, reach, shop):
    receiver = Receiver()
    served = await spawn_gateway(reach)
    async with Worker(shop.agent, **where), Client(served.url) as client, httpx.AsyncClient() as http:

        async def callback():
            return (await http.get(f"{served.url}/v1/tasks/{task.id}")).json()["callback"]

        async def delivered():
            return await callback() == "succeeded"

        task = await client.submit("math.add", {"a": 1}, callback_url=receiver.url)
        await asyncio.to_thread(served.wait_for, "task will be retried")
        await asyncio.sleep(30)  # the outage itself
        assert await callback() in ("retrying", "running")
        async with receiver:
            await eventually(delivered, timeout=90)
    assert [request.json["result"] for request in receiver.requests] == [{"total": 2}]
    served.terminate()
    assert served.wait() == 0


async def test_files_go_through_the_next_gateway_if_the_first_is_down(where):
    agent, content = Agent("files"), b"x" * 200_000

    @agent.capability("same")
    async def same(doc: File) -> File:
        return doc

    async with (
        Worker(agent, **where),
        gateway(where) as served,
        Client(f"http://127.0.0.1:{free_port()},{served.url}") as client,
    ):
        reply = await client.call("same", {"doc": File.from_bytes(content)}, timeout=30)
        assert await reply.unwrap(File).read() == content
