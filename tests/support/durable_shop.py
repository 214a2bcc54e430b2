"""Durable handlers for tests of the operator's tools. `did` lists their effects."""

import asyncio
from types import SimpleNamespace

from pydantic import BaseModel

from reach_mq import Agent, Context, Fail, File, Status
from tests.support.waiting import eventually


class Verdict(BaseModel):
    ok: bool
    code: str = ""


def durable_shop():
    agent = Agent("shop", "1", calls=["*"])
    shop = SimpleNamespace(agent=agent, did=[], broken=True)

    def effect(name, error=None):
        async def step():
            shop.did.append(name)
            if error and shop.broken:
                raise error
            return f"{name} done"

        return step

    @agent.capability("refund", durable=True)
    async def refund(ctx: Context, name: str = "approval", question: str = "Refund?") -> Verdict:
        await ctx.step("read", effect("read"))
        try:
            await ctx.step("card", effect("card", Fail("DECLINED", "No money.")))
        except Fail:
            await ctx.on_failure("hold", "release", {})
        return await ctx.wait(name, type=Verdict, question=question, timeout=86400)

    @agent.capability("ask", durable=True)
    async def ask(ctx: Context, name: str = "go", timeout: float | None = None):
        return await ctx.wait(name, timeout=timeout)

    @agent.capability("scan", durable=True)
    async def scan(ctx: Context) -> str:
        return (await (await ctx.wait("paper", type=File)).read()).decode()

    @agent.capability("parent", durable=True)
    async def parent(ctx: Context, child: str):
        return (await ctx.call(child)).unwrap()

    @agent.capability("plain.hold")
    async def hold():
        shop.did.append("hold")
        await asyncio.Event().wait()

    @agent.capability("pay", durable=True)
    async def pay(ctx: Context):
        await ctx.step("read", effect("read"))
        return await ctx.step("pay", effect("pay", ConnectionError("cut off")), repeatable=False)

    @agent.capability("pay.both", durable=True)
    async def pay_both(ctx: Context):
        async def hang():
            shop.did.append("hang")
            await asyncio.Event().wait()

        await ctx.on_failure("hold", "release", {})
        await asyncio.gather(*(ctx.step(name, hang, repeatable=False) for name in ("left", "right")))

    @agent.capability("book", durable=True, retries=0)
    async def book(ctx: Context, undo: bool = False):
        await ctx.step("read", effect("read"))
        if undo:
            await ctx.on_failure("hold", "release", {})
        return await ctx.step("book", effect("book", ValueError("broken")))

    @agent.capability("talk", durable=True, backoff=0)
    async def talk(ctx: Context):
        async def speak():
            await ctx.emit(f"try{ctx.attempt} ")
            if ctx.attempt == 1:
                raise ConnectionError

        await ctx.emit("hello ")
        await ctx.step("speak", speak)
        await ctx.emit(await ctx.wait("word", type=str, question="Which word?"))

    agent.capability("wire", repeatable=False)(effect("wire", ConnectionError("cut off")))
    agent.capability("release")(effect("release"))
    return shop


async def suspended(task):
    async def is_waiting():
        return await task.status() is Status.WAITING

    await eventually(is_waiting)
    return task


def suspend_soon(monkeypatch):
    monkeypatch.setattr("reach_mq.execution.durable.idling.LINGER", 0.02)
    monkeypatch.setattr("reach_mq.execution.durable.idling.LINGER_FOR_CHILDREN", 0.05)
