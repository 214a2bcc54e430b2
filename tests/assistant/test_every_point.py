"""The assistant's worker dies after each of its writes in turn, and another takes over."""

import asyncio
import json
import re
import secrets
import threading
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass

import pytest

from reach_mq import Client, Status
from reach_mq.execution.durable import idling
from reach_mq.fabric import parked
from reach_mq.protocol.names import digest
from reach_mq.settings import Settings
from reach_mq.store import parking
from reach_mq.store.journal import STEP
from reach_mq.store.records import Query
from reach_mq.transport.memory import BROKERS
from reach_mq.worker.runtime import WorkerRuntime
from tests.assistant import paying_shop
from tests.assistant.mortal import MortalWorker, watch_classes
from tests.support import eventually
from tests.support.chat_model import Payments, RefundingModel
from workers import assistant

pytestmark = pytest.mark.slow
AGENTS = [assistant.agent, paying_shop.agent]
KEY = "chat-1"


def soon(predicate):
    return eventually(predicate, 60, longest_pause=0.02)


@dataclass
class Lab:
    store_url: Callable  # a function of the namespace
    monkeypatch: pytest.MonkeyPatch
    starting: asyncio.Lock  # held while the environment names the stand-ins of one conversation


class Conversation(AsyncExitStack):
    """One task, with a broker, a store, stand-ins and a reader of its own."""

    def __init__(self, lab, dies_after):
        super().__init__()
        self.lab, name = lab, f"t{secrets.token_hex(5)}"
        url, store = f"memory://{name}", lab.store_url(name)
        self.callback(BROKERS.pop, name, None)
        self.settings = Settings.load(url=url, store_url=store, namespace=name, lease=120)
        self.client = Client(url, store=store, namespace=name)
        self.model, self.payments = self.enter_context(RefundingModel()), self.enter_context(Payments())
        self.worker = MortalWorker(AGENTS, self.settings, dies_after)
        self.chunks, self.rewinds, self.waits, self.turns_recorded = [], 0, [], None
        self._news, self._over = threading.Condition(), False
        self.model.after_token = self._until_read

    async def run(self):
        await self.enter_async_context(self.client)
        self.store = await self.client._backend.fabric.store()
        await self._start(self.worker.start)
        self.push_async_callback(self.worker.close)
        self.callback(self._end)
        async with asyncio.timeout(90), asyncio.TaskGroup() as group:
            reading = group.create_task(self._read())
            group.create_task(self._approve())
            await soon(lambda: self.worker.dead or (reading.done() and self._is_quiet()))
            await self.worker.catch_up()
            if self.worker.dead:
                await self._take_over(reading)
        self.reply = await self.client.task((await self._record()).task_id).result(30)

    async def _start(self, start):
        async with self.lab.starting:
            for name, value in {**self.model.env, "PAYMENTS_URL": self.payments.url}.items():
                self.lab.monkeypatch.setenv(name, value)
            await start()

    async def _record(self):
        found = await self.store.find(Query(capability="assistant.chat", key=KEY))
        return found[0] if found else None

    def _is_quiet(self, runtime=None):
        """Whether no task has a message, and the worker has nothing left to write."""
        runtime = runtime or self.worker.runtime
        transport = runtime.fabric.transport
        with transport.broker.lock:
            queues = transport.broker.queues.items()
            has_messages = transport.held or any(
                q.ready for name, q in queues if re.search(r"\.(cap|delay)\.", name)
            )
        return not (has_messages or runtime.fabric.parked.busy or runtime.store._committer)

    async def _take_over(self, reading):
        record = await self._record()
        steps = await self.store.journal(record.task_id, "outputs") if record else {}
        self.turns_recorded = sum(name.startswith(f"{STEP}turn-") for name in steps)
        await self.worker.be_noticed()
        successor = WorkerRuntime(AGENTS, self.settings, grace=0)
        successor.before_work = lambda: setattr(successor.lease, "takes_over_from", 0)
        await self._start(lambda: self.enter_async_context(successor))

        async def is_over():
            await successor.fabric.parked.sweep()
            return reading.done() and self._is_quiet(successor)

        await soon(is_over)

    async def _read(self):
        params, callbacks = (
            {"message": "Refund A1002."},
            {"on_rewind": self._rewind, "on_wait": self.waits.append},
        )
        async for chunk in self.client.stream("assistant.chat", params, idempotency_key=KEY, **callbacks):
            with self._news:
                self.chunks.append(chunk)
                self._news.notify_all()

    def _rewind(self, standing):
        self.rewinds += 1
        del self.chunks[standing:]

    def _until_read(self, said, token):
        """So each token is stored and sent by itself, and a death can come between any two."""
        with self._news:
            self._news.wait_for(lambda: token in self.chunks or self._over)

    def _end(self):
        with self._news:
            self._over = True
            self._news.notify_all()

    async def _approve(self):
        """The person takes long enough for the task to be parked."""

        async def is_parked():
            record = await self._record()
            is_settled = self.worker.dead or self._is_quiet()
            return is_settled and record.status is Status.WAITING and record.parking

        (wait, *_) = await soon(lambda: self.waits)
        await soon(is_parked)
        assert not self.payments.requests
        await self.client.task(wait.task_id).signal(wait.name, {"ok": True})

    def check(self):
        model, in_flight = self.model, (self.turns_recorded or 0) + 1
        assert model.turns in ([1, 2, 3], sorted([1, 2, 3, in_flight]))
        assert "".join(self.chunks) == self.reply.unwrap()["text"] == model.right_text
        refund = model.last(2).params
        assert self.payments.paid == {digest("step", "assistant.chat", KEY, "pay-2-1"): refund}
        assert {wait.question for wait in self.waits} == {
            f"Refund ¥{refund['amount_fen'] / 100:.2f} of order A1002?"
        }
        told = [json.loads(m["content"]) for m in model.requests[-1].body["messages"] if m["role"] == "tool"]
        assert told == [model.last(1).params | {"amount_fen": 39_900}, refund]


