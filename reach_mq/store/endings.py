"""How a task ends, and what every change of a task's state sets off. These are parts of rules."""

from __future__ import annotations

from contextlib import suppress

from reach_mq.protocol.messages import ErrorInfo, Reply, Status
from reach_mq.store import asking, groups, parking
from reach_mq.store.journal import BELOW, REQUEST
from reach_mq.store.parts import JournalState
from reach_mq.store.records import Ledger, Record, UnreadableRecord
from reach_mq.store.retention import holder_of, rewrite

MAX_CRASHES = 3


def save(ledger: Ledger, record: Record) -> Record:
    """It may change the records of the parent and of the next in its group. A rule must read those again."""
    if record.parking or record.journal or record.tie or record.sent:
        _follow_up(ledger, record)
    # Between runs a task waits for no budget. One that has ended keeps the name, to say where its time ran out.
    if record.on_budget and record.status in (Status.RETRYING, Status.WAITING):
        record.on_budget = None
    record.updated_at = ledger.now
    rewrite(ledger, record)
    return record


def _follow_up(ledger: Ledger, record: Record) -> None:
    tie, head, was_sent = record.tie, record.journal, record.sent is not None
    if tie and tie.doomed and not record.reply and not record.owner:
        record.cancelled = True
        _give_reply(record, Status.CANCELLED, "cancelled", "Its parent task had ended, and is being undone.")
    if record.reply:
        if head and not head.closed:
            _close(ledger, record, head)
        if tie and not record.origin and not record.success:
            _give_up_settled_holder(ledger, record)
        if was_sent and not record.owner:  # a handler that has yet to stop keeps its place
            groups.step_aside(ledger, record)
            record.sent = None
            if not record.has_envelope:
                ledger.keep_envelope(record.task_id, None)
        if record.parking:
            # A worker answers its caller, its callback and its dead queue, as for a task in the broker.
            record.parking.until = parking.WOKEN
        if record.parking or (head and head.chores):
            parking.count_news(record)
    elif head and head.has_behind and not head.origin and not record.owner:
        head.chores = True  # between its attempts, another task may take its key
        parking.count_news(record)
    if tie and tie.wakes and (record.reply or (tie.wakes == "run" and record.status is Status.RUNNING)):
        parking.tell_parent(ledger, record)
    if record.parking or head or was_sent:
        parking.update_mark(ledger, record)


def _close(ledger: Ledger, record: Record, head: JournalState) -> None:
    for ancestor in head.above or ():
        ledger.put_entry(ancestor, "ties", BELOW + record.task_id, None)
    for name in head.asking:
        asking.note(ledger, record, name, is_open=False)
    settled = filter(None, map(ledger.record, head.settled_children))
    head.settled_children = [child.task_id for child in settled if not child.has_passed_on]
    if not record.doubt:
        ledger.put_entry(record.task_id, "outputs", REQUEST, None)
        if not record.success:
            head.begin_undoing()
    head.closed, head.above = True, None
    head.chores = bool(head.undoing or head.has_behind or (record.cancelled and head.has_attached))


def _give_up_settled_holder(ledger: Ledger, record: Record) -> None:
    """A settled task leaves its undos to the one that goes on from it. If that ends unstarted, they are due."""
    with suppress(UnreadableRecord):
        holder = holder_of(ledger, (record.capability, record.key), besides=record.task_id)
        head = holder.journal if holder and holder.settled and record.goes_on_from(holder) else None
        if holder and head and head.has_undos and not head.undoing:
            head.begin_undoing()
            save(ledger, holder)


def end(
    ledger: Ledger, record: Record, status: Status, code: str, message: str, *, dead: bool = True
) -> None:
    """End a task from outside its handler."""
    _give_reply(record, status, code, message)
    record.dead = record.dead and dead
    save(ledger, record)


def _give_reply(record: Record, status: Status, code: str, message: str) -> None:
    status = unless_it_ran(record, status)
    record.reply = reply_of(record, status, ErrorInfo(code=code, message=message))
    # The record is kept until the message comes, which would otherwise run the task. An overdue one would not.
    expired_in_queue = status is Status.TIMEOUT and record.status is Status.QUEUED
    record.awaits_message = not expired_in_queue
    record.status, record.dead = status, needs_a_person(status, record.deadline)


def reply_of(record: Record, status: Status, error: ErrorInfo) -> Reply:
    return Reply(
        task_id=record.task_id,
        trace_id=record.trace_id,
        capability=record.capability,
        status=status,
        error=error,
        attempts=record.attempts,
        agent=record.agent,
        instance=record.instance,
        usage=record.usage or {},
    )


