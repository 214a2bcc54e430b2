"""One child process, as the worker sees it."""

from __future__ import annotations

import asyncio
import contextvars
import json
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from structlog.contextvars import get_contextvars

from reach_mq.agents.context import Scope
from reach_mq.agents.raised import Raised
from reach_mq.isolation import logs
from reach_mq.isolation.channel import Channel, ChannelClosed
from reach_mq.isolation.errors import ProcessDied
from reach_mq.isolation.parcel import Parcel
from reach_mq.isolation.scope import ScopeReceiver
from reach_mq.protocol.errors import ConfigError
from reach_mq.settings import Settings

NOTICE = 0.1  # seconds from `ctx.cancelled` to the kill
LONGEST_LAST_WORDS = 20_000


class _Reader(asyncio.Protocol):
    def __init__(self, on_data: Callable[[bytes], None], on_end: Callable[[], None]) -> None:
        self._on_data, self._on_end = on_data, on_end

    def data_received(self, data: bytes) -> None:
        self._on_data(data)

    def connection_lost(self, error: Exception | None) -> None:
        self._on_end()


class Child:
    """It is two processes: the one that runs the handler, and its keeper. See `keeper.py`."""

    def __init__(self, parcel: Parcel, settings: Settings) -> None:
        self._parcel, self._settings = parcel, settings
        self._loop = asyncio.get_running_loop()
        #: Done when the process and all that it has started are gone.
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self._between_runs = logs.LogReceiver()
        self._channel = Channel(self._write, self._between_runs)
        self._connection: asyncio.WriteTransport | None = None
        self._last_words = b""
        self._killed = self._stopping = False
        self._socket, far_socket = socket.socketpair()
        self._lifeline, far_lifeline = socket.socketpair()
        with far_socket, far_lifeline:
            try:
                self._keeper = _start_keeper(far_socket.fileno(), far_lifeline.fileno())
            except OSError:
                self._socket.close()
                self._lifeline.close()
                raise
        path = [entry for entry in sys.path if isinstance(entry, str)]
        with suppress(ConnectionError):
            worker = {
                "pid": os.getpid(),
                "path": path,
                "argv": sys.argv,
                "folders": parcel.modules_by_folder(),
            }
            self._lifeline.sendall(json.dumps(worker).encode() + b"\n")
        self._lifeline.setblocking(False)
        self._loop.add_reader(self._lifeline, self._read_lifeline)

    @property
    def usable(self) -> bool:
        return not self._killed and not self._channel.closed

    async def start(self) -> None:
        """Returns when the handler is loaded and the lifespan entered."""
        reader = _Reader(self._channel.feed, self._lose_channel)
        self._connection, _ = await self._loop.create_connection(lambda: reader, sock=self._socket)
        try:
            problem = await asyncio.shield(self._ask("start", self._parcel, self._settings, logs.levels()))
        except ChannelClosed:
            raise await self._death() from None
        if problem:
            raise problem.stand_in() if isinstance(problem, Raised) else ConfigError(problem)

    async def run(self, scope: Scope) -> Any:
        """The handler's result. Cancelling this kills the process, and it ends only when that is gone."""
        channel = self._channel
        channel.receiver, channel.context = ScopeReceiver(scope), contextvars.copy_context()
        try:
            answer = self._ask("run", scope.request, logs.plain_fields(get_contextvars()))
            try:
                result, raised = await asyncio.shield(answer)
            except asyncio.CancelledError:
                await self._interrupt(answer)
                if answer.exception():
                    raise
                # It came too late, but it may prove that an effect happened.
                result, raised = answer.result()
        except ChannelClosed:
            raise await self._death() from None
        finally:
            channel.stop_answering()
            channel.receiver, channel.context = self._between_runs, contextvars.Context()
        if raised:
            raise raised.stand_in()
        return result

    async def stop(self, patience: float) -> bool:
        """Have it leave its lifespan and end. Gives False if that took too long, so that it was killed."""
        in_time = self._stopping = True
        if self._connection:
            self._channel.tell("stop")
            await asyncio.wait([self.ended], timeout=patience)
            in_time = self.ended.done()
        self.kill()
        return in_time

    def kill(self) -> None:
        self._killed = True
        with suppress(OSError):  # it has ended already
            self._lifeline.shutdown(socket.SHUT_WR)

    def _ask(self, method: str, *arguments: Any) -> asyncio.Future[Any]:
        answer = self._channel.ask(method, *arguments)
        # If nobody waits for it any more, asyncio would log its error as one that was overlooked.
        answer.add_done_callback(asyncio.Future.exception)
        return answer

    async def _interrupt(self, answer: asyncio.Future[Any]) -> None:
        try:
            self._channel.tell("interrupt")
            await asyncio.wait([answer], timeout=NOTICE)
        finally:
            self.kill()
        await asyncio.wait([self.ended, answer])

    async def _death(self) -> ProcessDied:
        # A cancel must wait too, because no retry may start beside the programs of the dead process.
        while not self.ended.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([self.ended])
        words, _, code = self._last_words.decode(errors="replace").rpartition("\n")
        return ProcessDied.of(int(code) if code.lstrip("-").isdigit() else None, words.strip())

    def _write(self, data: bytes) -> None:
        if self._connection and not self._connection.is_closing():
            self._connection.write(data)

    def _lose_channel(self) -> None:
        if not self._stopping:  # One that was told to stop may still have exit handlers to run.
            self.kill()
        self._channel.close()

    def _read_lifeline(self) -> None:
        with suppress(ConnectionError):
            if data := self._lifeline.recv(65536):
                self._last_words = (self._last_words + data)[-LONGEST_LAST_WORDS:]
                return
        self._killed = True
        self._loop.remove_reader(self._lifeline)
        self._lifeline.close()
        self._collect_keeper()

    def _collect_keeper(self) -> None:
        if self._keeper.poll() is None:  # It has closed its files, and has all but ended.
            self._loop.call_later(0.001, self._collect_keeper)
            return
        if self._connection:
            # What was sent is still read. The end then comes even if a process that escaped has the socket.
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RD)
        else:
            self._socket.close()
        self.ended.set_result(None)


def _start_keeper(*descriptors: int) -> subprocess.Popen[bytes]:
    # As a script, so that it imports nothing of ours and stays small. Through asyncio, the process would count
    # as a leftover of whichever attempt needed it first.
    return subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("keeper.py"), *map(str, descriptors)],
        stdin=subprocess.DEVNULL,
        pass_fds=descriptors,
        start_new_session=True,  # Ctrl-C is for the worker, which gives its handlers the grace period
    )
