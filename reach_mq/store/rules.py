"""The state machine of a task. Every store runs these same functions, each as one transaction.

All are safe to repeat, because a store's answer can be lost after its write.
"""

from __future__ import annotations

from collections.abc import Sequence

from reach_mq.protocol.messages import ErrorInfo, Reply, Request, Status
from reach_mq.protocol.names import digest
from reach_mq.protocol.spaces import whose
from reach_mq.store import durable, endings, family, groups, parking, settling, steps, watching
from reach_mq.store.endings import advice, end, end_if_overdue, last_error, save, still_runs, unless_it_ran
from reach_mq.store.parts import Envelope
from reach_mq.store.records import (
    Again,
    ClaimRequest,
    End,
    Ledger,
    Parked,
    Record,
    Suspect,
    Suspend,
    UnreadableRecord,
    record_if_readable,
)
from reach_mq.store.retention import expect_message, holder_of, note_parent, rewrite

# One crash says little: every task in the worker shared it. After two, a task runs apart from other suspects.
SUSPECT_CRASHES = 2
YOUNG_RUN = 1.0  # seconds


def enqueue(
    ledger: Ledger, request: Request, submitted: str | None = None, keep_params: bool = False
) -> Record:
    if not (record := ledger.record(request.task_id)):
        record = Record.of(request, ledger.now)
        record.submitted = submitted
        record.params = request.params if keep_params else None
        if request.replay_of:
            durable.note_replay(ledger, record, request)
        save(ledger, record)
    elif submitted:
        expect_message(ledger, record, request.not_before.timestamp() if request.not_before else 0)
    return record


def park_if_grouped(
    ledger: Ledger, envelope: Envelope, keep_params: bool, renew_in: float | None
) -> Record | None:
    """For a producer. None if the task is in no group, or is known already, and so must be published."""
    request = envelope.request
    grouping, known = groups.grouping_of(ledger, request.capability), ledger.record(request.task_id)
    if known or groups.group_of(request, grouping) is None:
        return None
    record = family.create(ledger, envelope, "task")
    record.params = request.params if keep_params else None
    record.renew_at = None if renew_in is None else ledger.now + renew_in
    return save(ledger, record)


def submit(
    ledger: Ledger, envelope: Envelope, submitted: str, keep_params: bool, renew_in: float | None
) -> tuple[Record, bool]:
    """Gives the record that stands, and whether this has parked the task."""
    if parked := park_if_grouped(ledger, envelope, keep_params, renew_in):
        return parked, True
    return enqueue(ledger, envelope.request, submitted, keep_params), False


def review(ledger: Ledger, task_id: str, request: Request | None = None) -> Record | None:
    """The record, ended first if its deadline has passed while nobody runs it."""
    record = enqueue(ledger, request) if request else ledger.record(task_id)
    if record and record.deadline and record.deadline <= ledger.now and not still_runs(ledger, record):
        end_if_overdue(ledger, record)
    return record


def claim(ledger: Ledger, request: Request, asked: ClaimRequest) -> Record | End | Again:
    """Gives the record if the claim is granted. Otherwise the task has ended, or must wait."""
    record = ledger.record(request.task_id) or Record.of(request, ledger.now)
    if record.token == asked.token and record.owner:
        # This very claim was granted before, and the answer was lost.
        if not record.reply:
            return record
        record.owner = None
        save(ledger, record)
    return record.end_for(request) or _claim_open_task(ledger, record, request, asked)


