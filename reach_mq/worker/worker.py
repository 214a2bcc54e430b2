"""Starts and stops the parts that run agents in one process."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext, suppress
from typing import Any, Self

from reach_mq.background import Background
from reach_mq.client import preflight
from reach_mq.client.broker import BrokerBackend
from reach_mq.protocol.control import Cancel, Changed, Control, Delaying, Describe, Probe
from reach_mq.protocol.errors import ConfigError, ReachError, Unavailable
from reach_mq.protocol.log import get_logger
from reach_mq.settings import Settings
from reach_mq.worker import janitor, leftovers, signals, supervisor
from reach_mq.worker.agent import Agent, handlers
from reach_mq.worker.attempt import Attempt
from reach_mq.worker.executor import Executor
from reach_mq.worker.intake import Intake
from reach_mq.worker.lease import Lease
from reach_mq.worker.outbox import Outbox
from reach_mq.worker.presence import Presence
from reach_mq.worker.relay import ADJUST_INTERVAL, Relay
from reach_mq.worker.station import Site, Station

log = get_logger("reach_mq.worker")

DEFAULT_GRACE = 25.0
LAST_WRITES = 3.0  # seconds, after the grace period, for recording and handing back


class Worker:
    """Runs agents. Use it with `async with` inside another program, or `await run()`.

    On leaving, running tasks get `grace` seconds, and the rest are handed back.
    """

    def __init__(
        self,
        *agents: Agent,
        url: str | None = None,
        store: str | None = None,
        namespace: str | None = None,
        grace: float = DEFAULT_GRACE,
    ) -> None:
        _check(agents)
        self._agents, self._grace = agents, grace
        self._settings = Settings.load(url=url, store_url=store, namespace=namespace)
        self._intakes: list[Intake] = []
        self._executor: Callable[[Station, Outbox], Executor] = Executor
        self._listeners: list[Callable[[dict[str, Any]], None]] = []  # hear every event of this worker
        self._outlasting: list[Attempt] = []
        self._started = False
        self._store_has_room = True
        self._hurry = asyncio.Event()

    async def run(self) -> None:
        """Work until SIGTERM or SIGINT, or until cancelled. A further SIGINT skips the grace period."""
        stop = asyncio.Event()

        def on_signal(number: int) -> None:
            # Not a second SIGTERM: a service manager signals parent and children, so each child gets two.
            if stop.is_set() and number == signal.SIGINT:
                self._hurry.set()
            stop.set()

        with signals.handled_by(on_signal):
            async with self:
                await stop.wait()

    @property
    def ready(self) -> bool:
        """Whether it is connected to broker and store, and takes tasks unless an operator said otherwise."""
        if not self._started or self._site.stopping:
            return False
        connected = self._site.link.transport.connected and all(intake.consuming for intake in self._intakes)
        store_works = self._site.lease.held and self._store_has_room
        return connected and store_works and not any(station.stuck for station in self._stations)

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            stack.enter_context(leftovers.watching())
            site = self._site = await self._open_site(stack)
            stations = [station for agent in self._agents for station in await self._open_agent(agent, stack)]
            self._presence = Presence(site, stations)
            outbox = Outbox(site.link, site.store)
            self._intakes = [Intake(self._executor(station, outbox)) for station in stations]
            await self._presence.register()
            self._chores = Background()
            self._relay = Relay(site.link)
            stack.push_async_callback(self._stop)
            await self._start(stations)
            self._stack = stack.pop_all()
        log.info(
            "worker ready", agents=sorted({s.pool for s in stations}), capabilities=[s.name for s in stations]
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()
        log.info("worker stopped")

    def _handlers_remain(self) -> bool:
        return any(a.lingers for a in self._outlasting) or any(s.unfinished for s in self._stations)

    async def _open_site(self, stack: AsyncExitStack) -> Site:
        backend = BrokerBackend(self._settings, "worker")
        stack.push_async_callback(backend.close)
        link = backend.link
        link.directory.on_order = self._on_order
        link.events.listeners += self._listeners
        store = await link.store()
        await backend.open()
        await preflight.check(link)
        attempts: dict[str, Attempt] = {}
        self._watch = supervisor.LoopWatch(attempts)
        lease = Lease(store, link.id, self._settings.lease, self._watch.check)
        await lease.take()
        stack.push_async_callback(lease.give_up, self._handlers_remain)
        return Site(backend, link, store, lease, self._grace, attempts)

    async def _open_agent(self, agent: Agent, stack: AsyncExitStack) -> list[Station]:
        lifespan = agent.lifespan() if agent.lifespan else nullcontext()
        if not isinstance(lifespan, AbstractAsyncContextManager):
            raise ConfigError(f"The lifespan of `{agent.name}` needs `@contextlib.asynccontextmanager`.")
        state = await stack.enter_async_context(lifespan)
        instance = f"{agent.name}-{self._site.link.id}-{self._agents.index(agent)}".removesuffix("-0")
        stations = [
            Station(self._site, agent, handler, instance, state) for handler in handlers(agent).values()
        ]
        for station in stations:
            stack.callback(station.threads.shutdown, wait=False)
        return stations

    @property
    def _stations(self) -> list[Station]:
        return [intake.station for intake in self._intakes]

    async def _start(self, stations: list[Station]) -> None:
        site, chores = self._site, self._chores
        self._seen: list[Any] = []
        for intake in self._intakes:
            intake.station.on_change = self._notice_changes
            await intake.adjust()
            chores.spawn(intake.keep())
        await janitor.mark(site.store, [s.lane for s in stations])  # a slow start may have outlasted the last
        self._started = True
        await self._relay_what_is_delayed()
        with suppress(Unavailable, TimeoutError):  # under a memory alarm, when its work is needed most
            await asyncio.wait_for(self._presence.beat(), 2)
        chores.spawn(self._presence.keep())
        chores.every(0.25, self._tick)
        chores.every(ADJUST_INTERVAL, self._relay.adjust)
        chores.every(supervisor.AUDIT_INTERVAL, lambda: supervisor.audit(site))
        chores.every(janitor.ROUND, janitor.Janitor(site, stations).sweep)
        chores.every(1.5, self._presence.read_settings)
        chores.every(5, self._try_the_store)
        chores.every(15, self._presence.register)
        chores.every(15, self._relay_what_is_delayed)
        chores.every(min(max(self._settings.result_ttl / 10, 1), 30), site.store.prune)

    async def _relay_what_is_delayed(self) -> None:
        # Only where something has been delayed, because a due queue is a quorum queue, and those are costly.
        delaying = await self._site.store.entries("delaying")
        for station in self._stations:
            if station.name in delaying:
                await self._relay.serve(station.name)

    async def _try_the_store(self) -> None:
        # A full store may still renew the lease, since that takes no further room.
        try:
            await self._site.store.check()
            self._store_has_room = True
        except ReachError:
            self._store_has_room = False

    async def _tick(self) -> None:
        self._watch.tick()
        self._notice_changes()

    def _notice_changes(self) -> None:
        now = [
            (s.state, s.reserved, s.weight, s.aliases, bool(s.stuck), round(s.vitals.error_rate() * 4))
            for s in self._stations
        ]
        if now != self._seen:
            self._seen = now
            self._presence.news.set()
            for intake in self._intakes:
                intake.poke()

    def _on_order(self, order: Control) -> None:
        if self._started:
            self._chores.spawn(self._obey(order))

    async def _obey(self, order: Control) -> None:
        match order:
            case Probe(sender=sender):
                if sender == self._site.link.id:  # we have just begun to listen, and may have missed others
                    self._presence.news.set()
                await self._presence.beat(f"to.{sender}")
            case Describe(sender=sender, instance=instance):
                await self._presence.describe(instance, f"to.{sender}")
            case Cancel():
                await supervisor.obey(self._site, order, {station.name for station in self._stations})
            case Delaying(capability=name) if any(station.name == name for station in self._stations):
                await self._relay.serve(name)
                await self._site.store.put("delaying", name, True)
            case Changed():
                await self._presence.read_settings()
                self._notice_changes()

    async def _stop(self) -> None:
        self._site.stopping = True
        self._notice_changes()
        log.info("worker stopping", running=len(self._site.attempts), grace=self._grace)
        try:
            await asyncio.gather(*(intake.adjust() for intake in self._intakes))
            await self._wait_for_jobs(self._grace, self._hurry)
        finally:
            await self._hand_back()
            self._started = False
            await self._chores.close()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._relay.close(), 1)
            with suppress(Unavailable, TimeoutError):
                await asyncio.wait_for(self._presence.beat(leaving=True), 1)

    async def _hand_back(self) -> None:
        self._site.out_of_time = True
        jobs = {job for intake in self._intakes for job in intake.jobs}
        give_up_at = asyncio.get_running_loop().time() + LAST_WRITES
        while jobs and asyncio.get_running_loop().time() < give_up_at:
            # Again each round: a claim may just have come through.
            for attempt in self._site.attempts.values():
                if not attempt.interruption or attempt.interruption == "timeout":
                    attempt.interrupt("shutdown")
            _, jobs = await asyncio.wait(jobs, timeout=0.1)
        self._outlasting = list(self._site.attempts.values())
        for job in jobs:
            job.cancel()
        await asyncio.gather(*jobs, return_exceptions=True)

    async def _wait_for_jobs(self, seconds: float, unless: asyncio.Event) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while (
                    jobs := {job for intake in self._intakes for job in intake.jobs}
                ) and not unless.is_set():
                    await asyncio.wait(jobs, timeout=0.1)


def _check(agents: tuple[Agent, ...]) -> None:
    if not agents or not all(isinstance(agent, Agent) for agent in agents):
        raise ConfigError("A worker needs one or more agents, as in `Worker(agent)` or `Worker(*agents)`.")
    for agent in agents:
        if not handlers(agent):
            raise ConfigError(f"The agent `{agent.name}` offers nothing. Add an `@agent.capability(...)`.")
