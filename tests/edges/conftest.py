"""Where two features meet, on a real broker. The workers run in the test's own process."""

import pytest

from reach_mq import Client
from tests.support.fleet import fleet, publishes  # noqa: F401


@pytest.fixture
async def client(where):
    async with Client(**where) as client:
        yield client


@pytest.fixture(params=["sqlite", "redis"])
def each_store(request, where):
    """List it before any fixture that opens `where`."""
    if request.param == "redis":
        where["store"] = request.getfixturevalue("redis_server").url


@pytest.fixture
def policy(broker, namespace):
    """`policy("cap.echo$", {...})` sets one on this test's queues."""
    path = f"policies/%2F/{namespace}"
    yield lambda pattern, rules: broker.api(
        path, "PUT", {"pattern": f"^{namespace}.{pattern}", "definition": rules}
    )
    broker.api(path, "DELETE")
