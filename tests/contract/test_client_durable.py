"""Signals, waits and rewinds, the same by every way into the fabric."""

import pytest

from reach_mq import File, ReachError, Status, TaskError
from tests.support import eventually
from tests.support.durable_shop import durable_shop, suspend_soon, suspended


@pytest.fixture
async def client(fabric, monkeypatch):
    suspend_soon(monkeypatch)
    return await fabric.start(durable_shop().agent)


async def refusal(signalling):
    with pytest.raises(ReachError) as caught:
        await signalling
    return caught.value.code


async def test_a_wait_is_listed_with_its_ancestor_and_answered_once(client):
    parent = await suspended(await client.submit("parent", {"child": "refund"}))
    [wait] = await eventually(parent.waits)
    assert (wait.name, wait.question, wait.schema["required"]) == ("approval", "Refund?", ["ok"])
    child = client.task(wait.task_id)
    assert wait.until.tzinfo and wait.task_id != parent.id and await child.waits() == [wait]

    assert await refusal(child.signal("approval", {"ok": "perhaps"})) == "invalid_params"
    await child.signal("approval", {"ok": True})
    assert (await parent.result(30)).result == {"ok": True, "code": ""}
    await child.signal("approval", {"ok": True})
    assert await refusal(child.signal("approval", {"ok": False})) == "already_answered"
    assert await refusal(child.signal("other")) == "task_ended"
    assert await refusal(client.task("nobody").signal("go")) == "task_not_found"
    assert await parent.waits() == []

    late = await client.submit("ask", {"timeout": 0.01})
    assert (await late.result(30)).status is Status.FAILED
    assert await refusal(late.signal("go")) == "wait_timeout"


async def test_ids_and_names_may_hold_anything(client):
    odd = [("a/signals/b", "c/signals/d"), ("订单/1", "批准 now?#%2F"), ("signals", ".."), ("x/signals", "/")]
    for task_id, name in odd:
        task = await client.submit("ask", {"name": name}, task_id=task_id)
        await task.signal(name, [name])
        assert (await task.result(30)).result == [name]


async def test_a_signal_carries_a_file(client):
    task = await suspended(await client.submit("scan"))
    await task.signal("paper", File.from_bytes(b"signed", name="form.txt"))
    assert (await task.result(30)).unwrap() == "signed"


async def test_a_stream_goes_on_through_a_rewind_and_a_wait(client):
    chunks, rewinds = [], []

    def rewind(standing):
        rewinds.append((standing, list(chunks)))
        del chunks[standing:]

    async def answer(wait):
        await (await suspended(client.task(wait.task_id))).signal(wait.name, wait.question)

    async for chunk in client.stream("talk", on_rewind=rewind, on_wait=answer, timeout=30):
        chunks.append(chunk)
    assert chunks == ["hello ", "try2 ", "Which word?"]
    assert rewinds == [(1, ["hello ", "try1 "])]
    with pytest.raises(TaskError, match="restarted"):
        async for _ in client.stream("talk", timeout=30):
            pass
