"""The accounts of budgets, and schedules."""

from typing import Annotated

from fastapi import Query

from reach_mq.admin import accounts, controls, schedules
from reach_mq.server.api.common import WITH_A_BODY, Fabric, Who, new_router
from reach_mq.server.api.operations import Pause
from reach_mq.server.errors import documented

router = new_router("operations")


@router.get("/usage", responses=documented(404, 409))
async def get_usage(
    fabric: Fabric,
    by: accounts.By = "budget",
    since: Annotated[str, Query(description="Seconds, or an age such as `10m`, `2h`, `1d` or `4w`.")] = "1d",
    budget: Annotated[str | None, Query(min_length=1)] = None,
) -> accounts.UsageReport:
    """What has been spent from budgets. The answer's `since` and `until` give the period that it covers."""
    return await accounts.report(fabric, by, since, budget)


@router.get("/schedules", responses=documented(409))
async def list_schedules(fabric: Fabric) -> list[schedules.ScheduleInfo]:
    """With their last and next runs. One stays listed for 30 days after its last worker has gone."""
    return await schedules.listed(fabric)


# A schedule's name may hold a slash.
@router.post("/schedules/{name:path}/run", status_code=202, responses=documented(404, 409))
async def run_schedule(fabric: Fabric, visitor: Who, name: str) -> schedules.Started:
    """Make its task now, even if it is paused. A refusal for `overlap` has the `task_id` that is in the way."""
    started = await schedules.run(fabric, name)
    await visitor.note("submitted", [started.task_id])
    return started


@router.put("/schedules/{name:path}/paused", responses=documented(*WITH_A_BODY, 404, 409))
async def set_schedule_paused(fabric: Fabric, visitor: Who, name: str, body: Pause) -> schedules.ScheduleInfo:
    """The ticks of a pause are not caught up."""
    info = await schedules.set_paused(fabric, name, body.paused)
    visitor.note_setting(f"The schedule {controls.pause_in_words(name, body.paused)}", info.capability)
    return info
