"""REACH_MAX_MESSAGE_BYTES is raised above what the broker takes."""

import asyncio

import pytest

from reach_mq import Agent, Context, Status, TaskError

LIMIT = 16 * 2**20
TOO_MUCH = 17_000_000


@pytest.fixture
async def big(monkeypatch):
    monkeypatch.setenv("REACH_MAX_MESSAGE_BYTES", str(2 * LIMIT))
    agent = Agent("big")
    agent.runs = 0

    @agent.capability("make")
    async def make(size: int, ctx: Context, chunked: bool = False, padding: str = "") -> str:
        agent.runs += size == TOO_MUCH
        if chunked:
            await ctx.emit("x" * size)
        return "" if chunked else "x" * size

    return agent


def names_the_limit(error):
    return error.code == "too_large" and f"{LIMIT:,}" in error.message


async def test_a_result_is_too_large_for_caller_and_store_alike_and_harms_no_other(big, fleet):
    await fleet.start(big)
    sizes = [10, 10, TOO_MUCH, *[10] * 20]
    replies = await asyncio.gather(*(fleet.client.call("make", {"size": n}, timeout=60) for n in sizes))

    large = replies.pop(2)
    assert (large.status, names_the_limit(large.error), big.runs) == (Status.FAILED, True, 1)
    assert await fleet.client.task(large.task_id).result(5) == large
    assert all(reply.ok for reply in replies)


async def test_so_are_params_and_a_chunk(big, fleet):
    await fleet.start(big)
    reply = await fleet.client.call("make", {"size": 1, "padding": "x" * TOO_MUCH}, timeout=60)
    assert (reply.status, names_the_limit(reply.error)) == (Status.REJECTED, True)
    with pytest.raises(TaskError) as failure:
        await anext(fleet.client.stream("make", {"size": TOO_MUCH, "chunked": True}))
    assert names_the_limit(failure.value)


async def test_a_result_that_only_the_store_carries_may_be_larger(big, fleet):
    await fleet.start(big)
    task = await fleet.client.submit("make", {"size": TOO_MUCH}, reply=False, idempotency_key="k")
    assert len((await task.result(60)).result) == TOO_MUCH

    again = await fleet.client.call("make", {"size": TOO_MUCH}, idempotency_key="k", timeout=60)
    assert (names_the_limit(again.error), again.error.details, big.runs) == (True, {"final": False}, 1)
