"""A step that its parent repeats with other params, and the steps within it."""

import pytest

from reach_mq import Agent, Context, Fail, Retry

pytestmark = pytest.mark.usefixtures("each_store")


def shop(plans, *, stock=5):
    """In attempt `i`, `buy` orders each amount of `plans[i - 1]` until one is in stock. `ran` lists the work."""
    agent = Agent("shop", calls=["*"])
    agent.ran = []

    @agent.capability("quote")
    async def quote(n: int) -> int:
        agent.ran.append(("quote", n))
        return n * 10

    @agent.capability("fee", repeatable=False)
    async def fee(note: str) -> None:
        agent.ran.append(("fee", note))

    @agent.capability("order")
    async def order(n: int, ctx: Context, note: str = "") -> int:
        (await ctx.call("fee", {"note": note}, step="fee")).unwrap()
        price = (await ctx.call("quote", {"n": n}, step="quote")).unwrap()
        if n > stock or n == 1:
            raise Fail("NOT_IN_STOCK")
        return price

    @agent.capability("buy", backoff=0)
    async def buy(ctx: Context) -> int | None:
        for params in plans[ctx.attempt - 1]:
            reply = await ctx.call(
                "order", params if isinstance(params, dict) else {"n": params}, step="order"
            )
            if reply.ok:
                break
        if ctx.attempt < len(plans):
            raise Retry
        return reply.result

    return agent


FEE = ("fee", "")


@pytest.mark.parametrize(
    ("plans", "price", "ran"),
    [
        pytest.param([[9, 2]], 20, [FEE, ("quote", 9), ("quote", 2)], id="other params get their own quote"),
        pytest.param([[9, 9, 8, 9]], None, [FEE, ("quote", 9), ("quote", 8)], id="the same params do not"),
        pytest.param([[9], [2]], 90, [FEE, ("quote", 9)], id="across attempts the keys stay"),
        pytest.param([[9, 2], [9, 3]], 20, [FEE, ("quote", 9), ("quote", 2)], id="a success is found again"),
        pytest.param(
            [[9, 1], [8, {"n": 2, "note": "reworded"}]],
            10,
            [FEE, ("quote", 9), ("quote", 1)],
            id="a second try keeps its keys across attempts too",
        ),
        pytest.param([["many", 9], [2]], 90, [FEE, ("quote", 9)], id="a rejected try is no run"),
    ],
)
async def test_what_runs_again(fleet, plans, price, ran):
    agent = await fleet.start(shop(plans))
    assert ((await fleet.client.call("buy", timeout=30)).unwrap(), agent.ran) == (price, ran)
