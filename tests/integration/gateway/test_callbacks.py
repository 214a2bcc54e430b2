"""A task's reply is posted to its `callback_url`."""

import base64
import time
from email.utils import formatdate

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from reach_mq import Client
from reach_mq.protocol.names import callback_id
from reach_mq.server.callbacks import FIRST_DELAYS, schedule
from reach_mq.server.config import GatewaySettings
from tests.support import eventually
from tests.support.gateway import Receiver, gateway

SECRET = "whsec_" + base64.b64encode(bytes(range(32))).decode()


async def submit(served, receiver, capability="math.add", **params):
    body = {"capability": capability, "params": params, "callback_url": receiver.url + "/hook?k=1"}
    return (await served.http.post("/v1/tasks", json=body)).json()["task_id"]


async def until_callback(served, task_id, status):
    async def reached():
        return (await served.http.get(f"/v1/tasks/{task_id}")).json()["callback"] == status

    await eventually(reached)


async def test_a_callback_is_signed_and_retried_under_one_id_until_a_2xx(working):
    async with gateway(working, webhook_secret=SECRET) as served, Receiver(statuses=[404, 204]) as receiver:
        events = []
        served.app.state.fabric.events.listeners.append(events.append)
        task_id = await submit(served, receiver, a=-1)
        await until_callback(served, task_id, "succeeded")
    refused, taken = receiver.requests
    reply = Webhook(SECRET).verify(taken.body, taken.headers)
    assert (reply["task_id"], reply["status"], reply["error"]["code"]) == (task_id, "failed", "NEGATIVE")
    assert (taken.path, taken.headers["webhook-id"]) == ("/hook?k=1", refused.headers["webhook-id"])
    with pytest.raises(WebhookVerificationError):
        Webhook(SECRET).verify(taken.body.replace(b"failed", b"succeeded"), taken.headers)
    delivered = [(e["task_id"], e["trace_id"]) for e in events if e["kind"] == "callback_delivered"]
    assert delivered == [(task_id, reply["trace_id"])]


async def test_a_callback_that_is_never_taken_is_dead_lettered_and_can_be_replayed(working):
    async with gateway(working, callback_patience=1) as served, Receiver(statuses=[500]) as receiver:
        task_id = await submit(served, receiver, a=1)
        await until_callback(served, task_id, "failed")

        async def letters():
            return (await served.http.get("/v1/dead?capability=reach.callback")).json()

        (letter,) = await eventually(letters)
        assert (letter["attempts"], "answered 500" in letter["error"]["message"]) == (2, True)
        receiver.statuses = [200]
        await served.http.post("/v1/dead/replay", json={"ids": [letter["task_id"]]})
        await until_callback(served, task_id, "succeeded")
    assert len({(request.headers["webhook-id"], request.body) for request in receiver.requests}) == 1
    assert len(receiver.requests) == 3
    assert "webhook-signature" not in receiver.requests[0].headers


async def test_a_receiver_that_is_down_holds_up_no_other(served):
    async with Receiver(statuses=[503]) as down, Receiver() as up:
        for a in range(15):
            await submit(served, down, a=a)
        await eventually(lambda: len(down.requests) >= 15)
        agents = (await served.http.get("/v1/agents")).json()
        await until_callback(served, await submit(served, up, a=1), "succeeded")
    assert [agent["state"] for agent in agents if agent["agent"] == "gateway"] == ["serving"]


async def test_a_callback_waits_while_no_gateway_runs(working):
    async with Receiver() as receiver, Client(**working) as client:
        url = receiver.url.replace("//", "//user:pass@")
        task = await client.submit("math.add", {"a": 1}, callback_url=url)
        reply = await task.result(30)
        async with gateway(working):
            (request,) = await eventually(lambda: receiver.requests)
    assert request.json == reply.model_dump(mode="json")
    assert request.headers["authorization"] == "Basic " + base64.b64encode(b"user:pass").decode()


async def test_a_410_ends_the_delivery_at_once(served):
    async with Receiver(statuses=[410, 200]) as receiver:
        await until_callback(served, await submit(served, receiver, a=1), "failed")
    assert len(receiver.requests) == 1
    assert (await served.http.get("/v1/dead?capability=reach.callback")).json() == []


@pytest.mark.parametrize(
    ("asked", "delay"), [("120", 120), ("a date", 600), ("999999", 3600), ("0", None), ("soon", None)]
)
async def test_retry_after_lengthens_the_wait_up_to_an_hour(served, asked, delay):
    store = await served.app.state.fabric.store()
    header = formatdate(time.time() + 600, usegmt=True) if asked == "a date" else asked
    async with Receiver(statuses=[429], headers=f"Retry-After: {header}\r\n") as receiver:
        callback = callback_id(await submit(served, receiver, a=1))

        async def retrying():
            record = await store.record(callback)
            return record if record and record.status == "retrying" else None

        record = await eventually(retrying)
    usual = FIRST_DELAYS[record.retries - 1]
    assert record.not_before - record.updated_at == pytest.approx(delay or usual, rel=0.1)


def test_retries_last_about_a_day():
    assert 23 * 3600 < sum(schedule(GatewaySettings.load().callback_patience)) <= 24 * 3600