def needs_a_person(status: Status, deadline: float | None) -> bool:
    """Whether an ending other than a `Fail` is dead-lettered. With a deadline, a caller is there to be told."""
    return status is Status.FAILED or (status in (Status.REJECTED, Status.TIMEOUT) and deadline is None)


def unless_it_ran(record: Record, status: Status) -> Status:
    """`rejected` promises that no handler ran."""
    return Status.FAILED if status is Status.REJECTED and record.instance else status


def cancel(ledger: Ledger, record: Record, message: str = "The task was cancelled.") -> None:
    record.cancelled = True
    if is_unsure(record) or (record.status is Status.RUNNING and not record.repeatable):
        end_in_doubt(ledger, record, "It was cancelled while it ran")
    else:
        end(ledger, record, Status.CANCELLED, "cancelled", message)


def end_if_overdue(ledger: Ledger, record: Record) -> None:
    if not record.is_overdue(ledger.now):
        return
    if record.place and record.place.state == "in_line":
        what = "The task never started: its" if record.status is Status.QUEUED else "The"
        message = f"{what} deadline passed while it waited behind other tasks of its group."
    elif record.status is Status.QUEUED:
        where = "behind another task with its key" if record.parking and record.parking.on else "in the queue"
        message = f"The task never started: its deadline passed while it waited {where}."
    elif record.status is Status.WAITING:
        awaited = f" for {', '.join(record.parking.on)}" if record.parking and record.parking.on else ""
        message = f"The deadline passed while the task was waiting{awaited}."
    else:
        message = f"The deadline passed while the task waited for its next attempt.{last_error(record)}"
    end(ledger, record, Status.TIMEOUT, "timeout", message)


def last_error(record: Record) -> str:
    return f" The last ended with: {record.last_error.message}" if record.last_error else ""


def is_unsure(record: Record) -> bool:
    """Whether a durable task has an unrepeatable step or a child whose outcome is not known."""
    return bool(record.journal and record.journal.unsure)


def advice(task_id: str) -> str:
    return (
        f"Find out whether it did. If not, run `reach dead replay {task_id} --force`. "
        f"If so, run `reach settle {task_id} --result JSON`."
    )


def doubt_message(record: Record, cause: str) -> str:
    if not record.journal or not record.journal.unsure:
        return f"{cause}, so it may or may not have had its effect. {advice(record.task_id)}"
    if list(record.journal.unsure) == [record.journal.unread]:
        return (
            f"{cause.rstrip('.')}. It has had its effect, or was settled so, and will not run again. Give a value "
            f"that fits with `reach settle {record.task_id} --result JSON`, or mend the code and run "
            f"`reach dead replay {record.task_id} --force`."
        )
    names = " and ".join(f"`{name}`" for name in list(record.journal.unsure)[:10])
    return (
        f"{cause.rstrip('.')}. {names} may or may not have had its effect. {advice(record.task_id)} "
        "With `--failed` in place of `--result`, the handler gets a `Fail` for it."
    )


def end_in_doubt(ledger: Ledger, record: Record, cause: str) -> None:
    record.doubt = True
    end(ledger, record, Status.FAILED, "outcome_unknown", doubt_message(record, cause))


def still_runs(ledger: Ledger, record: Record, may_take_over: bool = True) -> bool:
    """Whether its handler runs now. A claim whose lease has ended is taken away here."""
    if not record.owner:
        return False
    if ledger.alive(record.owner) or not may_take_over:
        return True
    _take_claim_from_dead_worker(ledger, record)
    return False


def _take_claim_from_dead_worker(ledger: Ledger, record: Record) -> None:
    record.owner = None
    if record.reply or record.handed_back:
        record.handed_back = False
        save(ledger, record)
        return
    record.crashes += 1
    if not record.repeatable or is_unsure(record):
        # The token stays, so that the run can still record a late success.
        end_in_doubt(ledger, record, f"Its worker {record.instance} died")
        return
    record.token = None
    if record.crashes >= MAX_CRASHES:
        message = f"Its worker died {record.crashes} times while running it, last {record.instance}."
        end(ledger, record, Status.FAILED, "crashed", message)
    else:
        record.status = Status.RETRYING
        record.attempt += 1
        record.last_error = ErrorInfo(code="crashed", message=f"Its worker {record.instance} died.")
        save(ledger, record)
