"""The agent whose tasks fill the recorded stores. Old stores name its capabilities, so it only grows."""

import asyncio

from reach_mq import Agent, Context, Fail, Retry

# The stores are recorded with this REACH_RESULT_TTL, so they load as they are and nothing in them expires.
CENTURY = 100 * 365 * 86400


def shop(*, troubled=False):
    """While `troubled`, an item's name says what goes wrong. `agent.ran` lists every run."""
    agent = Agent("shop", "1.0.0", calls=["shop.*"])
    agent.ran = []

    async def serve(capability, item):
        agent.ran.append((capability, item))
        if troubled and item == "slow":
            await asyncio.Event().wait()
        troubles = {
            "gone": Fail("SOLD_OUT", "None is left.", {"item": item}),
            "bug": ValueError("A bug."),
            "busy": Retry(after=0.2),
            "lost": ConnectionError("The bank hung up."),
        }
        if troubled and item in troubles:
            raise troubles[item]
        return {"item": item, "price": 2.5, "tags": ["茶", None]}

    @agent.capability("shop.quote", aliases=["shop.price"], examples=["what does tea cost"], rate="1000/s")
    async def quote(item: str) -> dict:
        """Give an item's price."""
        return await serve("quote", item)

    @agent.capability("shop.charge", repeatable=False)
    async def charge(item: str) -> dict:
        return await serve("charge", item)

    @agent.capability("shop.ship")
    async def ship(item: str) -> dict:
        return await serve("ship", item)

    @agent.capability("shop.report")
    async def report(ctx: Context):
        await ctx.progress(0.5, "half")
        yield "one"
        yield {"two": 2}

    @agent.capability("shop.order")
    async def order(item: str, ctx: Context) -> dict:
        (await ctx.call("shop.quote", {"item": "part"})).unwrap()
        (await ctx.call("shop.charge", {"item": "part"}, step="pay")).unwrap()
        return await serve("order", item)

    return agent
