"""Relays parked tasks that have fallen due, and sees to the tasks around a durable one that has ended.

Whichever process makes a task due relays it at once. Workers also sweep, for what is due by time and for those
who died. Everything here is safe to do twice.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from reach_mq.background import Background, retry_while_unavailable, wait
from reach_mq.directory.directory import Directory
from reach_mq.fabric.aftermath import clean_up_after
from reach_mq.fabric.backlogs import Backlogs
from reach_mq.fabric.foreign import may_be_foreign
from reach_mq.fabric.publisher import Publisher
from reach_mq.fabric.renewal import renew_files_of, renewal_interval
from reach_mq.files.storage import Storage
from reach_mq.history.events import EventLog
from reach_mq.protocol.control import Nudge
from reach_mq.protocol.errors import ReachError
from reach_mq.protocol.messages import ErrorInfo
from reach_mq.settings import Settings
from reach_mq.store import parking, relaying
from reach_mq.store.base import MAX_BATCH, Store
from reach_mq.store.parts import Envelope
from reach_mq.store.records import Alert, Record
from reach_mq.topology import Topology
from reach_mq.transport.base import TooLarge, Transport

SWEEP_INTERVAL = 1.0
PARTING_TIME = 2.0  # seconds for which a process that closes still relays


@dataclass(kw_only=True, eq=False)
class ParkedRelay:
    id: str  # of this process
    settings: Settings
    connect: Callable[[], Awaitable[None]]
    store: Callable[[], Awaitable[Store]]
    transport: Transport
    topology: Topology
    publisher: Publisher
    directory: Directory
    events: EventLog
    storage: Storage
    background: Background
    #: Whether a lapsed lease shows that its worker is dead. Only a worker can tell.
    may_take_over: Callable[[], bool] = lambda: False
    _under_way: set[asyncio.Task[None]] = field(default_factory=set)
    _taken: list[Record] = field(default_factory=list)  # by this process's latest commit
    _finished: bool = False
    _next_sweep: float = -math.inf
    _sweep_sooner: asyncio.Event = field(default_factory=asyncio.Event)

    def __post_init__(self) -> None:
        self._backlogs = Backlogs(self.transport, self.topology, self.directory)

    @property
    def busy(self) -> bool:
        return bool(self._under_way)

    @cached_property
    def renew_in(self) -> float | None:
        return renewal_interval(self.settings) if self.storage.is_set else None

    def on_alert(self, alert: Alert) -> None:
        if self._finished:
            return  # its process is closing, and the workers' sweep and audit will find it
        if alert.to_nudge:
            self._start(self._nudge(alert.task_id, alert.to_nudge))
        elif alert.taken:
            if not self._taken:
                self._start(self._relay_taken())
            self._taken.append(alert.taken)
        elif alert.due_in <= 0:
            self._start(self._relay(alert.task_id))
        elif time.monotonic() + alert.due_in < self._next_sweep:
            self._sweep_sooner.set()

    async def finish(self) -> None:
        """What is not done in time is left to the workers' sweep."""
        with suppress(TimeoutError):
            async with asyncio.timeout(PARTING_TIME):
                while self._under_way:
                    await asyncio.wait(self._under_way)
        self._finished = True

    async def keep_sweeping(self) -> None:
        while True:
            self._sweep_sooner.clear()
            self._next_sweep, pause = math.inf, SWEEP_INTERVAL
            with suppress(ReachError):  # the outage is reported where it is noticed
                pause = min(await self.sweep(), SWEEP_INTERVAL)
            self._next_sweep = time.monotonic() + pause
            await wait(self._sweep_sooner, pause)

    async def sweep(self) -> float:
        """Relay some of what is due. Gives the seconds until the next is."""
        store = await self.store()
        first = await store.marks(1)
        if not first or first[0][1] > 0:
            return first[0][1] if first else math.inf
        # Under an alarm, each worker would add a further copy of each to what waits in its socket.
        if not self.transport.connected or await self.transport.blocked():
            return math.inf
        due = [task_id for task_id, due_in in await store.marks(MAX_BATCH) if due_in <= 0]
        relays = [self._start(self._relay(task_id)) for task_id in due]
        failures = await asyncio.gather(*relays, return_exceptions=True)
        return math.inf if any(failures) else 0

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self.background.spawn(work)
        self._under_way.add(task)
        task.add_done_callback(self._under_way.discard)
        return task

    async def _nudge(self, task_id: str, process: str) -> None:
        if process == self.id:
            self.directory.heed(Nudge(task_id=task_id))
        else:
            await self.connect()
            await self.directory.announce(Nudge(task_id=task_id), f"to.{process}")

    async def _relay(self, task_id: str) -> None:
        await self.connect()
        if not self.transport.connected:
            return  # a process without a broker must keep no task from the others
        store, backlogged = await self.store(), self._backlogs.not_empty()
        if record := await store.change(relaying.take, task_id, self.may_take_over(), backlogged):
            await self._attend_to(store, record)

    async def _relay_taken(self) -> None:
        """One commit lets out the next of many groups, and their envelopes are read together."""
        records, self._taken = self._taken, []
        await self.connect()
        store = await self.store()
        envelopes = await store.envelopes([record.task_id for record in records])
        for record, envelope in zip(records, envelopes, strict=True):
            self._start(self._attend_to(store, record, envelope))

    async def _attend_to(self, store: Store, record: Record, envelope: bytes | None = None) -> None:
        assert record.taken_until
        again_in = renew_in = None
        is_lost = await self._is_lost(record, record.taken_until - parking.RELAY_TIMEOUT)
        is_tick = parking.was_due_when_taken(record) and record.parking and record.parking.reason == "tick"
        is_foreign = (is_lost or is_tick) and await may_be_foreign(self.directory, store, record.capability)
        # An agent in another language records nothing, so its task only seems lost. A second copy could run too.
        may_send_again = is_lost and (record.instance or not is_foreign)
        if parking.was_due_when_taken(record) or may_send_again:
            await self._send(store, record, envelope or await store.envelope(record.task_id))
        if record.journal and record.journal.chores:
            again_in = await clean_up_after(record, store, self.directory, self.may_take_over())
        if record.renew_at and record.renew_at <= record.taken_until:
            renew_in = await renew_files_of(record, store, self.storage, renewal_interval(self.settings))
        queued_for = await self._backlogs.wait_after_sending(record.capability) if record.place else 0
        await store.change(relaying.rest, record, again_in, renew_in, is_lost, queued_for)
        if is_foreign:
            await store.change(relaying.stop_watching, record.task_id)

    async def _is_lost(self, record: Record, now: float) -> bool:
        """Whether the message of a task that others depend on seems to have gone, as with a purged queue."""
        if not relaying.may_be_lost(record, now):
            return False
        return not await self._backlogs.look(record.capability) or relaying.is_surely_lost(record, now)

    def _pool_for(self, envelope: Envelope) -> str | None:
        """The pool that was chosen may have gone since. Its lane would let a group through at one task a second."""
        request, providers = envelope.request, self.directory.providers.get(envelope.request.capability)
        if not envelope.pool or not providers:
            return envelope.pool
        if (pool := providers.pools.get(envelope.pool)) and pool.reads_lane:
            return envelope.pool
        return providers.choose(request.agent) or (envelope.pool if request.agent else None)

    async def _send(self, store: Store, record: Record, stored: bytes | None) -> None:
        if not stored:
            return  # another relay has sent it meanwhile
        envelope = Envelope.model_validate_json(stored)
        message = self.publisher.message_for(envelope.request, envelope.reply_to)
        message.correlation_id = envelope.correlation_id or message.correlation_id
        if record.parking and record.parking.reason in ("undo", "replay", "tick"):
            self.events.about(envelope.request, "created")
        give_up_at = time.monotonic() + parking.RELAY_TIMEOUT / 2
        try:
            await retry_while_unavailable(
                partial(self.publisher.forward, message, pools=[self._pool_for(envelope)]),
                lambda: time.monotonic() < give_up_at,
            )
        except TooLarge as error:
            problem = ErrorInfo(code=error.code, message=error.message)
            await store.change(relaying.give_up, record.task_id, problem)
