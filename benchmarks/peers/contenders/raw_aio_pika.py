"""Hand-written aio-pika: exclusive reply queue; the reply is confirmed before the ack."""

import asyncio
import json
import uuid

import aio_pika

from benchmarks.peers.common import QUEUE, URL, WINDOW, echo


async def serve():
    connection = await aio_pika.connect_robust(URL)
    channel = await connection.channel()
    await channel.set_qos(prefetch_count=WINDOW)

    async def on_task(message):
        result = echo(json.loads(message.body))
        if message.reply_to:
            reply = aio_pika.Message(json.dumps(result).encode(), correlation_id=message.correlation_id)
            await channel.default_exchange.publish(reply, message.reply_to)
        await message.ack()

    await (await channel.declare_queue(QUEUE, durable=True)).consume(on_task)
    await asyncio.Future()


class Client:
    async def start(self):
        self.pending = {}
        self.connection = await aio_pika.connect_robust(URL)
        self.channel = await self.connection.channel()
        self.replies = await self.channel.declare_queue(exclusive=True)
        await self.replies.consume(self.on_reply, no_ack=True)

    async def on_reply(self, message):
        self.pending.pop(message.correlation_id).set_result(json.loads(message.body))

    async def send(self, payload, **properties):
        message = aio_pika.Message(json.dumps(payload).encode(), delivery_mode=2, **properties)
        await self.channel.default_exchange.publish(message, QUEUE)

    async def call(self, payload):
        key = uuid.uuid4().hex
        future = self.pending[key] = asyncio.Future()
        await self.send(payload, correlation_id=key, reply_to=self.replies.name)
        return await future

    async def close(self):
        await self.connection.close()
