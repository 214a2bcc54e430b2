"""The worker's side of the benchmarks that use `benchmarks.rig`."""

import asyncio
import os
import time
from collections import defaultdict

from reach_mq import Agent, Context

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


for number in range(int(os.environ.get("RIG_MORE_CAPABILITIES", 0))):
    agent.capability(f"more.number-{number}")(echo)
