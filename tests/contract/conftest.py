"""Each suite here runs unchanged on every transport, store or way into the fabric."""

from contextlib import AsyncExitStack

import pytest

from reach_mq import Client, Worker
from tests.support.gateway import gateway


class Fabric:
    """`where` is for workers. `client_where` is for clients, which may come another way."""

    def __init__(self, stack, where, client_where):
        self.stack, self.where, self.client_where = stack, where, client_where

    async def start(self, *agents):
        """Run a worker for the agents, and give a client."""
        await self.stack.enter_async_context(Worker(*agents, **self.where, grace=0.5))
        return await self.client()

    async def client(self):
        return await self.stack.enter_async_context(Client(**self.client_where))


@pytest.fixture(params=["memory", "amqp", "http"])
async def fabric(request, namespace):
    # Behind the gateway is a client like any other, and that one is held to this suite on RabbitMQ.
    where = request.getfixturevalue("where") if request.param == "amqp" else {"url": f"memory://{namespace}"}
    async with AsyncExitStack() as stack:
        client_where = where
        if request.param == "http":
            client_where = {"url": (await stack.enter_async_context(gateway(where))).url}
        yield Fabric(stack, where, client_where)
