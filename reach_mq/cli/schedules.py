"""`reach schedules`."""

from __future__ import annotations

from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from reach_mq.cli.common import Json, Url, err, print_json, print_table, with_fabric

if TYPE_CHECKING:
    from reach_mq.admin.schedules import ScheduleInfo

app = typer.Typer()
group = typer.Typer()
app.add_typer(group, name="schedules")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The schedule's name, from `reach schedules`.")]
COLUMNS = ["NAME", "CAPABILITY", "TIMING", "STATE", "LAST RUN", "NEXT RUN", "LAST TASK", "STATUS", "SKIPPED"]


@group.callback(invoke_without_command=True)
def list_schedules(context: typer.Context, url: Url = None, json: Json = False) -> None:
    """List schedules, or run, pause or resume one."""
    from reach_mq.admin import schedules

    if context.invoked_subcommand:
        # Options that stand before the subcommand count too. A --url that was ignored would hit another fabric.
        context.default_map = {context.invoked_subcommand: {"url": url, "json": json}}
        return None
    found = with_fabric(url, schedules.listed, broker=False)
    if json:
        return print_json(found)
    return print_table(
        COLUMNS, map(_row, found), empty="No schedules. A worker declares them with `agent.schedule`."
    )


@group.command()
def run(name: Name, url: Url = None, json: Json = False) -> None:
    """Make its task now, even if it is paused, and print the id."""
    from reach_mq.admin import schedules

    started = with_fabric(url, lambda fabric: schedules.run(fabric, name), broker=False)
    if json:
        print_json(started)
    else:
        print(started.task_id, flush=True)  # alone on stdout, for `reach task $(...)`


@group.command()
def pause(name: Name, url: Url = None, json: Json = False) -> None:
    """Make no tasks until it is resumed. Those that it has made still run."""
    _set_paused(name, True, url, json)


@group.command()
def resume(name: Name, url: Url = None, json: Json = False) -> None:
    """Go on from the next tick. Those of the pause are not caught up."""
    _set_paused(name, False, url, json)


def _set_paused(name: str, paused: bool, url: str | None, json: bool) -> None:
    from reach_mq.admin import schedules

    info = with_fabric(url, lambda fabric: schedules.set_paused(fabric, name, paused), broker=False)
    if json:
        print_json(info)
    elif info.paused:
        err.print(f"`{name}` is paused.")
    elif info.live:
        err.print(f"`{name}` is resumed. Its next run is at {_time(info.next_run)}.")
    else:
        err.print(f"`{name}` is resumed, but will not fire until a live worker declares it.")


def _row(info: ScheduleInfo) -> tuple[object, ...]:
    states = [state for state, holds in (("paused", info.paused), ("no worker", not info.live)) if holds]
    return (
        *(info.name, info.capability, info.timing, ", ".join(states) or "live"),
        *(_time(info.last_run), _time(info.next_run), info.last_task, info.last_status),
        ", ".join(f"{count:,} {why}" for why, count in sorted(info.skipped.items())) or None,
    )


def _time(moment: datetime | None) -> str | None:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC" if moment else None
