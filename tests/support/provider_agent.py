"""Two capabilities that call a `Provider` within a budget. A 429 fails the task, so that nothing hides it."""

import os

import httpx

from reach_mq import Agent, Budget, Context, Fail

CAPABILITIES = ("model.chat", "model.summarize")
SLOTS = 8

agent = Agent("model")
http = httpx.AsyncClient(trust_env=False, timeout=60)


async def ask(
    budget: str, url: str, limits: dict[str, str], estimate: int, tokens: int, seconds: float, ctx: Context
) -> int:
    async with ctx.spend(Budget(budget, **limits), tokens=estimate) as spent:
        body = {"tenant": ctx.meta["tenant"], "tokens": tokens, "seconds": seconds}
        response = await http.post(url, json=body)
        if response.status_code != 200:
            raise Fail("REFUSED", f"The provider answered {response.status_code}.")
        spent["tokens"] = response.json()["tokens"]
    return os.getpid()


for capability in CAPABILITIES:
    agent.capability(capability, concurrency=SLOTS, retries=0, breaker=None)(ask)
