"""Finds out whether the broker lets this user publish to an exchange, without anyone getting a message.

The broker checks the right at once, and routes only at the commit. So the trial is a transaction that is
rolled back. It has a channel of its own, because a refusal closes the channel.
"""

from __future__ import annotations

import asyncio
from contextlib import suppress

import aiormq

from reach_mq.protocol.errors import Unavailable
from reach_mq.transport.amqp.connection import RPC_TIMEOUT, Connection, failures_as


async def try_publishing(connection: Connection, exchange: str) -> None:
    """Raises `ConfigError` if it is refused."""
    channel = await connection.channel()
    try:
        with failures_as(Unavailable, "Could not try a publish"):
            try:
                # aiormq's own `timeout` would delay the rollback by some turns of the loop. It could then
                # follow the broker's refusal, and a frame on a closed channel closes the whole connection.
                async with asyncio.timeout(RPC_TIMEOUT):
                    await channel.tx_select()
                    await channel.basic_publish(b"", exchange=exchange, routing_key="reach.check", wait=False)
                    await channel.tx_rollback()
            except aiormq.ChannelAccessRefused as refusal:
                if "access to topic" not in str(refusal):  # a user may be kept to the topics that it needs
                    raise
    finally:
        with suppress(Unavailable), failures_as(Unavailable, "Could not close"):
            await channel.close(timeout=1)
