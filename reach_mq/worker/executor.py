"""The life of a task in a worker. `Executor.execute` is the only place where a task's message is settled."""

from __future__ import annotations

import asyncio
import itertools
import random
import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from structlog.contextvars import bind_contextvars

from reach_mq.background import persist
from reach_mq.history import spans
from reach_mq.protocol.codec import ENVELOPE, decode_request
from reach_mq.protocol.control import Cancel
from reach_mq.protocol.errors import ReachError, Unavailable
from reach_mq.protocol.log import get_logger
from reach_mq.protocol.messages import ErrorInfo, Reply, Request, Status, error_reply, utc_now
from reach_mq.protocol.names import digest, in_pool, new_task_id
from reach_mq.store.records import Again, Bid, End, Record, Verdict
from reach_mq.transport.base import Delivery
from reach_mq.worker.attempt import Attempt
from reach_mq.worker.decide import Outcome, decide, reply_for
from reach_mq.worker.observer import Observer
from reach_mq.worker.outbox import Outbox
from reach_mq.worker.station import Station

log = get_logger("reach_mq.worker")
_tokens = itertools.count()


@dataclass(slots=True)
class Answer:
    """The task has ended: tell everyone who should know."""

    reply: Reply
    dead: bool


@dataclass(slots=True)
class Forward:
    """The task comes round again, to a pool's lane or the shared queue."""

    delay: float = 0
    pool: str | None = None
    first: bool = False  # ahead of any backlog, because it has had its turn in the queue


class HandBack:
    """The message returns to its place in the queue."""


Next = Answer | Forward | HandBack


class Job:
    """One delivery on its way through the executor."""

    request: Request
    arguments: dict[str, Any]
    claimed: Record | None = None
    refusal: ErrorInfo | None = None
    attempt: Attempt | None = None
    isolated = False
    released = False

    def __init__(self, delivery: Delivery) -> None:
        self.delivery = delivery


