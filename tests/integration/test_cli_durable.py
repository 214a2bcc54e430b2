"""The `reach` command on durable tasks. The worker runs in the test, so that its effects can be seen."""

import asyncio
import json
import re
import shlex

import pytest

from reach_mq import Client, Worker
from tests.support import eventually
from tests.support.durable_shop import durable_shop, suspend_soon, suspended
from tests.support.gateway import gateway


@pytest.fixture
async def shop(where, reach, monkeypatch):
    suspend_soon(monkeypatch)

    async def run(*arguments, code=0):
        done = await asyncio.to_thread(reach.run, *arguments)
        assert done.returncode == code, done.stdout + done.stderr
        return done

    shop = durable_shop()
    async with Worker(shop.agent, **where, grace=0), Client(**where) as client:
        shop.client, shop.run = client, run
        yield shop


async def test_a_waiting_task_is_found_read_answered_and_traced(shop):
    run, params = shop.run, {"name": "-批准 it's", "question": "Refund\x1b[2J?"}
    task = await suspended(await shop.client.submit("refund", params))
    assert re.search(f"{task.id} +refund +waiting", (await run("tasks", "--status", "waiting")).stdout)
    assert re.search(r"cap\.refund +shared +0 +1 +1 +1 suspended *\n", (await run("queues")).stdout)
    shown = (await run("task", task.id)).stdout
    for text in (
        "Waiting for signal -批准",
        'read: succeeded, "read done"',
        "card: failed, DECLINED: No money.",
    ):
        assert text in shown
    assert "hold (release): not called" in shown and "Refund [2J?" in shown

    kept = (await run("signal", task.id, "aproval")).stderr
    assert "no open wait `aproval`" in kept and "Open: reach signal" in kept
    _, *answer = shlex.split(re.search(r"answer +(.*)", shown)[1].replace("VALUE", "true"))
    assert "is answered" in (await run(*answer, "code=123")).stderr
    assert (await task.result(30)).result == {"ok": True, "code": "123"}

    trace = (await run("trace", task.id)).stdout
    assert re.search(r"refund +succeeded .* 1 +shop@1", trace)
    assert re.search(r"· step card +failed \(DECLINED\)", trace)
    marks = ["step", "step", "wait", "suspended", "signal", "signal", "resumed"]
    assert sorted(re.findall(r"· (\w+)", trace)) == sorted(marks)


async def test_a_signal_is_any_json_or_nothing_also_through_a_gateway(shop, where):
    async with gateway(where) as served:
        for arguments, data in [
            ([], None),
            (["--data", "true"], True),
            (["--data", '{"a": 1}', "b=2"], {"a": 1, "b": 2}),
        ]:
            task = await suspended(await shop.client.submit("ask"))
            await shop.run("signal", task.id, "go", *arguments, "--url", served.url)
            assert (await task.result(30)).unwrap() == data
        assert "signals         go" in (await shop.run("task", task.id, "--url", served.url)).stdout
    assert "other data" in (await shop.run("signal", task.id, "go", code=1)).stderr


def test_wrong_use_names_the_fix(offline_reach):
    for arguments, hint in [
        (["signal", "id", "go", "yes"], "pass JSON with --data"),
        (["signal", "id", "go", "--data", "yes"], "--data is not JSON"),
        (["signal", "id", "go", "--data", "1", "a=1"], "Give only one"),
        (["settle", "id"], "Give either --result"),
        (["settle", "id", "--result", "1", "--failed"], "Give either --result"),
        (["call", "talk", "--stream", "--each", "tasks.jsonl"], "neither --each"),
    ]:
        done = offline_reach.run(*arguments)
        assert (done.returncode, hint in done.stderr) == (2, True), done.stderr


async def test_settle_prints_the_new_id_or_what_else_follows(shop):
    run, client = shop.run, shop.client
    task_id = (await client.call("pay")).task_id
    assert f"reach settle {task_id} --step pay --result" in (await run("task", task_id)).stdout
    new_id = (await run("settle", task_id, "--result", '"receipt"')).stdout.strip()
    assert (await client.task(new_id).result(30)).result == "receipt"
    assert f"went on as {new_id}" in (await run("settle", task_id, "--failed", code=1)).stderr

    task = await client.submit("pay.both")
    await eventually(lambda: shop.did.count("hang") == 2)
    await task.cancel()
    assert "Choose one with --step" in (await run("settle", task.id, "--failed", code=2)).stderr
    assert "Still unknown: `right`" in (await run("settle", task.id, "--failed", "--step", "left")).stderr
    assert "release" not in shop.did
    done = await run("settle", task.id, "--result", "null")
    assert (done.stdout, "only its undos run" in done.stderr) == ("", True)
    await eventually(lambda: "release" in shop.did)

    task_id = (await client.call("wire", idempotency_key="k")).task_id
    assert "later tasks with its key fail" in (await run("settle", task_id, "--failed")).stderr
    assert (await client.call("wire", idempotency_key="k")).error.code == "settled_failed"
    assert json.loads((await run("dead", "list", "--json")).stdout) == []


async def answered(shop, process, data):
    """The output of a command, once the wait that it names has been answered."""
    task_id, name = (
        await eventually(lambda: re.search(r"reach signal (\w+) (\w+)", process.output))
    ).groups()
    await shop.client.task(task_id).signal(name, data)
    assert await asyncio.to_thread(process.wait) == 0
    return process.output


async def test_a_call_says_when_a_descendant_waits(shop, reach):
    output = await answered(shop, reach.spawn("call", "parent", "child=refund"), {"ok": False})
    assert output.count("Refund?") == 1 and '"ok": false' in output


async def test_a_streamed_call_starts_again_after_a_rewind(shop, reach):
    output = await answered(shop, reach.spawn("call", "talk", "--stream"), "bye")
    before, _, after = output.splitlines()[:3]
    assert (before, after.startswith("hello try2 "), output.endswith("bye\n")) == ("hello try1 ", True, True)

    process = reach.spawn("call", "talk", "--stream", "--json")
    [line] = await eventually(lambda: re.findall(r'{"kind":"wait".*\n', process.output))
    await shop.client.task(json.loads(line)["data"]["task_id"]).cancel()
    assert await asyncio.to_thread(process.wait) == 1
    *updates, reply = map(json.loads, process.output.splitlines())
    assert [each["kind"] for each in updates] == ["chunk", "chunk", "rewind", "chunk", "wait"]
    assert reply["status"] == "cancelled"
