"""The handlers of the chaos run. A success gives the id of its run in the journal."""

import asyncio
import time

from reach_mq import Agent, Context, Fail, SyncContext
from tests.faults.journal import Journal

agent = Agent("chaos")
journal = Journal()


@agent.capability("chaos.work", concurrency=32, backoff=0.25, breaker=None)
async def work(kind: str, seconds: float, ctx: Context) -> str:
    with journal.run(ctx, kind=kind) as run:
        await asyncio.sleep(seconds)
        if kind == "decline":
            raise Fail("DECLINED", "As planned.")
        if kind == "flaky" and ctx.attempt < 3:
            raise ConnectionError("As planned.")
        return run


@agent.capability("chaos.instant", concurrency=256)
async def instant(kind: str, seconds: float, ctx: Context) -> str:
    with journal.run(ctx, kind=kind) as run:
        return run


@agent.capability("chaos.thread")
def thread(kind: str, seconds: float, ctx: SyncContext) -> str:
    with journal.run(ctx, kind=kind) as run:
        time.sleep(seconds)
        return run


@agent.capability("chaos.charge", repeatable=False)
async def charge(kind: str, seconds: float, ctx: Context) -> str:
    with journal.run(ctx, kind=kind) as run:
        await asyncio.sleep(seconds)
        return run
