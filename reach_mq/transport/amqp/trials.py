"""Finds out what the broker allows, by publishing messages that reach nobody.

A broker announces neither a user's rights nor its limit on size. It closes the channel on a message that
it refuses, and with it every other publish that is under way there. So each trial has a channel of its own.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiormq

from reach_mq.protocol.errors import Unavailable
from reach_mq.transport.amqp.connection import RPC_TIMEOUT, Connection, close_quietly, failures_as
from reach_mq.transport.base import TooLarge

ASSUMED_TO_FIT = 2**19
NO_QUEUE = "amq.reach-size-check"  # No user can declare a queue with this prefix.


@asynccontextmanager
async def _trial_channel(
    connection: Connection, what: str, *, confirms: bool = False
) -> AsyncIterator[aiormq.Channel]:
    channel = await connection.channel(confirms=confirms)
    try:
        with failures_as(Unavailable, f"Could not try {what}"):
            yield channel
    finally:
        await close_quietly(channel, timeout=1)


async def try_publishing(connection: Connection, exchange: str) -> None:
    """Raises `ConfigError` if this user may not publish to the exchange.

    The broker checks the right at once, and routes only at the commit. So the trial is a transaction that is
    rolled back.
    """
    async with _trial_channel(connection, "a publish") as channel:
        try:
            # aiormq's own `timeout` would delay the rollback by some turns of the loop. It could then
            # follow the broker's refusal, and a frame on a closed channel closes the whole connection.
            async with asyncio.timeout(RPC_TIMEOUT):
                await channel.tx_select()
                await channel.basic_publish(b"", exchange=exchange, routing_key="reach.check", wait=False)
                await channel.tx_rollback()
        except aiormq.ChannelAccessRefused as refusal:
            # A user may be kept to the topics that it needs, and the trial's topic is not among them.
            if "access to topic" not in str(refusal):
                raise


class SizeCheck:
    """Remembers the largest size that is known to fit, and tries out any larger one."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._trying = asyncio.Lock()
        self.fits = ASSUMED_TO_FIT

    async def check(self, size: int) -> None:
        if size <= self.fits:
            return
        async with self._trying:
            if size > self.fits:
                # The trial leaves room to spare, so that slowly growing messages do not each need one.
                await self._try(max(size, 2 * self.fits))
        if size > self.fits:
            raise TooLarge(size, self.fits)

    def learn_from(self, error: Exception) -> bool:
        """Take the limit from the broker's reason for closing a channel. False if that names none."""
        if found := re.search(r"message size \d+ is larger than .*max size (\d+)", str(error)):
            self.fits = int(found[1])
        return bool(found)

    async def _try(self, size: int) -> None:
        async with _trial_channel(self._connection, "a large message", confirms=True) as channel:
            try:
                await channel.basic_publish(bytes(size), routing_key=NO_QUEUE)
                self.fits = size
            except aiormq.ChannelPreconditionFailed as error:
                if not self.learn_from(error):
                    raise
