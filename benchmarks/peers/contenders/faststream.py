"""FastStream, access log off.

broker.request() holds a lock for the whole round trip, so by default replies come
through a reply_to subscriber. Options: `request` uses broker.request();
`notypes` sets apply_types=False (no validation or dependency injection).
"""

import asyncio
import uuid

from faststream import AckPolicy
from faststream.rabbit import Channel, RabbitBroker, RabbitQueue

from benchmarks.peers.common import OPTIONS, QUEUE, URL, WINDOW, echo

broker = RabbitBroker(
    URL,
    logger=None,
    apply_types="notypes" not in OPTIONS,
    default_channel=Channel(prefetch_count=WINDOW, publisher_confirms=True),
)


async def serve():
    @broker.subscriber(RabbitQueue(QUEUE, durable=True))
    async def task(payload: dict) -> dict:
        return echo(payload)

    await broker.start()
    await asyncio.Future()


class Client:
    async def start(self):
        self.pending, self.replies = {}, f"{QUEUE}.replies"
        queue = RabbitQueue(self.replies, exclusive=True, durable=False)

        @broker.subscriber(queue, ack_policy=AckPolicy.ACK_FIRST)
        async def on_reply(payload: dict) -> None:
            self.pending.pop(broker.context.get_local("message").correlation_id).set_result(payload)

        await broker.start()

    async def send(self, payload, **properties):
        await broker.publish(payload, QUEUE, persist=True, **properties)

    async def call(self, payload):
        if "request" in OPTIONS:
            return await (await broker.request(payload, QUEUE, persist=True)).decode()
        key = uuid.uuid4().hex
        future = self.pending[key] = asyncio.Future()
        await self.send(payload, correlation_id=key, reply_to=self.replies)
        return await future

    async def close(self):
        await broker.stop()
