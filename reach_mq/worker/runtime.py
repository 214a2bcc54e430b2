"""Puts the parts of a worker together, starts them and stops them."""

from __future__ import annotations

import asyncio
import gc
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from functools import partial
from typing import Any, Self

from reach_mq.agents.agent import Agent, schedules
from reach_mq.background import TICK, Background, Clock
from reach_mq.client.broker import BrokerBackend
from reach_mq.execution import leftovers
from reach_mq.execution.admission import Admission
from reach_mq.execution.attempt import Attempt, Shutdown
from reach_mq.execution.backlog import Backlog
from reach_mq.execution.capability import ServedCapability, open_agent
from reach_mq.execution.children import Children
from reach_mq.execution.executor import Executor
from reach_mq.execution.health import Health
from reach_mq.execution.observer import Observer
from reach_mq.execution.replies import ReplySender
from reach_mq.execution.running import RunningTasks, RunWatcher
from reach_mq.execution.spending import Budgets
from reach_mq.fabric import preflight
from reach_mq.fabric.connection import FabricConnection
from reach_mq.protocol.control import Cancel, Changed, Control, Delaying, Describe, Nudge, Probe
from reach_mq.protocol.errors import ReachError, Unavailable
from reach_mq.protocol.log import get_logger
from reach_mq.settings import Settings
from reach_mq.worker import checks, files, groups, janitor, signals, supervisor
from reach_mq.worker.availability import Availability, OperatorSettings
from reach_mq.worker.intake import Intake
from reach_mq.worker.lease import Lease
from reach_mq.worker.presence import Presence
from reach_mq.worker.recycling import Recycling
from reach_mq.worker.relay import Relay
from reach_mq.worker.scheduler import Scheduler, forget_old_schedules
from reach_mq.worker.stopping import Stopping, hand_back

log = get_logger("reach_mq.worker")


