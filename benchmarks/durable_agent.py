"""The worker's side of `benchmarks.durable`. Times are `time.monotonic()`, which a machine's processes share."""

import time

import psutil

from reach_mq import Agent, Context

SLOTS = 128

agent = Agent("durable", calls=["echo"])


@agent.capability("usage")
async def usage() -> tuple[float, int]:
    """The system counts CPU time in ticks of 10 ms, which is too coarse for an idle process. This clock is finer."""
    return time.process_time(), psutil.Process().memory_info().rss


@agent.capability("approve", durable=True, concurrency=SLOTS)
async def approve(ctx: Context) -> float:
    await ctx.wait("go", timeout=3 * 86400)
    return time.monotonic()


@agent.capability("echo")
async def echo(number: int) -> int:
    return number


async def same(number: int) -> int:
    return number


@agent.capability("steps", durable=True, timeout=None)
async def steps(count: int, ctx: Context, repeatable: bool = True) -> float:
    start = time.monotonic()
    for number in range(count):
        await ctx.step(f"step-{number}", same, number, repeatable=repeatable)
    return (time.monotonic() - start) / count


async def calls(count: int, ctx: Context) -> float:
    start = time.monotonic()
    for number in range(count):
        (await ctx.call("echo", {"number": number})).unwrap()
    return (time.monotonic() - start) / count


agent.capability("calls", timeout=None)(calls)
agent.capability("durable_calls", durable=True, timeout=None)(calls)


@agent.capability("resume", durable=True, timeout=None)
async def resume(count: int, ctx: Context) -> float:
    ran = []

    async def step(number: int) -> int:
        ran.append(number)
        return number

    for number in range(count):
        await ctx.step(f"step-{number}", step, number)
    await ctx.wait("go")
    resumed = time.monotonic()
    if ran:
        raise RuntimeError(f"This run was to replay its steps, but it ran {len(ran)}.")
    return resumed
