"""Durable tasks through the gateway: REST, settling, replays, the console, metrics and MCP."""

import asyncio
import html

import mcp
import pytest

from reach_mq import Client, Context, Status, Worker
from reach_mq.admin import controls, journals
from reach_mq.admin.doctor import examine
from reach_mq.protocol.errors import ConfigError
from tests.support import eventually
from tests.support.durable_shop import durable_shop, suspend_soon, suspended
from tests.support.gateway import gateway, problem, server_sent

MARKUP = "<img id=injected src=/x>"


@pytest.fixture
def shop(monkeypatch):
    suspend_soon(monkeypatch)
    return durable_shop()


@pytest.fixture
async def client(working):
    async with Client(**working) as client:
        yield client


async def info(served, task_id):
    return (await served.http.get(f"/v1/tasks/{task_id}")).json()


async def letters(served):
    return {letter["task_id"] for letter in (await served.http.get("/v1/dead")).json()}


async def dead(served, client, capability, params=None, *, code="outcome_unknown", count=1, **options):
    """The id of a task that has ended, once there are `count` letters."""
    reply = await client.call(capability, params, **options)
    assert reply.error.code == code

    async def lettered():
        return len(await letters(served)) == count

    await eventually(lettered)
    return reply.task_id


def settle(served, task_id, **body):
    return served.http.post(f"/v1/dead/{task_id}/settle", json=body)


async def replay(served, client, task_id, **options):
    [handled] = (await served.http.post("/v1/dead/replay", json={"ids": [task_id], **options})).json()
    return handled["new_task_id"] and await client.task(handled["new_task_id"]).result(30)


async def undone(served, task_id):
    async def done():
        found = await info(served, task_id)
        return found["undoing"] == "done" and found

    return await eventually(done)


async def shows(served, path, *texts):
    async def page():
        text = (await served.http.get(path)).text
        return all(each in text for each in texts) and text

    return await eventually(page)


async def test_the_info_has_steps_waits_and_undos_and_a_list_has_no_values(served, client):
    task = await suspended(await client.submit("refund", idempotency_key="k"))
    await task.signal("early", "secret")
    found = await info(served, task.id)
    assert [
        (s["name"], s["state"], s["value"], s["error"] and s["error"]["code"]) for s in found["steps"]
    ] == [
        ("read", "succeeded", "read done", None),
        ("card", "failed", None, "DECLINED"),
    ]
    assert (found["parked"]["on"], found["signals"]) == (["signal approval"], ["early"])
    assert found["undos"] == [{"name": "hold", "capability": "release", "task_id": None, "status": None}]
    listed = await served.http.get("/v1/tasks?status=waiting")
    assert [each["parked"] for each in listed.json()] == [found["parked"]] and "read done" not in listed.text

    behind = await client.submit("refund", idempotency_key="k")
    await eventually(behind.waits)
    assert (await info(served, behind.id))["parked"]["on"] == [f"task {task.id}"]
    parked = {
        q["capability"]: q["parked"] for q in (await served.http.get("/v1/queues")).json() if q["parked"]
    }
    assert parked == {"refund": 2}

    await task.cancel()
    found = await undone(served, task.id)
    assert (found["undos"][0]["status"], found["waits"], found["parked"]) == ("succeeded", [], None)
    await shows(served, f"/console/task?id={task.id}", "Undos", found["undos"][0]["task_id"])
    await shows(served, f"/console/trace?id={task.id}", "undo hold")


async def test_steps_are_in_the_order_in_which_they_ended_and_large_values_are_left_out(memory, shop):
    @shop.agent.capability("many", durable=True)
    async def many(ctx: Context):
        for name, size in [("turn-10", 1), ("turn-2", journals.SHOWN_BYTES), ("turn-1", 2)]:
            await ctx.step(name, "x".__mul__, size)

    async with Worker(shop.agent, **memory), Client(**memory) as client, gateway(memory) as served:
        steps = (await info(served, (await client.call("many")).task_id))["steps"]
    shown = [(step["name"], step["value"], step["omitted"]) for step in steps]
    assert shown == [("turn-10", "x", False), ("turn-2", None, True), ("turn-1", "xx", False)]


