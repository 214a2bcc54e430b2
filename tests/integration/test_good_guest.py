"""A program's own aio-pika connections behave as they would without reach-mq, even beside a worker."""

import asyncio
import json
from contextlib import asynccontextmanager

import aio_pika
import pika
import pytest

from reach_mq import Agent, Worker
from tests.support import eventually

MICROSECONDS = 1_700_000_000_000_000
# The routing key and properties of a message that pamqp refuses, and how the worker answers it.
ODD_MESSAGES = [
    ("echo", {"correlation_id": b"\xff\x00"}, "succeeded"),
    ("echo", {"timestamp": MICROSECONDS, "correlation_id": "after", "app_id": "last"}, "succeeded"),
    ("echo", {"headers": {b"\xff": 1}, "correlation_id": "after"}, "rejected"),
    (b"\xff", {}, "succeeded"),
]


class Stranger:
    """Sends each message both to the worker and to a queue of the host program."""

    def __init__(self, channel, namespace):
        self.channel, self.exchange = channel, f"{namespace}.both"
        self.hosts_queue, self.replies = f"{namespace}.host", f"{namespace}.answers"
        for queue in (self.hosts_queue, self.replies):
            channel.queue_declare(queue, durable=True)
        channel.exchange_declare(self.exchange, "fanout")
        for queue in (self.hosts_queue, f"{namespace}.cap.echo"):
            channel.queue_bind(queue, self.exchange)

    async def ask(self, key, properties):
        self.channel.queue_purge(self.hosts_queue)
        sent = pika.BasicProperties(reply_to=self.replies, **properties)
        self.channel.basic_publish(self.exchange, key, b"{}", sent)
        _, received, body = await eventually(self._reply)
        assert received.correlation_id == sent.correlation_id
        return json.loads(body)

    def _reply(self):
        reply = self.channel.basic_get(self.replies, auto_ack=True)
        return reply if reply[0] else None


@asynccontextmanager
async def worker_and_stranger(agent, where):
    async with Worker(agent, **where):
        with pika.BlockingConnection(pika.URLParameters(where["url"])) as connection:
            channel = connection.channel()
            channel.confirm_delivery()
            yield Stranger(channel, where["namespace"])


async def read_as_the_host(url, queue):
    """Gives the name of the error that ends the connection, or "delivered"."""
    async with await aio_pika.connect(url) as connection:
        outcome = asyncio.Queue()
        connection.close_callbacks.add(lambda _, error: outcome.put_nowait(type(error).__name__))
        channel = await (await connection.channel()).get_underlay_channel()
        # The message can end the connection before the answer to `basic_consume` has been handed over.
        consuming = asyncio.create_task(
            channel.basic_consume(queue, lambda _: outcome.put_nowait("delivered"), no_ack=True)
        )
        await asyncio.gather(consuming, return_exceptions=True)
        return await outcome.get()


@pytest.mark.parametrize("inside_a_handler", [False, True])
async def test_the_host_refuses_the_messages_that_the_worker_survives(where, inside_a_handler):
    agent, read_by_handler = Agent("echo"), []
    hosts_queue = f"{where['namespace']}.host"

    @agent.capability("echo")
    async def echo() -> None:
        if inside_a_handler:
            read_by_handler.append(await read_as_the_host(where["url"], hosts_queue))

    async with worker_and_stranger(agent, where) as stranger:
        for key, properties, status in [*ODD_MESSAGES, ("echo", {}, "succeeded")]:
            reply = await stranger.ask(key, properties)
            assert reply["status"] == status, (key, properties, reply)
            seen = (
                read_by_handler.pop()
                if read_by_handler
                else await read_as_the_host(where["url"], hosts_queue)
            )
            assert seen == ("delivered" if (key, properties) == ("echo", {}) else "InvalidFrameError")


async def test_the_host_keeps_its_strict_encoder_and_its_small_buffer(where):
    agent = Agent("echo")

    @agent.capability("echo")
    async def echo() -> None: ...

    async with Worker(agent, **where), await aio_pika.connect(where["url"]) as connection:
        assert connection.transport.connection.write_queue.maxsize == 10
        exchange = (await connection.channel()).default_exchange
        with pytest.raises(UnicodeEncodeError):
            await exchange.publish(aio_pika.Message(b"", correlation_id="\udcff"), "nowhere")
        with pytest.raises(UnicodeEncodeError):
            await exchange.publish(aio_pika.Message(b""), "\udcff")
