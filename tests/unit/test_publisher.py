"""What a publisher declares before it sends."""

import asyncio
from types import SimpleNamespace

from reach_mq.fabric.publisher import Publisher
from reach_mq.topology import Topology
from reach_mq.transport.base import Message


async def test_the_messages_that_follow_an_outage_share_one_declaration():
    did = []

    async def declare(layout, urgent):
        await asyncio.sleep(0)
        did.append("declare")

    async def publish(message):
        did.append("publish")

    publisher = Publisher(SimpleNamespace(declare=declare, publish=publish), Topology("a"))
    publisher.forget_declarations()
    await asyncio.gather(*(publisher.publish(Message("", "queue", b"")) for _ in range(50)))
    assert did == ["declare", *["publish"] * 50]