def _claim_open_task(
    ledger: Ledger, record: Record, request: Request, asked: ClaimRequest
) -> Record | End | Again:
    if record.parking and (not_yet := durable.while_parked(ledger, record, asked)):
        return not_yet
    record.capability = request.capability  # the producer may have used an alias
    if asked.keep_params and record.params is None:
        record.params = request.params
    if still_runs(ledger, record, asked.may_take_over):
        had_its_turn = record.status is Status.RUNNING
        return Again(_pause_for(ledger, running=record), ahead=had_its_turn, deadline=record.deadline)
    if not record.reply:
        _end_if_unwanted(ledger, record, request, asked)
    if record.reply:
        return _ended_by_claim(ledger, record)
    if record.not_before and record.not_before > ledger.now + 0.01:
        save(ledger, record)
        return Again(record.not_before - ledger.now, deadline=record.deadline)
    if (record.place or asked.grouping) and not durable.take_place_or_park(ledger, record, request, asked):
        return Parked()

    compares_params = (request.idempotency_key or asked.durable) and not request.step
    params_digest = digest(request.params) if compares_params else None
    holder = holder_of(ledger, (record.capability, record.key), besides=record.task_id)
    if holder and (not_now := _yield_to_holder(ledger, record, holder, request, asked, params_digest)):
        return not_now
    if asked.too_late:
        _end_as_too_late(ledger, record)
        return _ended_by_claim(ledger, record)
    if record.crashes >= SUSPECT_CRASHES and not asked.isolated:
        return Suspect(0.25, ahead=True, deadline=record.deadline)

    if record.journal:
        record.journal.resumed = record.status is Status.WAITING
    record.status, record.repeatable, record.awaits_message = Status.RUNNING, asked.repeatable, False
    record.owner, record.token = asked.owner, asked.token
    record.agent, record.instance = asked.agent, asked.instance
    record.params_digest = params_digest
    if request.step:
        steps.take_over(record, request, holder)
    if asked.durable:
        durable.take_journal(ledger, record, holder, request, asked)
    if request.parent_id:
        note_parent(ledger, record, request.parent_id)
    if holder or record.idempotency_key:
        ledger.hold(record)
    return save(ledger, record)


def _yield_to_holder(
    ledger: Ledger,
    record: Record,
    holder: Record,
    request: Request,
    asked: ClaimRequest,
    params_digest: str | None,
) -> End | Again | None:
    """None if the task may take the key from the one that last ran under it."""
    holder_runs = still_runs(ledger, holder, asked.may_take_over)
    other_params = bool(params_digest and holder.params_digest and params_digest != holder.params_digest)
    _end_if_answered(ledger, record, holder, other_params or durable.has_other_params(request, holder))
    if record.reply:
        return _ended_by_claim(ledger, record)
    is_durable = holder.origin and not holder.reply
    if is_durable or (holder_runs and _is_worth_parking(ledger, record, holder, asked)):
        durable.park_behind(ledger, record, holder, request, asked)
        return Parked()
    # Until its chores are done, the cancel of the holder could still reach children that this task takes over.
    if holder_runs or (holder.origin and holder.journal and holder.journal.chores):
        save(ledger, record)
        return Again(_pause_for(ledger, running=holder), deadline=record.deadline)
    return None


def _is_worth_parking(ledger: Ledger, record: Record, holder: Record, asked: ClaimRequest) -> bool:
    """Whether to park a duplicate behind a run that is not durable.

    A young run may end at any moment, and a task in a group would lose its place. Those go round the ladder instead.
    """
    is_long = holder.status is Status.RUNNING and ledger.now - holder.updated_at >= YOUNG_RUN
    return is_long and asked.may_park and not asked.durable and not record.place


def _ended_by_claim(ledger: Ledger, record: Record) -> End:
    """The worker that asks has the task's message, so the record need not be kept for one."""
    if record.awaits_message:
        record.awaits_message = False
        save(ledger, record)
    assert record.end
    return record.end


