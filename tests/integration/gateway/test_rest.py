"""The routes, as a program with nothing but HTTP uses them."""

import asyncio
import json

import pytest

from reach_mq import Client, ReachError
from reach_mq.topology import Binding, Queue
from reach_mq.transport.base import Consumer
from tests.support import eventually, free_port
from tests.support.gateway import Receiver, gateway, problem, server_sent

JSON = {"Content-Type": "application/json"}
ADD = {"capability": "math.add", "params": {"a": 1}}


async def test_a_task_is_accepted_then_read_and_listed(served):
    accepted = await served.http.post("/v1/tasks", json=ADD | {"task_id": "order/7 ü"})
    assert (accepted.status_code, accepted.json()["task_id"]) == (202, "order/7 ü")
    reply = await served.http.get("/v1/tasks/order%2F7%20ü/reply?wait=30")
    task = (await served.http.get("/v1/tasks/order%2F7%20ü")).json()
    assert (task["status"], task["result"], task["agent"]) == ("succeeded", {"total": 2}, "shop@1")
    assert (reply.status_code, reply.json()["result"]) == (200, {"total": 2})
    listed = (await served.http.get("/v1/tasks?status=succeeded&capability=math.add")).json()
    assert listed == [task | {"result": None}], "a list leaves out results, which may be megabytes each"
    assert (await served.http.get("/v1/tasks?older_than=600")).json() == []


async def test_a_wait_gives_the_reply_if_the_task_ends_in_time_and_a_delete_cancels(served, shop):
    failed = await served.http.post("/v1/tasks?wait=30", json={"capability": "math.add", "params": {"a": -1}})
    assert (failed.status_code, failed.json()["status"]) == (200, "failed")
    slow = await served.http.post("/v1/tasks?wait=0.2", json={"capability": "hold"})
    assert slow.status_code == 202
    path = f"/v1/tasks/{slow.json()['task_id']}"
    await eventually(lambda: has_status(served, path, "running"))
    assert (await served.http.delete(path)).json()["status"] == "cancelled"
    await eventually(lambda: shop.stopped)


async def has_status(served, path, status):
    return (await served.http.get(path)).json()["status"] == status


