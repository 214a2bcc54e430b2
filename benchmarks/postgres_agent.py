"""The worker's side of `benchmarks.postgres`."""

import time

from reach_mq import Agent

IN_FLIGHT = 128

agent = Agent("postgres")


@agent.capability("echo", concurrency=IN_FLIGHT)
async def echo(text: str) -> str:
    return text


@agent.capability("started")
async def started() -> float:
    """A machine's processes share this clock."""
    return time.monotonic()
