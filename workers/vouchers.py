"""The smallest durable handler: a step, and a wait for a person."""

import secrets
from typing import Annotated

from pydantic import BaseModel, Field

from reach_mq import Agent, Context, Fail

agent = Agent("vouchers", version="1.0.0")


class Voucher(BaseModel):
    code: str
    yuan: int


class Verdict(BaseModel):
    ok: bool


def draw_code() -> str:
    return secrets.token_hex(4).upper()


@agent.capability("voucher.issue", durable=True)
async def issue(yuan: Annotated[int, Field(gt=0)], ctx: Context) -> Voucher:
    """Make up a voucher, and give it out once a person has approved it."""
    # Outside a step, each run would draw another code than the one that was approved.
    code = await ctx.step("draw", draw_code)
    question = f"Give out voucher {code} for ¥{yuan}?"
    verdict = await ctx.wait("approval", type=Verdict, timeout=3 * 86400, question=question)
    if not verdict.ok:
        raise Fail("NOT_APPROVED", f"The voucher {code} was declined.")
    return Voucher(code=code, yuan=yuan)
