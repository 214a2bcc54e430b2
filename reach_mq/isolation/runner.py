"""The program of a child process: it loads one handler, enters the lifespan, and runs one attempt at a time.

The user's imports and the handler get the main thread, where signals work. The event loop has another.
"""

from __future__ import annotations

import asyncio
import contextvars
import io
import os
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from structlog.contextvars import bind_contextvars

from reach_mq.agents.lifespan import Lifespan, lifespan_of
from reach_mq.agents.raised import Raised
from reach_mq.files.storage import Storage
from reach_mq.isolation import logs
from reach_mq.isolation.channel import Channel
from reach_mq.isolation.parcel import Parcel
from reach_mq.isolation.scope import ChildScope
from reach_mq.protocol.errors import ConfigError
from reach_mq.protocol.files import current_storage
from reach_mq.protocol.log import get_logger
from reach_mq.protocol.messages import Request
from reach_mq.settings import Settings

log = get_logger("reach_mq.worker")

_importing = threading.Event()


def refuse_worker_during_import() -> None:
    """A module that runs a worker as it is imported would do so in each child, and in each child of those."""
    if _importing.is_set():
        raise ConfigError(
            "A module runs a worker as it is imported, and the process of an isolated handler must import it. "
            'Start the worker under `if __name__ == "__main__":`.'
        )


def main(descriptor: int) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # or a kill would lose what was printed
    main_thread = _MainThread()

    def run_loop() -> None:
        try:
            asyncio.run(_Runner(socket.socket(fileno=descriptor), main_thread).serve())
        finally:
            main_thread.stop()

    threading.Thread(target=run_loop, name="reach-loop", daemon=True).start()
    main_thread.serve()


class _MainThread:
    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()

    def run(self, work: Callable[[], Any]) -> asyncio.Future[Any]:
        future: Future[Any] = Future()
        self._jobs.put((future, partial(contextvars.copy_context().run, work)))
        return asyncio.wrap_future(future)

    def stop(self) -> None:
        self._jobs.put(None)

    def serve(self) -> None:
        while job := self._jobs.get():
            self._do(*job)
            del job  # or an idle process would keep the last task's params and result

    def _do(self, future: Future[Any], work: Callable[[], Any]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
                del future  # The traceback holds this frame, and that cycle would keep the handler's locals.


class _Runner:
    """The worker calls `start`, `run`, `interrupt` and `stop`, through the channel."""

    def __init__(self, connection: socket.socket, main_thread: _MainThread) -> None:
        self._connection, self._main_thread = connection, main_thread
        self._writing = threading.RLock()
        self._channel = Channel(self._write, self)
        self._stopping = asyncio.Event()
        self._life: asyncio.Task[None] | None = None
        self._scope: ChildScope | None = None

    async def serve(self) -> None:
        self._connection.setblocking(True)
        asyncio.get_running_loop().add_reader(self._connection, self._read)
        await self._stopping.wait()
        if self._life:
            await asyncio.wait([self._life])

    def _write(self, data: bytes) -> None:
        # It blocks, so that no log line waits for this loop, which a handler may keep from running.
        with self._writing, suppress(ConnectionError):
            self._connection.sendall(data)

    def _read(self) -> None:
        with suppress(ConnectionError):
            if data := self._connection.recv(256 * 1024):
                self._channel.feed(data)
                return
        # The worker has died, so the keeper is about to kill this process.
        asyncio.get_running_loop().remove_reader(self._connection)

    async def start(self, parcel: Parcel, settings: Settings, levels: dict[str, int]) -> Raised | str | None:
        """Gives None once it is ready. Otherwise what the lifespan raised, or what is wrong with the set-up."""
        self._settings, self._storage = settings, Storage(settings)
        try:
            self._handler, lifespan = await self._main_thread.run(partial(self._load, parcel, levels))
            self._entered: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            self._life = asyncio.create_task(self._live(parcel.agent_name, lifespan))
            await self._entered
        except ConfigError as error:
            return error.message
        except Exception as error:
            return Raised.of(error)
        return None

    def _load(self, parcel: Parcel, levels: dict[str, int]) -> Any:
        logs.forward(self._channel.tell, levels)
        _importing.set()
        try:
            return parcel.unpack()
        except ConfigError:
            raise
        except BaseException as error:
            log.exception("an isolated handler could not be loaded", capability=parcel.capability)
            raise ConfigError(
                f"`{parcel.capability}` is isolated, but a new process cannot load it ({type(error).__name__}: "
                f"{error!s:.200}). Define it in a module that can be imported alone, and while the worker runs."
            ) from None
        finally:
            _importing.clear()
            logs.forward(self._channel.tell, levels)

    async def _live(self, agent_name: str, lifespan: Lifespan | None) -> None:
        """One task enters and leaves the lifespan, as the cancel scopes of some libraries require."""
        try:
            async with lifespan_of(agent_name, lifespan) as self._state:
                self._entered.set_result(None)
                await self._stopping.wait()
        except (Exception, SystemExit) as error:
            if self._entered.done():
                log.exception("the lifespan of an isolated handler raised", capability=self._handler.name)
            else:
                exited = isinstance(error, SystemExit)  # which would end the loop, if a future raised it
                self._entered.set_exception(
                    RuntimeError(f"The lifespan raised {error!r}") if exited else error
                )
                return  # The worker stops this process once it has the answer.
        self._stopping.set()

    async def run(self, request: Request, log_fields: dict[str, Any]) -> tuple[Any, Raised | None]:
        """The result as plain JSON data, or what the handler raised."""
        bind_contextvars(**log_fields)
        current_storage.set(self._storage)
        handler, limit = self._handler, self._settings.max_message_bytes
        self._scope = scope = ChildScope(self._channel, request, self._storage, self._state, handler.policy)
        try:
            return await handler.invoke(
                handler.bind(request.params), scope, self._main_thread.run, limit
            ), None
        except BaseException as error:  # `sys.exit()` in a handler ends its task, not this process
            return None, Raised.by_handler(error, handler.policy)
        finally:
            scope.ended, self._scope = True, None

    def interrupt(self) -> None:
        if self._scope:
            self._scope.cancelled = True

    def stop(self) -> None:
        if not self._life:
            os._exit(0)  # There is no lifespan to leave yet, and an import cannot be interrupted.
        if not self._entered.done():
            self._life.cancel()
        self._stopping.set()
