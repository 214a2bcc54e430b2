"""Real workers on a broker and a store in memory, with stubs and faults."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from contextlib import AsyncExitStack
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, get_args

from reach_mq.agents.agent import Agent, BuiltinAgent, handlers
from reach_mq.client.backend import CAPTURES
from reach_mq.client.client import Client
from reach_mq.client.remote import Call, name_of
from reach_mq.client.requests import MAX_TIMEOUT
from reach_mq.protocol.errors import ConfigError, did_you_mean
from reach_mq.settings import Settings
from reach_mq.store.sqlite import DATABASES, Database
from reach_mq.testing.clients import Capture, FabricClient, folder_for_files
from reach_mq.testing.clock import ManualClock, TablesOnClock
from reach_mq.testing.rigging import Fault, RiggedExecutor, Script
from reach_mq.topology import Topology
from reach_mq.transport.memory import BROKERS, Broker
from reach_mq.worker.runtime import WorkerRuntime

Named = str | Callable[..., Call[Any]]  # a capability's name, or its `@remote` function


class Fabric:
    """Agents and a client on a private broker and store in memory. A path is a workflow file or a manifest.

    Backoffs and delays are skipped, or with `clock="manual"` last until `advance` has moved the time past them.
    That clock begins at `start`, or now.
    With `capture`, every client of this process that was given no URL is a client of this fabric.
    """

    def __init__(
        self,
        *agents: Agent | str | os.PathLike[str],
        clock: Literal["manual"] | None = None,
        capture: bool = False,
        start: datetime | None = None,
    ) -> None:
        if start and not (clock and start.tzinfo):
            raise ConfigError(
                '`start` needs `clock="manual"`, and a time zone, as in `datetime(..., tzinfo=UTC)`.'
            )
        if clock not in (None, "manual"):
            raise ConfigError(f'`clock` is "manual", or None to skip all delays, not {clock!r:.40}.')
        self._name = f"fabric-{os.urandom(4).hex()}"
        self._url, self._captures = f"memory://{self._name}", capture
        self._script = Script(ManualClock(start) if clock else None)
        self.client: Client = self._new_client()
        self._agents = [_loaded(each) for each in agents]
        self._stack: AsyncExitStack | None = None
        self._starting: list[asyncio.Task[None]] = []
        self._workers: list[WorkerRuntime] = []

    @property
    def _settings(self) -> Settings:
        return Settings.load(
            url=self._url, store_url=self._url, namespace="reach", files_url=folder_for_files()
        )

    def _new_client(self) -> Client:
        return FabricClient(self._settings, self._script.rig)

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as self._stack:
            self._stack.callback(BROKERS.pop, self._name, None)
            self._stack.callback(DATABASES.pop, self._url, None)
            self._stack.callback(self._workers.clear)
            if clock := self._script.clock:
                database = DATABASES.setdefault(self._url, Database(":memory:"))
                database.tables = lambda *arguments: TablesOnClock(*arguments).follow(clock)
            if self._captures:  # first, because a lifespan may make a client
                CAPTURES.append(capture := Capture(self._new_client))
                self._stack.push_async_callback(capture.close)
                self._stack.callback(CAPTURES.remove, capture)
            if self._agents:
                await self._start(*self._agents)
            await self._stack.enter_async_context(self.client)
            self._stack = self._stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        assert self._stack is not None
        async with self._stack:
            await asyncio.gather(*self._starting)
        self._stack = None

    async def advance(self, seconds: float) -> None:
        """Move the manual clock, and return once all that is due has run."""
        if not self._script.clock:
            raise ConfigError('Only `Fabric(..., clock="manual")` can advance. Any other skips its delays.')
        if not (isinstance(seconds, int | float) and 0 <= seconds <= MAX_TIMEOUT):
            raise ConfigError(f"`advance` takes seconds from 0 to {MAX_TIMEOUT:,}, not {seconds!r:.40}.")
        await asyncio.gather(*self._starting)
        await self._script.clock.advance(seconds, self._workers)

    def stub(self, capability: Named, result_or_function: Any, *, durable: bool = False) -> None:
        """Answer `capability` with a fixed result, an exception, or a handler. `durable` is for a new capability."""
        capability = name_of(capability)
        agent = BuiltinAgent(f"stub-{len(self._agents)}", calls=["*"])
        agent.capability(self._resolve(capability), breaker=None, durable=durable)(
            as_function(result_or_function)
        )
        self._script.stubs |= handlers(agent)
        if not any(self._resolve(capability) in handlers(known) for known in self._agents):
            self._agents.append(agent)
            if self._stack:
                # The queue is there at once, so a call can wait in it while the worker starts.
                topology = Topology("reach", self._settings.queue_type)
                BROKERS.setdefault(self._name, Broker()).declare(
                    topology.base() + topology.capability(capability)
                )
                self._starting.append(asyncio.create_task(self._start(agent)))

    def calls(self, capability: Named) -> list[dict[str, Any]]:
        """The params of each attempt so far, in order."""
        return list(self._script.calls[self._known(name_of(capability))])

    def fault(self, capability: Named, kind: Fault, times: int = 1) -> None:
        """Spoil the next `times` attempts.

        `silent`: nothing ever answers. `slow`: the attempt passes its timeout, without the wait. `garbled`: the
        result is invalid. `crash`: the handler runs, and its worker dies before recording.
        """
        if kind not in get_args(Fault):
            raise ConfigError(f"There is no fault `{kind}`. Use one of: {', '.join(get_args(Fault))}.")
        self._script.faults[self._known(name_of(capability))].extend([kind] * times)

    def _known(self, name: str) -> str:
        names = [known for agent in self._agents for known in handlers(agent)]
        if self._resolve(name) not in names:
            raise ConfigError(f"This fabric has no capability or stub `{name}`.{did_you_mean(name, names)}")
        return self._resolve(name)

    def _resolve(self, name: str) -> str:
        offered = (handler for agent in self._agents for handler in handlers(agent).values())
        return next((handler.name for handler in offered if name in handler.aliases), name)

    async def _start(self, *agents: Agent) -> None:
        assert self._stack is not None
        rigged = partial(RiggedExecutor, self._script)
        worker = WorkerRuntime(agents, self._settings, grace=0.5, new_executor=rigged)
        worker.on_connection = self._script.rig
        self._workers.append(await self._stack.enter_async_context(worker))


def _loaded(agent: Agent | str | os.PathLike[str]) -> Agent:
    if not isinstance(agent, str | os.PathLike):
        return agent
    from reach_mq.workflows.files import load_agent  # few tests need it

    return load_agent(Path(agent))


def as_function(result_or_function: Any) -> Callable[..., Any]:
    if callable(result_or_function) and not isinstance(result_or_function, type):
        return result_or_function  # type: ignore[no-any-return]

    async def fixed(**_: Any) -> Any:
        if isinstance(result_or_function, BaseException | type):
            raise result_or_function
        return result_or_function

    return fixed
