"""The life of a task in a worker: decode, admit, claim, run, decide, record, publish, ack."""

from __future__ import annotations

import itertools
import math
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import Protocol

from structlog.contextvars import bind_contextvars

from reach_mq.agents.results import BadResult
from reach_mq.background import retry_while_unavailable
from reach_mq.execution.admission import Admission, ToClaim, fix_deadline
from reach_mq.execution.attempt import Attempt, Shutdown
from reach_mq.execution.capability import ServedCapability
from reach_mq.execution.children import Children
from reach_mq.execution.decide import Outcome, decide
from reach_mq.execution.durable.attempt import DurableAttempt
from reach_mq.execution.health import Health
from reach_mq.execution.observer import Observer
from reach_mq.execution.our_errors import OurErrors, report
from reach_mq.execution.replies import ReplySender
from reach_mq.execution.running import Run, RunningTasks
from reach_mq.execution.spending import Budgets
from reach_mq.execution.updates import Reporter
from reach_mq.fabric.connection import FabricConnection
from reach_mq.history import spans
from reach_mq.protocol.codec import decode_request
from reach_mq.protocol.control import Cancel
from reach_mq.protocol.errors import Unavailable
from reach_mq.protocol.files import current_storage
from reach_mq.protocol.log import get_logger
from reach_mq.protocol.messages import ErrorInfo, Request, Status, error_reply, new_task_id, utc_now
from reach_mq.protocol.meta import public
from reach_mq.protocol.names import digest
from reach_mq.store.base import Store
from reach_mq.store.records import Again, ClaimRequest, End, Parked, Record, Suspect, Suspend
from reach_mq.topology import SHARED_QUEUE
from reach_mq.transport.base import Delivery, Message

log = get_logger("reach_mq.worker")
_claim_numbers = itertools.count()


class LeaseState(Protocol):
    """What a claim needs of the lease, which `worker/lease.py` keeps."""

    owner: str

    @property
    def held(self) -> bool: ...
    @property
    def may_take_over(self) -> bool: ...


