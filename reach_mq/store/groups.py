"""Groups: at most so many tasks of one are out, and the rest are parked in its line. These are parts of rules.

A task is `aside` while it needs no place, as when it is delayed, or waits for a person. The caller saves the
record that it passes in. Any other that is changed here is saved here.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from pydantic import Field
from pydantic_core import to_json

from reach_mq.protocol.codec import encode
from reach_mq.protocol.messages import Request, Status
from reach_mq.protocol.names import digest
from reach_mq.protocol.spaces import within
from reach_mq.store import parking
from reach_mq.store.parts import Grouping, Place, Sent, Stored
from reach_mq.store.records import Ledger, Record, Suspend, UnreadableRecord, record_if_readable
from reach_mq.store.retention import holder_of, rewrite

GROUPINGS = "groupings"
AT_ONCE = 64  # the most that one transaction lets out, after a limit has been raised or dropped
LONGEST_NAME = 200
MOST_BELOW = 20  # the descendants that a record lists
RESUMED_PRIORITY = 10  # a suspended task goes ahead of all new ones
RANKS = 2**44  # for each priority


class Group(Stored):
    """It exists only while it has tasks."""

    out: list[str] = Field(default_factory=list)
    in_line: int = 0
    arrivals: int = 0
    moved_at: float = 0  # when a task last went out


def table_of(capability: str) -> str:
    return f"groups:{capability}"


def line_of(capability: str, group: str) -> str:
    return f"group:{capability}:{group}"


def held_up(capability: str) -> str:
    """The line of its groups that have tasks in line, by their `moved_at`."""
    return f"held-up:{capability}"


def grouping_of(ledger: Ledger, capability: str) -> Grouping | None:
    data = ledger.row(GROUPINGS, capability)
    return Grouping.model_validate_json(data) if data else None


def declare(ledger: Ledger, capability: str, grouping: Grouping, live: list[Grouping]) -> bool:
    """A rule. Store the grouping, unless a live worker still declares the stored one. Gives whether it changed."""
    stands = grouping_of(ledger, capability)
    if stands in (grouping, *live) or (stands is None and not grouping.by):
        return False
    ledger.put_row(GROUPINGS, capability, encode(grouping))
    return True


def group_of(request: Request, grouping: Grouping | None) -> str | None:
    name = _name_in(request, grouping)
    return name and within(request.space, name)


def _name_in(request: Request, grouping: Grouping | None) -> str | None:
    if not grouping or not grouping.by:
        return None
    value: Any = request.params
    if grouping.by.startswith("meta."):
        value = (request.meta or {}).get(grouping.by.removeprefix("meta."))
    else:
        for name in grouping.by.split("."):
            value = value.get(name) if isinstance(value, dict) else None
    if value is None or isinstance(value, dict | list):
        return value if value is None else digest(value)
    # A handler reads 42, 42.0 and "42" alike, so they are one group.
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    name = value if isinstance(value, str) else to_json(value).decode()
    return name if 0 < len(name) <= LONGEST_NAME and name.isprintable() else digest(name)


def assign(ledger: Ledger, record: Record, request: Request, grouping: Grouping | None) -> None:
    """Put it in the group that follows from `grouping`. A deploy may have changed that since it was parked."""
    group, place = group_of(request, grouping), record.place
    if place and (place.capability, place.group) == (record.capability, group):
        return
    step_aside(ledger, record)
    record.place = None
    if group is not None:
        record.place = Place(capability=record.capability, group=group, priority=request.priority)
        record.sent = record.sent or Sent()


def line_up(ledger: Ledger, record: Record) -> bool:
    """The task is due. Gives whether it may go out now. If not, it is in line, and must be parked."""
    if not (place := record.place):
        return True
    if place.state == "aside":
        group = read_group(ledger, place.capability, place.group)
        if _let_out(ledger, place, group) > 0 and not group.in_line:
            _go_out(ledger, record, group)
        else:
            group.arrivals += 1
            group.in_line += 1
            place.state = "in_line"
            urgency = RESUMED_PRIORITY if record.status is Status.WAITING else place.priority
            rank = (RESUMED_PRIORITY - urgency) * RANKS + group.arrivals
            ledger.line_up(line_of(place.capability, place.group), record.task_id, rank)
            _tell_ancestors(ledger, record, asks=False)
        _save(ledger, place, group)
    return place.state == "out"


def step_aside(ledger: Ledger, record: Record) -> None:
    """Give up its place or its turn."""
    if not (place := record.place) or place.state == "aside":
        return
    group = read_group(ledger, place.capability, place.group)
    if place.state == "in_line":
        ledger.line_up(line_of(place.capability, place.group), record.task_id, None)
        group.in_line = max(group.in_line - 1, 0)
    group.out, place.state = [each for each in group.out if each != record.task_id], "aside"
    _let_out(ledger, place, group)
    _save(ledger, place, group)


def tend(ledger: Ledger, capability: str, name: str) -> bool:
    """A rule, for a group that has not moved. Its limit may have changed, or a record may have been lost.

    Gives whether its limit has room for more than one transaction lets out.
    """
    place = Place(capability=capability, group=name, priority=0)
    group = read_group(ledger, place.capability, place.group)
    before = group.model_copy()
    group.out = [task_id for task_id in group.out if _is(record_if_readable(ledger, task_id), place, "out")]
    room, grouping = _let_out(ledger, place, group), grouping_of(ledger, capability)
    if group != before or not group.in_line:
        _save(ledger, place, group)
    return bool(grouping and grouping.by and room > 0 and 0 < group.in_line < before.in_line)


def on_suspension(ledger: Ledger, record: Record, decision: Suspend) -> None:
    """It keeps its place, unless that could block the group for days or for good."""
    if decision.asks:
        on_asking(ledger, record)
    if place := record.place:
        below = [each for task_id in place.below if (each := record_if_readable(ledger, task_id))]
        asking = [each.task_id for each in below if each.parking and each.parking.asks and not each.reply]
        in_line = [each.task_id for each in below if _is(each, place, "in_line")]
        place.below = [*asking, *in_line]
        may_await_one = decision.awaits_children and (in_line or place.has_more_below)
        if decision.asks or asking or decision.awaits_own_group or may_await_one:
            step_aside(ledger, record)


def on_asking(ledger: Ledger, record: Record) -> None:
    """The parked task waits for a person, and so do its ancestors and the children behind its key."""
    assert record.parking
    record.parking.asks = True
    _tell_ancestors(ledger, record, asks=True)
    for task_id in (record.journal and record.journal.children_behind) or ():
        behind = record_if_readable(ledger, task_id)
        if behind and behind.parking and behind.parking.reason == "key" and not behind.parking.asks:
            on_asking(ledger, behind)
            rewrite(ledger, behind)


def go_on_from(record: Record, earlier: Record) -> None:
    """It takes over the journal of an earlier task with its key, and so its descendants."""
    if record.place and earlier.place:
        record.place.below, record.place.has_more_below = earlier.place.below, earlier.place.has_more_below


def _tell_ancestors(ledger: Ledger, record: Record, *, asks: bool) -> None:
    """Tell them that it waits for a person (`asks`), or else for a place in its group.

    A parent in that same group need not be told of the latter, because it knows which children it awaits.
    """
    ancestor_id, seen = record.parent_id, {record.task_id}
    for depth in range(record.depth or 0):
        if not ancestor_id or not (ancestor := _in_charge(ledger, ancestor_id)) or ancestor.task_id in seen:
            return
        seen.add(ancestor.task_id)
        place, ancestor_id = ancestor.place, ancestor.parent_id
        if not place or not ancestor.origin or ancestor.success:
            continue
        if asks or (depth and _is(record, place, "in_line")):
            _note_below(ledger, ancestor, record.task_id, asks=asks)


def _in_charge(ledger: Ledger, task_id: str) -> Record | None:
    """The task, or the later one that has gone on from its journal."""
    with suppress(UnreadableRecord):
        record = ledger.record(task_id)
        if record and record.has_passed_on:
            return holder_of(ledger, (record.capability, record.key)) or record
        return record
    return None


def _note_below(ledger: Ledger, ancestor: Record, task_id: str, *, asks: bool) -> None:
    """It is noted even while the ancestor has no place, since that one or its replay may get one again."""
    place = ancestor.place
    assert place
    if task_id not in place.below:
        place.has_more_below |= len(place.below) >= MOST_BELOW
        place.below = [*place.below, task_id][-MOST_BELOW:]
    if place.state == "out" and ancestor.parking and not ancestor.reply:
        if not asks:
            parking.tell(ledger, ancestor)  # only its run knows whether it awaits a child
            return
        if ancestor.parking.until != parking.WOKEN:
            step_aside(ledger, ancestor)
    rewrite(ledger, ancestor)


def _let_out(ledger: Ledger, place: Place, group: Group) -> int:
    """Send the first in line, as far as there is room. Gives the room that is left."""
    grouping, line = grouping_of(ledger, place.capability), line_of(place.capability, place.group)
    limit = grouping.limit if grouping and grouping.by else len(group.out) + AT_ONCE
    # The line is asked even if it seems empty, so that a store which fetches does so together with the group.
    while first := ledger.first_in_line(line, min(limit - len(group.out), AT_ONCE)):
        records = [record_if_readable(ledger, task_id) for task_id in first]
        for task_id, record in zip(first, records, strict=True):
            ledger.line_up(line, task_id, None)
            group.in_line = max(group.in_line - 1, 0)
            if record and record.parking and _is(record, place, "in_line"):
                _go_out(ledger, record, group)
                parking.send_now(ledger, record)
                parking.update_mark(ledger, record)
                rewrite(ledger, record)
        if any(records):
            break
    return limit - len(group.out)


def _go_out(ledger: Ledger, record: Record, group: Group) -> None:
    assert record.place
    record.place.state, group.moved_at = "out", ledger.now
    group.out = [*group.out, record.task_id]


def _is(record: Record | None, among: Place, state: str) -> bool:
    place = record and record.place
    return bool(
        place and (place.capability, place.group, place.state) == (among.capability, among.group, state)
    )


def read_group(ledger: Ledger, capability: str, name: str) -> Group:
    """Also a rule that only reads, because `Store.rows` would fetch all groups of the capability."""
    data = ledger.row(table_of(capability), name)
    return Group.model_validate_json(data) if data else Group()


def _save(ledger: Ledger, place: Place, group: Group) -> None:
    ledger.put_row(
        table_of(place.capability), place.group, encode(group) if group.out or group.in_line else None
    )
    if group.arrivals:
        ledger.line_up(held_up(place.capability), place.group, group.moved_at if group.in_line else None)
