"""Finds out what size of message the broker takes.

A broker does not announce its limit. It closes the channel on a larger message, and with it every other
publish that is under way there. So a size that has not passed yet is first tried on a channel of its own.
"""

from __future__ import annotations

import asyncio
import re
from contextlib import suppress

import aiormq

from reach_mq.protocol.errors import Unavailable
from reach_mq.transport.amqp.connection import Connection, failures_as
from reach_mq.transport.base import TooLarge

ASSUMED_TO_FIT = 2**19
NO_QUEUE = "amq.reach-size-check"  # no user can declare a queue with this prefix


class SizeCheck:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._trying = asyncio.Lock()
        self.fits = ASSUMED_TO_FIT

    async def check(self, size: int) -> None:
        if size <= self.fits:
            return
        async with self._trying:
            if size > self.fits:
                # With room to spare, so that slowly growing messages do not each need a trial.
                await self._try(max(size, 2 * self.fits))
        if size > self.fits:
            raise TooLarge(size, self.fits)

    def learn_from(self, error: Exception) -> bool:
        """Whether the broker named its limit in this reason for closing a channel."""
        if found := re.search(r"message size \d+ is larger than .*max size (\d+)", str(error)):
            self.fits = int(found[1])
        return bool(found)

    async def _try(self, size: int) -> None:
        channel = await self._connection.channel(confirms=True)
        try:
            with failures_as(Unavailable, "Could not try a large message"):
                try:
                    await channel.basic_publish(bytes(size), routing_key=NO_QUEUE)
                    self.fits = size
                except aiormq.ChannelPreconditionFailed as error:
                    if not self.learn_from(error):
                        raise
        finally:
            with suppress(Unavailable), failures_as(Unavailable, "Could not close"):
                await channel.close(timeout=1)
