"""Follows the control exchange, and keeps the roster from it."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache

from pydantic import TypeAdapter, ValidationError

from reach_mq.background import Background, retry_while_unavailable, wait
from reach_mq.directory.roster import Roster, by_version
from reach_mq.directory.views import Capability
from reach_mq.protocol.codec import encode
from reach_mq.protocol.control import Control, Describe, Description, Heartbeat, Nudge, Probe
from reach_mq.protocol.errors import Unavailable
from reach_mq.topology import Layout, Topology
from reach_mq.transport.base import Consumer, Delivery, Message, Refused, Subscription, Transport


@cache
def _decoder() -> TypeAdapter[Control]:
    return TypeAdapter(Control)


class Directory(Roster):
    def __init__(self, transport: Transport, topology: Topology, name: str, background: Background) -> None:
        super().__init__()
        self._transport, self._topology, self._name, self._background = transport, topology, name, background
        self._descriptions: dict[str, Description] = {}  # by digest
        self._asked: dict[str, float] = {}  # when each missing digest was first asked for
        self._subscription: Subscription | None = None
        self._layout: Layout = []
        self._warm_at = float("inf")
        self._news = asyncio.Event()
        #: The stubs of a test, which are listed even if their workers are still starting.
        self.promised: Iterable[str] = ()
        #: Set once the quick answers to the first probe are in, which takes a tenth of a second at most.
        self.acquainted = asyncio.Event()
        #: Set before `start`, by a worker, to get probes, cancels and changes.
        self.on_order: Callable[[Control], None] | None = None
        self.on_nudge: Callable[[str], None] = lambda _: None
        #: Called whenever it begins to listen. It may have missed nudges until then.
        self.on_listening: Callable[[], None] = lambda: None

    async def start(self) -> None:
        consumer = Consumer(self._new_layout, self._hear, on_start=self._started)
        self._subscription = await self._transport.subscribe(consumer)
        self._background.spawn(self._get_acquainted())
        self._background.every(1, self._sweep)
        # An operator may have deleted the exchange, and our bindings with it.
        self._background.every(15, lambda: self._transport.declare(self._topology.base() + self._layout))

    def _started(self) -> None:
        self._background.spawn(self._probe())
        self.on_listening()

    @property
    def listening(self) -> bool:
        return bool(self._subscription and self._subscription.active)

    @property
    def warm(self) -> bool:
        """Whether an instance that is not listed can be taken for absent."""
        return time.monotonic() >= self._warm_at and self.listening

    async def warmed(self) -> None:
        """Wait for the answers to our probe."""
        await self.until(lambda: self.warm, 5)

    async def warmed_unless_cut_off(self) -> None:
        """For those who would rather show what was last known than wait out an outage."""
        await self.until(lambda: self.warm or not self._transport.connected, 5)

    async def until(self, condition: Callable[[], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and (left := deadline - time.monotonic()) > 0:
            self._news.clear()
            await wait(self._news, min(left, 0.05))

    async def expect(self, condition: Callable[[], object]) -> None:
        """Give an instance that should be here the time to be heard."""
        await self.until(lambda: condition() or self.warm, 5)
        await self.until(condition, self._transport.echo_time)

    async def announce(self, message: Control, to: str = "workers") -> None:
        # The broker refuses while a listener's queue is bound on a dead node, but the live queues do get it.
        with suppress(Refused):
            await self._transport.publish(
                Message(self._topology.control, to, encode(message), persistent=False)
            )

    async def capabilities(self, prefix: str = "") -> list[Capability]:
        await self.warmed()
        await self.until(lambda: all(name in self.providers for name in self.promised), 5)
        prefix = prefix.removesuffix("*")
        descriptions = await self.descriptions([name for name in self.providers if name.startswith(prefix)])
        return [
            Capability(
                **pools[max(pools, key=by_version)].model_dump(exclude={"name"}) if pools else {},
                name=name,
                aliases=self.aliases(name),
                instances=self.instances(name),
            )
            for name, pools in sorted(descriptions.items())
            if name in self.providers
        ]

    async def descriptions(self, names: list[str]) -> dict[str, dict[str, Description]]:
        """For each capability, what each of its pools says of it. Only unknown digests are fetched."""
        offers = [
            (name, pool_name, *next(reversed(pool.offers.items())))
            for name in names
            if name in self.providers
            for pool_name, pool in self.providers[name].pools.items()
        ]
        missing = {
            o.digest: instance
            for *_, instance, o in offers
            if o.digest and o.digest not in self._descriptions
        }
        if missing:
            await self._fetch(missing)
        found: dict[str, dict[str, Description]] = {name: {} for name in names}
        for name, pool_name, _, offer in offers:
            if offer.digest in self._descriptions:
                found[name][pool_name] = self._descriptions[offer.digest]
        return found

    async def _fetch(self, missing: dict[str, str]) -> None:
        patience = 4 * self._transport.echo_time
        # An instance that does not answer is waited for once, not at every look.
        deadline = max(self._asked.setdefault(digest, time.monotonic()) for digest in missing) + patience
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(patience):
                for instance in set(missing.values()):
                    await self.announce(Describe(sender=self._name, instance=instance))
        await self.until(lambda: missing.keys() <= self._descriptions.keys(), deadline - time.monotonic())

    def _new_layout(self) -> Layout:
        # A new name each time: the broker may still hold the last one for a connection that it thinks alive.
        keys = ["heartbeat", f"to.{self._name}", *(["workers"] if self.on_order else [])]
        self._layout = self._topology.listener(f"{self._name}.{os.urandom(2).hex()}", keys)
        self._warm_at = float("inf")
        return self._topology.base() + self._layout

    async def _probe(self) -> None:
        await retry_while_unavailable(lambda: self.announce(Probe(sender=self._name)))
        self._warm_at = time.monotonic() + self._transport.echo_time

    async def _get_acquainted(self) -> None:
        patience = self._transport.echo_time / 5
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    known = 0
                    while not known or len(self.heard) > known:
                        known = len(self.heard)
                        await asyncio.sleep(patience / 6)
        finally:
            self.acquainted.set()

    async def _sweep(self) -> None:
        # While we hear nobody, silence says nothing. So the roster stays as it was last known.
        if self.listening:
            self.forget_silent()

    def _hear(self, delivery: Delivery) -> None:
        try:
            message = _decoder().validate_json(delivery.message.body)
        except ValidationError:
            return  # of a later version, or not ours
        if isinstance(message, Heartbeat):
            self.hear(message)
        elif isinstance(message, Description):
            self._descriptions[message.digest] = message
        else:
            self.heed(message)
        self._news.set()

    def heed(self, order: Control) -> None:
        if isinstance(order, Nudge):
            self.on_nudge(order.task_id)
        if self.on_order:
            self.on_order(order)