class WorkerRuntime:
    """What `Worker` runs. The gateway, the CLI and `reach_mq.testing` use it directly, for its further options."""

    def __init__(
        self,
        agents: Sequence[Agent],
        settings: Settings,
        grace: float,
        *,
        new_executor: Callable[..., Executor] = Executor,
        clock: Clock = time.monotonic,
    ) -> None:
        """`clock` times the breaker's pauses, the memory of run times and the life of unused lanes."""
        checks.check_agents(agents)
        self._agents, self._settings, self._grace, self._new_executor = agents, settings, grace, new_executor
        #: Add to these before the start. Each is called with every event of this worker.
        self.event_listeners: list[Callable[[dict[str, Any]], None]] = []
        self.run_watchers: list[RunWatcher] = []
        #: Called once it has its lease and its intakes, and before it takes a task.
        self.before_work: Callable[[], None] = lambda: None
        #: Called with its connection, before that is used.
        self.on_connection: Callable[[FabricConnection], None] = lambda _: None
        self.intakes: list[Intake] = []
        self._clock = clock
        self._outlasting: list[Attempt] = []
        self._started = False
        self._store_has_room = True
        self._recycling: Recycling | None = None
        self.stopping = Stopping(grace)

    async def run_until_signal(self, worker: AbstractAsyncContextManager[object]) -> None:
        """Stay in `worker` until SIGTERM or SIGINT. A further SIGINT skips the grace period.

        `worker` is this runtime or the `Worker` around it, whose subclass may start and stop in its own way.
        """
        log.info("worker starting")  # a lifespan or many capabilities can take a while
        self.stopping = Stopping(self._grace)
        with signals.handled_by(self.stopping.on_signal):
            async with worker:
                # All that was imported and set up stays. Searching it again and again would take the collector
                # a seventh of a busy worker's time. Its thresholds are the handlers' business.
                gc.freeze()
                try:
                    await self.stopping.asked.wait()
                finally:
                    gc.unfreeze()

    def recycle(self, max_tasks: int | None, max_memory: int | None) -> None:
        """Call it before the start, if something will replace this worker once `run_until_signal` returns.

        It then retires at these limits, and when handlers have hung in all slots of a capability.
        """
        self._recycling = Recycling(lambda reason: self.stopping.retire(reason), max_tasks, max_memory)
        self.run_watchers.append(self._recycling)

    @property
    def why_dead(self) -> str | None:
        """What only a new process can mend, if anything."""
        if not self._started:
            return None
        for intake in self.intakes:
            if intake.health.hung >= intake.capability.policy.concurrency:
                return f"handlers have hung in all slots of `{intake.capability.name}`"
        if (blocker := self.loop_watch.blocker) and time.monotonic() > blocker.hung_at(self._grace):
            return f"a handler of `{blocker.attempt.request.capability}` has hung on the event loop"
        return None

    @property
    def ready(self) -> bool:
        if not self._started or self._shutdown.begun:
            return False
        connected = self.fabric.transport.connected and all(intake.consuming for intake in self.intakes)
        store_works = self.lease.held and self._store_has_room
        return connected and store_works and not any(intake.health.stuck for intake in self.intakes)

    @property
    def attempts(self) -> list[Attempt]:
        return list(self._running.attempts.values())

    def handlers_remain(self) -> bool:
        """After the stop, whether handlers that could not be stopped still run."""
        threads_busy = any(intake.capability.threads_busy for intake in self.intakes)
        return threads_busy or any(attempt.lingers for attempt in self._outlasting)

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            stack.enter_context(leftovers.watching())
            await self._connect(stack)
            await self._make_shared_parts(stack)
            capabilities = [each for agent in self._agents for each in await self._open_agent(agent, stack)]
            self.intakes = [self._assemble(capability) for capability in capabilities]
            self._intakes_of: dict[str, list[Intake]] = {}
            for intake in self.intakes:
                self._intakes_of.setdefault(intake.capability.name, []).append(intake)
            self._presence = Presence(
                self.intakes,
                self.fabric.directory,
                self.fabric.transport,
                self.store,
                self.lease,
                self._operator,
                self.budgets,
            )
            await self._presence.register()
            await self._declare_groups_and_schedules(starting=True)
            self.before_work()
            stack.push_async_callback(self._stop)
            await self._start()
            self._stack = stack.pop_all()
        pools = sorted({each.pool for each in capabilities})
        log.info("worker ready", agents=pools, capabilities=[each.name for each in capabilities])
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()
        log.info("worker stopped")

    async def _connect(self, stack: AsyncExitStack) -> None:
        """Reach the broker and the store, and refuse to start on what could only go wrong later."""
        self._backend = BrokerBackend(self._settings, "worker")
        stack.push_async_callback(self._backend.close)
        self.fabric = self._backend.fabric
        self.on_connection(self.fabric)
        self.fabric.directory.on_order = self._on_order
        self.fabric.events.listeners += self.event_listeners
        self.store = await self.fabric.store()
        await self._backend.open()
        await preflight.check(self.fabric)
        if self._settings.files_url:
            self.fabric.storage.open()
        await checks.check_store_version(self._agents, self.store)

    async def _make_shared_parts(self, stack: AsyncExitStack) -> None:
        """Make the parts that all capabilities share, and take the lease."""
        self._running = RunningTasks(self.run_watchers)
        self._shutdown = Shutdown(self._grace)
        self._operator = OperatorSettings()
        self._replies = ReplySender(self.fabric, self.store)
        self.budgets = Budgets(self.fabric, self.store)
        declared = [schedule for agent in self._agents for schedule in schedules(agent)]
        self.scheduler = Scheduler(declared, self._backend, self.store)
        self._chores = Background()
        self.relay = Relay(self.fabric)
        self.loop_watch = supervisor.LoopWatch(self._running.runs)
        self.lease = Lease(self.store, self.fabric.id, self._settings.lease, self.loop_watch.check)
        await self.lease.take()
        stack.push_async_callback(self.lease.give_up, self.handlers_remain)
        self.fabric.parked.may_take_over = lambda: self.lease.held and self.lease.may_take_over

    async def _open_agent(self, agent: Agent, stack: AsyncExitStack) -> list[ServedCapability]:
        instance = f"{agent.name}-{self.fabric.id}"
        if position := self._agents.index(agent):
            instance += f"-{position}"  # two agents of one worker may have the same name
        return await open_agent(agent, instance, self._settings, stack)

    def _assemble(self, capability: ServedCapability) -> Intake:
        """Make the parts that serve one capability."""
        fabric, health = self.fabric, Health(capability.policy.breaker, self._clock)
        availability = Availability(
            capability=capability,
            health=health,
            operator=self._operator,
            lease=self.lease,
            shutdown=self._shutdown,
            running=self._running,
            directory=fabric.directory,
            topology=fabric.topology,
            recycling=self._recycling,
        )
        backlog = Backlog(
            capability.policy, fabric.transport, availability.queues, fabric.background, self._clock
        )
        observer = Observer(capability, fabric.events, health, backlog)
        admission = Admission(
            capability,
            self._settings,
            fabric.directory,
            self.store,
            fabric.storage,
            backlog,
            observer,
            directed_only=availability.why_directed_only,
            shutdown=self._shutdown,
            awaited_children=self._running.awaited_children,
            can_wait_for_store=self._can_wait_for_store,
        )
        executor = self._new_executor(
            capability=capability,
            admission=admission,
            observer=observer,
            health=health,
            new_children=partial(Children, capability.agent, self._backend, self._running.awaited_children),
            fabric=fabric,
            store=self.store,
            lease=self.lease,
            replies=self._replies,
            budgets=self.budgets,
            running=self._running,
            shutdown=self._shutdown,
            can_wait_for_store=self._can_wait_for_store,
        )
        return Intake(executor, availability, backlog, fabric.transport, self.store)

    def _can_wait_for_store(self) -> bool:
        """Whether to hold a message through a hiccup of the store. Otherwise another worker should get it."""
        return self.lease.held and not self._shutdown.begun

    async def _start(self) -> None:
        self._last_states: list[Any] = []
        for intake in self.intakes:
            intake.health.on_change = self._notice_changes
        # They start together, so that what their queues share is declared once.
        starts = await asyncio.gather(*(intake.adjust() for intake in self.intakes), return_exceptions=True)
        if error := next(filter(None, starts), None):
            raise error
        for intake in self.intakes:
            self._chores.spawn(intake.keep())
        # The lanes are marked again, because a janitor may have begun to count during a slow start.
        await janitor.mark(self.store, [intake.capability.lane for intake in self.intakes])
        self._started = True
        await self._relay_what_is_delayed()
        # A memory alarm holds up the first heartbeat, and that is when a worker is needed most.
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(2):
                await self._presence.beat()
        self._start_chores()

    def _start_chores(self) -> None:
        chores = self._chores
        chores.spawn(self._presence.keep())
        chores.every(TICK, self._tick)
        chores.every(TICK, self.relay.adjust)
        chores.every(
            supervisor.AUDIT_INTERVAL, partial(supervisor.audit, self._running.attempts.values(), self.store)
        )
        chores.every(janitor.ROUND, janitor.Janitor(self.fabric, self.store, self._serves, self._clock).sweep)
        chores.every(1.5, partial(self._operator.read, self.store))
        chores.every(5, self._try_the_store)
        chores.every(15, self._presence.register_again)
        chores.every(15, self._relay_what_is_delayed)
        chores.every(min(max(self._settings.result_ttl / 10, 1), 30), self.store.prune)
        chores.spawn(files.keep_pruning(self.fabric))
        chores.spawn(self.fabric.parked.keep_sweeping())
        chores.spawn(self.scheduler.keep())
        if self.store.outbox:
            chores.every(0.5, self.fabric.staged.drain)
        chores.every(15, partial(self._declare_groups_and_schedules, starting=False))
        chores.every(3600, partial(forget_old_schedules, self.store))

    async def _declare_groups_and_schedules(self, *, starting: bool) -> None:
        capabilities = [intake.capability for intake in self.intakes]
        await groups.declare_groups(capabilities, self.store, self.fabric.directory, starting=starting)
        await self.scheduler.declare()

    def _offers(self, capability: str | None) -> bool:
        return capability in self._intakes_of

    def _serves(self, capability: str) -> bool:
        return any(intake.availability.state == "serving" for intake in self._intakes_of.get(capability, ()))

    async def _relay_what_is_delayed(self) -> None:
        # A due queue is a quorum queue, and those are costly. So it is read only where tasks have been delayed.
        for capability in await self.store.entries("delaying"):
            if self._offers(capability):
                await self.relay.serve(capability)

    async def _try_the_store(self) -> None:
        # A full store may still renew the lease, since that takes no further room.
        try:
            await self.store.check()
            await self.store.upgraded()  # claims go by what is known of that
            self._store_has_room = True
        except ReachError:
            self._store_has_room = False

    async def _tick(self) -> None:
        self.loop_watch.tick()
        self._notice_changes()
        if self._recycling:
            self._recycling.check_memory()
            if reason := self.why_dead:
                self._recycling.retire(reason)

    def _notice_changes(self) -> None:
        """If anything has changed that decides where tasks go, tell the clients and adjust the consumers."""
        states = [_routing_state(intake.availability, intake.health) for intake in self.intakes]
        if states != self._last_states:
            self._last_states = states
            self._presence.news.set()
            for intake in self.intakes:
                intake.poke()

    def _on_order(self, order: Control) -> None:
        if self._started:
            self._chores.spawn(self._obey(order))

    async def _obey(self, order: Control) -> None:
        match order:
            case Probe(sender=sender):
                # Our own probe means that we have just begun to listen, and may have missed those of others.
                if sender == self.fabric.id:
                    self._presence.news.set()
                await self._presence.beat(f"to.{sender}")
            case Describe(sender=sender, instance=instance):
                await self._presence.describe(instance, f"to.{sender}")
            case Cancel():
                supervisor.interrupt_cancelled(self._running.attempts.values(), order.task_id)
                if self._offers(capability := self._operator.names.get(order.capability, order.capability)):
                    await supervisor.record_cancel(order, capability, self.store, self.fabric.publisher)
            case Nudge(task_id=task_id):
                for attempt in self.attempts:
                    if attempt.request.task_id == task_id:
                        attempt.nudge()
            case Delaying(capability=name) if self._offers(name):
                await self.relay.serve(name)
                await self.store.put("delaying", name, True)
            case Changed():
                await self._operator.read(self.store)
                self._notice_changes()

    async def _stop(self) -> None:
        self._shutdown.begun = True
        self._notice_changes()
        log.info("worker stopping", running=len(self._running.attempts), grace=self._grace)
        try:
            await asyncio.gather(*(intake.adjust() for intake in self.intakes))
            await self.stopping.let_tasks_finish(self.intakes)
        finally:
            self._shutdown.out_of_time = True
            self._outlasting = await hand_back(self.intakes, self._running)
            self._started = False
            await self._chores.close()
            self.scheduler.close()
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self.relay.close()
            with suppress(Unavailable, TimeoutError):
                async with asyncio.timeout(1):
                    await self._presence.beat(leaving=True)


def _routing_state(availability: Availability, health: Health) -> tuple[object, ...]:
    error_rate_in_quarters = round(health.error_rate() * 4)  # smaller changes wait for the next heartbeat
    return (
        availability.state,
        availability.why_directed_only(),
        availability.weight,
        availability.aliases,
        bool(health.stuck),
        error_rate_in_quarters,
    )
