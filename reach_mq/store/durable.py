"""What claims and releases do besides, if a task is durable, grouped or parked. These are parts of `rules.py`."""

from __future__ import annotations

from datetime import UTC, datetime

from reach_mq.protocol.codec import encode
from reach_mq.protocol.messages import ErrorInfo, Request, Status
from reach_mq.protocol.names import digest
from reach_mq.protocol.spaces import whose
from reach_mq.store import endings, family, groups, parking, signals
from reach_mq.store.journal import BEHIND, head_of
from reach_mq.store.parts import Envelope
from reach_mq.store.records import Again, ClaimRequest, End, Ledger, Parked, Record, Suspend
from reach_mq.store.retention import holder_of, keep_with, rewrite

LONGEST_PAUSE = 30.0


def while_parked(ledger: Ledger, record: Record, asked: ClaimRequest) -> Again | None:
    """The answer to a message of a parked task. None if the task is due, and then it is parked no longer."""
    assert record.parking
    if parking.is_due(record, ledger.now):
        endings.end_if_overdue(ledger, record)
        # One that is in line can be woken too, but only its group lets it out.
        if parking.why_parked(record) != "group":
            parking.hand_over(ledger, record)
            rewrite(ledger, record)
            return None
    if asked.reply_to in (None, record.parking.reader):
        return Parked()
    # Its id was submitted again by another caller, whom only this copy can answer.
    return Again(min(1 + (ledger.now - record.updated_at) / 10, LONGEST_PAUSE), deadline=record.deadline)


def park_behind(
    ledger: Ledger, record: Record, holder: Record, request: Request, asked: ClaimRequest
) -> None:
    """A durable task keeps its key until it ends, and any other for as long as it runs."""
    head = head_of(ledger, holder)
    ledger.put_entry(holder.task_id, "ties", BEHIND + record.task_id, b"{}")
    if not head.has_behind or request.path:
        head.has_behind = True
        if request.path:
            head.children_behind = [*(head.children_behind or ()), record.task_id][-groups.MOST_BELOW :]
        if parking.holds_up_others(holder):
            parking.update_mark(ledger, holder)
        rewrite(ledger, holder)
    if holder.origin:
        signals.pass_on(ledger, record, holder)
    _plan_renewal(ledger, record, asked)
    family.link(ledger, record, request)
    parking.park(ledger, record, _envelope(record, request, asked), "key", on=[f"task {holder.task_id}"])
    groups.step_aside(ledger, record)
    if holder.parking and holder.parking.asks:
        groups.on_asking(ledger, record)
    endings.save(ledger, record)


def take_place_or_park(ledger: Ledger, record: Record, request: Request, asked: ClaimRequest) -> bool:
    """Whether the task may run as far as its group goes. If not, it is parked."""
    had_envelope, grouping = record.sent is not None, groups.grouping_of(ledger, record.capability)
    if not grouping and asked.grouping:  # the store has lost it
        groups.declare(ledger, record.capability, grouping := asked.grouping, [])
    groups.assign(ledger, record, request, grouping)
    if not record.place or record.place.state == "out":
        return True
    record.depth = len(request.path) or None
    if groups.line_up(ledger, record):
        record.sent = parking.just_sent(ledger)
        if not had_envelope:
            ledger.keep_envelope(record.task_id, encode(_envelope(record, request, asked)))
        endings.save(ledger, record)
        return True
    if request.has_files:
        _plan_renewal(ledger, record, asked)
    parking.park(ledger, record, _envelope(record, request, asked), "task")
    endings.save(ledger, record)
    return False


def _envelope(record: Record, request: Request, asked: ClaimRequest) -> Envelope:
    if record.deadline and not request.deadline:
        request = request.model_copy(update={"deadline": datetime.fromtimestamp(record.deadline, UTC)})
    return Envelope(
        request=request, reply_to=asked.reply_to, correlation_id=asked.correlation_id, pool=asked.pool
    )


def take_journal(
    ledger: Ledger, record: Record, holder: Record | None, request: Request, asked: ClaimRequest
) -> None:
    """Fill in the record of a durable task that is about to run. The caller saves it."""
    head = head_of(ledger, record)
    if not head.origin:
        head.origin, head.variant = record.task_id, request.variant
        if holder and (earlier := holder.journal) and earlier.origin:
            head.origin, head.runs, head.undos = earlier.origin, earlier.runs, earlier.undos
            head.signals, head.signal_bytes = earlier.signals, earlier.signal_bytes
            head.has_attached |= earlier.has_attached
            head.settled_children = list(earlier.settled_children)
            earlier.passed_on = True
            groups.go_on_from(record, holder)
            keep_with(holder, record)
            rewrite(ledger, holder)
        signals.pass_on(ledger, record, record)
    head.runs += 1
    # Its readers are promised the chunks of earlier runs, so those must be stored.
    record.updates = True
    _plan_renewal(ledger, record, asked)


def note_replay(ledger: Ledger, replay: Record, request: Request) -> None:
    """Tie a new replay to the durable task that it will go on from, if there is one. The caller saves it."""
    holder = holder_of(ledger, (replay.capability, replay.key), besides=replay.task_id)
    if not holder or not holder.origin or not holder.reply or holder.success or holder.doubt:
        return
    same_params = holder.params_digest in (None, digest(request.params))
    if same_params and whose(holder) == whose(replay):
        holder.continued_as, replay.tie = replay.task_id, family.tie_for_replay(holder)
        rewrite(ledger, holder)


def _plan_renewal(ledger: Ledger, record: Record, asked: ClaimRequest) -> None:
    if record.renew_at is None and asked.renew_in:
        record.renew_at = ledger.now + asked.renew_in


def has_other_params(request: Request, holder: Record) -> bool:
    """A step may be reworded. But one that its parent has changed on purpose must not get the old journal."""
    head = holder.journal
    if not request.step or not head or not head.origin or head.variant == request.variant:
        return False
    return holder.step_digest not in (None, digest(request.params))


def as_it_stands(record: Record, decision: End | Again) -> End | Again:
    """A durable run's decision, corrected by what the store knows of its unrepeatable effects."""
    if not endings.is_unsure(record):
        # What stopped it has been settled in the meantime.
        return Again() if isinstance(decision, End) and decision.doubt and record.repeatable else decision
    error = decision.reply.error if isinstance(decision, End) else decision.error
    message = endings.doubt_message(record, error.message if error else "The handler was stopped")
    reply = endings.reply_of(record, Status.FAILED, ErrorInfo(code="outcome_unknown", message=message))
    if isinstance(decision, End):
        reply.runtime_ms, reply.chunks = decision.reply.runtime_ms, decision.reply.chunks
    return End(reply, dead=True, doubt=True)


def suspend(ledger: Ledger, record: Record, decision: Suspend) -> None:
    """The caller saves it."""
    assert decision.envelope
    until = None if decision.seconds is None else ledger.now + decision.seconds
    if record.news != decision.news:  # it came while the handler was being stopped
        until = parking.WOKEN
    record.status, record.crashes, record.not_before = Status.WAITING, 0, None
    family.link(ledger, record, decision.envelope.request)
    parking.park(ledger, record, decision.envelope, "suspended", until, decision.on)
    groups.on_suspension(ledger, record, decision)
