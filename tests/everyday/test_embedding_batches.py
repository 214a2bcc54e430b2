"""The recipe that gathers small tasks into one call, against a provider on loopback."""

import asyncio

import pytest
from fastapi import FastAPI, HTTPException

from reach_mq.server.serving import serving
from tests.support import eventually
from tests.support.recipes import recipe

pytestmark = pytest.mark.in_memory


class Provider:
    """A text's vector is the number that it spells. Calls wait while `open` is clear."""

    def __init__(self):
        self.calls, self.open, self.outages = [], asyncio.Event(), 0
        self.app = FastAPI()
        self.app.state.stopping = asyncio.Event()  # `serving` sets it
        self.app.post("/v1/embeddings")(self.embed)

    async def embed(self, request: dict):
        texts = request["input"]
        self.calls.append(texts)
        await self.open.wait()
        if self.outages:
            self.outages -= 1
            raise HTTPException(503)
        if not all(text.isdigit() for text in texts):
            raise HTTPException(400, "not a number")
        return {"data": [{"index": n, "embedding": [int(text)]} for n, text in enumerate(texts)][::-1]}


class Embedder:
    def __init__(self, provider, client):
        self.provider, self.client, self.running = provider, client, set()

    def note_running(self, ctx):
        self.running.add(ctx.task_id)
        try:
            yield
        finally:
            self.running.discard(ctx.task_id)

    async def start(self, *texts):
        """Returns when each has put its text in the queue."""
        tasks = [await self.client.submit("text.embed", {"text": str(text)}) for text in texts]
        await eventually(lambda: {task.id for task in tasks} <= self.running)
        return tasks

    async def occupy_provider(self):
        """Later texts gather behind this call, however slowly their tasks start."""
        [task] = await self.start(0)
        await eventually(lambda: self.provider.calls)
        return task

    async def stopped(self, task):
        reply = await task.result(60)
        await eventually(lambda: task.id not in self.running)
        return reply.status


@pytest.fixture
async def embedder(fleet, monkeypatch):
    provider, module = Provider(), {"__name__": "embedder"}
    exec(compile(recipe("embedder.py"), "embedder.py", "exec", dont_inherit=True), module)
    embedder = Embedder(provider, fleet.client)
    module["agent"].around(embedder.note_running)
    async with serving(provider.app, "127.0.0.1", 0) as url:
        monkeypatch.setenv("EMBEDDINGS_URL", f"{url.rstrip('/')}/v1")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        await fleet.start(module["agent"])
        yield embedder
        provider.open.set()
        await fleet.stop(module["agent"])


async def outcomes(tasks):
    replies = [await task.result(60) for task in tasks]
    return [reply.result if reply.ok else reply.error.code for reply in replies]


async def test_a_hundred_tasks_take_two_calls_and_each_gets_its_own_vector(embedder):
    await embedder.occupy_provider()
    tasks = await embedder.start(*range(100))
    embedder.provider.open.set()
    assert await outcomes(tasks) == [[n] for n in range(100)]
    assert [len(call) for call in embedder.provider.calls[1:]] == [64, 36]


async def test_a_bad_text_fails_only_its_own_task(embedder):
    await embedder.occupy_provider()
    tasks = await embedder.start(1, 2, "bad", 4, 5)
    embedder.provider.open.set()
    assert await outcomes(tasks) == [[1], [2], "TEXT_REFUSED", [4], [5]]


async def test_the_tasks_of_a_failed_call_are_retried(embedder):
    embedder.provider.outages = 2
    tasks = [await embedder.occupy_provider(), *await embedder.start(1, 2, 3)]
    embedder.provider.open.set()
    assert await outcomes(tasks) == [[0], [1], [2], [3]]
    assert sorted(text for call in embedder.provider.calls for text in call) == sorted("0123" * 2)


async def test_a_task_that_stops_before_its_call_is_left_out_of_it(embedder):
    await embedder.occupy_provider()
    cancelled, kept = await embedder.start(1, 2)
    overdue = await embedder.client.submit("text.embed", {"text": "3"}, expires=1)
    await cancelled.cancel()
    assert [await embedder.stopped(task) for task in (cancelled, overdue)] == ["cancelled", "timeout"]
    embedder.provider.open.set()
    assert await outcomes([kept]) == [[2]]
    assert embedder.provider.calls == [["0"], ["2"]]


async def test_a_cancel_during_a_call_spares_the_others_in_it(embedder):
    provider = embedder.provider
    await embedder.occupy_provider()
    cancelled, *others = await embedder.start(1, 2, 3)
    provider.open.set()
    provider.open.clear()  # Only the call that was waiting goes through.
    await eventually(lambda: len(provider.calls) == 2)
    await cancelled.cancel()
    assert await embedder.stopped(cancelled) == "cancelled"
    provider.open.set()
    assert await outcomes(others) == [[2], [3]]
    assert provider.calls == [["0"], ["1", "2", "3"]]
