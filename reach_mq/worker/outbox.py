"""The publishes that follow a decision. Each is confirmed before the task's own message is acked."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass, field

from reach_mq.background import persist
from reach_mq.client.link import Link
from reach_mq.protocol.codec import ENVELOPE, dead_letter, encode
from reach_mq.protocol.errors import Unavailable
from reach_mq.protocol.log import get_logger
from reach_mq.protocol.messages import Reply, Request, utc_now
from reach_mq.protocol.names import CALLBACK, callback_id
from reach_mq.store.base import Store
from reach_mq.transport.base import Delivery, Message, Refused

log = get_logger("reach_mq.worker")

BATCH_BYTES = 128 * 1024
REFUSAL_PATIENCE = 15  # a reader's full queue may hold up a slot this long; the store has the result


@dataclass
class _Batch:
    sent: asyncio.Future[bool]
    bodies: list[bytes] = field(default_factory=list)
    size: int = 0


class Outbox:
    """Keeps trying while the delivery is held, then raises `Unavailable`: the next copy repeats the publishes."""

    def __init__(self, link: Link, store: Store) -> None:
        self._link, self._store, self._post, self._topology = link, store, link.post, link.topology
        self._batches: dict[str, _Batch] = {}

    async def forward(
        self, delivery: Delivery, request: Request, *, delay: float, pool: str | None, first: bool
    ) -> None:
        """Send the task round again. Of its headers none is kept: the broker's own would get it dropped."""
        origin = delivery.message
        message = self._post.envelope(request, origin.reply_to)
        message.correlation_id = origin.correlation_id
        message.priority = 9 if first else request.priority

        async def send() -> None:
            if not await self._post.send(message, pool=pool, delay=delay):
                await self._link.transport.declare(self._topology.capability(request.capability))
                raise Unavailable(f"The queue of `{request.capability}` was missing.")

        await persist(send, lambda: delivery.held)

    async def answer(self, delivery: Delivery, request: Request, reply: Reply, *, dead: bool) -> None:
        origin = delivery.message
        if dead:
            await persist(lambda: self._bury(request, reply, origin), lambda: delivery.held)
        if request.callback_url:
            await persist(lambda: self._call_back(request, reply), lambda: delivery.held)
        if request.topic:
            await self._tell(delivery, Message(self._topology.results, request.topic, encode(reply)))
        if origin.reply_to:
            message = Message("", origin.reply_to, encode(reply), correlation_id=origin.correlation_id)
            if not (request.batch and await self._tell_together(message)):
                await self._tell(delivery, message)

    async def _bury(self, request: Request, reply: Reply, origin: Message) -> None:
        letter = dead_letter(reply, request.idempotency_key, origin.body)
        body = encode(letter)
        if len(body) > self._link.settings.max_message_bytes + ENVELOPE:
            # Wrapped, it might pass the broker's limit. The headers still say why it is here.
            body = origin.body
        headers = {
            "reach-task-id": reply.task_id,
            "reach-status": reply.status.value,
            "reach-code": letter.error.code,
            "reach-reason": letter.error.message[:1000],
        }
        queue = self._topology.dead_queue(request.capability)
        await self._post.ensure(queue, lambda: self._topology.dead(request.capability))
        await self._to_queue(Message("", queue, body, headers=headers))

    async def _call_back(self, request: Request, reply: Reply) -> None:
        callback = Request(
            task_id=callback_id(request.task_id),
            capability=CALLBACK,
            params={"url": request.callback_url, "reply": reply.model_dump(mode="json")},
            created_at=utc_now(),
            trace_id=request.trace_id,
            parent_id=request.task_id,
            path=[request.capability],
        )
        if not (await self._store.enqueue(callback)).reply:
            # Declared here, so that callbacks wait while no gateway runs.
            await self._post.ensure(CALLBACK, lambda: self._topology.capability(CALLBACK))
            await self._store.put_new("names", CALLBACK, CALLBACK)
            await self._to_queue(self._post.envelope(callback))

    async def _to_queue(self, message: Message) -> None:
        if not await self._post.publish(message):
            self._post.distrust()
            raise Unavailable(f"The queue for `{message.routing_key}` was missing.")

    async def _tell(self, delivery: Delivery, message: Message) -> None:
        """Publish to a reader who may have gone. Unroutable counts as sent."""
        give_up_at = time.monotonic() + REFUSAL_PATIENCE

        async def send() -> None:
            try:
                await self._post.publish(message)
            except Refused:
                if time.monotonic() < give_up_at:
                    raise
                log.warning("reply dropped: its queue refuses it", queue=message.routing_key)

        await persist(send, lambda: delivery.held)

    async def _tell_together(self, message: Message) -> bool:
        """Share one message with the replies that are ready in this turn of the loop. False if not sent."""
        queue = message.routing_key
        batch = self._batches.get(queue)
        if batch and batch.size + len(message.body) <= BATCH_BYTES:
            batch.bodies.append(message.body)
            batch.size += len(message.body)
            return await batch.sent
        batch = self._batches[queue] = _Batch(
            asyncio.get_running_loop().create_future(), [message.body], len(message.body)
        )
        sent = False
        try:
            try:
                await asyncio.sleep(0)
            finally:
                if self._batches.get(queue) is batch:
                    del self._batches[queue]
            if len(batch.bodies) > 1:
                message = Message(
                    "", queue, b'{"version":1,"type":"replies","replies":[%b]}' % b",".join(batch.bodies)
                )
            await self._post.publish(message)
            sent = True
        except Unavailable:
            pass  # each then tries by itself, for as long as its own delivery is held
        finally:
            if not batch.sent.done():
                batch.sent.set_result(sent)
        return sent