def release(ledger: Ledger, claimed: Record, decision: End | Again, lingering: bool) -> Record | None:
    """Write how a run ended. None if it was fenced out. While its handler lingers, the claim stays."""
    record = ledger.record(claimed.task_id) or claimed.copy()  # a wiped store must not cause a rerun
    if record.token != claimed.token:
        return None
    if record.origin and record.status is Status.RUNNING:
        decision = durable.as_it_stands(record, decision)
    if record.reply:
        # A durable task that has ended may be undone already, so its journal decides, and not its result.
        if isinstance(decision, End) and decision.reply.ok and not record.success and not record.origin:
            record.late, record.refusal = decision.reply, None
    elif isinstance(decision, End):
        record.reply, record.status = decision.reply, decision.reply.status
        if record.usage:
            record.reply = record.reply.model_copy(update={"usage": record.usage})
        record.dead, record.doubt = decision.dead, decision.doubt
    elif record.status is Status.RUNNING and isinstance(decision, Suspend):
        durable.suspend(ledger, record, decision)
        record.handed_back = lingering
        if record.tie and record.tie.attached and record.parent_id:
            _end_if_orphaned(ledger, record, record.parent_id, recorded=False)
    elif record.status is Status.RUNNING:
        record.status, record.not_before = Status.RETRYING, ledger.now + decision.delay
        # The attempt is recorded as over. So if its worker dies while the handler lingers, that is no crash.
        record.handed_back = lingering
        if decision.error:
            record.last_error = decision.error
            record.retries += 1
        if decision.error or decision.starts_over:
            record.attempt += 1
    if not lingering:
        record.owner, record.handed_back = None, False
    if record.doubt and record.late:
        settling.lift_doubt(ledger, record, settling.Settled())
        return record
    return save(ledger, record)


def add_updates(
    ledger: Ledger, task_id: str, token: str | None, updates: Sequence[tuple[int, bytes]]
) -> bool:
    """False if the run that has this token was fenced out."""
    record = ledger.record(task_id)
    if record and (record.token != token or not record.owner):
        return False
    ledger.append(task_id, updates)
    if record:
        watching.tell_of_updates(ledger, record)
    return True


def cancel(ledger: Ledger, task_id: str, request: Request | None = None) -> Record | None:
    """End the task now. A running handler keeps its claim until it has stopped."""
    record = enqueue(ledger, request) if request else ledger.record(task_id)
    if record and not record.reply:
        endings.cancel(ledger, record)
    return record


def reject(ledger: Ledger, task_id: str, reply: Reply) -> None:
    """End a waiting task whose message will reach no worker."""
    if (record := ledger.record(task_id)) and record.status in (Status.QUEUED, Status.RETRYING):
        parking.unpark(ledger, record)
        record.status = unless_it_ran(record, reply.status)
        record.reply = reply.model_copy(update={"status": record.status})
        save(ledger, record)


def give_up(ledger: Ledger, request: Request, error: ErrorInfo) -> Record:
    """End a task whose message a worker cannot handle, unless it has ended or runs elsewhere."""
    record = enqueue(ledger, request)
    if not still_runs(ledger, record) and not record.reply:
        end(ledger, record, Status.FAILED, error.code, error.message)
    return record


def keep_for_replay(ledger: Ledger, task_id: str, private_meta: dict[str, str] | None) -> None:
    """A dead letter shows no private meta, so the record keeps it for as long as the letter is there."""
    if record := ledger.record(task_id):
        record.private_meta = private_meta
        rewrite(ledger, record)


def letter_is_gone(ledger: Ledger, task_id: str) -> None:
    """Its dead letter was purged, so nothing may offer to replay it."""
    if (record := record_if_readable(ledger, task_id)) and record.dead:
        record.dead = False
        rewrite(ledger, record)


def in_doubt(ledger: Ledger, capability: str, key: str, forgive: bool) -> bool:
    """Whether the key is barred by an unknown outcome. With `forgive`, lift the bar."""
    holder = holder_of(ledger, (capability, key))
    if not holder or not holder.doubt:
        return False
    if forgive:
        settling.forgive(ledger, holder)
    return True


def take_turns(ledger: Ledger, name: str, interval: float, wanted: int) -> tuple[int, float]:
    """Take up to `wanted` of the turns that come every `interval`. Gives how many, and the time to the next."""
    # Turns are kept for a moment only: enough to make up for late timers, too little for a burst.
    due = max(ledger.next_turn(name), ledger.now - 0.05)
    taken = min(wanted, int((ledger.now - due) / interval) + 1) if due <= ledger.now else 0
    if taken:
        due += taken * interval
        ledger.set_next_turn(name, due)
    return taken, max(0, due - ledger.now)


