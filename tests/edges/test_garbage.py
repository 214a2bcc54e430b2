"""What a task has held is freed when it ends, without waiting for the garbage collector."""

import gc
import weakref

from pydantic import BaseModel

from reach_mq import Agent
from tests.support import eventually


class Rows(BaseModel):
    rows: list[int]


async def test_a_tasks_arguments_are_freed_at_its_end(fleet):
    agent, seen = Agent("counter"), []

    @agent.capability("count")
    async def count(params: Rows) -> int:
        seen.append(weakref.ref(params))
        return len(params.rows)

    await fleet.start(agent)
    gc.disable()
    try:
        assert (await fleet.client.call("count", {"rows": [1, 2]})).unwrap() == 2
        await eventually(lambda: seen[0]() is None, timeout=5)
    finally:
        gc.enable()
