"""What a handler held is freed when its task ends, without waiting for the cycle collector."""

import asyncio
import gc
import logging
import weakref

import pytest

from reach_mq import Agent, Context, Fail, Retry, SyncContext
from reach_mq.testing import Fabric
from tests.support import eventually


class Large:
    pass


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    logging.disable()  # pytest keeps log records, and with them their tracebacks
    yield
    logging.disable(logging.NOTSET)
    gc.enable()


@pytest.mark.parametrize("name", ["on_the_loop", "in_a_thread", "too_slow"])
@pytest.mark.parametrize("ending", [None, lambda: Fail("DECLINED"), Retry, ValueError])
async def test_a_handlers_locals_are_freed_however_it_ends(name, ending):
    agent, held = Agent("hoarder"), []

    def work(large):
        held.append(weakref.ref(large))
        if ending:
            raise ending()

    @agent.capability("on_the_loop", retries=1)
    async def on_the_loop(ctx: Context):
        work(Large())

    @agent.capability("in_a_thread", retries=1)
    def in_a_thread(ctx: SyncContext):
        work(Large())

    @agent.capability("too_slow", retries=1, timeout=0.01)
    async def too_slow(ctx: Context):
        large = Large()
        try:
            await asyncio.Future()
        finally:
            work(large)

    async with Fabric(agent) as fabric:
        await fabric.client.call(name)
        assert held
        await eventually(lambda: not any(each() for each in held))
