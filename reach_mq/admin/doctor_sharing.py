"""The doctor's checks of groups, schedules and budgets."""

from __future__ import annotations

import shlex
from collections.abc import AsyncIterator

from reach_mq.admin import holdups, overview, schedules
from reach_mq.admin.findings import Finding, warning
from reach_mq.admin.parked import ParkedInfo
from reach_mq.admin.schedules import ScheduleInfo
from reach_mq.fabric.connection import FabricConnection
from reach_mq.history.traces import duration
from reach_mq.protocol.errors import did_you_mean
from reach_mq.protocol.messages import Status
from reach_mq.store.groups import read_group
from reach_mq.store.records import Record

NAMED_GROUPS = 3  # of each capability
RECENT = 86400  # seconds for which a skipped tick is news after a later one has run


async def examine(fabric: FabricConnection) -> AsyncIterator[Finding]:
    if not fabric.has_store or not await (store := await fabric.store()).upgraded():
        return
    found, now = await holdups.look(store), await store.now()
    for capability, held_up in found.groups.items():
        for name, still in held_up.stuck[:NAMED_GROUPS]:
            yield await _stuck_group(fabric, capability, name, still)
        if more := len(held_up.stuck[NAMED_GROUPS:]):
            at_least = "At least " if len(held_up.stuck) == holdups.COUNTED else ""
            message = f"{at_least}{more:,} more group(s) of `{capability}` are stuck."
            yield warning("groups", message, "See to those above, which have stood longest, and ask again.")
    offered = {*await store.entries("names"), *fabric.directory.providers}
    for schedule in await schedules.listed(fabric):
        if _has_skipped_lately(schedule, now):
            yield _skipped_ticks(schedule)
        elif schedule.next_run and schedule.capability not in offered:
            message = (
                f"No worker has ever offered `{schedule.capability}`, which `{schedule.name}` is to run."
            )
            fix = (
                did_you_mean(schedule.capability, offered).strip() or "Start its worker, or correct the name."
            )
            yield warning("schedules", message, fix)
        if schedule.disputed:
            yield warning(
                "schedules",
                f"The schedule `{schedule.name}` is declared with different capabilities or params, "
                "and each tick runs only one of them.",
                "Unless a deploy is under way, give each its own `name`.",
            )
    for budget, left in found.paused.items():
        waiting = sum(overview.on_budget(fabric, name).get(budget, 0) for name in fabric.directory.providers)
        yield warning(
            "budgets",
            f"The budget `{budget}` is paused for another {duration(left * 1000)}, and {waiting:,} task(s) wait.",
            "A handler has called `spent.pause`, as after a 429, and that ends by itself. "
            "If it recurs, lower the budget's limits to the provider's.",
        )


async def _stuck_group(fabric: FabricConnection, capability: str, name: str, still: float) -> Finding:
    store = await fabric.store()
    group = await store.change(read_group, capability, name)
    message = (
        f"The group `{name}` of `{capability}` has not moved for {duration(still * 1000)}, "
        f"and {group.in_line:,} task(s) are in line."
    )
    heads = await store.records(group.out[:1])
    if not (head := next(iter(heads.values()), None)):
        fix = f"A worker for `{capability}` moves it on within a few minutes. Start one if none is live."
        return warning("groups", f"{message} The task at its head has no record that can be read.", fix)
    state, fix = _state_and_fix(fabric, head)
    return warning("groups", f"{message} At its head is {head.task_id}. {state}", fix)


def _state_and_fix(fabric: FabricConnection, head: Record) -> tuple[str, str]:
    capability, command = head.capability, shlex.join(["reach", "task", head.task_id])
    cancel = f"`{command} --cancel` lets the next one go."
    states = {instance.state for instance in fabric.directory.instances(capability)}
    if head.owner and head.instance in fabric.directory.heard:
        if head.reply:
            return "It has ended, but its handler has not stopped.", f"Restart the worker of {head.instance}."
        if head.on_budget:
            return f"It waits for the budget `{head.on_budget}`.", f"See `reach usage`, or wait. {cancel}"
        return f"It is running on {head.instance}.", f"Read that worker's log. If it hangs, {cancel}"
    if not states:
        return "No live instance offers its capability.", f"Start a worker for `{capability}`."
    if "paused" in states:
        return "Its capability is paused.", f"`reach resume {capability}` lets it run."
    if head.owner:
        return f"Its instance {head.instance} has gone silent.", "Another takes over when the lease ends."
    if parked := ParkedInfo.of(head):
        return str(parked), f"`{command}` shows how far it is. {cancel}"
    if head.status is Status.RETRYING:
        return (
            f"It is between retries, after {head.attempts} attempt(s).",
            f"`{command}` has its error. {cancel}",
        )
    return "It is queued.", "See `reach queues` and `reach agents`: the workers are behind, or take no tasks."


def _has_skipped_lately(schedule: ScheduleInfo, now: float) -> bool:
    if schedule.paused or not schedule.skipped or not schedule.last_skipped:
        return False
    has_run_since = schedule.last_run is not None and schedule.last_run > schedule.last_skipped
    return schedule.last_skipped.timestamp() > now - RECENT or (schedule.live and not has_run_since)


def _skipped_ticks(schedule: ScheduleInfo) -> Finding:
    run = shlex.join(["reach", "schedules", "run", schedule.name])
    is_in_the_way = schedule.last_status and not schedule.last_status.ended
    fixes = {
        "overlap": (f"Its task {schedule.last_task} has not ended. " if is_in_the_way else "")
        + "Make its tasks shorter or its ticks rarer, or set `overlap=True`.",
        "missed": f"Keep a worker that declares it running: of the ticks that it misses, only the latest "
        f"is caught up, within `catch_up`. `{run}` runs it now.",
        "capability_not_found": f"Start a worker for `{schedule.capability}`, or correct that name.",
    }
    counts = ", ".join(f"{count:,} {why}" for why, count in sorted(schedule.skipped.items()))
    return warning(
        "schedules",
        f"The schedule `{schedule.name}` has skipped ticks ({counts}), "
        f"last at {schedule.last_skipped:%Y-%m-%d %H:%M:%S} UTC ({schedule.last_skipped_for}).",
        fixes.get(schedule.last_skipped_for or "", "See `reach schedules`."),
    )
