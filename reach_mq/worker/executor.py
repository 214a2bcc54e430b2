"""The life of a task in a worker. `Executor.execute` is the only place where a task's message is settled."""

from __future__ import annotations

import asyncio
import itertools
import random
import time
from collections.abc import Callable
from datetime import UTC, datetime

from structlog.contextvars import bind_contextvars

from reach_mq.background import persist
from reach_mq.history import spans
from reach_mq.protocol.codec import decode_request
from reach_mq.protocol.control import Cancel
from reach_mq.protocol.errors import ConfigError, Unavailable
from reach_mq.protocol.log import get_logger
from reach_mq.protocol.messages import ErrorInfo, Reply, Request, Status, error_reply, utc_now
from reach_mq.protocol.names import digest, new_task_id
from reach_mq.store.records import Again, Bid, End, Record, UnreadableRecord, Verdict
from reach_mq.transport.base import Delivery, TooLarge
from reach_mq.worker.admission import Admission, fix_deadline
from reach_mq.worker.attempt import Attempt
from reach_mq.worker.decide import Outcome, after_our_error, decide, reply_for
from reach_mq.worker.job import Answer, Forward, HandBack, Job, Next
from reach_mq.worker.observer import Observer
from reach_mq.worker.outbox import Outbox
from reach_mq.worker.station import Station

log = get_logger("reach_mq.worker")
_tokens = itertools.count()


def _our_error(error: Exception) -> ErrorInfo:
    if isinstance(error, UnreadableRecord | TooLarge):
        return ErrorInfo(code=error.code, message=error.message)
    message = (
        f"reach-mq could not handle the task ({type(error).__name__}). The worker's log has the traceback."
    )
    return ErrorInfo(code="internal_error", message=message)


