"""One process's connection to the fabric, shared by whatever produces, works or administers there."""

from __future__ import annotations

import asyncio
import contextvars
import os
import re
import socket
import time
from typing import Self

from reach_mq.background import Background, Clock
from reach_mq.directory.directory import Directory
from reach_mq.fabric.parked import ParkedRelay
from reach_mq.fabric.publisher import Publisher
from reach_mq.fabric.staged import StagedTasks
from reach_mq.fabric.watches import Watches
from reach_mq.files.storage import Storage
from reach_mq.history.events import FLUSH_INTERVAL, EventLog, explaining_refusal
from reach_mq.history.progress import ProgressLog
from reach_mq.protocol.errors import CLOSED, ConfigError
from reach_mq.settings import Settings
from reach_mq.store import store_for
from reach_mq.store.base import Store
from reach_mq.topology import Topology
from reach_mq.transport import transport_for


class FabricConnection:
    """The broker and the store are each connected on first use. Once closed, it stays closed."""

    def __init__(self, settings: Settings, role: str = "client") -> None:
        host = re.sub(r"[^A-Za-z0-9_-]", "-", socket.gethostname())[:40]
        self.id = f"{host}-{os.getpid()}-{os.urandom(3).hex()}"
        self.settings = settings
        self.topology = Topology(settings.namespace, settings.queue_type, history=settings.history)
        self.transport = transport_for(settings.urls, f"{settings.namespace} {role} {self.id}")
        self.background = Background()
        self.publisher = Publisher(self.transport, self.topology)
        self.directory = Directory(self.transport, self.topology, self.id, self.background)
        self.events = EventLog(self.transport, self.topology.events if settings.history else None)
        self.progress = ProgressLog(self.store, self.background)
        self.storage = Storage(settings)
        self.staged = StagedTasks(self.store, self.transport, self.events, self.background)
        self.parked = ParkedRelay(
            id=self.id,
            settings=settings,
            connect=self.connect,
            store=self.store,
            transport=self.transport,
            topology=self.topology,
            publisher=self.publisher,
            directory=self.directory,
            events=self.events,
            storage=self.storage,
            background=self.background,
        )
        self.watches = Watches(
            id=self.id,
            connect=self.connect,
            listening=lambda: self.directory.listening,
            store=self.store,
            background=self.background,
        )
        self.directory.on_nudge, self.directory.on_listening = self.watches.wake, self.watches.wake_all
        # `reach_mq.testing` changes the next four.
        #: The time of day, by which tasks fall due and expire.
        self.now: Clock = time.time
        #: Multiplies every `delay` and backoff.
        self.pace = 1.0
        #: False under a test's manual clock. A delayed task is then sent at once, and the worker holds it back.
        self.time_passes = True
        #: False in a test's fabric, which sends a task at once and ignores its `transaction`.
        self.joins_transactions = True
        self.opened = False  # it has connected once, and reconnects by itself until it is closed
        self.closed = False
        self._connecting: asyncio.Task[None] | None = None
        self._store: Store | None = None
        self._opening_store = asyncio.Lock()
        #: Held by whoever leafs through the dead letters.
        self.scanning = asyncio.Lock()

    async def connect(self) -> None:
        self._check_open()
        if self._connecting is None:
            self._connecting = asyncio.create_task(self._connect(), context=contextvars.Context())
            self._connecting.add_done_callback(self._forget_failure)
        if not self._connecting.done():
            await asyncio.shield(self._connecting)  # others may wait for it too
        else:
            self._connecting.result()

    async def _connect(self) -> None:
        await self.transport.open()
        try:
            with explaining_refusal(self.topology.events):
                await self.directory.start()
        except BaseException:
            await self.transport.close()
            raise
        if self.settings.history:
            self.background.every(FLUSH_INTERVAL, self.events.flush)
        self.opened = True

    def _forget_failure(self, connecting: asyncio.Task[None]) -> None:
        if connecting.cancelled() or connecting.exception():
            self._connecting = None

    def _check_open(self) -> None:
        if self.closed:
            raise ConfigError(CLOSED, "closed")

    async def close(self) -> None:
        await self.staged.finish()
        await self.parked.finish()
        await self.progress.save()
        self.opened, self.closed = False, True
        if self._connecting and self._connecting.cancel():
            await asyncio.wait([self._connecting])
        await self.background.close()
        await self.events.close()
        await self.transport.close()
        if self._store:
            await self._store.close()
            self._store = None
        self.staged.stop_watching()

    async def __aenter__(self) -> Self:
        await self.connect()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def has_store(self) -> bool:
        return self._store is not None or self.settings.store is not None

    async def store(self) -> Store:
        if self._store is None:
            self._check_open()
            async with self._opening_store:
                self._store = self._store or await open_store(self.settings)
                self._store.on_alert = self.parked.on_alert
        return self._store


async def open_store(settings: Settings) -> Store:
    if settings.store is None:
        raise ConfigError(
            "The broker is not on this machine, so the store has no default: one per machine would break "
            "deduplication. Set REACH_STORE_URL to a store that all workers share, "
            "such as postgresql://user@host/database or redis://host:6379/0.",
            code="no_store",
        )
    store = store_for(settings.store, settings.namespace, settings.result_ttl)
    try:
        await store.open()
    except BaseException:
        await store.close()
        raise
    return store
