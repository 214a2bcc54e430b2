"""Plays a scenario: two workers and a caller, the mishaps that befall them, and a person who sees it through."""

import asyncio
import itertools
import logging
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from reach_mq import Client, ReachError, TaskError
from reach_mq.admin import dead
from reach_mq.client import streaming
from reach_mq.client.requests import build_request
from reach_mq.client.task import Task
from reach_mq.protocol.codec import decode_request
from reach_mq.protocol.errors import Unavailable
from reach_mq.protocol.log import LIBRARY
from reach_mq.protocol.messages import Request
from reach_mq.settings import Settings
from reach_mq.store import settling
from reach_mq.store.parts import Envelope
from reach_mq.store.sqlite import DATABASES, Database, MemoryStore
from reach_mq.store.sqlite_tables import Tables
from reach_mq.transport.base import Unconfirmed
from reach_mq.transport.memory import BROKERS, Broker, MemoryTransport
from reach_mq.worker.runtime import WorkerRuntime
from tests.durable.model.machine import simulated
from tests.durable.model.programs import Wait, agent_for
from tests.durable.model.witness import Witness

URL, TTL, LEASE = "memory://model", 30, 2
PATIENCE = 400  # seconds in which everything must come to rest once the mishaps are over


@dataclass(frozen=True)
class Mishap:
    """It befalls the worker that does `at` for the `nth` time: a store's rule by name, `publish`, or `any`."""

    at: str
    nth: int
    what: str  # `dies before`, `dies after`, `freezes`, `stalls`, `stops` or `no answer`


@dataclass(frozen=True)
class Act:
    """What a person does, `after` seconds after the last. `which` chooses among what it could be done to."""

    after: float
    what: str
    which: int = 0


@dataclass(frozen=True)
class Scenario:
    program: tuple
    mishaps: tuple = ()
    acts: tuple = ()
    deadline: float | None = None
    seed: int = 0  # of the order in which the processes get their turns, and of the store's latency


def play(scenario):
    """Raises `AssertionError`, with all that has happened, if a promise was broken."""
    with simulated(scenario.seed) as (machine, patch):
        world = World(scenario, machine, patch)
        try:
            machine.run(world.play())
        finally:
            broken, log = [*world.witness.broken, *machine.errors], "\n".join(world.witness.log)
    assert not broken, f"{broken[0]}\n{scenario}\n{log}"
    return world.witness


