"""The agent whose tasks fill the recorded stores of parked tasks. Old stores name its steps, so it only grows."""

from reach_mq import Agent, Budget, Context, Fail, File

MODEL = Budget("model", tokens="1000/min")
# Long enough for a store to be dumped meanwhile. When a test loads it, these sleeps have long ended.
NAP_SECONDS = 5


def desk(*, troubled=False):
    """While `troubled`, the bank hangs up on the order `lost`. `agent.ran` lists every effect."""
    agent = Agent("desk", "1.0.0", calls=["desk.*"])
    agent.ran = []

    async def do(what: str, order: str) -> str:
        agent.ran.append((what, order))
        if what == "card":
            raise Fail("DECLINED", "No money.")
        if troubled and (what, order) == ("pay", "lost"):
            raise ConnectionError("The bank hung up.")
        return f"{what} {order}"

    @agent.capability("desk.refund", durable=True)
    async def refund(order: str, ctx: Context, receipt: File | None = None) -> dict:
        async def read() -> str:
            async with ctx.spend(MODEL, tokens=12):
                await ctx.emit("茶")
                return await do("read", order)

        said = await ctx.step("read", read)
        try:
            await ctx.step("card", do, "card", order)
        except Fail:
            await ctx.step("wallet", do, "wallet", order)
        approval = await ctx.wait("approval", type=bool, question=f"Refund {order}?")
        paid = await ctx.step("pay", do, "pay", order, repeatable=False)
        text = receipt and (await receipt.read()).decode()
        return {"said": said, "approval": approval, "paid": paid, "receipt": text, "meta": dict(ctx.meta)}

    @agent.capability("desk.ticket", durable=True)
    async def ticket(order: str, ctx: Context) -> str:
        return (await ctx.call("desk.refund", {"order": order}, step="refund")).unwrap()["paid"]

    @agent.capability("desk.chat", durable=True, group_by="room")
    async def chat(room: str, text: str, ctx: Context) -> str:
        if text == "first":
            await ctx.sleep("think", NAP_SECONDS)
        return await ctx.step("answer", do, "chat", text)

    @agent.capability("desk.book", durable=True)
    async def book(order: str, ctx: Context) -> None:
        for part in ("flight", "hotel"):
            await ctx.on_failure(part, "desk.unbook", {"part": part, "order": order})
            await ctx.step(part, do, f"book {part}", order)
        raise Fail("NO_CAR", "No car is free.")

    @agent.capability("desk.unbook", durable=True)
    async def unbook(part: str, order: str, ctx: Context) -> str:
        if (part, order) == ("hotel", "slow"):
            await ctx.sleep("hold", NAP_SECONDS)
        return await ctx.step("unbook", do, f"unbook {part}", order)

    @agent.capability("desk.report")
    async def report(ctx: Context) -> str:
        return await do("report", ctx.scheduled_at.isoformat())

    agent.schedule("desk.report", every=0.5, name="often")
    return agent
