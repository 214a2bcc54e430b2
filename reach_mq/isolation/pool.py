"""The child processes of one isolated capability."""

from __future__ import annotations

import asyncio
import os
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from reach_mq.agents.agent import Agent
from reach_mq.agents.context import Scope
from reach_mq.agents.handler import Handler
from reach_mq.background import Background
from reach_mq.isolation.child import Child
from reach_mq.isolation.parcel import Parcel
from reach_mq.isolation.runner import refuse_worker_during_import
from reach_mq.protocol.errors import ConfigError, Retry
from reach_mq.protocol.log import get_logger
from reach_mq.settings import Settings

log = get_logger("reach_mq.worker")

IDLE_SECONDS = 60.0
STOP_SECONDS = 10.0  # for a process to leave its lifespan
KILL_SECONDS = 5.0  # for a killed one to vanish, which it may not do while it waits for a disk
# A further process has this long to get ready, or this many times what the first took if that is more.
START_SECONDS, START_FACTOR = 60.0, 10
# More would only slow each other down, and a burst of quick tasks is over before they are ready.
STARTS_AT_ONCE = os.cpu_count() or 1


class ProcessPool:
    """Each process runs one attempt at a time. One is kept warm, and up to `concurrency` start as tasks wait."""

    def __init__(self, agent: Agent, handler: Handler, settings: Settings) -> None:
        if os.name != "posix":
            raise ConfigError(f"`{handler.name}` is isolated, which needs Linux or macOS. Run it in WSL.")
        refuse_worker_during_import()
        self._name, self._limit, self._settings = handler.name, handler.policy.concurrency, settings
        self._parcel = Parcel.pack(agent, handler)
        self._children: set[Child] = set()
        self._ready: set[Child] = set()  # those that are idle or run an attempt
        # Each has the timer that retires it. The last to be busy is taken first, so that the others can retire.
        self._idle: dict[Child, asyncio.TimerHandle] = {}
        self._waiting: deque[asyncio.Future[Child]] = deque()
        self._starting = 0
        self._start_seconds = START_SECONDS
        self._background = Background()
        self._closed = False

    async def open(self) -> None:
        """Start the first process. Raises what keeps it from getting ready."""
        began = time.monotonic()
        child = self._new_child()
        await child.start()
        self._start_seconds = max(START_SECONDS, START_FACTOR * (time.monotonic() - began))
        self._offer(child)

    async def close(self) -> None:
        self._closed = True
        try:
            await self._background.close()
            await asyncio.gather(*map(self._stop, list(self._children)))
        finally:
            for child in self._children:  # Some are left only if the closing itself was cancelled.
                child.kill()

    async def run(self, scope: Scope, on_begin: Callable[[], None]) -> Any:
        """Run the handler, as `Child.run` does. `on_begin` is called once the attempt has a process."""
        child = await self._take()
        try:
            on_begin()
            return await child.run(scope)
        finally:
            if child.usable:
                self._offer(child)
            else:
                self._ready.discard(child)
                self._grow(keep_warm=True)

    async def _take(self) -> Child:
        while self._idle:
            child, timer = self._idle.popitem()
            timer.cancel()
            if child.usable:
                return child
        turn: asyncio.Future[Child] = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        self._grow()
        try:
            return await turn
        except asyncio.CancelledError:
            if turn in self._waiting:
                self._waiting.remove(turn)
            elif not turn.cancelled() and not turn.exception():
                self._offer(turn.result())
            raise

    def _offer(self, child: Child) -> None:
        self._ready.add(child)
        if turn := self._next_turn():
            turn.set_result(child)
        else:
            self._idle[child] = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._retire, child)

    def _next_turn(self) -> asyncio.Future[Child] | None:
        while self._waiting:
            if not (turn := self._waiting.popleft()).done():
                return turn
        return None

    def _grow(self, *, keep_warm: bool = False) -> None:
        wanted = max(len(self._waiting), 1 if keep_warm and not self._ready else 0)
        room = self._limit - len(self._ready)
        while self._starting < min(wanted, room, STARTS_AT_ONCE) and not self._closed:
            self._starting += 1
            self._background.spawn(self._start_another())

    async def _start_another(self) -> None:
        child = None
        try:
            child = self._new_child()
            await self._start_in_time(child)
        except Exception as error:
            log.error(
                "a process for an isolated handler did not start", capability=self._name, exc_info=error
            )
            if child:
                await self._stop(child)
            if turn := self._next_turn():
                retry = Retry()  # The handler has not begun, so even an unrepeatable task may come again.
                retry.__cause__ = error
                turn.set_exception(retry)
        else:
            self._offer(child)
        finally:
            self._starting -= 1
        self._grow()

    async def _start_in_time(self, child: Child) -> None:
        try:
            async with asyncio.timeout(self._start_seconds):
                await child.start()
        except TimeoutError:
            message = (
                f"The imports and the lifespan took more than {self._start_seconds:.0f} s in a new process."
            )
            raise TimeoutError(message) from None

    def _new_child(self) -> Child:
        child = Child(self._parcel, self._settings)
        self._children.add(child)
        child.ended.add_done_callback(partial(self._forget, child))
        return child

    def _forget(self, child: Child, _ended: object) -> None:
        self._children.discard(child)
        self._ready.discard(child)
        if timer := self._idle.pop(child, None):
            timer.cancel()
            if not self._closed:
                log.warning("an idle process of an isolated handler died", capability=self._name)
        # An idle one is replaced only for the next task, or one that dies by itself would be started for ever.
        self._grow()

    def _retire(self, child: Child) -> None:
        if len(self._ready) > 1 and not self._closed:
            del self._idle[child]
            self._ready.discard(child)
            self._background.spawn(self._stop(child))

    async def _stop(self, child: Child) -> None:
        if not await child.stop(STOP_SECONDS):
            log.warning("a process did not leave its lifespan in time, and was killed", capability=self._name)
        await asyncio.wait([child.ended], timeout=KILL_SECONDS)
