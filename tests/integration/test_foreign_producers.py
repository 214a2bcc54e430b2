"""A plain AMQP client against a worker process."""

import base64
import json

import pika
import pytest

from tests.support import eventually_sync

AGENT = """
from reach_mq import Agent, Context, Retry

agent = Agent("echo", "1")

@agent.capability("echo", aliases=["say"])
async def echo(ctx: Context, value=None, retry: bool = False):
    await ctx.progress(0.5)
    if retry and ctx.attempt == 1:
        raise Retry(after=0.1)
    return value
"""


class Producer:
    def __init__(self, channel, namespace):
        self.channel, self.namespace = channel, namespace
        self.replies = channel.queue_declare("", exclusive=True).method.queue
        self.inbox = channel.consume(self.replies, auto_ack=True)

    def ask(self, body, key="echo", correlation_id="same"):
        properties = pika.BasicProperties(reply_to=self.replies, correlation_id=correlation_id)
        body = body if isinstance(body, bytes) else json.dumps(body)
        self.channel.basic_publish(f"{self.namespace}.tasks", key, body, properties, mandatory=True)
        _, properties, reply = next(self.inbox)
        assert properties.correlation_id == correlation_id
        return json.loads(reply)


@pytest.fixture
def producer(reach, where, tmp_path):
    (tmp_path / "echo.py").write_text(AGENT)
    reach.spawn("worker", "echo.py").wait_for("worker ready")
    with pika.BlockingConnection(pika.URLParameters(where["url"])) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        yield Producer(channel, where["namespace"])


def test_params_alone_are_a_request_and_get_one_reply(producer):
    first = producer.ask({"params": {"value": "你好", "retry": True}})
    second = producer.ask({"params": {"value": 2}, "capability": "ignored", "unknown": 1}, key="say")
    third = producer.ask({}, correlation_id=b"\xff\x00")
    assert [reply["result"] for reply in (first, second, third)] == ["你好", 2, None]
    assert (first["version"], first["type"], first["attempts"], first["error"]) == (1, "reply", 2, None)
    assert (second["capability"], second["replayed"], len(second["trace_id"])) == ("echo", False, 32)
    assert first["task_id"] != second["task_id"]
    with pytest.raises(pika.exceptions.UnroutableError):
        producer.ask({}, key="nobody")


def test_a_copy_gets_the_same_reply_and_limits_in_the_request_hold(producer):
    request = {"task_id": "mine", "params": {"value": 1}}
    assert producer.ask(request) == producer.ask(request)
    assert producer.ask({"deadline": "2020-01-01T00:00:00Z"})["status"] == "timeout"
    assert producer.ask({"task_id": "quick", "timeout_ms": 0})["status"] == "timeout"


def test_a_reply_is_also_published_under_its_topic(producer):
    queue = producer.channel.queue_declare("", exclusive=True).method.queue
    producer.channel.queue_bind(queue, f"{producer.namespace}.results", "orders.*")
    reply = producer.ask({"params": {"value": 1}, "topic": "orders.eu"})
    assert json.loads(eventually_sync(lambda: producer.channel.basic_get(queue)[2])) == reply


def test_an_unreadable_or_huge_message_is_answered_and_kept_whole(producer, reach):
    bodies = [b"\xff{not json", json.dumps({"params": {"value": "x" * 9 * 2**20}}).encode()]
    replies = [producer.ask(body) for body in bodies]
    assert [reply["error"]["code"] for reply in replies] == ["invalid_message", "too_large"]
    bad, huge = json.loads(reach.run("dead", "show", *(r["task_id"] for r in replies), "--json").stdout)
    assert (base64.b64decode(bad["body"]), huge["body"].encode()) == tuple(bodies)
    assert (bad["error"]["code"], huge["error"]["code"]) == ("invalid_message", "too_large")
    assert bad["params"] is None
    assert reach.run("dead", "replay", bad["task_id"]).returncode == 1
    assert producer.ask({"params": {"value": 1}})["result"] == 1