class Executor:
    def __init__(self, station: Station, outbox: Outbox) -> None:
        self.station, self.site, self.outbox = station, station.site, outbox
        self.link, self.store = self.site.link, self.site.store
        self.observer = Observer(station)

    async def execute(self, delivery: Delivery) -> None:
        job = Job(delivery)
        try:
            step = self.decode(job) or await self.admit(job) or await self.claim(job)
            if step is None:
                outcome = await self.run(job)
                decision = self.decide(job, outcome)
                step = await self.record(job, outcome, decision)
            if await self.publish(job, step):
                delivery.ack()
        except Unavailable:
            pass  # the broker has taken the message back, or the worker is stopping
        except Exception:
            log.exception("the task could not be handled, and goes back to its queue")
            await asyncio.sleep(1)
        finally:
            delivery.requeue()  # unless it was acked
        await self.tidy(job)

    def decode(self, job: Job) -> Next | None:
        message, name = job.delivery.message, self.station.name
        request = message.damage or decode_request(message.body)
        if isinstance(request, str):
            task_id = new_task_id()
            job.request = Request(task_id=task_id, trace_id=digest(task_id), capability=name)
            self._name_the_logs(job.request)
            return self._answer(
                job, error_reply(job.request, Status.REJECTED, "invalid_message", request), dead=True
            )
        job.request, anonymous = request, not request.task_id
        request.capability = name
        if anonymous:
            # It needs an id before it runs, or a redelivery would be taken for a new task.
            request.task_id, request.created_at = new_task_id(), request.created_at or utc_now()
            if request.timeout_ms is not None and not request.deadline:
                request.deadline = utc_now() + timedelta(milliseconds=request.timeout_ms)
        request.trace_id = request.trace_id or digest(request.task_id)
        if "priority" not in request.model_fields_set and message.priority is not None:
            request.priority = min(message.priority, 9)
        self._name_the_logs(request)
        return Forward() if anonymous and not self._oversize(job) else None

    async def admit(self, job: Job) -> Next | None:
        request, station, max_depth = job.request, self.station, self.link.settings.max_depth
        if request.agent and not in_pool(request.agent, station.pool):
            return await self._redirect(job)
        if self.site.stopping and request.task_id not in self.site.awaited:
            return Forward(0.5, self._own_lane(request))  # out of the way of the children that we still owe
        if not request.agent and station.reserved:
            return Forward()
        try:
            if too_large := self._oversize(job):
                raise ReachError("too_large", too_large)
            if len(request.path) > max_depth + 1:  # a callback lies one below its task
                raise ReachError(
                    "too_deep", f"The task is more than {max_depth} calls deep. See REACH_MAX_DEPTH."
                )
            job.arguments = station.handler.bind(request.params)
        except ReachError as error:
            job.refusal = ErrorInfo(code=error.code, message=error.message)
        return None

    async def claim(self, job: Job) -> Next | None:
        request, suspects = job.request, self.site.suspects
        verdict = await self._bid(job)
        if verdict.kind == "isolate" and request.trace_id == (suspects or [request.trace_id])[0]:
            suspects.append(request.trace_id)  # by trace, so that a parent does not shut out its own child
            job.isolated = True
            verdict = await self._bid(job)
        record = verdict.record
        if record.deadline and not request.deadline:
            request.deadline = datetime.fromtimestamp(record.deadline, UTC)
        if verdict.kind == "run":
            job.claimed = record
            if request.attempt != record.attempt:
                request.attempt = record.attempt
                self._name_the_logs(request)
            return None
        if record.reply:
            return self._answer(job, record.reply, dead=record.dead)
        had_its_turn = verdict.kind == "isolate" or record.status is Status.RUNNING
        return Forward(verdict.wait or 0.25, self._own_lane(request), first=had_its_turn)

    async def run(self, job: Job) -> Outcome:
        request, record = job.request, job.claimed
        assert record and record.token
        last_seq = await persist(lambda: self.store.last_seq(request.task_id)) if request.updates else 0
        self.observer.started(request)
        job.attempt = self.site.attempts[record.token] = Attempt(
            self.station, request, record, job.delivery.message, last_seq
        )
        with spans.processing(request) as span:
            outcome = await job.attempt.run(job.arguments)
            self.observer.ran(request, outcome, span)
        return outcome

    def decide(self, job: Job, outcome: Outcome) -> End | Again:
        assert job.claimed
        policy = self.station.policy
        return decide(
            outcome, policy, job.claimed, now=time.time(), jitter=random.random(), pace=self.link.pace
        )

    async def record(self, job: Job, outcome: Outcome, decision: End | Again) -> Next:
        request, claimed = job.request, job.claimed
        assert claimed
        if outcome.kind == "cancelled":  # so that its children find the cancel in the store
            await persist(lambda: self.store.cancel(request.task_id))
        record = await persist(lambda: self.store.release(claimed, decision, lingering=outcome.lingering))
        job.released = not outcome.lingering
        if record is None or outcome.kind == "fenced":
            log.warning("the claim was taken over, so this run is void")
            return HandBack()
        if record.reply:
            if record.cancelled and job.attempt and job.attempt.children.attached:
                self.link.background.spawn(self.link.directory.announce(Cancel(task_id=request.task_id)))
            return self._answer(job, record.reply, dead=record.dead)
        assert isinstance(decision, Again)
        self.observer.postponed(request, decision)
        request.attempt = record.attempt
        return Forward(decision.delay, self._own_lane(request)) if decision.error else HandBack()

    async def publish(self, job: Job, step: Next) -> bool:
        """True once all is confirmed. If the broker has taken the message back, its next copy does this."""
        if isinstance(step, HandBack) or not job.delivery.held:
            return False
        if isinstance(step, Answer):
            await self.outbox.answer(job.delivery, job.request, step.reply, dead=step.dead)
        else:
            await self.outbox.forward(
                job.delivery, job.request, delay=step.delay, pool=step.pool, first=step.first
            )
        return True

    async def tidy(self, job: Job) -> None:
        """A handler that would not stop keeps its slot and its claim until it does."""
        attempt, claimed = job.attempt, job.claimed
        try:
            late: End | Again | None = None if job.released else Again()
            if attempt and attempt.interruption and claimed:
                await attempt.outlast()
                # What a repeatable handler returns after it was told to stop may be half a result.
                if not claimed.repeatable and attempt.own_outcome and attempt.own_outcome.kind == "returned":
                    late = End(reply_for(attempt.measure(attempt.own_outcome), claimed, Status.SUCCEEDED))
            if claimed and late:
                await persist(lambda: self.store.release(claimed, late))
        finally:
            if claimed and claimed.token:
                self.site.attempts.pop(claimed.token, None)
            if job.isolated:
                self.site.suspects.pop()
            if attempt and attempt.own_outcome:
                # Its traceback leads back to the attempt, and that cycle would keep the handler's locals.
                attempt.own_outcome.error = None

    async def _bid(self, job: Job) -> Verdict:
        lease, station = self.site.lease, self.station
        token = f"{lease.owner}.{next(_tokens)}"
        bid = Bid(
            lease.owner,
            token,
            station.pool,
            station.instance,
            station.policy.repeatable,
            job.refusal,
            job.isolated,
        )
        sent = False

        async def send() -> Verdict:
            nonlocal sent
            # Before every try: just after an outage, live workers' leases look like dead ones.
            if not lease.held:
                job.delivery.requeue()  # other workers may still reach the store
                raise Unavailable("The store is out of reach.")
            sent = True
            return await self.store.claim(job.request, bid)

        # Once sent, a bid may have been granted, so only an answer ends the trying.
        return await persist(send, lambda: sent)

    async def _redirect(self, job: Job) -> Next:
        """The task is directed at another agent. It circles until that one is there, or until it has ended."""
        request, site = job.request, self.site
        record = await persist(
            lambda: self.store.review(request.task_id, request), lambda: site.lease.held and not site.stopping
        )
        if record and record.reply:
            return self._answer(job, record.reply, dead=record.dead)
        providers = self.link.directory.providers.get(request.capability)
        pool = providers.choose(request.agent) if providers else None
        return Forward(0.125 if pool else 2, pool)

    def _answer(self, job: Job, reply: Reply, *, dead: bool) -> Answer:
        self.observer.finished(job.request, reply)
        return Answer(reply, dead)

    def _own_lane(self, request: Request) -> str | None:
        return self.station.pool if request.agent else None

    def _oversize(self, job: Job) -> str | None:
        size, limit = len(job.delivery.message.body), self.link.settings.max_message_bytes
        if size <= limit + ENVELOPE:
            return None
        return f"The message has {size:,} bytes and the limit is {limit:,}. See REACH_MAX_MESSAGE_BYTES."

    @staticmethod
    def _name_the_logs(request: Request) -> None:
        bind_contextvars(
            trace_id=request.trace_id,
            task_id=request.task_id,
            capability=request.capability,
            attempt=request.attempt,
        )
