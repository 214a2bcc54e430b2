"""Each suite here runs unchanged on every transport, store or way into the fabric."""

from contextlib import AsyncExitStack

import pytest

from reach_mq import Client, Worker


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


@pytest.fixture(params=["memory", "amqp"])
async def fabric(request, namespace):
    where = (
        {"url": f"memory://{namespace}"} if request.param == "memory" else request.getfixturevalue("where")
    )
    async with AsyncExitStack() as stack:
        yield Fabric(stack, where, where)