class World:
    def __init__(self, scenario, machine, patch):
        self.scenario, self.machine, self.witness = scenario, machine, Witness(scenario.program)
        self.mishaps = {(each.at, each.nth): each.what for each in scenario.mishaps}
        self.counts, self.numbers = Counter(), itertools.count(1)
        self.workers, self.serving, self.readers, self.sent = [], [], [], []
        self.database, self.broker = Database(":memory:"), Broker()
        self.database.tables = self._watched_tables()
        patch.setitem(DATABASES, URL, self.database)
        patch.setitem(BROKERS, "model", self.broker)
        patch.setattr(LIBRARY, "handlers", [_OurErrors(machine)])
        patch.setattr(LIBRARY, "propagate", False)
        for name, value in {"RESULT_TTL": TTL, "LEASE": LEASE, "HISTORY": False}.items():
            patch.setenv(f"REACH_{name}", str(value))
        self._rig_the_store(patch)
        self._rig_the_broker(patch)
        self.settings, self.agent = Settings.load(url=URL, store_url=URL), agent_for(self.witness)

    def _watched_tables(self):
        witness = self.witness

        class Watched(Tables):
            def save(self, record):
                witness.saved(record)
                super().save(record)

            def put_entry(self, task_id, part, name, data):
                witness.journaled(name)
                super().put_entry(task_id, part, name, data)

            def keep_envelope(self, task_id, envelope):
                if envelope:
                    witness.name_of[task_id] = Envelope.model_validate_json(envelope).request.params["name"]
                super().keep_envelope(task_id, envelope)

        return Watched

    def _rig_the_store(self, patch):
        commit, use, chance = MemoryStore._commit, MemoryStore._use, self.machine.random

        async def slowly(store, work, **options):
            if not self.readers:
                return await use(store, work, **options)
            await asyncio.sleep(chance.choice((0, 0, 0.001, 0.01)))
            result = await use(store, work, **options)
            await asyncio.sleep(chance.choice((0, 0, 0.001, 0.01)))
            return result

        async def unluckily(store, changes, *, durable):
            for _, arguments in changes:
                requests = [each.request if isinstance(each, Envelope) else each for each in arguments]
                self.witness.name_of |= {
                    each.task_id: each.params["name"] for each in requests if isinstance(each, Request)
                }
            what = await self._before([rule.__name__ for rule, _ in changes])
            results = await commit(store, changes, durable=durable)
            await self._after(what, Unavailable)
            return results

        patch.setattr(MemoryStore, "_use", slowly)
        patch.setattr(MemoryStore, "_commit", unluckily)

    def _rig_the_broker(self, patch):
        publish, open_ = MemoryTransport.publish, MemoryTransport.open

        async def opened(transport):
            asyncio.get_running_loop().transports.append(transport)
            await open_(transport)

        async def unluckily(transport, message):
            if b'"heartbeat"' in message.body or b'"probe"' in message.body:
                return await publish(transport, message)
            what = await self._before(["publish"])
            routed = await publish(transport, message)
            if not isinstance(decode_request(message.body), str):
                self.sent.append(message)
            await self._after(what, Unconfirmed)
            return routed

        patch.setattr(MemoryTransport, "open", opened)
        patch.setattr(MemoryTransport, "publish", unluckily)

    async def _before(self, names):
        process, what = asyncio.get_running_loop(), None
        if process not in self.workers or not process.is_up:
            return None
        for name in ("any", *names):
            what = self.mishaps.pop((name, self.counts[name]), what)
            self.counts[name] += 1
        if what:
            self.witness.mishaps += 1
            self.witness.note(process.name, what, "at", *names)
        if what == "dies before":
            await self._die()
        elif what == "freezes":
            process.freeze(3 * LEASE)
            await asyncio.sleep(0.01)
        elif what == "stalls":
            await asyncio.sleep(1.5)
        elif what == "stops":
            self._stop(process)
        return what

    async def _after(self, what, error):
        if what == "dies after":
            await self._die()
        elif what == "no answer":
            raise error("The answer was lost.")

    async def _die(self):
        self._kill(asyncio.get_running_loop())
        await asyncio.Future()

    def _kill(self, process):
        process.kill()
        self._replace(process)

    def _stop(self, process):
        self.witness.stops += 1
        process.leaving.set()
        self._replace(process)

    def _replace(self, process, after=0):
        if process in self.serving:
            self.serving.remove(process)
            self._start_worker(after)

    def _start_worker(self, after=0):
        async def work():
            await asyncio.sleep(after)
            async with WorkerRuntime([self.agent], self.settings, grace=1):
                process.is_up = True
                await process.leaving.wait()

        process = self.machine.spawn(work())
        process.name, process.is_up, process.leaving = f"w{len(self.workers)}", False, asyncio.Event()
        self.workers.append(process)
        self.serving.append(process)

    async def play(self):
        self._start_worker()
        self._start_worker()
        await asyncio.sleep(1)
        self.client = await Client(URL, store=URL).__aenter__()
        self.fabric = self.client._backend.fabric
        self.store = await self.fabric.store()
        await self.submit(0, self.scenario.deadline)
        for act in self.scenario.acts:
            await asyncio.sleep(act.after)
            self.witness.note("a person:", act.what, act.which)
            await getattr(self, act.what)(act.which)
        await self._see_it_through()
        if not self.witness.broken:
            self.witness.check_the_end()
            await self._let_all_expire()

    # What a person can do.

    def _choose(self, which, among):
        among = list(among)
        return among[which % len(among)] if among else None

    def _is_remembered(self, name):
        """After the TTL a key is free again, and whatever has it then runs anew by right."""
        tasks = self.witness.tasks_of(name)
        return not tasks or any(not each.reply or each.updated_at > self.fabric.now() - 5 for each in tasks)

    async def submit(self, which, deadline=None):
        if self._is_remembered("p"):
            options = {"idempotency_key": "key", "live": True, "timeout": deadline}
            request = build_request("durable0", {"name": "p"}, limit=2**20, **options)
            tracker = await self.client._backend.submit(request, reply=True, require_agent=False)
            self.readers.append(asyncio.create_task(self._read(Task(request.task_id, tracker), request)))

    async def _read(self, task, request):
        chunks = []
        try:
            async for item in streaming.chunks(task, request, self.fabric.now, on_rewind=print, on_wait=None):
                if isinstance(item, streaming.Notice):
                    del chunks[item.argument :]
                else:
                    chunks.append(item)
        except TaskError as error:
            has_ended = (await task.result()).error
            self.witness.expect(has_ended or error.code == "timeout", f"a reader fails with {error}")
        else:
            self.witness.check_chunks("p", chunks, (await task.result()).result)
        reply, record = await task.result(), self.witness.records[task.id]
        self.witness.expect(reply.status == record.status, "a caller and the store disagree")

    async def signal(self, which):
        witness = self.witness
        waits = (name for name, part in witness.parts.items() if isinstance(part, Wait))
        targets = [(each.task_id, n) for n in waits for each in witness.tasks_of(witness.program_of[n])]
        if target := self._choose(which, reversed(targets)):
            await self._signal(*target)

    async def _signal(self, task_id, name):
        is_early = not any(each.origin for each in self.witness.tasks_of(self.witness.program_of[name]))
        try:
            await self.client.task(task_id).signal(name, data := next(self.numbers))
        except ReachError as error:
            self.witness.note("the signal", name, "to", task_id[-6:], "is refused:", error.code)
            if error.code == "wait_timeout":
                self.witness.too_late.add(name)
        else:
            self.witness.note("the signal", name, "to", task_id[-6:], "is accepted:", data)
            self.witness.accept(name, data, task_id if is_early else None)

    async def cancel(self, which):
        open_ = (each for each in self.witness.records.values() if not each.reply)
        if record := self._choose(which, (each for each in open_ if each.capability != "undo")):
            await self.client.task(record.task_id).cancel()

    async def settle(self, which):
        if record := self._choose(which // 2, (e for e in self.witness.records.values() if e.doubt)):
            step = next(iter(record.journal.unsure), None) if record.journal else None
            value = {"number": -1, "chunks": []}
            settled = await self.store.change(settling.settle, record.task_id, step, which % 2 == 0, value)
            self.witness.note("settling", record.task_id[-6:], step, settled)

    async def replay(self, which):
        records = (each for each in self.witness.tasks_of("p") if each.dead)
        if (record := self._choose(which // 2, records)) and self._is_remembered("p"):
            if force := which % 2 == 1:
                self.witness.forgive()
            self.witness.note(await dead.replay(self.fabric, [record.task_id], force=force))

    async def duplicate(self, which):
        if message := self._choose(which, reversed(self.sent)):
            record = self.witness.records.get(message.correlation_id)
            if record and (not record.reply or record.updated_at > self.fabric.now() - 5):
                self.broker.publish(message)

    async def kill(self, which):
        self._kill(self._choose(which, self.serving))

    async def outage(self, which):
        """No worker is there for a while, so that tasks which nobody has claimed can be acted on."""
        for process in list(self.serving):
            process.kill()
            self._replace(process, after=4)

    async def stop(self, which):
        self._stop(self._choose(which, self.serving))

    # The end.

    def _left_over(self):
        tables = Tables(self.database.connection(), self.settings.namespace, TTL)
        left = {
            name: tables.run(f'SELECT task_id FROM "$.{name}"').fetchall() for name in ("parked", "marks")
        }
        left["open"] = [
            (self.witness.name_of[each.task_id], each.task_id[-6:])
            for each in self.witness.records.values()
            if not each.reply or each.doubt
        ]
        left["messages"] = [
            name
            for name, queue in self.broker.queues.items()
            if name.split(".")[1] not in ("dead", "reply", "control") and queue.ready
        ]
        left["executions"] = [
            each for worker in self.workers if worker.alive for t in worker.transports for each in t.held
        ]
        left["readers"] = [each for each in self.readers if not each.done()]
        return {name: found for name, found in left.items() if found}

    async def _see_it_through(self):
        """Answer each wait that would last for ever, and settle what is unknown."""
        give_up_at, pause = self.machine.now + PATIENCE, 0.25
        while (left := self._left_over()) and self.machine.now < give_up_at and not self.witness.broken:
            await asyncio.sleep(pause := min(pause * 1.5, 3))
            await self.settle(self.machine.random.randrange(8))
            for record in [each for each in self.witness.records.values() if not each.reply]:
                for wait in await self.client.task(record.task_id).waits():
                    if not wait.until:
                        await self._signal(wait.task_id, wait.name)
        self.witness.expect(not left, f"it never comes to rest: {left}")
        for reader in self.readers:
            if reader.done():
                reader.result()

    async def _let_all_expire(self):
        for worker in self.workers:
            worker.kill()
        for _ in range(12):
            self.machine.now += TTL + 1
            await self.store.prune()
        tables = Tables(self.database.connection(), self.settings.namespace, TTL)
        for name in ("tasks", "claims", "updates", "reminders", "parked", "envelopes", "marks", "journal"):
            left = [each[-6:] for (each,) in tables.run(f'SELECT task_id FROM "$.{name}"')]
            self.witness.expect(not left, f"{name} never expire: {left}")


class _OurErrors(logging.Handler):
    """A worker logs its own errors and goes on. Those of the made-up handlers are expected."""

    def __init__(self, machine):
        super().__init__(logging.ERROR)
        self.machine = machine

    def emit(self, record):
        with suppress(RuntimeError):
            process = asyncio.get_running_loop()
            # One that was frozen finds that its handlers have overrun their grace period.
            if process.alive and not process.was_frozen and record.msg["event"] != "handler raised":
                self.machine.errors.append(self.format(record))
