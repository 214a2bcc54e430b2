"""The gateway's own logic is tested in memory. What needs a broker, Redis or processes asks for them."""

import asyncio
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

from reach_mq import Agent, Context, Fail, Worker
from tests.support.gateway import gateway


class Sum(BaseModel):
    total: int


@pytest.fixture
def memory(namespace):
    return {"url": f"memory://{namespace}"}


@pytest.fixture
def shop():
    """An agent, and what its handlers have seen."""
    agent = Agent("shop", "1")
    seen = SimpleNamespace(agent=agent, runs=[], stopped=[], gate=asyncio.Event(), broken=True)

    @agent.capability("math.add")
    async def add(a: int, b: int = 1) -> Sum:
        """Adds two numbers."""
        seen.runs.append(a)
        if a < 0:
            raise Fail("NEGATIVE", "Not below zero.", {"a": a})
        return Sum(total=a + b)

    @agent.capability("math.terms")
    async def terms(n: int) -> list[Sum]:
        return [Sum(total=i) for i in range(n)]

    @agent.capability("echo")
    async def echo(chunks: list, ctx: Context):
        for chunk in chunks:
            await ctx.emit(chunk)

    @agent.capability("hold")
    async def hold(ctx: Context) -> str:
        try:
            await ctx.progress(0.5, "waiting")
            await ctx.progress(message="still waiting")
            await seen.gate.wait()
        except asyncio.CancelledError:
            seen.stopped.append(ctx.task_id)
            raise
        return "done"

    @agent.capability("fragile", breaker=2)
    async def fragile() -> str:
        if seen.broken:
            raise ValueError("broken")
        return "mended"

    return seen


@pytest.fixture
async def working(memory, shop):
    """`memory`, with a worker for the shop."""
    async with Worker(shop.agent, **memory, grace=0):
        yield memory


@pytest.fixture
async def served(working):
    async with gateway(working) as served:
        yield served