@dataclass(kw_only=True)
class Executor:
    """Serves one capability. Each step gives the next its input, or cuts the way short with `End` or `Again`."""

    capability: ServedCapability
    admission: Admission
    observer: Observer
    health: Health
    new_children: Callable[[Request], Children]
    # The rest are shared by all capabilities of the worker.
    fabric: FabricConnection
    store: Store
    lease: LeaseState
    replies: ReplySender
    budgets: Budgets
    running: RunningTasks
    shutdown: Shutdown
    can_wait_for_store: Callable[[], bool]

    def __post_init__(self) -> None:
        self._our_errors = OurErrors(self.capability, self.store, self.can_wait_for_store)
        self._attempts = 0

    def prepare_context(self) -> None:
        """Set what is the same for every task. Each execution runs in a copy of this context."""
        current_storage.set(self.fabric.storage)
        bind_contextvars(capability=self.capability.name, attempt=1)

    async def execute(self, delivery: Delivery, free_slot: Callable[[], None]) -> bool:
        """Gives whether the task was claimed. `free_slot` is called if it turns out that no handler will run."""
        request, decided_at_once = self.decode(delivery.message)
        attempt_or_decision = decided_at_once or await self._admit_and_claim(delivery, request, free_slot)
        if not isinstance(attempt_or_decision, Attempt):
            await self.settle(delivery, request, attempt_or_decision)
            return False
        attempt = attempt_or_decision
        self._attempts += 1
        try:
            try:
                outcome = await self.run(delivery, attempt)
                decision = self.decide(attempt, outcome)
                decision = await self.record(attempt, outcome, decision)
            except Exception as error:
                outcome = Outcome("raised", lingering=attempt.lingers)
                decision = await self._our_errors.end_attempt(attempt, error, lingering=outcome.lingering)
            await self.settle(delivery, request, decision)
            if attempt.interruption or outcome.lingering:
                await self.wait_for_handler(attempt, outcome, decision)
        finally:
            self._forget(attempt)
        return True

    def decode(self, message: Message) -> tuple[Request, End | Again | None]:
        """The request, and a decision if the message cannot be admitted as it is."""
        try:
            request_or_problem = message.damage or decode_request(message.body)
            if isinstance(request_or_problem, str):
                return self._unreadable(
                    Status.REJECTED, ErrorInfo(code="invalid_message", message=request_or_problem)
                )
            request = request_or_problem
            request.capability = self.capability.name
            came_without_id = not request.task_id
            if came_without_id:
                request.task_id = new_task_id()
                request.created_at = request.created_at or utc_now()
                fix_deadline(request)
            request.trace_id = request.trace_id or digest(request.task_id)
            if "priority" not in request.model_fields_set and message.priority is not None:
                request.priority = min(message.priority, 9)
            _name_the_logs(request)
        except Exception as error:
            return self._unreadable(Status.FAILED, report(error))
        if came_without_id and len(message.body) <= self.admission.largest_message:
            # The id must be in the broker before the task runs, or a redelivery would be taken for a new task.
            # If the shared queue is full, our own lane does as well.
            return request, Again(pools=[SHARED_QUEUE, self.capability.pool])
        return request, None

    def _unreadable(self, status: Status, error: ErrorInfo) -> tuple[Request, End]:
        """A made-up request stands in for the message, so that it gets a reply and a dead letter."""
        task_id = new_task_id()
        stand_in = Request(task_id=task_id, trace_id=digest(task_id), capability=self.capability.name)
        _name_the_logs(stand_in)
        return stand_in, End(error_reply(stand_in, status, error.code, error.message), dead=True)

    async def _admit_and_claim(
        self, delivery: Delivery, request: Request, free_slot: Callable[[], None]
    ) -> Attempt | End | Again:
        try:
            to_claim = await self.admission.admit(request, len(delivery.message.body))
            if not isinstance(to_claim, ToClaim):
                return to_claim
            # Under a rate it keeps its slot, because only the slots bound how many messages are pulled.
            if to_claim.too_late and not self.capability.policy.rate:
                free_slot()
            return await self.claim(delivery, request, to_claim)
        except Exception as error:
            return await self._our_errors.end_unclaimed(request, error)

    async def claim(self, delivery: Delivery, request: Request, to_claim: ToClaim) -> Attempt | End | Again:
        capability = self.capability
        asked = ClaimRequest(
            owner=self.lease.owner,
            token=f"{self.lease.owner}.{next(_claim_numbers)}",
            agent=capability.pool,
            instance=capability.instance,
            repeatable=capability.policy.repeatable,
            refusal=to_claim.refusal,
            may_take_over=self.lease.may_take_over,
            too_late=to_claim.too_late,
            keep_params=capability.policy.keep_params,
            durable=capability.policy.durable,
            grouping=capability.grouping if capability.policy.group_by else None,
            may_park=self.store.is_upgraded,
            reply_to=delivery.message.reply_to,
            correlation_id=delivery.message.correlation_id,
            pool=capability.pool if request.agent else None,
            renew_in=self.fabric.parked.renew_in,
        )
        answer = await self._ask_for_claim(delivery, request, asked)
        if isinstance(answer, Suspect) and self.running.has_room_for_suspect(request.trace_id):
            answer = await self._ask_for_suspect_claim(delivery, request, asked)
        if isinstance(answer, End):
            return answer
        if answer.deadline and not request.deadline:
            # The record has fixed it from `timeout_ms`. A copy must carry it, because it may outlive the record.
            request.deadline = datetime.fromtimestamp(answer.deadline, UTC)
        if isinstance(answer, Again):
            return replace(answer, pools=capability.way_back(request))
        try:
            if request.attempt != answer.attempt:
                request.attempt = answer.attempt
                bind_contextvars(attempt=request.attempt)
            return self._new_attempt(delivery.message, request, answer, to_claim)
        except Exception as error:
            self.running.suspect_traces.pop(asked.token, None)
            return await self._our_errors.end_claimed(request, answer, error)

    def _new_attempt(self, origin: Message, request: Request, record: Record, to_claim: ToClaim) -> Attempt:
        kind: Callable[..., Attempt] = Attempt
        if self.capability.policy.durable:
            kind = partial(DurableAttempt, fabric=self.fabric, origin=origin, crowded=self._is_crowded)
        return kind(
            self.capability,
            request,
            record,
            to_claim.arguments,
            store=self.store,
            budgets=self.budgets,
            shutdown=self.shutdown,
            now=self.fabric.now,
            max_bytes=self.admission.max_message_bytes,
            new_reporter=partial(Reporter, self.fabric, request, origin),
            new_children=self.new_children,
        )

    def _is_crowded(self) -> bool:
        return self._attempts > self.capability.policy.concurrency / 2

    async def run(self, delivery: Delivery, attempt: Attempt) -> Outcome:
        request = attempt.request
        await attempt.prepare()
        self.observer.started(
            request, resumed=bool(attempt.record.journal and attempt.record.journal.resumed)
        )
        self.running.add(Run(attempt, self.capability.policy, self.capability.handler.is_async))
        with spans.processing(request) as span:
            outcome = await attempt.run()
            if outcome.kind == "returned":
                # This is asked before a success is recorded, so that store and caller tell the same story.
                error = attempt.unsendable_update or await self.replies.too_large(
                    delivery, request, outcome.result
                )
                if error:
                    bad_result = BadResult(error.code, error.message)
                    outcome = replace(outcome, kind="raised", result=None, error=bad_result)
            self.observer.ran(request, outcome, span)
        return outcome

    def decide(self, attempt: Attempt, outcome: Outcome) -> End | Again:
        policy, now, pace = self.capability.policy, self.fabric.now(), self.fabric.pace
        return decide(outcome, policy, attempt.record, now=now, jitter=self.jitter(), pace=pace)

    def jitter(self) -> float:
        return random.random()

    async def record(self, attempt: Attempt, outcome: Outcome, decision: End | Again) -> End | Again:
        """Gives the decision that stands. It is not ours if the task was cancelled or taken over meanwhile."""
        request, children, store = attempt.request, attempt.started_children, self.store
        if outcome.kind == "cancelled":
            # The cancel may have been its parent's. Its own children must find one in the store too.
            await retry_while_unavailable(partial(store.cancel, request.task_id))
        record = await retry_while_unavailable(
            partial(store.release, attempt.record, decision, lingering=outcome.lingering)
        )
        if record is None or outcome.kind == "fenced":
            log.warning("the claim was taken over, so this run is void")
            return Again()
        if end := record.end:
            if record.cancelled and children and children.attached:
                self.fabric.background.spawn(self.fabric.directory.announce(Cancel(task_id=request.task_id)))
            return end
        if isinstance(decision, Suspend):
            self.observer.suspended(request, decision.on)
            return Parked()
        if isinstance(decision, End):
            decision = Again()  # the unknown outcome that stopped it has been settled meanwhile
        if children:
            parent = (record.capability, record.key)
            try:
                await retry_while_unavailable(partial(store.keep_for_parent, children.used_keys, parent))
            except Exception as error:
                return await self._our_errors.end_unclaimed(request, error)
        self.observer.postponed(request, decision)
        request.attempt = record.attempt
        if decision.error:  # A retry is sent as a copy, because the message itself cannot be delayed.
            return replace(decision, pools=self.capability.way_back(request))
        return Again()

    async def settle(self, delivery: Delivery, request: Request, decision: End | Again) -> None:
        """Publish, then ack. A message for which that cannot be done goes back to its queue."""
        try:
            try:
                published = await self.publish(delivery, request, decision)
            except Exception as error:
                decision = await self._our_errors.end_unclaimed(request, error)
                published = await self.publish(delivery, request, decision)
            if published:
                if isinstance(decision, End) and decision.awaits_message:
                    let_expire = partial(self.store.message_settled, request.task_id)
                    await retry_while_unavailable(let_expire, self.can_wait_for_store)
                delivery.ack()
                return
        except Exception as error:
            await self._our_errors.hand_back(error)
        delivery.requeue()

    async def publish(self, delivery: Delivery, request: Request, decision: End | Again) -> bool:
        """True once all is confirmed. If the broker has taken the message back, its next copy does this."""
        if isinstance(decision, End):
            self.observer.finished(request, decision.reply)
            if delivery.held:
                await self.replies.send(delivery, request, decision)
                return True
        elif isinstance(decision, Parked):
            return True
        elif decision.pools and delivery.held:
            await self.send_again(delivery, request, decision)
            return True
        return False

    async def send_again(self, delivery: Delivery, request: Request, again: Again) -> None:
        await retry_while_unavailable(self.forwarding(delivery, request, again), lambda: delivery.held)

    def forwarding(self, delivery: Delivery, request: Request, again: Again) -> Callable[[], Awaitable[bool]]:
        """Gives a function that publishes a copy of the task.

        The copy has none of the original's headers, because RabbitMQ takes a repeated `x-death` for a loop.
        """
        publisher, origin = self.fabric.publisher, delivery.message
        copy = publisher.message_for(request, origin.reply_to)
        copy.correlation_id = origin.correlation_id
        copy.priority = 9 if again.ahead else request.priority
        return partial(publisher.forward, copy, pools=again.pools, delay=again.delay)

    async def wait_for_handler(self, attempt: Attempt, outcome: Outcome, decision: End | Again) -> None:
        """A handler that would not stop keeps its slot and its claim until it does."""
        if not await attempt.stops_within(attempt.grace_left()):
            await self._wait_while_stuck(self.running.runs[attempt.token])
        late_success = attempt.late_success()
        if late_success or outcome.lingering:
            # Writing the same decision again only ends the claim.
            release = partial(self.store.release, attempt.record, late_success or decision)
            await retry_while_unavailable(release)

    async def _wait_while_stuck(self, run: Run) -> None:
        if not self.shutdown.out_of_time:
            log.error(
                "a handler does not stop, and keeps its slot",
                stack=run.stack(),
                remedy="Give what it waits for a timeout, or the capability `isolate=True`: docs/how-to/isolation.md",
            )
        hung_in = run.hung_at(self.shutdown.grace) - time.monotonic() if run.policy.timeout else 0
        self.health.stuck += 1
        try:
            if not await run.attempt.stops_within(hung_in):
                self.health.hung += 1
                try:
                    await run.attempt.stops_within(math.inf)
                finally:
                    self.health.hung -= 1
        finally:
            self.health.stuck -= 1

    def _forget(self, attempt: Attempt) -> None:
        self._attempts -= 1
        self.running.remove(attempt)
        if attempt.own_outcome:
            # The traceback leads back to the attempt, and that cycle would keep the handler's locals.
            attempt.own_outcome.error = None

    async def _ask_for_claim(
        self, delivery: Delivery, request: Request, asked: ClaimRequest
    ) -> Record | End | Again:
        may_have_been_granted = False

        async def send() -> Record | End | Again:
            nonlocal may_have_been_granted
            # This is checked before every try. Just after an outage, live workers' leases look like dead ones.
            if not self.lease.held:
                delivery.requeue()  # other workers may still reach the store
                raise Unavailable("The store is out of reach.")
            may_have_been_granted = True
            return await self.store.claim(request, asked)

        # Once the claim may have been granted, only an answer ends the trying.
        return await retry_while_unavailable(send, as_long_as=lambda: may_have_been_granted)

    async def _ask_for_suspect_claim(
        self, delivery: Delivery, request: Request, asked: ClaimRequest
    ) -> Record | End | Again:
        # The place is taken before the store is asked, or two suspects could be granted together.
        self.running.suspect_traces[asked.token] = request.trace_id
        answer = None
        try:
            answer = await self._ask_for_claim(delivery, request, replace(asked, isolated=True))
            return answer
        finally:
            if not isinstance(answer, Record):
                del self.running.suspect_traces[asked.token]


def _name_the_logs(request: Request) -> None:
    bind_contextvars(trace_id=request.trace_id, task_id=request.task_id)
    if request.attempt != 1:
        bind_contextvars(attempt=request.attempt)
    if request.meta and (shown := public(request.meta)):
        bind_contextvars(meta=shown)
