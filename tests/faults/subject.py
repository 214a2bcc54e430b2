"""The agent that the fault tests run. Its runs go into the journal, and a success gives its run's id."""

import asyncio
import os
import time
from pathlib import Path

from reach_mq import Agent, Context, Retry, SyncContext
from tests.faults.journal import Journal

agent = Agent("subject")
journal = Journal()


async def work(ctx: Context, seconds: float = 0, gate: str = "", fails: int = 0, after: float = 0.1) -> str:
    """Takes `seconds`, then waits for the file `gate`. The first `fails` attempts ask for a retry."""
    with journal.run(ctx) as run:
        await asyncio.sleep(seconds)
        while gate and not Path(gate).exists():
            await asyncio.sleep(0.02)
        if ctx.attempt <= fails:
            raise Retry(after)
        return run


def thread(ctx: SyncContext, seconds: float = 0, gate: str = "") -> str:
    with journal.run(ctx) as run:
        time.sleep(seconds)
        while gate and not Path(gate).exists():
            time.sleep(0.02)
        return run


async def block(ctx: Context, seconds: float) -> str:
    return thread(ctx, seconds)


async def fatal(ctx: Context, exits: bool = False, gate: str = "") -> str:
    if exits:
        with journal.run(ctx):
            await asyncio.sleep(0.1)  # so that it has neighbours
            os._exit(1)
    return await work(ctx, 0.3, gate)


async def fragile(ctx: Context, needs: str) -> str:
    Path(needs).stat()
    return await work(ctx)


CAPABILITIES = {
    "work": (work, {"retries": 5}),
    "single": (work, {"concurrency": 1}),
    "charge": (work, {"repeatable": False}),
    "thread": (thread, {}),
    "thread_charge": (thread, {"repeatable": False}),
    "block": (block, {}),
    "fatal": (fatal, {}),
    "fragile": (fragile, {"breaker": None}),
}
for name in os.environ.get("OFFER", "work").split():
    function, options = CAPABILITIES[name]
    agent.capability(name, **options)(function)
