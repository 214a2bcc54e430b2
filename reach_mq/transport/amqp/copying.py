"""Returns a message to a quorum queue as a fresh copy.

A quorum queue counts every return of a message, and drops the message once the count passes its delivery
limit. We declare a huge limit, but a policy's smaller one wins, and AMQP does not tell us of policies.
A copy starts again from zero, at the back of the queue.
"""

from __future__ import annotations

import asyncio
import copy
from typing import Any

import aiormq

from reach_mq.transport.amqp.connection import Connection, ReopeningChannel, failures_as
from reach_mq.transport.amqp.frames import Delivered
from reach_mq.transport.amqp.lenient import Verbatim
from reach_mq.transport.amqp.trials import SizeCheck
from reach_mq.transport.base import TooLarge, Unconfirmed

CONFIRM_TIMEOUT = 10  # under a memory alarm no confirm comes
# A copy goes straight to its queue, so these headers say where the first one was sent.
FIRST_EXCHANGE, FIRST_ROUTING_KEY = "reach-first-exchange", "reach-first-routing-key"
COPIED_BY = "reach-copied-by"


class Copier:
    def __init__(self, connection: Connection, sizes: SizeCheck) -> None:
        # Copies have their own channel, so that a stranger's message cannot close the one that we publish on.
        self._channel = ReopeningChannel(connection, confirms=True)
        self._sizes = sizes

    async def copy(self, delivered: Delivered, queue: str, copied_by: str = "") -> bool:
        """False if the copy is surely not in the queue. Raises `Unavailable` if the broker does not say."""
        if delivered.message.damage:
            return False  # The copy would have sound headers, and so hide the damage.
        with failures_as(Unconfirmed, f"The broker did not take a message back into {queue}"):
            try:
                async with asyncio.timeout(CONFIRM_TIMEOUT):
                    await self._sizes.check(len(delivered.message.body))
                    channel = await self._channel.get()
                    await channel.basic_publish(
                        delivered.message.body,
                        routing_key=queue,
                        properties=_properties_of_copy(delivered, copied_by),
                        mandatory=True,
                        wait=False,
                    )
            except (aiormq.DeliveryError, TooLarge, TypeError, ValueError):
                # The last two are for a header that pamqp can read but cannot write.
                return False
        return True


def _properties_of_copy(delivered: Delivered, copied_by: str) -> Any:
    properties = copy.copy(delivered.properties())
    # The broker would act on its own `x-` headers and on `CC` again, and refuses another user's id.
    own = {
        name: value
        for name, value in (properties.headers or {}).items()
        if not name.startswith("x-") and name != "CC"
    }
    first = {FIRST_EXCHANGE: delivered.message.exchange, FIRST_ROUTING_KEY: delivered.message.routing_key}
    properties.headers = first | own | {COPIED_BY: copied_by}
    properties.user_id = None
    for name, value in properties:
        if isinstance(value, str):
            setattr(properties, name, Verbatim(value))
    return properties