class Executor:
    def __init__(self, station: Station, outbox: Outbox) -> None:
        self.station, self.site, self.outbox = station, station.site, outbox
        self.link, self.store = self.site.link, self.site.store
        self.observer = Observer(station)
        self.admission = Admission(station, self.observer)

    async def execute(self, delivery: Delivery, needs_no_slot: Callable[[], None]) -> bool:
        """Gives whether a handler ran."""
        job = Job(delivery, needs_no_slot)
        try:
            try:
                step = self.decode(job) or await self.admit(job) or await self.claim(job)
                if step is None:
                    outcome = await self.run(job)
                    decision = self.decide(job, outcome)
                    step = await self.record(job, outcome, decision)
                published = await self.publish(job, step)
            except Exception as error:
                published = await self.publish(job, await self.give_up(job, error))
            if published:
                await self.let_expire(job)
                delivery.ack()
        except Unavailable:
            pass  # the broker has taken the message back, or the worker is stopping
        except Exception:
            # As when the broker forbids a publish. The task does not run again, and its message is not lost.
            log.exception("the task could not be answered, and goes back to its queue")
            await asyncio.sleep(1)
        finally:
            delivery.requeue()  # unless it was acked
        await self.tidy(job)
        return job.claimed is not None

    def decode(self, job: Job) -> Next | None:
        message, name = job.delivery.message, self.station.name
        request = message.damage or decode_request(message.body)
        if isinstance(request, str):
            job.request = self._stand_in_request()
            self._name_the_logs(job.request)
            return self._answer(
                job, error_reply(job.request, Status.REJECTED, "invalid_message", request), dead=True
            )
        job.request, anonymous = request, not request.task_id
        request.capability = name
        if anonymous:
            # It needs an id before it runs, or a redelivery would be taken for a new task.
            request.task_id, request.created_at = new_task_id(), request.created_at or utc_now()
            fix_deadline(request)
        request.trace_id = request.trace_id or digest(request.task_id)
        if "priority" not in request.model_fields_set and message.priority is not None:
            request.priority = min(message.priority, 9)
        self._name_the_logs(request)
        # Our own lane is as good a way back, if the shared queue is full.
        return Forward(or_else=self.station.pool) if anonymous and not self.admission.oversize(job) else None

    async def admit(self, job: Job) -> Next | None:
        step = await self.admission.admit(job)
        if job.too_late and not self.station.policy.rate:  # under a rate, only the slots bound what is pulled
            job.needs_no_slot()
        return self._answer_from(job, step) if isinstance(step, Record) else step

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
            return self._answer_from(job, record)
        had_its_turn = verdict.kind == "isolate" or record.status is Status.RUNNING
        return Forward(verdict.wait or 0.25, self.station.lane_for(request), first=had_its_turn)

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
        job.recorded = True
        if record is None or outcome.kind == "fenced":
            log.warning("the claim was taken over, so this run is void")
            return HandBack()
        children = job.attempt and job.attempt.started_children
        if record.reply:
            if record.cancelled and children and children.attached:
                self.link.background.spawn(self.link.directory.announce(Cancel(task_id=request.task_id)))
            return self._answer_from(job, record)
        assert isinstance(decision, Again)
        if children:
            parent = (record.capability, record.key)
            await persist(lambda: self.store.keep_for_parent(children.used_keys, parent))
        self.observer.postponed(request, decision)
        request.attempt = record.attempt
        return Forward(decision.delay, self.station.lane_for(request)) if decision.error else HandBack()

    async def publish(self, job: Job, step: Next) -> bool:
        """True once all is confirmed. If the broker has taken the message back, its next copy does this."""
        if isinstance(step, HandBack) or not job.delivery.held:
            return False
        if isinstance(step, Answer):
            await self.outbox.answer(job.delivery, job.request, step.reply, dead=step.dead)
        else:
            pools = [step.pool, step.or_else] if step.or_else else [step.pool]
            await self.outbox.forward(
                job.delivery, job.request, delay=step.delay, pools=pools, first=step.first
            )
        return True

    async def give_up(self, job: Job, error: Exception) -> Next:
        """An error of our own would come again with the next copy. So the task ends, and is dead-lettered."""
        claimed = None if job.recorded else job.claimed
        if isinstance(error, Unavailable | ConfigError) and not claimed:
            raise error  # that can pass, or be mended, while the message waits
        log.error("the task could not be handled", exc_info=error)
        problem = _our_error(error)
        if not hasattr(job, "request"):
            job.request = self._stand_in_request()
        record: Record | None
        try:
            if claimed:
                job.recorded = True
                end = after_our_error(problem, claimed, started=job.attempt is not None)
                lingering = bool(job.attempt and job.attempt.lingers)
                record = await persist(lambda: self.store.release(claimed, end, lingering=lingering))
                job.released = not lingering
            else:
                record = await persist(lambda: self.store.give_up(job.request, problem), self.site.can_wait)
        except Unavailable:
            raise
        except Exception:
            # Not even that can be recorded, as when the record cannot be read.
            job.released = True
            reply = (
                end.reply
                if claimed
                else error_reply(job.request, Status.FAILED, problem.code, problem.message)
            )
            return self._answer(job, reply, dead=True)
        if record and record.reply:
            return self._answer_from(job, record)
        return Forward(2, self.station.lane_for(job.request))  # it runs elsewhere

    async def let_expire(self, job: Job) -> None:
        if job.awaited_by_record:
            await persist(lambda: self.store.message_settled(job.request.task_id), self.site.can_wait)

    async def tidy(self, job: Job) -> None:
        """A handler that would not stop keeps its slot and its claim until it does."""
        attempt, claimed = job.attempt, job.claimed
        try:
            late: End | Again | None = None if job.released else Again()
            if attempt and claimed and (attempt.interruption or not job.released):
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
            lease.may_take_over,
            job.too_late,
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

    def _stand_in_request(self) -> Request:
        task_id = new_task_id()
        return Request(task_id=task_id, trace_id=digest(task_id), capability=self.station.name)

    def _answer_from(self, job: Job, record: Record) -> Answer:
        assert record.reply
        job.awaited_by_record = record.awaits_message
        return self._answer(job, record.reply, dead=record.dead)

    def _answer(self, job: Job, reply: Reply, *, dead: bool) -> Answer:
        self.observer.finished(job.request, reply)
        return Answer(reply, dead)

    @staticmethod
    def _name_the_logs(request: Request) -> None:
        bind_contextvars(
            trace_id=request.trace_id,
            task_id=request.task_id,
            capability=request.capability,
            attempt=request.attempt,
        )
