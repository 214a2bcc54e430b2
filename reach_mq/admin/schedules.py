"""Listing schedules, pausing them, and running one out of turn."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from datetime import datetime

from pydantic import Field

from reach_mq.client.routing import Routing
from reach_mq.fabric.connection import FabricConnection
from reach_mq.history.traces import utc_datetime
from reach_mq.protocol.errors import ReachError, did_you_mean
from reach_mq.protocol.messages import Model, Request, Status, new_task_id
from reach_mq.protocol.schedule import Timing
from reach_mq.store import parking, schedules
from reach_mq.store.base import Store
from reach_mq.store.records import Record
from reach_mq.store.schedules import Standing

SENDING_PATIENCE = 10.0  # seconds for the broker to confirm the task of a `run`
LOOK_INTERVAL = 0.02


class ScheduleInfo(Model):
    """It leaves out the params, which may be secret."""

    name: str
    capability: str
    timing: Timing
    overlap: bool
    paused: bool
    live: bool = Field(description="A live worker declares it. Otherwise it does not fire.")
    disputed: bool = Field(description="Live workers declare it with different capabilities or params.")
    last_run: datetime | None
    next_run: datetime | None = Field(description="Null while it is paused or not live.")
    last_task: str | None
    last_status: Status | None = Field(description="Null once that task's record has expired.")
    skipped: dict[str, int] = Field(description="Ticks, by `overlap`, `missed` or `capability_not_found`.")
    last_skipped: datetime | None
    last_skipped_for: str | None

    @classmethod
    def of(cls, standing: Standing, last: Record | None, now: float) -> ScheduleInfo:
        schedule, live = standing.schedule, bool(standing.declared_by)
        times = {
            "last_run": standing.last_run,
            "next_run": schedule.timing.after(now) if live and not standing.paused else None,
            "last_skipped": standing.last_skipped,
        }
        return cls(
            name=schedule.name,
            capability=schedule.capability,
            timing=schedule.timing,
            overlap=schedule.overlap,
            paused=standing.paused,
            live=live,
            disputed=standing.is_disputed,
            last_task=standing.last_task,
            last_status=last.status if last else None,
            skipped={why: count for why, count in standing.skipped.items() if count},
            last_skipped_for=standing.last_skipped_for,
            **{name: None if at is None else utc_datetime(at) for name, at in times.items()},
        )


class Started(Model):
    """The task that a schedule has made out of turn."""

    name: str
    capability: str
    task_id: str


async def listed(fabric: FabricConnection) -> list[ScheduleInfo]:
    store = await _store(fabric)
    return await _infos(store, await _standings(store))


async def set_paused(fabric: FabricConnection, name: str, paused: bool) -> ScheduleInfo:
    """Raises code `schedule_not_found`."""
    store = await _store(fabric)
    await _standing(store, name)
    await store.change(schedules.set_paused, name, paused, durable=True)
    (info,) = await _infos(store, [await _standing(store, name)])
    return info


async def run(fabric: FabricConnection, name: str, task_id: str | None = None) -> Started:
    """Returns when its task is in the broker or in its group's line. Raises code `overlap`, among others."""
    store = await _store(fabric)
    request = Request(
        task_id=task_id or new_task_id(), capability=(await _standing(store, name)).schedule.capability
    )
    await fabric.connect()
    # Sending would otherwise make a queue for a name that nobody has ever offered.
    await Routing(fabric).require_queue(request)
    standing = await store.change(schedules.run_now, name, request.task_id, durable=True)
    if standing is None:
        raise _not_found(name)
    if (last := standing.last_task) != request.task_id:
        raise ReachError(
            "overlap",
            f"The schedule `{name}` allows no overlap, and its task {last} has not ended. "
            f"Wait for it with `reach task {last} --wait`, or cancel it with `--cancel`.",
            task_id=last,
        )
    await _until_sent(store, request.task_id)
    return Started(name=name, capability=request.capability, task_id=request.task_id)


async def _until_sent(store: Store, task_id: str) -> None:
    """This process relays it in the background. If it left before that, no worker might be up to take over."""
    try:
        async with asyncio.timeout(SENDING_PATIENCE):
            while (record := await store.record(task_id)) and parking.why_parked(record) == "due":
                await asyncio.sleep(LOOK_INTERVAL)
    except TimeoutError:
        raise ReachError(
            "unconfirmed",
            f"The task {task_id} is recorded, but the broker has not confirmed it. A worker will send it, "
            "so do not run the schedule again. `reach doctor` checks the broker.",
            task_id=task_id,
        ) from None


async def _store(fabric: FabricConnection) -> Store:
    store = await fabric.store()
    await store.require_upgrade("schedules")
    return store


async def _standings(store: Store) -> list[Standing]:
    (stored,) = await store.rows(schedules.SCHEDULES)
    found = await asyncio.gather(*(store.change(schedules.look, name) for name in sorted(stored)))
    return [standing for standing in found if standing]


async def _standing(store: Store, name: str) -> Standing:
    """It is sought among all, because a name that was typed may be one that the store cannot even look up."""
    known = {standing.schedule.name: standing for standing in await _standings(store)}
    if name not in known:
        raise _not_found(name, known)
    return known[name]


def _not_found(name: str, known: Iterable[str] = ()) -> ReachError:
    hint = did_you_mean(name, known) or " `reach schedules` lists those that workers have declared."
    return ReachError("schedule_not_found", f"No schedule `{name:.200}`.{hint}")


async def _infos(store: Store, standings: list[Standing]) -> list[ScheduleInfo]:
    records = await store.records([standing.last_task for standing in standings if standing.last_task])
    now = await store.now()
    return [ScheduleInfo.of(standing, records.get(standing.last_task or ""), now) for standing in standings]
