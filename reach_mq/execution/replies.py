"""What is published when a task has ended. Each part is confirmed before the task's own message is acked."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from pydantic_core import to_json

from reach_mq.background import retry_while_unavailable
from reach_mq.fabric.connection import FabricConnection
from reach_mq.protocol.codec import OVERHEAD_BYTES, dead_letter, encode
from reach_mq.protocol.errors import ConfigError, Unavailable
from reach_mq.protocol.log import get_logger
from reach_mq.protocol.messages import ErrorInfo, Reply, Request, Status, utc_now
from reach_mq.protocol.meta import private, without_private_meta
from reach_mq.protocol.names import CALLBACK, callback_id
from reach_mq.store.base import Store
from reach_mq.store.records import End
from reach_mq.topology import SHARED_QUEUE
from reach_mq.transport.base import Delivery, Message, Refused, TooLarge

log = get_logger("reach_mq.worker")

BATCH_BYTES = 128 * 1024
REFUSAL_PATIENCE = 15  # a reader's full queue may hold up a slot this long; the store has the result
REPLY_FIELDS = 4096  # bytes, at most, around a result
SMALL_REPLY = 2**16  # every broker takes this many bytes
SIZE_PATIENCE = 10


@dataclass
class _Batch:
    sent: asyncio.Future[bool]
    bodies: list[bytes] = field(default_factory=list)
    size: int = 0


@contextmanager
def _dropped_if_impossible(what: str) -> Iterator[None]:
    """What can never be sent must not bring the task's message back for ever. The store has its reply."""
    try:
        yield
    except (Unavailable, ConfigError):
        raise
    except Exception:
        log.exception("a part of the answer cannot be sent, and is dropped", part=what)


class ReplySender:
    """Keeps trying while the delivery is held, then raises `Unavailable`: the next copy repeats the publishes."""

    def __init__(self, fabric: FabricConnection, store: Store) -> None:
        self._publisher, self._topology, self._transport = fabric.publisher, fabric.topology, fabric.transport
        self._store, self._largest_message = store, fabric.settings.max_message_bytes + OVERHEAD_BYTES
        self._batches: dict[str, _Batch] = {}

    async def too_large(self, delivery: Delivery, request: Request, result: Any) -> TooLarge | None:
        """The error, if somebody waits for a message with this result and the broker would refuse it."""
        size = len(to_json(result)) + REPLY_FIELDS
        if size > SMALL_REPLY and (delivery.message.reply_to or request.topic or request.callback_url):
            # A broker that is away must not keep the result from being recorded.
            with suppress(Unavailable, ConfigError, TimeoutError):
                try:
                    async with asyncio.timeout(SIZE_PATIENCE):
                        await self._transport.check_size(size)
                except TooLarge as error:
                    return error
        return None

    async def send(self, delivery: Delivery, request: Request, end: End) -> None:
        """Tell everyone who should know: the dead queue, the callback, the topic and the caller."""
        origin, reply = delivery.message, end.reply

        def held() -> bool:
            return delivery.held

        if end.dead:
            await retry_while_unavailable(partial(self._dead_letter, request, reply, origin), held)
        if request.callback_url:
            with _dropped_if_impossible("callback"):
                await retry_while_unavailable(partial(self._call_back, request, reply), held)
        if request.topic:
            with _dropped_if_impossible("topic"):
                message = Message(self._topology.results, request.topic, encode(reply))
                await self._publish_to_reader(delivery, reply, message)
        if origin.reply_to:
            with _dropped_if_impossible("reply"):
                message = Message("", origin.reply_to, encode(reply), correlation_id=origin.correlation_id)
                if not (request.batch and await self._publish_in_batch(message)):
                    await self._publish_to_reader(delivery, reply, message)

    async def _dead_letter(self, request: Request, reply: Reply, origin: Message) -> None:
        letter = Message("", self._topology.dead_queue(request.capability), without_private_meta(origin.body))
        if hidden := private(request.meta):
            with _dropped_if_impossible("the private meta for a replay"):
                await self._store.keep_for_replay(request.task_id, hidden)
        with _dropped_if_impossible("the reason for a dead letter"):
            await self._explain(letter, request, reply)
        await self._publisher.ensure_declared(
            letter.routing_key, lambda: self._topology.dead(request.capability)
        )
        try:
            await self._to_queue(letter)
        except Refused:  # a full dead queue must not stop the capability's other tasks
            await self._to_queue(
                replace(letter, exchange=self._topology.dead_fallback, routing_key=request.capability)
            )

    async def _explain(self, letter: Message, request: Request, reply: Reply) -> None:
        assert reply.error is not None
        letter.headers = {
            "reach-task-id": reply.task_id,
            "reach-status": reply.status.value,
            "reach-code": reply.error.code,
            "reach-reason": reply.error.message[:1000],
        }
        # If it is too large to wrap, it keeps its own body. The headers still say why it is here.
        wrapped = encode(dead_letter(reply, request.idempotency_key, letter.body))
        if len(wrapped) <= self._largest_message:
            with suppress(TooLarge):
                await self._transport.check_size(len(wrapped))
                letter.body = wrapped

    async def _call_back(self, request: Request, reply: Reply) -> None:
        callback = Request(
            task_id=callback_id(request.task_id),
            capability=CALLBACK,
            params={"url": request.callback_url, "reply": reply.model_dump(mode="json")},
            created_at=utc_now(),
            trace_id=request.trace_id,
            traceparent=request.traceparent,
            tracestate=request.tracestate,
            parent_id=request.task_id,
            path=[request.capability],
        )
        if not (await self._store.enqueue(callback)).reply:
            # The queue is declared here, so that callbacks wait while no gateway runs.
            await self._publisher.ensure_declared(CALLBACK, lambda: self._topology.capability(CALLBACK))
            await self._store.put_new("names", CALLBACK, CALLBACK)
            await self._publisher.forward(self._publisher.message_for(callback), pools=[SHARED_QUEUE])

    async def _to_queue(self, message: Message) -> None:
        if not await self._publisher.publish(message):
            self._publisher.forget_declarations()
            raise Unavailable(f"The queue for `{message.routing_key}` was missing.")

    async def _publish_to_reader(self, delivery: Delivery, reply: Reply, message: Message) -> None:
        """Publish to a reader who may have gone. Unroutable counts as sent."""
        give_up_at = time.monotonic() + REFUSAL_PATIENCE

        async def send() -> None:
            try:
                await self._publisher.publish(message)
            except Refused:
                if time.monotonic() < give_up_at:
                    raise
                log.warning("reply dropped: its queue refuses it", queue=message.routing_key)

        try:
            await retry_while_unavailable(send, lambda: delivery.held)
        except TooLarge as error:
            # The result was recorded without this reader in mind, as for an earlier task with the same key.
            advice = (
                f"{error.message} The task has succeeded, and `task(id).result()` reads it from the store."
            )
            problem = ErrorInfo(code=error.code, message=advice, details={"final": False})
            message.body = encode(
                reply.model_copy(update={"status": Status.FAILED, "result": None, "error": problem})
            )
            await retry_while_unavailable(send, lambda: delivery.held)

    async def _publish_in_batch(self, message: Message) -> bool:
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
            await self._publisher.publish(message)
            sent = True
        except (Unavailable, TooLarge):
            pass  # each then tries by itself, for as long as its own delivery is held
        finally:
            if not batch.sent.done():
                batch.sent.set_result(sent)
        return sent