async def test_a_signal_needs_no_body_and_each_refusal_has_its_status(served, client, shop):
    post = served.http.post
    task = await suspended(await client.submit("ask", {"name": "a/b"}, task_id="x/y"))
    path = "/v1/tasks/x/y/signals/a/b"
    assert problem(await post(path, json={"ok": True})) == (422, "invalid_config")
    assert problem(await post(path, content="data=1")) == (415, "unsupported_media_type")
    assert problem(await post(path, json={"data": "x" * (2**23 + 1)})) == (413, "too_large")
    assert problem(await post("/v1/tasks/x/y/signals/" + "n" * 201)) == (422, "invalid_config")
    assert (await post(path)).json() == {"task_id": "x/y", "name": "a/b"}
    reply = await task.result(30)
    assert (reply.ok, reply.result) == (True, None)
    assert problem(await post(path, json={"data": 1})) == (409, "already_answered")
    assert problem(await post("/v1/tasks/x/y/signals/other")) == (409, "task_ended")
    late = await client.call("ask", {"timeout": 0.01})
    assert problem(await post(f"/v1/tasks/{late.task_id}/signals/go")) == (409, "wait_timeout")

    plain = await client.submit("plain.hold")
    await eventually(lambda: "hold" in shop.did)
    assert problem(await post(f"/v1/tasks/{plain.id}/signals/go")) == (409, "not_durable")
    typed = await suspended(await client.submit("refund"))
    assert problem(await post(f"/v1/tasks/{typed.id}/signals/approval")) == (422, "invalid_params")


async def test_events_carry_rewinds_waits_and_steps(served, client):
    task, seen = await client.submit("talk", updates=True), []
    async with served.http.stream("GET", f"/v1/tasks/{task.id}/events") as response:
        async for event in server_sent(response):
            seen.append((event.event, event.data.get("durable"), event.data.get("step")))
            if event.event == "wait":
                await task.signal(event.data["data"]["name"], "bye")
    outside, inside = ("chunk", True, None), ("chunk", True, "speak")
    rewind, wait = ("rewind", True, None), ("wait", True, None)
    assert seen == [outside, inside, rewind, inside, wait, outside, ("reply", None, None)]


async def test_a_gateway_alone_relays_what_is_due_and_a_parked_task_is_no_trouble(memory, shop):
    @shop.agent.capability("nap", durable=True)
    async def nap(ctx: Context):
        await ctx.sleep("nap", 1.5)

    async with Client(**memory) as client:
        async with Worker(shop.agent, **memory, grace=0):
            asking = await suspended(await client.submit("ask"))
            await suspended(await client.submit("nap"))
        async with gateway(memory) as served:
            fabric, watch = served.app.state.fabric, served.app.state.watch
            await fabric.directory.warmed()

            async def queued(capability):
                await watch.look()
                return watch.ready("shared", capability=capability) and not watch.parked(capability)

            await eventually(lambda: queued("nap"))
            await watch.look()
            assert set(watch.alerts.firing) == {("no_consumer", "nap")}
            [error] = [finding for finding in await examine(fabric) if finding.level == "error"]
            assert "cap.nap" in error.message
            with pytest.raises(ConfigError, match="1 parked task"):
                await controls.clear_name(fabric, "ask")
            await served.http.post(f"/v1/tasks/{asking.id}/signals/go")
            await eventually(lambda: queued("ask"))


@pytest.mark.parametrize(
    ("verdict", "outcome"), [({"result": None}, (None, None)), ({"failed": True}, (None, "settled_failed"))]
)
async def test_a_settled_step_goes_on_from_the_journal(served, client, shop, verdict, outcome):
    task_id = await dead(served, client, "pay")
    found = await info(served, task_id)
    assert found["unknown_outcomes"] == [{"name": "pay", "task_id": None}]
    assert [step["state"] for step in found["steps"]] == ["succeeded", "unknown"]
    for wrong in ({}, {"result": 1, "failed": True}, {"result": 1, "step": "pya"}):
        assert problem(await settle(served, task_id, **wrong)) == (422, "invalid_config")
    assert problem(await settle(served, "nobody", **verdict)) == (404, "task_not_found")

    new_id = (await settle(served, task_id, **verdict)).json()["new_task_id"]
    reply = await client.task(new_id).result(30)
    assert (reply.result, reply.error and reply.error.code) == outcome
    assert (shop.did, await letters(served)) == (["read", "pay"], set())
    found = await info(served, task_id)
    assert (found["continued_as"], found["unknown_outcomes"]) == (new_id, [])
    assert found["steps"][1]["state"] == ("settled_failed" if "failed" in verdict else "succeeded")
    assert problem(await settle(served, task_id, **verdict)) == (409, "nothing_to_settle")


async def test_settling_a_parent_settles_its_child_and_removes_both_letters(served, client, shop):
    task_id = await dead(served, client, "parent", {"child": "wire"}, count=2)
    done = (await settle(served, task_id, result="wired")).json()
    assert (await client.task(done["new_task_id"]).result(30)).result == "wired"
    assert (shop.did, len(done["resolved"]), await letters(served)) == (["wire"], 2, set())


