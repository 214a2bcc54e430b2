"""Worker processes share a provider's quota. `benchmarks/sharing.py` measures how much of it they use."""

import asyncio
import json
import random

import httpx
import pytest

from reach_mq import Client
from tests.support.provider import Provider, total
from tests.support.provider_agent import CAPABILITIES

TENANTS = ("acme", "globex", "initech")
ESTIMATE = 100


@pytest.fixture(params=["sqlite", "redis"])
def where(request, where):
    if request.param == "redis":
        return where | {"store": request.getfixturevalue("redis_server").url}
    return where


async def ask_all(client, provider, token_counts, budget="model", **changes):
    """All at once, from each tenant to each capability."""
    params = provider.as_params() | {"budget": budget, "estimate": ESTIMATE, "seconds": 0.02} | changes
    calls = [
        client.call(
            CAPABILITIES[number % 2],
            params | {"tokens": tokens},
            meta={"tenant": TENANTS[number % 3]},
            timeout=120,
        )
        for number, tokens in enumerate(token_counts)
    ]
    return await asyncio.gather(*calls)


async def test_three_workers_get_no_429_and_reach_usage_agrees_with_the_provider(reach, where):
    for worker in [reach.spawn("worker", "tests.support.provider_agent") for _ in range(3)]:
        worker.wait_for("worker ready")
    rng = random.Random(1)
    # Small calls meet the limit on requests first, and large ones the limit on tokens.
    small, large = ([rng.randint(*sizes) for _ in range(50)] for sizes in [(1, 20), (80, ESTIMATE)])
    with Provider(1, requests=24, tokens=1500) as provider:
        async with Client(**where) as client:
            replies = await ask_all(client, provider, small) + await ask_all(client, provider, large)

    assert provider.refused == []
    assert len({reply.unwrap() for reply in replies}) == 3
    assert total(provider.served) == {"requests": 100, "tokens": sum(small + large)}
    assert [reply.usage for reply in replies] == [
        {"model": {"requests": 1, "tokens": tokens}} for tokens in small + large
    ]
    usage = reach.run("usage", "--by", "tenant", "--json")
    assert usage.returncode == 0, usage.stderr
    assert json.loads(usage.stdout)["accounts"] == [
        {
            "name": tenant,
            "budget": "model",
            "amounts": total(call for call in provider.served if call.tenant == tenant),
        }
        for tenant in TENANTS
    ]


@pytest.mark.parametrize("where", ["sqlite"], indirect=True)
async def test_a_budget_above_the_providers_limit_gets_429s(reach, where):
    reach.spawn("worker", "tests.support.provider_agent").wait_for("worker ready")
    with Provider(3600, requests=4) as provider:
        async with Client(**where) as client:
            replies = await ask_all(client, provider, [1] * 6, limits={"requests": "6/h"})

    assert [reply.error.code for reply in replies if reply.error] == ["REFUSED"] * 2
    assert len(provider.refused) == 2


def statuses(calls, **limits):
    """Each call is its time and its tokens. Gives the provider too, whose period is 10 s."""
    times = iter(at for at, _ in calls)
    with Provider(10, lambda: next(times), **limits) as provider, httpx.Client(trust_env=False) as http:
        bodies = [{"tenant": "acme", "tokens": tokens, "seconds": 0} for _, tokens in calls]
        return [http.post(provider.url, json=body).status_code for body in bodies], provider


@pytest.mark.parametrize("limits", [{"requests": 2, "tokens": 1000}, {"requests": 1000, "tokens": 100}])
def test_the_providers_window_slides(limits):
    answers, _ = statuses([(at, 50) for at in (0, 9, 9.9, 10, 11, 19)], **limits)
    assert answers == [200, 200, 429, 200, 429, 200]


def test_the_share_used_is_how_full_the_window_was():
    _, provider = statuses([(0, 100), (12, 50)], tokens=100)
    assert provider.share_used("tokens", 0, 10) == 1
    assert provider.share_used("tokens", 10, 20) == pytest.approx(0.4)
