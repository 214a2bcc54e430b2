"""A shop whose refunds go to the payment provider at PAYMENTS_URL.

Unlike the example shop it remembers no refund, so only the key that it is given keeps it from paying twice.
"""

import os
from contextlib import asynccontextmanager

import httpx

from reach_mq import Agent, Context


@asynccontextmanager
async def provider():
    async with httpx.AsyncClient(base_url=os.environ["PAYMENTS_URL"], timeout=60) as http:
        yield http


agent = Agent("shop", lifespan=provider)


@agent.capability("order.lookup")
async def lookup(order_id: str, note: str = "") -> dict:
    return {"order_id": order_id, "amount_fen": 39_900, "note": note}


@agent.capability("product.prices")
async def prices() -> dict:
    return {"prices": []}


@agent.capability("order.refund")
async def refund(order_id: str, amount_fen: int, ctx: Context) -> dict:
    payment, headers = (
        {"order_id": order_id, "amount_fen": amount_fen},
        {"Idempotency-Key": ctx.idempotency_key},
    )
    return (await ctx.state.post("/refunds", json=payment, headers=headers)).raise_for_status().json()