async def converse(lab, dies_after=None):
    async with Conversation(lab, dies_after) as conversation:
        try:
            await conversation.run()
            conversation.check()
        except Exception as error:
            error.add_note(f"It was to die after {dies_after}, and wrote {conversation.worker.writes}.")
            raise
        # These are counted before the dead worker is let go.
        conversation.payment_requests = len(conversation.payments.requests)
        conversation.model_calls = len(conversation.model.said)
    return conversation


@pytest.fixture(params=["sqlite", "redis"])
def lab(request, monkeypatch, tmp_path):
    watch_classes(monkeypatch)
    # Time decides no write of the first worker, so every run makes the same ones.
    monkeypatch.setattr(idling, "LINGER", 0)
    monkeypatch.setattr(idling, "LINGER_FOR_CHILDREN", 60)
    monkeypatch.setattr(parked.ParkedRelay, "keep_sweeping", lambda _: asyncio.Event().wait())
    monkeypatch.setattr(parking, "RELAY_TIMEOUT", 0.5)
    # Each of hundreds of HTTP clients would otherwise load all the certificates that there are.
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
    redis = request.param == "redis" and request.getfixturevalue("redis_server").url
    return Lab(lambda name: redis or f"sqlite:///{tmp_path / name}.db", monkeypatch, asyncio.Lock())


async def test_a_death_after_any_write_costs_at_most_the_model_call_in_flight(lab):
    undisturbed = await converse(lab)
    points = undisturbed.worker.writes
    assert (undisturbed.model_calls, undisturbed.payment_requests, undisturbed.rewinds) == (3, 1, 0)
    room = asyncio.Semaphore(6)

    async def die_after(point):
        async with room:
            return await converse(lab, point)

    runs = await asyncio.gather(*map(die_after, points))

    # There was a death at every point, and no run made a write that is not among them.
    assert [run.worker.dead and run.worker.writes[-1] for run in runs] == points
    assert {write for run in runs for write in run.worker.writes} == set(points)
    assert {what.split()[0] for what, _ in points} == {"start", "commit", "publish", "ack", "post"}
    # Each safeguard was needed: in every turn a call was lost and text was taken back, and a payment was repeated.
    assert {run.turns_recorded + 1 for run in runs if run.model_calls == 4 and run.rewinds} == {1, 2, 3}
    assert any(run.payment_requests == 2 for run in runs)
