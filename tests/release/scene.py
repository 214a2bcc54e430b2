"""Runs real tasks into every state, and keeps what the store and the broker then hold."""

import asyncio
import json
from contextlib import contextmanager
from unittest.mock import patch

from reach_mq import Client, Status, Worker
from reach_mq.admin import controls
from reach_mq.transport.memory import MemoryTransport
from tests.release.contents import contents
from tests.release.shop import shop
from tests.support import eventually
from tests.support.gateway import Receiver, gateway
from tests.support.waiting import has_status

# By task id: the status in which it is left, its capability, its item, and options.
TASKS = {
    "succeeded": ("succeeded", "quote", "tea", {"idempotency_key": "quote-1"}),
    "replayed": ("succeeded", "quote", "tea", {"idempotency_key": "quote-1"}),
    "keyless": ("succeeded", "quote", "cup", {"callback_url": "https://example.com/hook"}),
    "streamed": ("succeeded", "report", None, {"updates": True}),
    "rejected": ("rejected", "quote", None, {}),
    "failed": ("failed", "quote", "gone", {"idempotency_key": "quote-2"}),
    "buggy": ("failed", "quote", "bug", {}),
    "unknown": ("failed", "charge", "lost", {"idempotency_key": "charge-1"}),
    "retrying": ("retrying", "quote", "busy", {}),
    "running": ("running", "order", "slow", {}),
    "charging": ("running", "charge", "slow", {"idempotency_key": "charge-2"}),
    "delayed": ("queued", "quote", "later", {"delay": 0.2}),
    "queued": ("queued", "ship", "tea", {"priority": 7, "agent": "shop", "topic": "shipped"}),
    "timeout": ("timeout", "ship", "late", {"expires": 0.01}),
    "cancelled": ("cancelled", "ship", "unwanted", {}),
}


async def play(store, dump):
    """Gives the store's dump, its contents, and every message that was published."""
    where = {"url": f"memory://{store.partition(':')[0]}", "store": store, "namespace": "reach"}
    await _register_an_http_agent(where)
    agent = shop(troubled=True)
    with _tapped() as messages:
        async with Worker(agent, **where, grace=0) as worker, Client(**where) as client:
            fabric = client._backend.fabric
            await client.discover()
            await asyncio.gather(*(client.call("shop.report") for _ in range(2)))  # for a batch of replies
            await controls.set_alias(fabric, "shop.cost", "shop.quote")
            await controls.set_weight(fabric, "other@2", 25)
            await controls.set_paused(fabric, "shop.ship", True)
            await eventually(
                lambda: all(i.state == "paused" for i in fabric.directory.instances("shop.ship"))
            )
            await eventually(lambda: _unattended(fabric, "shop.ship"))
            for task_id, task in TASKS.items():
                await _submit(client, task_id, *task)
            await eventually(lambda: {("order", "slow"), ("charge", "slow")} <= set(agent.ran))
            await asyncio.gather(fabric.events.flush(), worker._runtime.fabric.events.flush())
            kept = dump(), await contents(await fabric.store())
            # A paused capability answers nothing, and replies of these two statuses are wanted too.
            await controls.set_paused(fabric, "shop.ship", False)
            await eventually(lambda: {"timeout", "cancelled"} <= {m["body"].get("status") for m in messages})
            return *kept, list(messages)


async def _unattended(fabric, capability):
    queues = fabric.topology.shared_queue(capability), fabric.topology.lane_queue(capability, "shop@1.0.0")
    return not any([(await fabric.transport.depth(queue)).consumers for queue in queues])


async def _submit(client, task_id, status, capability, item, options):
    params = {"item": item} if item else {}
    # Under a topic each reply is a message of its own, never part of a batch.
    options = {"reply": task_id == "streamed", "topic": "ended"} | options
    task = await client.submit(f"shop.{capability}", params, task_id=task_id, **options)
    if status == "cancelled":
        await task.cancel()
    await eventually(lambda: has_status(task, Status(status)))


async def _register_an_http_agent(where):
    async with Receiver() as service, gateway(where) as server:
        manifest = {"name": "stock", "route_key": "stock.count", "endpoint": f"{service.url}/count"}
        (await server.http.post("/v1/agents", json=manifest)).raise_for_status()


@contextmanager
def _tapped():
    """Notes each message. One for the delay ladder goes no further, so its task keeps waiting."""
    messages, publish = [], MemoryTransport.publish

    async def tap(transport, message):
        names = ("exchange", "routing_key", "priority", "reply_to", "correlation_id", "headers")
        messages.append({name: getattr(message, name) for name in names} | {"body": json.loads(message.body)})
        return ".delay." in message.exchange or await publish(transport, message)

    with patch.object(MemoryTransport, "publish", tap):
        yield messages
