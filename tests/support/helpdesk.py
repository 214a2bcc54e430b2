"""An agent with a group, budgets and schedules, for the tests of what operators see."""

import asyncio

from reach_mq import Agent, Budget, Context

LLM = Budget("llm", tokens="1000000/min")
SEARCH = Budget("search")
NEW_YEAR = "0 0 1 1 *"


def helpdesk():
    """A `chat`, and a `report` that is to `hold`, run until `agent.gate` is set. `agent.began` has their ids."""
    agent = Agent("helpdesk", calls=["*"])
    agent.gate, agent.began = asyncio.Event(), []

    @agent.capability("chat", group_by="room")
    async def chat(ctx: Context, room: str):
        agent.began.append(ctx.task_id)
        await agent.gate.wait()

    @agent.capability("ask")
    async def ask(ctx: Context, tokens: int, pause: float = 0):
        async with ctx.spend(LLM, tokens=1000) as spent:
            spent["tokens"] = tokens
            if pause:
                await spent.pause(pause)

    @agent.capability("research")
    async def research(ctx: Context):
        async with ctx.spend(SEARCH, dollars=0.1):
            for tokens in (1200, 34):
                await ctx.call("ask", {"tokens": tokens})

    @agent.capability("report")
    async def report(ctx: Context, hold: bool = False, password: str = ""):
        agent.began.append(ctx.task_id)
        if hold:
            await agent.gate.wait()
        return ctx.scheduled_at

    return agent
