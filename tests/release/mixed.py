"""The agent that a released worker and today's run side by side."""

import asyncio
from pathlib import Path

import reach_mq
from reach_mq import Agent, Context, Retry
from tests.faults.journal import Journal

IS_RELEASED = not Path(reach_mq.__file__).is_relative_to(Path(__file__).parents[2] / "reach_mq")
SIDE = "old" if IS_RELEASED else "new"
agent = Agent("mixed", SIDE, calls=["*"])
journal = Journal()


async def pay(ctx: Context, fails: int = 0) -> str:
    with journal.run(ctx, side=SIDE):
        if ctx.attempt <= fails:
            raise Retry(0.2)
        return SIDE


async def order(ctx: Context, child: str, after: float, works: float = 0) -> bool:
    paid = await ctx.call(child, step="pay")
    if ctx.attempt == 1:
        await asyncio.sleep(works)
        raise Retry(after)
    return paid.replayed


async def greet_in_any_language(name: str, lang: str = "en") -> str:
    return SIDE


async def greet(name: str) -> str:
    return SIDE


agent.capability("pay", repeatable=False, concurrency=2)(pay)
agent.capability(f"pay.{SIDE}")(pay)
agent.capability(f"order.{SIDE}")(order)
# The released worker takes more, so that today's has to pass tasks on to it.
agent.capability("greet")(greet_in_any_language if IS_RELEASED else greet)
