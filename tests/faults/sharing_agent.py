"""The grouped and scheduled handlers of the chaos run. `sharing_audit.py` reads their notes."""

import asyncio

from reach_mq import Agent, Context, Fail
from tests.faults.journal import Journal
from tests.faults.sharing_tasks import PER_TENANT, TICK

agent = Agent("chaos-sharing")
journal = Journal()

LONG_SLEEP = 1.2  # seconds; this suspends the task, which must keep its place meanwhile
QUICK_RETRIES = {"backoff": 0.25, "breaker": None}


def fail_as_planned(kind, ctx):
    if kind.endswith("declined"):
        raise Fail("DECLINED", "As planned.")
    if kind.endswith("flaky") and ctx.attempt < 3:
        raise ConnectionError("As planned.")


async def work(kind, seconds, ctx):
    with journal.run(ctx, kind=kind) as run:
        await asyncio.sleep(seconds)
        fail_as_planned(kind, ctx)
        return run


@agent.capability("chaos.message", group_by="conversation", **QUICK_RETRIES)
async def message(conversation: str, kind: str, seconds: float, ctx: Context) -> str:
    return await work(kind, seconds, ctx)


@agent.capability("chaos.durable_message", group_by="conversation", durable=True, **QUICK_RETRIES)
async def durable_message(conversation: str, kind: str, seconds: float, ctx: Context) -> str:
    async def think() -> None:
        await asyncio.sleep(seconds)

    with journal.run(ctx, kind=kind) as run:
        await ctx.step("read", think)
        if kind.endswith("asleep"):
            await ctx.sleep("nap", LONG_SLEEP)
        fail_as_planned(kind, ctx)
        await ctx.step("answer", think)
        return run


@agent.capability("chaos.document", group_by="meta.tenant", per_group=PER_TENANT, **QUICK_RETRIES)
async def document(kind: str, seconds: float, ctx: Context) -> str:
    return await work(kind, seconds, ctx)


@agent.capability("chaos.tick", breaker=None)
async def tick(ctx: Context) -> None:
    with journal.run(ctx, kind="tick", tick=ctx.scheduled_at.timestamp()):
        await asyncio.sleep(TICK)  # so that one is always under way when a fault comes


# Without `overlap`, a tick could be skipped by right, and only the store could say which.
agent.schedule("chaos.tick", every=TICK, overlap=True)
