"""Schedules: one task for each tick, whichever workers ask, and however often. Rules like those of `rules.py`."""

from __future__ import annotations

from datetime import UTC, datetime

from pydantic import Field

from reach_mq.protocol.codec import encode
from reach_mq.protocol.messages import Request
from reach_mq.protocol.names import digest
from reach_mq.protocol.schedule import Schedule
from reach_mq.store import endings, family
from reach_mq.store.parts import Envelope, Sent, Stored
from reach_mq.store.records import Ledger, record_if_readable

SCHEDULES = "schedules"
KEPT = 30 * 86400  # after a worker has last declared it
# A tick that a worker has seen come is not missed if it reaches the store within this many seconds.
LATE = 30.0


class Standing(Stored):
    schedule: Schedule  # as it was last declared
    declared_at: float
    declared_by: list[str] = Field(default_factory=list)  # leases
    # From when each timing counts, by its digest. There are several while versions run side by side.
    since: dict[str, float] = Field(default_factory=dict)
    timings: dict[str, list[str]] = Field(default_factory=dict)  # those that each lease declares
    tasks: dict[str, list[str]] = Field(default_factory=dict)  # the same, for capability and params
    paused: bool = False
    last_tick: float | None = None  # whether it was run or skipped
    recent: list[float] = Field(default_factory=list)  # the ticks that could still be asked for again
    last_run: float | None = None
    last_task: str | None = None
    skipped: dict[str, int] = Field(default_factory=dict)  # by the reason
    last_skipped: float | None = None
    last_skipped_for: str | None = None

    @property
    def is_disputed(self) -> bool:
        """Whether those who declare it mean different tasks, of which a race picks one at each tick."""
        return len({task for each in self.declared_by for task in self.tasks.get(each, ())}) > 1


def standing_of(ledger: Ledger, name: str) -> Standing | None:
    data = ledger.row(SCHEDULES, name)
    standing = Standing.model_validate_json(data) if data else None
    is_forgotten = standing and standing.declared_at + KEPT < ledger.now
    return (
        None if standing and is_forgotten and not any(map(ledger.alive, standing.declared_by)) else standing
    )


def declare(ledger: Ledger, schedule: Schedule, owner: str) -> bool:
    """A new schedule, or a new timing of one, has missed no tick. Gives whether it has become disputed."""
    standing = standing_of(ledger, schedule.name) or Standing(schedule=schedule, declared_at=0)
    before, timing = standing.model_copy(), _timing(schedule)
    others = [each for each in standing.declared_by if each != owner and ledger.alive(each)]
    if owner not in standing.declared_by or not others:  # of versions side by side, the later one is shown
        standing.schedule = schedule
    standing.declared_by = sorted([*others, owner])
    standing.timings = {each: standing.timings.get(each, []) for each in standing.declared_by}
    standing.timings[owner] = sorted({*standing.timings[owner], timing})
    standing.tasks = {each: standing.tasks.get(each, []) for each in standing.declared_by}
    standing.tasks[owner] = sorted({*standing.tasks[owner], digest(schedule.capability, schedule.params)})
    # A time that is yet to come means that the store's clock has been set back.
    standing.since = {
        each: min(standing.since.get(each, ledger.now), ledger.now)
        for timings in standing.timings.values()
        for each in timings
    }
    if standing != before or standing.declared_at < ledger.now - 600:
        standing.declared_at = ledger.now
        _save(ledger, standing)
    return standing.is_disputed and standing.tasks[owner] != before.tasks.get(owner)


def fire(
    ledger: Ledger, schedule: Schedule, tick: float, seen: bool, is_offered: bool
) -> dict[str, int] | None:
    """`seen` says that the worker was awake at the tick. Gives the ticks that this has skipped, by the reason.

    None if the store's clock has yet to reach it.
    """
    standing, now = standing_of(ledger, schedule.name), ledger.now
    if tick > now:
        return None
    if not standing or standing.paused or tick <= standing.since.get(_timing(schedule), now):
        return {}
    seen, last = seen and tick > now - LATE, standing.last_tick or 0
    if tick <= last and (not seen or tick in standing.recent):
        return {}
    skipped = {"missed": schedule.timing.count(max(last, standing.since[_timing(schedule)]), tick)}
    if tick <= last and standing.skipped.get("missed"):
        standing.skipped["missed"] -= 1  # a worker that had just started has passed it over
    if is_missed := not seen and now - tick >= schedule.catch_up:
        skipped["missed"] += 1
    elif not is_offered:
        skipped["capability_not_found"] = 1
    elif not schedule.overlap and has_not_ended(ledger, standing.last_task):
        skipped["overlap"] = 1
    else:
        _start(ledger, standing, schedule, tick, schedule.task_id(tick))
    standing.last_tick, standing.declared_at = max(last, tick), now
    if not is_missed:  # a worker that saw it come may still ask
        standing.recent = [each for each in (*standing.recent, tick) if each > now - 2 * LATE]
    for why, count in (skipped := {why: count for why, count in skipped.items() if count}).items():
        standing.skipped[why] = standing.skipped.get(why, 0) + count
        standing.last_skipped, standing.last_skipped_for = tick, why
    _save(ledger, standing)
    return skipped


def run_now(ledger: Ledger, name: str, task_id: str) -> Standing | None:
    """Its `last_task` is `task_id`, unless an earlier one that must not be overlapped has not ended."""
    standing = standing_of(ledger, name)
    if standing and (standing.schedule.overlap or not has_not_ended(ledger, standing.last_task)):
        _start(ledger, standing, standing.schedule, ledger.now, task_id)
        _save(ledger, standing)
    return standing


def set_paused(ledger: Ledger, name: str, paused: bool) -> Standing | None:
    """The ticks of a pause are not caught up."""
    if (standing := standing_of(ledger, name)) and standing.paused != paused:
        standing.paused, standing.since = paused, dict.fromkeys(standing.since, ledger.now)
        _save(ledger, standing)
    return standing


def look(ledger: Ledger, name: str) -> Standing | None:
    """With only the live workers in `declared_by`. One that has been kept long enough is removed."""
    if standing := standing_of(ledger, name):
        standing.declared_by = list(filter(ledger.alive, standing.declared_by))
    elif ledger.row(SCHEDULES, name):
        ledger.put_row(SCHEDULES, name, None)
    return standing


def has_not_ended(ledger: Ledger, task_id: str | None) -> bool:
    record = record_if_readable(ledger, task_id) if task_id else None
    if record and not record.reply:
        # Otherwise an agent without the store has it, and its end will never be known.
        return bool(record.has_envelope or record.instance)
    return bool(record and record.owner and ledger.alive(record.owner))


def _start(ledger: Ledger, standing: Standing, schedule: Schedule, tick: float, task_id: str) -> None:
    standing.last_run, standing.last_task = max(tick, standing.last_run or 0), task_id
    if ledger.record(task_id):
        return
    request = Request(
        task_id=task_id,
        capability=schedule.capability,
        params=schedule.params,
        trace_id=digest(task_id),
        created_at=datetime.fromtimestamp(ledger.now, UTC),
        scheduled_at=datetime.fromtimestamp(tick, UTC),
    )
    record = family.create(ledger, Envelope(request=request), "tick")
    record.sent = record.sent or Sent()  # if its message were lost, every later tick would be skipped
    endings.save(ledger, record)


def _timing(schedule: Schedule) -> str:
    return digest(schedule.timing.model_dump())


def _save(ledger: Ledger, standing: Standing) -> None:
    ledger.put_row(SCHEDULES, standing.schedule.name, encode(standing))