def return_turns(ledger: Ledger, name: str, seconds: float) -> None:
    """Turns were not used, so the next may come this much sooner."""
    ledger.set_next_turn(name, max(ledger.next_turn(name), ledger.now) - seconds)


def _pause_for(ledger: Ledger, running: Record) -> float:
    """A copy that waits for a run looks again soon while that run is young, and seldom once it is old."""
    age = ledger.now - running.updated_at
    for younger_than, pause in ((YOUNG_RUN, 0.125), (5, 0.5), (60, 1)):
        if age < younger_than:
            return pause
    return 2


def _end_if_unwanted(ledger: Ledger, record: Record, request: Request, asked: ClaimRequest) -> None:
    # A durable parent may have joined it since, or have passed it to a later task with its key.
    attached, parent_id = (
        (record.tie.attached, record.parent_id) if record.tie else (request.attached, request.parent_id)
    )
    if attached and parent_id:
        _end_if_orphaned(ledger, record, parent_id, recorded=bool(request.parent_recorded))
    if asked.refusal and not record.reply:
        end(ledger, record, Status.REJECTED, asked.refusal.code, asked.refusal.message)
    end_if_overdue(ledger, record)


def _end_if_orphaned(ledger: Ledger, record: Record, parent_id: str, *, recorded: bool) -> None:
    try:
        parent = ledger.record(parent_id)
    except UnreadableRecord:
        return  # that is the parent's trouble, and not its child's
    if not parent:
        # While the child is younger than the TTL, a missing parent was lost and not expired, and may still wait.
        if recorded and record.created_at + ledger.ttl < ledger.now:
            end(ledger, record, Status.CANCELLED, "cancelled", "Its parent task had ended long before.")
    elif parent.cancelled:
        record.cancelled = True
        end(ledger, record, Status.CANCELLED, "cancelled", "Its parent task was cancelled.")
    elif parent.reply and not parent.reply.ok and record.status is Status.QUEUED:
        end(ledger, record, Status.CANCELLED, "cancelled", f"Its parent task had ended as {parent.status}.")


def _end_as_too_late(ledger: Ledger, record: Record) -> None:
    what = "The task never started" if record.status is Status.QUEUED else "Its next attempt never started"
    message = (
        f"{what}: others were waiting, and less time was left than such tasks take. "
        f"Add workers, or allow more time.{last_error(record)}"
    )
    end(ledger, record, Status.TIMEOUT, "timeout", message)


def _end_if_answered(ledger: Ledger, record: Record, holder: Record, other_params: bool) -> None:
    """End the task if another with its key has settled the matter."""
    if whose(record) != whose(holder):
        # The other task is not named, because its id gives its result to whoever has it.
        message = (
            "This key was used under another `meta.tenant` or token. Make the tenant a part of your keys."
        )
        end(ledger, record, Status.REJECTED, "idempotency_conflict", message)
    elif other_params:
        message = f"The task {holder.task_id} used this key with other params. Use a new key for new params."
        end(ledger, record, Status.REJECTED, "idempotency_conflict", message)
    elif holder.success:
        identity = {
            "task_id": record.task_id,
            "trace_id": record.trace_id,
            "replayed": True,
            "usage": record.usage or {},
        }
        record.reply, record.status = holder.success.model_copy(update=identity), Status.SUCCEEDED
        save(ledger, record)
    elif holder.journal and holder.journal.undoing:
        message = f"The task {holder.task_id} with this key did not succeed, and was undone. Use a new key."
        end(ledger, record, Status.FAILED, "undone", message, dead=False)
    elif holder.refusal:
        end(ledger, record, Status.FAILED, holder.refusal.code, holder.refusal.message, dead=False)
    elif holder.doubt:
        message = f"The task {holder.task_id} with this key may or may not have had its effect. "
        end(ledger, record, Status.FAILED, "outcome_unknown", message + advice(record.task_id))
