"""A step that its parent repeats with other params, and the steps within it."""

import pytest

from reach_mq import Agent, Context, Fail, Retry
from reach_mq.store import steps

pytestmark = [pytest.mark.in_memory, pytest.mark.usefixtures("each_store")]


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


def nested(plans, order):
    """In attempt `i`, `buy` calls the step `order` with each of `plans[i - 1]`. Its body is `order(n, step)`."""
    agent = Agent("shop", calls=["*"])
    agent.ran = []

    def stepper(ctx):
        async def step(name, **params):
            return (await ctx.call(name, params, step=name)).unwrap()

        return step

    @agent.capability("pay", repeatable=False)
    async def pay(n: int = 0) -> None:
        agent.ran.append(("pay", n))
        if n < 0:
            raise ConnectionError

    @agent.capability("quote")
    async def quote(n: int) -> None:
        agent.ran.append(("quote", n))

    @agent.capability("charge", retries=0)
    async def charge(n: int, ctx: Context) -> None:
        agent.ran.append(("charge", ctx.idempotency_key))
        raise ConnectionError

    @agent.capability("checkout")
    async def checkout(n: int, fails: bool, ctx: Context) -> None:
        await stepper(ctx)("pay")
        await stepper(ctx)("quote", n=n)
        if fails:
            raise Fail("MAIL_IS_DOWN")

    @agent.capability("order")
    async def failing_order(n: int, ctx: Context) -> None:
        await order(n, stepper(ctx))
        raise Fail("NOT_SHIPPED")

    @agent.capability("buy", backoff=0)
    async def buy(ctx: Context) -> None:
        for n in plans[ctx.attempt - 1]:
            await ctx.call("order", {"n": n}, step="order")
        if ctx.attempt < len(plans):
            raise Retry

    return agent


async def work_done(fleet, plans, order):
    agent = await fleet.start(nested(plans, order))
    assert (await fleet.client.call("buy", timeout=30)).ok
    return agent.ran


@pytest.mark.parametrize("fails", [True, False])
async def test_steps_further_down_run_again_only_if_their_own_params_have_changed(fleet, fails):
    work = await work_done(fleet, [[9, 2]], lambda n, step: step("checkout", n=n, fails=fails))
    assert work == [("pay", 0), ("quote", 9), ("quote", 2)]


async def test_a_step_that_failed_gives_its_provider_the_same_key(fleet):
    first, second = await work_done(fleet, [[9, 2]], lambda n, step: step("charge", n=n))
    assert first == second


async def test_an_unknown_outcome_bars_the_step_whatever_its_params(fleet):
    assert await work_done(fleet, [[9, 2]], lambda n, step: step("pay", n=-n)) == [("pay", -9)]


@pytest.mark.parametrize(
    "plans",
    [[[9, 2], [3]], [[9, 2], [8, 3]], [[9, 8, 2], [7, 3]]],
    ids=["sooner", "as late", "sooner, but not first"],
)
async def test_a_step_that_only_a_later_try_reached_keeps_its_key_in_the_next_attempt(fleet, plans):
    async def order(n, step):
        if n < 5:
            await step("pay", n=n)

    assert await work_done(fleet, plans, order) == [("pay", 2)]


async def test_params_that_come_back_do_not_get_the_result_for_those_between(fleet):
    tries = []

    async def order(n, step):
        tries.append(n)
        if len(tries) > 1:
            await step("pay")
            await step("quote", n=n)

    assert await work_done(fleet, [[9, 2, 9]], order) == [("pay", 0), ("quote", 2), ("quote", 9)]


async def test_a_step_whose_params_an_old_worker_did_not_note_does_not_run_again(fleet, monkeypatch):
    monkeypatch.setattr(steps, "take_over", lambda *_: None)
    assert await work_done(fleet, [[9, 2]], lambda n, step: step("pay", n=n)) == [("pay", 9)]