async def test_the_key_and_the_trace_may_come_as_headers(served, shop):
    headers = {"Idempotency-Key": "küche".encode(), "traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
    first = (await served.http.post("/v1/tasks?wait=30", json=ADD, headers=headers)).json()
    again = await served.http.post(
        "/v1/tasks?wait=30", json=ADD | {"idempotency_key": "küche"}, headers={"traceparent": "nonsense"}
    )
    assert (first["trace_id"], again.json()["replayed"], shop.runs) == ("ab" * 16, True, [1])
    assert len(again.json()["trace_id"]) == 32
    both = await served.http.post("/v1/tasks", json=ADD | {"idempotency_key": "other"}, headers=headers)
    assert problem(both) == (422, "invalid_config")


async def test_every_error_has_one_shape_and_names_its_cause(served, shop):
    def task(**fields):
        return json.dumps(ADD | fields).encode()

    deep = b'{"capability": "math.add", "params": {"a": %b}}'
    for body, status, code, hint in [
        (task(capability="math.ad"), 404, "capability_not_found", "Did you mean `math.add`?"),
        (task(agent="nobody"), 409, "no_agent", "shop@1"),
        (task(priorty=9), 422, "invalid_config", "Did you mean `priority`?"),
        (task(priority=10), 422, "invalid_config", "`priority`"),
        (task(params=[1]), 422, "invalid_config", "`params`"),
        (task(callback_url="http://[::"), 422, "invalid_config", "`callback_url`"),
        (task(params={"a": float("nan")}), 400, "invalid_message", "JSON"),
        (task(params={"a": "\ud800"}), 400, "invalid_message", "JSON"),
        (task().decode().encode("utf-16"), 400, "invalid_message", "UTF-8"),
        (b"", 400, "invalid_message", "JSON"),
        (deep % (b"[" * 150 + b"]" * 150), 422, "invalid_params", "100 levels"),
        (deep % (b"[" * 100_000), 400, "invalid_message", "recursion limit"),
    ]:
        response = await served.http.post("/v1/tasks", content=body, headers=JSON)
        assert problem(response) == (status, code), body[:80]
        assert hint in response.json()["error"]["message"]
    assert problem(await served.http.post("/v1/tasks", content=task())) == (415, "unsupported_media_type")
    assert problem(await served.http.get("/v1/nothing")) == (404, "not_found")
    assert problem(await served.http.patch("/v1/tasks")) == (405, "method_not_allowed")
    for path in ("tasks/x", "tasks/x/events", "tasks/x/reply", "dead/x", "traces/x"):
        assert problem(await served.http.get(f"/v1/{path}")) == (404, "task_not_found")
    with_bom = await served.http.post("/v1/tasks?wait=30", content=b"\xef\xbb\xbf" + task(), headers=JSON)
    assert (with_bom.json()["status"], shop.runs) == ("succeeded", [1])


async def test_events_give_the_updates_after_the_last_id_and_then_the_reply(served):
    body = {"capability": "echo", "params": {"chunks": ["a", "two\nlines", {"c": 3}]}}
    task_id = (await served.http.post("/v1/tasks", json=body)).json()["task_id"]
    async with served.http.stream(
        "GET", f"/v1/tasks/{task_id}/events", headers={"Last-Event-ID": "1"}
    ) as stream:
        *updates, reply = [event async for event in server_sent(stream)]
    assert [(u.id, u.event, u.data["data"]) for u in updates] == [
        ("2", "chunk", "two\nlines"),
        ("3", "chunk", {"c": 3}),
    ]
    assert (reply.event, reply.data["status"]) == ("reply", "succeeded")


async def test_the_client_streams_any_text_unharmed(served):
    chunks = ["a\u2028b", "c\x85d\r\n", "data: e\n\nevent: reply", "", "长" * 100_000]
    async with Client(served.url) as client:
        assert [chunk async for chunk in client.stream("echo", {"chunks": chunks})] == chunks


async def test_a_gateway_that_stops_ends_its_waits_and_streams_and_the_task_runs_on(working, shop):
    async with gateway(working) as other, Client(other.url) as client:
        async with gateway(working) as served:
            waiting = asyncio.create_task(
                served.http.post("/v1/tasks?wait=600", json={"capability": "hold", "task_id": "t"})
            )
            await eventually(lambda: running(other))
            async with served.http.stream("GET", "/v1/tasks/t/events") as stream:
                served.app.state.stopping.set()
                assert "reply" not in [event.event async for event in server_sent(stream)]
            assert (await waiting).status_code == 202
        shop.gate.set()
        assert (await client.task("t").result(30)).result == "done"


async def running(served):
    return (await served.http.get("/v1/tasks?status=running")).json()


async def test_a_reply_is_published_under_its_topic(served):
    fabric, heard = served.app.state.fabric, []
    layout = [Queue("orders"), Binding(fabric.topology.results, "orders", "orders.#")]
    await fabric.transport.subscribe(Consumer(lambda: layout, heard.append))
    await served.http.post("/v1/tasks", json=ADD | {"topic": "orders.paid"})
    (delivery,) = await eventually(lambda: heard)
    assert json.loads(delivery.message.body)["result"] == {"total": 2}


async def test_an_operator_sees_and_changes_the_fabric(served, shop):
    http = served.http
    capability = (await http.get("/v1/capabilities?prefix=math.a")).json()[0]
    assert (capability["name"], capability["input_schema"]["required"]) == ("math.add", ["a"])
    assert {agent["agent"] for agent in (await http.get("/v1/agents")).json()} == {"shop", "gateway"}

    shares = (await http.put("/v1/weights/shop@1", json={"weight": 7})).json()
    assert {(share["pool"], share["weight"]) for share in shares} == {("shop@1", 7)}
    await http.put("/v1/weights/shop@1", json={"weight": None})

    assert (await http.put("/v1/aliases/plus", json={"capability": "math.add"})).status_code == 204
    assert problem(await http.put("/v1/aliases/plus", json={"capability": "hold"})) == (409, "name_taken")
    assert (await http.post("/v1/tasks?wait=30", json=ADD | {"capability": "plus"})).json()["result"]
    assert (await http.delete("/v1/aliases/plus")).status_code == 204
    assert (await http.post("/v1/tasks", json=ADD | {"capability": "plus"})).status_code == 404

    async def consumers_and_depth():
        queue = next(q for q in (await http.get("/v1/queues")).json() if q["name"] == "reach.cap.math.add")
        return queue["consumers"], queue["ready"]

    async def is_paused():
        return await consumers_and_depth() == (0, 0)

    await http.put("/v1/capabilities/math.add/paused", json={"paused": True})
    await eventually(is_paused)
    await http.post("/v1/tasks", json=ADD)
    assert await consumers_and_depth() == (0, 1)
    await http.put("/v1/capabilities/math.add/paused", json={"paused": False})
    await eventually(lambda: len(shop.runs) == 2)


async def test_dead_letters_are_listed_shown_replayed_and_purged(served, shop):
    http = served.http
    await http.post("/v1/tasks?wait=30", json={"capability": "fragile", "task_id": "a"})
    await http.post("/v1/tasks?wait=30", json={"capability": "math.add", "task_id": "b"})
    assert {letter["task_id"] for letter in (await http.get("/v1/dead")).json()} == {"a", "b"}
    assert json.loads((await http.get("/v1/dead/a")).json()["body"])["capability"] == "fragile"
    assert problem(await http.post("/v1/dead/purge", json={})) == (422, "invalid_config")
    assert (await http.post("/v1/dead/purge", json={"ids": []})).json() == []

    shop.broken = False
    (handled,) = (await http.post("/v1/dead/replay", json={"ids": ["a"]})).json()
    assert (await http.get(f"/v1/tasks/{handled['new_task_id']}/reply?wait=30")).json()["result"] == "mended"
    (again,) = (await http.post("/v1/dead/replay", json={"ids": ["a"]})).json()
    assert again == handled | {"outcome": "already_replayed"}
    assert [h["task_id"] for h in (await http.post("/v1/dead/purge", json={"all": True})).json()] == ["b"]
    assert (await http.get("/v1/dead")).json() == []


async def test_a_trace_lists_its_tasks(served):
    reply = (await served.http.post("/v1/tasks?wait=30", json=ADD)).json()

    async def traced():
        return reply["task_id"] in (await served.http.get(f"/v1/traces/{reply['trace_id']}")).text

    await eventually(traced)


async def test_while_every_breaker_is_open_a_call_is_refused_and_a_submit_queues(served):
    async with Client(served.url) as client:

        async def refused():
            return (await client.call("fragile", timeout=1)).error.code == "circuit_open"

        await eventually(refused)
        assert (await client.submit("fragile")).id


async def test_the_client_says_when_there_is_no_gateway_and_moves_on_to_the_next(served):
    nobody = f"http://127.0.0.1:{free_port()}"
    client = Client(nobody)
    assert (await client.call("math.add", {"a": 1})).error.code == "unavailable"
    with pytest.raises(ReachError, match="reach serve"):
        await client.submit("math.add", {"a": 1})
    with pytest.raises(ReachError, match="reach serve"):
        await client.task("any").result(30)
    await client.close()
    async with Client(f"{nobody},{served.url}/") as client:
        assert (await client.call("math.add", {"a": 1})).ok
    with pytest.raises(ReachError, match="Check REACH_URL"):
        async with Receiver() as other_server, Client(other_server.url):
            pass
