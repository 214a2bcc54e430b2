"""Declares layouts, of which hundreds may be asked for at once."""

from __future__ import annotations

import asyncio
import itertools
from contextlib import suppress

import aiormq
from aiormq import Channel

from reach_mq.protocol.errors import ConfigError, Unavailable
from reach_mq.topology import Binding, Exchange, Layout, Queue
from reach_mq.transport.amqp.connection import DECLARE_TRIES, Connection, ReopeningChannel, failures_as

CHANNELS = 4


class Declarer:
    def __init__(self, connection: Connection, first_channel: ReopeningChannel) -> None:
        # A channel creates one queue at a time. The further ones are opened only when declarations pile up.
        self._channels = [first_channel, *(ReopeningChannel(connection) for _ in range(CHANNELS - 1))]
        self._urgent = ReopeningChannel(connection)
        # When each part was last declared, for as long as any declaration is under way.
        self._declared: dict[str, int] = {}
        self._moments, self._under_way = itertools.count(), 0

    async def declare(self, layout: Layout, *, urgent: bool) -> None:
        def declared_since_asked(part: object) -> bool:
            return self._declared.get(repr(part), -1) >= asked_at

        async def work(channel: Channel) -> None:
            # Hundreds of layouts may wait in line, as after an outage, and they all begin alike.
            for part in itertools.dropwhile(declared_since_asked, layout):
                try:
                    began_at = next(self._moments)
                    await _declare(channel, part)
                    self._declared[repr(part)] = began_at
                except aiormq.ChannelPreconditionFailed as error:
                    await asyncio.wait([channel.closing])
                    raise _mismatch(part, error) from None

        has_queues = any(isinstance(part, Queue) for part in layout)
        renewable = self._urgent if urgent else self._channels[self._under_way % CHANNELS]
        asked_at = next(self._moments)
        self._under_way += 1
        try:
            with failures_as(Unavailable, "Could not declare queues"):
                # Another process may delete a queue between our declaring and our binding it.
                for _ in range(DECLARE_TRIES - 1 if has_queues else 0):
                    with suppress(aiormq.ChannelNotFoundEntity):
                        return await renewable.run(work)
                    asked_at = next(self._moments)
                return await renewable.run(work)
        finally:
            self._under_way -= 1
            if not self._under_way:
                self._declared.clear()


async def _declare(channel: Channel, part: Exchange | Queue | Binding) -> None:
    match part:
        case Exchange(name, kind, arguments):
            await channel.exchange_declare(name, exchange_type=kind, durable=True, arguments=arguments)
        case Queue(name, arguments, exclusive):
            await channel.queue_declare(name, durable=not exclusive, exclusive=exclusive, arguments=arguments)
        case Binding(exchange, queue, key, arguments):
            await channel.queue_bind(queue, exchange, key, arguments=arguments)


def _mismatch(part: Exchange | Queue | Binding, error: Exception) -> ConfigError:
    kind = type(part).__name__.lower()
    return ConfigError(
        f"The {kind} `{getattr(part, 'name', '')}` already exists with other arguments ({error}). "
        f"Nothing was changed. Check REACH_QUEUE_TYPE, use another REACH_NAMESPACE, "
        f"or move the messages away and delete the {kind} in the RabbitMQ UI."
    )
