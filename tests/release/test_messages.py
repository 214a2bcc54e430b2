"""Messages that a release wrote are read whole, and those left in its queues still run."""

import asyncio
import json
from typing import get_args

import pika
import pytest

from reach_mq import Status, Worker
from reach_mq.admin import dead
from reach_mq.fabric.connection import FabricConnection
from reach_mq.protocol.codec import decode_request, original_body
from reach_mq.protocol.events import Event
from reach_mq.protocol.messages import DeadLetter, Update
from reach_mq.settings import Settings
from reach_mq.transport.base import Message
from tests.release import pins
from tests.release.shop import shop
from tests.release.surface.wire import BY_TYPE
from tests.support import eventually


def each(pattern):
    return pytest.mark.parametrize("path", pins.recorded(f"messages/{pattern}.json"), ids=pins.label)


def test_every_kind_has_a_sample():
    wanted = {*BY_TYPE, *(f"reply-{status}" for status in Status if status.ended)}
    names = {path.stem for path in pins.recorded("messages/*.json")}
    missing = wanted - names - {name.partition("-")[0] for name in names}
    assert not missing, f"Make scene.py publish these, then run `{pins.RECORD}`."


@pytest.mark.parametrize(("batch", "model"), [("events", Event), ("updates", Update)])
def test_the_batches_have_every_kind_and_field(batch, model):
    items = [
        item for path in pins.recorded(f"messages/{batch}*.json") for item in pins.read(path)["body"][batch]
    ]
    assert {item["kind"] for item in items} == set(get_args(model.model_fields["kind"].annotation))
    assert {name for item in items for name in item} == set(model.model_fields)


@each("*")
def test_a_message_is_read_whole(path):
    body = pins.read(path)["body"]
    kind, data = body.get("type", "request"), json.dumps(body).encode()
    message = decode_request(data) if kind == "request" else BY_TYPE[kind].model_validate_json(data)
    assert not isinstance(message, str), f"{pins.BREAKS} {message}"
    pins.assert_whole(body, message.model_dump(mode="json", by_alias=True))


@each("dead_letter-binary")
def test_a_binary_body_comes_back(path):
    assert original_body(DeadLetter.model_validate(pins.read(path)["body"])) == b"\xff\x00", pins.BREAKS


@each("dead_letter-failed")
@pytest.mark.parametrize("wrapped", [True, False], ids=["wrapped", "headers only"])
async def test_a_dead_letter_is_listed(path, wrapped, namespace):
    sample = pins.read(path)
    letter = sample["body"]
    body = json.dumps(letter) if wrapped else letter["body"]  # as when it is too large to wrap
    async with FabricConnection(Settings.load(url=f"memory://{namespace}")) as fabric:
        await fabric.transport.declare(fabric.topology.dead(letter["capability"]))
        await fabric.publisher.publish(
            Message("", sample["routing_key"], body.encode(), headers=sample["headers"])
        )
        (found,) = await dead.letters(fabric, capability=letter["capability"], bodies=True)
    if not wrapped:
        letter = {name: letter[name] for name in ("task_id", "capability", "status", "body")} | {
            "error": {name: letter["error"][name] for name in ("code", "message")}
        }
    pins.assert_whole(letter, found.model_dump(mode="json"))


def declare_as_recorded(channel, namespace):
    """With another AMQP client, so that nothing of today's code shapes the queues."""
    declare = {
        "exchange": lambda name, type, arguments: channel.exchange_declare(
            name, type, durable=True, arguments=arguments
        ),
        "queue": lambda name, arguments, exclusive: channel.queue_declare(
            name, durable=not exclusive, exclusive=exclusive, arguments=arguments
        ),
        "binding": lambda exchange, queue, key, arguments: channel.queue_bind(
            queue, exchange, key, arguments
        ),
    }
    lines = [line for line in pins.pinned("topology") if ".delay." not in line]  # 25 quorum queues are slow
    for kind, create in declare.items():
        for line in lines:
            owner, _, fields = line.partition(": ")
            if owner == f"classic {kind}":
                create(**json.loads(fields.replace('"reach.', f'"{namespace}.')))


@each("request-full")
async def test_requests_left_on_a_real_broker_run(path, where):
    namespace, replies = where["namespace"], {}
    with pika.BlockingConnection(pika.URLParameters(where["url"])) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        declare_as_recorded(channel, namespace)
        queue = channel.queue_declare("", exclusive=True).method.queue
        for name in ("request-full", "request-typed"):
            sample = pins.read(path.with_stem(name))
            properties = pika.BasicProperties(reply_to=queue, correlation_id=name, delivery_mode=2)
            body = json.dumps(sample["body"])
            channel.basic_publish(
                f"{namespace}.tasks", sample["routing_key"], body, properties, mandatory=True
            )

        async def answered():
            _, properties, body = await asyncio.to_thread(channel.basic_get, queue, auto_ack=True)
            if body:
                replies[properties.correlation_id] = json.loads(body)
            return len(replies) == 2

        async with Worker(shop(), **where):
            await eventually(answered)
    success = {"status": "succeeded", "result": {"item": "tea"}}
    pins.assert_whole({"request-full": success | {"task_id": "full"}, "request-typed": success}, replies)
