"""The worker's side of the benchmarks that use `benchmarks.rig`."""

import asyncio
import os
import time
from collections import defaultdict

from reach_mq import Agent, Context, Retry
from reach_mq.agents.agent import handlers

agent = Agent("rig")
gates = defaultdict(asyncio.Event)
holding = set()


@agent.capability("echo", concurrency=128)
async def echo(text: str = "") -> str:
    return text


@agent.capability("hold", concurrency=int(os.environ.get("RIG_SLOTS", 16)), timeout=None)
async def hold(gate: int, ctx: Context) -> float:
    """Gives the moment of its end, by a clock that a machine's processes share."""
    ctx.progress(0, "holding")
    holding.add(gate)
    await gates[gate].wait()
    return time.monotonic()


@agent.capability("holding")
async def count_holding() -> int:
    return len(holding)


@agent.capability("open")
async def open_gates(first: int, count: int) -> None:
    for gate in range(first, first + count):
        gates[gate].set()


@agent.capability("words")
async def words():
    for word in ("one", "two", "three"):
        yield word


@agent.capability("second_try")
async def second_try(ctx: Context) -> None:
    if ctx.attempt == 1:
        raise Retry(after=0.1)


@agent.capability("approval", durable=True)
async def approval(ctx: Context) -> None:
    await ctx.step("prepare", echo, "draft")
    await ctx.wait("go")


@agent.capability("slow")
async def slow() -> None:
    await asyncio.sleep(0.2)


for number in range(len(handlers(agent)), int(os.environ.get("RIG_CAPABILITIES", 0))):
    agent.capability(f"more.number-{number}")(echo)
