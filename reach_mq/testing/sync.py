"""A fabric for tests that do not use asyncio."""

from __future__ import annotations

import asyncio
import os
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from datetime import datetime
from typing import Any, Literal, Self

from reach_mq.agents.agent import Agent
from reach_mq.client.sync import SyncClient, _Runtime
from reach_mq.protocol.errors import ConfigError
from reach_mq.testing.fabric import Fabric, Named
from reach_mq.testing.rigging import Fault


class SyncFabric:
    """`Fabric` for a plain `with`. Its `client` is a `SyncClient`, and its agents run in another thread."""

    def __init__(
        self,
        *agents: Agent | str | os.PathLike[str],
        clock: Literal["manual"] | None = None,
        capture: bool = False,
        start: datetime | None = None,
    ) -> None:
        self._fabric = Fabric(*agents, clock=clock, capture=capture, start=start)
        self.client = SyncClient()
        self.client._make = self._fabric._new_client
        self._runtime: _Runtime | None = None
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            # Not the client's loop, which ends if the code under test closes the client.
            runtime = _Runtime(self._fabric.client)
            stack.callback(runtime.close)
            started: Future[None] = Future()
            stop = asyncio.Event()
            serving = runtime.start(self._serve(started, stop))
            stack.callback(serving.result)
            stack.callback(runtime.loop.call_soon_threadsafe, stop.set)
            wait([started, serving], return_when=FIRST_COMPLETED)
            if serving.done():
                stack.close()  # raises what kept it from starting
            stack.callback(self.client.close)
            self._runtime, self._stack = runtime, stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._runtime = None
        self._stack.close()

    async def _serve(self, started: Future[None], stop: asyncio.Event) -> None:
        # In one task, since a lifespan that holds a task group must end where it began.
        async with self._fabric:
            started.set_result(None)
            await stop.wait()

    def advance(self, seconds: float) -> None:
        """Move the manual clock, and return once all that is due has run."""
        if not self._runtime:
            raise ConfigError("A fabric can advance only within its `with`.")
        self._runtime.run(self._fabric.advance(seconds))

    def stub(self, capability: Named, result_or_function: Any, *, durable: bool = False) -> None:
        """Answer `capability` with a fixed result, an exception, or a handler."""

        async def on_its_loop() -> None:  # it may start a worker
            self._fabric.stub(capability, result_or_function, durable=durable)

        if self._runtime:
            self._runtime.run(on_its_loop())
        else:
            self._fabric.stub(capability, result_or_function, durable=durable)

    def calls(self, capability: Named) -> list[dict[str, Any]]:
        """The params of each attempt so far, in order."""
        return self._fabric.calls(capability)

    def fault(self, capability: Named, kind: Fault, times: int = 1) -> None:
        """Spoil the next `times` attempts, as `Fabric.fault` does."""
        self._fabric.fault(capability, kind, times)
