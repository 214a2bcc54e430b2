"""The clients of a fabric: its own, and those of the code under test."""

from __future__ import annotations

import asyncio
import atexit
import os
import shutil
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

from reach_mq.client.backend import Backend
from reach_mq.client.broker import BrokerBackend
from reach_mq.client.client import Client
from reach_mq.fabric.connection import FabricConnection
from reach_mq.settings import Settings

Rig = Callable[[FabricConnection], None]


@cache
def folder_for_files() -> str:
    """A test's files must never reach a real storage. They last as long as the process, as its replies may."""
    folder = Path(tempfile.gettempdir(), f"reach-test-{os.urandom(8).hex()}")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return str(folder)


class FabricClient(Client):
    """It keeps to the fabric's time, also after it has been closed and used again."""

    def __init__(self, settings: Settings, rig: Rig) -> None:
        super().__init__(settings.url)
        self._settings, self._rig = settings, rig

    @property
    def _backend(self) -> Backend:
        backend = super()._backend
        assert isinstance(backend, BrokerBackend)
        self._rig(backend.fabric)
        return backend


class Capture:
    """Lends the clients that have no URL a way into the fabric, one for each event loop."""

    def __init__(self, new_client: Callable[[], Client]) -> None:
        self._new_client, self.loop = new_client, asyncio.get_running_loop()
        self._clients: dict[asyncio.AbstractEventLoop, Client] = {}

    def __call__(self, loop: asyncio.AbstractEventLoop | None) -> Backend:
        loop = loop or self.loop
        if loop not in self._clients:
            self._clients[loop] = self._new_client()
        return self._clients[loop]._backend

    async def close(self) -> None:
        for loop, client in list(self._clients.items()):
            if loop.is_running():  # otherwise its connections have ended with it
                closing = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(client.close(), loop))
                await asyncio.wait([closing], timeout=5)  # that loop may be about to end