async def test_a_key_is_settled_by_any_of_its_tasks(served, client, shop):
    await dead(served, client, "wire", idempotency_key="k")
    second = await dead(served, client, "wire", idempotency_key="k", count=2)
    done = (await settle(served, second, result={"ref": 7})).json()
    assert (done["durable"], done["new_task_id"], await letters(served)) == (False, None, set())
    assert ((await client.call("wire", idempotency_key="k")).result, shop.did) == ({"ref": 7}, ["wire"])


async def test_a_store_that_is_not_upgraded_takes_only_a_result(served, client):
    task_id = await dead(served, client, "wire")
    store = await served.app.state.fabric.store()
    await store.put("meta", "schema", 1)
    await store.open()
    for refused in (
        await settle(served, task_id, failed=True),
        await served.http.post(f"/v1/tasks/{task_id}/signals/go"),
    ):
        assert problem(refused) == (409, "upgrade_needed") and "reach store upgrade" in refused.text
    assert (await settle(served, task_id, result=1)).json()["resolved"] == [task_id]


async def test_a_replay_goes_on_from_the_journal_unless_the_key_is_spent(served, client, shop):
    broken = await dead(served, client, "book", code="handler_error")
    spent = await dead(served, client, "book", {"undo": True}, code="handler_error", count=2)
    unknown = await dead(served, client, "pay", count=3)
    await undone(served, spent)
    shop.broken, shop.did[:] = False, []
    assert (await replay(served, client, broken)).result == "book done"
    assert (await replay(served, client, spent, force=True)).error.code == "undone"
    assert await replay(served, client, unknown) is None
    assert (await replay(served, client, unknown, force=True)).result == "pay done"
    assert (shop.did, await letters(served)) == (["book", "pay"], set())


async def test_the_console_and_the_metrics_show_a_task_that_waits_and_resumes(served, client):
    task = await suspended(await client.submit("refund", {"name": MARKUP, "question": MARKUP + "?"}))
    command = html.escape(f"reach signal {task.id} ") + "&#39;" + html.escape(MARKUP)
    page = await shows(served, f"/console/task?id={task.id}", "wait opened", "<strong>suspended", command)
    assert all(text in page for text in ("pill waiting", "read done", "DECLINED", "Waiting for signal"))
    trace = await shows(served, f"/console/trace?id={task.id}", "step card", "suspended for signal")
    assert MARKUP not in page + trace and "The last attempt" not in page
    await shows(served, "/console/tasks?status=waiting", task.id)
    await served.app.state.watch.look()
    await shows(served, "/", "<b>1</b>parked")
    await shows(served, "/console/capability?name=refund", "1 parked")
    await shows(served, "/metrics", 'reach_parked_tasks{capability="refund"} 1.0')

    await task.signal(MARKUP, {"ok": True})
    await shows(served, f"/console/task?id={task.id}", "<strong>resumed", "<strong>signalled")
    once = ["attempts", "waits", "signals", "suspensions", "resumptions"]
    metrics = await shows(
        served,
        "/metrics",
        *(f'reach_{name}_total{{capability="refund"}} 1.0' for name in once),
        *(
            f'reach_steps_total{{capability="refund",status="{status}"}} 1.0'
            for status in ("succeeded", "failed")
        ),
        'reach_step_duration_seconds_count{capability="refund"} 2.0',
        'reach_tasks_total{capability="refund",status="succeeded"} 1.0',
    )
    assert "reach_retries_total{" not in metrics and "card" not in metrics
    [traced] = (await served.http.get(f"/v1/traces/{task.id}")).json()["tasks"]
    assert (traced["status"], traced["attempts"], traced["error"]) == (Status.SUCCEEDED, 1, None)


async def test_a_tool_says_what_it_waits_for_and_gives_the_chunks_that_stand(served, client):
    messages = []

    async def note(done, total, message):
        messages.append(message)

    async with mcp.Client(f"{served.url}/mcp", cache=None) as host:
        await eventually(lambda: served.app.state.fabric.directory.instances("talk"))
        calling = asyncio.create_task(host.call_tool("talk", progress_callback=note))
        [message] = await eventually(lambda: messages)
        task_id = message.split()[-4]
        assert (
            message == f"Waiting for `word`. Which word? To answer: reach signal {task_id} word --data JSON"
        )
        await (await suspended(client.task(task_id))).signal("word", "bye")
        assert (await calling).content[0].text == '["hello ","try2 ","bye"]'
