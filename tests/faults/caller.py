"""The producer of the chaos run."""

import asyncio
import time
from collections import defaultdict
from contextlib import nullcontext

import psycopg

from reach_mq import ReachError, Reply
from reach_mq.topology import Binding, Queue
from reach_mq.transport.base import Consumer
from tests.faults import durable_tasks, sharing_tasks
from tests.faults.plan import KINDS

WINDOW = 1000  # tasks under way at most
# Seconds without progress, after which what is left counts as lost. A rung may take 180 to try again.
PATIENCE = 200


class Caller:
    """Submits the tasks, and notes each reply as the caller, a topic's reader and the store have it."""

    def __init__(self, client, journal, store_url):
        self.client, self.journal, self._store_url = client, journal, store_url
        self._database, self._database_turn = None, asyncio.Lock()
        self.waiting, self.unheard = set(), set()
        self._window = asyncio.Semaphore(WINDOW)
        self._turns = defaultdict(asyncio.Lock)

    async def feed(self, tasks, seconds, in_bursts):
        """When it is behind, it still gives way after each task, unless `in_bursts`. Bursts keep every core busy."""
        began = time.monotonic()
        for number, task in enumerate(tasks):
            early = began + seconds * number / len(tasks) - time.monotonic()
            if in_bursts and early <= 0:
                async with asyncio.timeout(PATIENCE):
                    await self._window.acquire()
            else:
                await asyncio.sleep(early)
                await asyncio.wait_for(self._window.acquire(), PATIENCE)
            self.waiting.add(following := asyncio.create_task(self._follow(task)))
            following.add_done_callback(self.waiting.discard)

    async def listen(self, transport, topology):
        (queue,) = topology.dead("chaos.unused")  # for the arguments of this queue type
        layout = [*topology.base(), Queue("tap", queue.arguments), Binding(topology.results, "tap", "#")]

        def hear(delivery):
            reply = Reply.model_validate_json(delivery.message.body)
            self.note("topic", reply)
            self.unheard.discard(reply.task_id)
            delivery.ack()

        await transport.subscribe(Consumer(lambda: layout, hear, prefetch=256))

    def note(self, witness, reply):
        outcome = reply.error.code if reply.error else reply.status.value
        self.journal.write("reply", witness=witness, task=reply.task_id, outcome=outcome, run=reply.result)

    async def _follow(self, task):
        self.journal.write("submitted", **task)
        self.unheard.add(task["task"])
        # The tasks of a group are sent one after another, which gives them the order of their notes.
        async with self._turns[task["group"]] if "group" in task else nullcontext():
            handle = await self._submit(task)
        reply, _ = await asyncio.gather(handle.result(), durable_tasks.attend(handle, task, self.journal))
        self.note("caller", reply)
        self._window.release()

    async def _submit(self, task):
        params, options = sharing_tasks.grouping(task)
        params |= {"kind": task["kind"], "seconds": task["seconds"]}
        options |= {"task_id": task["task"], "idempotency_key": task["key"], "topic": "done"}
        capability = KINDS[task["kind"]][1]
        while True:
            try:
                if task.get("transaction"):
                    return await self._submit_in_a_transaction(capability, params, options)
                return await self.client.submit(capability, params, **options)
            except (ReachError, psycopg.OperationalError) as error:  # The task is not accepted yet.
                self.journal.write("refused", task=task["task"], code=getattr(error, "code", "no_commit"))
                await asyncio.sleep(0.5)

    async def _submit_in_a_transaction(self, capability, params, options):
        """Before it, a savepoint takes another task back. If the commit gets no answer, all is done again."""
        never = dict.fromkeys(("task_id", "idempotency_key"), f"rolled-back-{options['task_id']}")
        async with self._database_turn:
            if not self._database or self._database.closed:
                self._database = await psycopg.AsyncConnection.connect(
                    self._store_url, autocommit=True, target_session_attrs="read-write"
                )
            async with self._database.transaction() as transaction:
                async with self._database.transaction(force_rollback=True):
                    await self.client.submit(capability, params, **options | never, transaction=transaction)
                return await self.client.submit(capability, params, **options, transaction=transaction)

    async def aclose(self):
        for following in self.waiting:
            following.cancel()
        if self._database:
            await self._database.close()
