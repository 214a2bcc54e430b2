"""`reach task` and `reach tasks`."""

from __future__ import annotations

import shlex
import time
from typing import TYPE_CHECKING, Annotated

import typer

from reach_mq.cli.common import (
    AnyUrl,
    Json,
    Url,
    ago,
    err,
    print_json,
    print_table,
    printable,
    run,
    with_fabric,
)
from reach_mq.cli.following import telling_of_waits
from reach_mq.cli.params import meta_from
from reach_mq.cli.saving import Save, Saver
from reach_mq.protocol.errors import ConfigError
from reach_mq.protocol.messages import Status

if TYPE_CHECKING:
    from reach_mq.admin.overview import TaskInfo
    from reach_mq.client.backend import Tracker
    from reach_mq.fabric.connection import FabricConnection
    from reach_mq.settings import Settings

app = typer.Typer()


@app.command()
def task(
    task_id: Annotated[str, typer.Argument(metavar="ID", help="The task's id.")],
    wait: Annotated[
        bool, typer.Option("--wait", help="Wait for its end; exit 1 unless it succeeds.")
    ] = False,
    cancel: Annotated[
        bool, typer.Option("--cancel", help="Cancel it; exit 1 if it ended otherwise.")
    ] = False,
    save: Save = None,
    url: AnyUrl = None,
    json: Json = False,
) -> None:
    """Show one task, wait for it, or cancel it."""
    from reach_mq.admin import overview
    from reach_mq.cli.showing import print_task
    from reach_mq.client.tracking import BrokerTracker
    from reach_mq.settings import Settings

    if wait and cancel:
        raise ConfigError("Give --wait or --cancel, not both.")

    async def look(fabric: FabricConnection) -> TaskInfo:
        await _act(BrokerTracker(fabric, task_id), wait, cancel)
        return await overview.task(fabric, task_id)

    settings, saver = Settings.load(url=url), Saver(save) if save else None
    if settings.over_http:
        info = run(_ask_gateway(settings, task_id, wait, cancel))
    else:
        info = with_fabric(url, look, broker=False)
    if json:
        print_json(info)
    else:
        print_task(info)
        if info.status is Status.QUEUED and not info.parked:
            command = shlex.join(["reach", "trace", info.task_id])
            err.print(printable(f"To see why it has not started: {command}"))
    if saver:
        run(_save(saver, url, info.result))
    if (wait and info.status is not Status.SUCCEEDED) or (cancel and info.status is not Status.CANCELLED):
        raise typer.Exit(1)


async def _save(saver: Saver, url: str | None, result: object) -> None:
    from reach_mq.client.client import Client

    client = Client(url)  # it is not opened, because files need no broker
    try:
        await saver.save(client, result)
    finally:
        await client.close()


async def _ask_gateway(settings: Settings, task_id: str, wait: bool, cancel: bool) -> TaskInfo:
    from reach_mq.admin.overview import TaskInfo
    from reach_mq.client.gateway import GatewayBackend

    backend = GatewayBackend(settings)
    try:
        tracker = backend.track(task_id)
        await _act(tracker, wait, cancel)
        return TaskInfo.model_validate(await tracker.info())
    finally:
        await backend.close()


async def _act(tracker: Tracker, wait: bool, cancel: bool) -> None:
    if wait:
        async with telling_of_waits(tracker):
            await tracker.result()
    if cancel:
        await tracker.cancel()


@app.command()
def tasks(
    status: Annotated[Status | None, typer.Option(help="Only tasks in this state.")] = None,
    capability: Annotated[str | None, typer.Option(help="Only tasks of this capability.")] = None,
    key: Annotated[str | None, typer.Option(help="Only tasks with this idempotency key.")] = None,
    older_than: Annotated[
        str | None,
        typer.Option(
            metavar="AGE", help="Only tasks created longer ago than this: seconds, or as in 10m, 2h, 1d."
        ),
    ] = None,
    limit: Annotated[int, typer.Option(min=1, max=10**9, help="Show at most this many.")] = 100,
    meta: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Only tasks with this meta. May be repeated."),
    ] = None,
    group: Annotated[str | None, typer.Option(help="Only tasks of this group.")] = None,
    url: Url = None,
    json: Json = False,
) -> None:
    """List tasks, newest first."""
    from reach_mq.admin import overview
    from reach_mq.store.records import Query

    before = None if older_than is None else time.time() - _seconds(older_than)
    query = Query(status, capability, key, before, limit, meta_from(meta), group)
    found = with_fabric(url, lambda fabric: overview.tasks(fabric, query), broker=False)
    if json:
        return print_json(found)
    if len(found) == limit:
        err.print(f"These are the newest {limit:,}. There may be more: raise --limit.")
    return print_table(
        ["TASK", "CAPABILITY", "STATUS", "ERROR", "ATTEMPTS", "CREATED", "KEY"],
        [
            (
                t.task_id,
                t.capability,
                t.status,
                t.error and t.error.code,
                t.attempts,
                ago(t.created_at),
                t.idempotency_key,
            )
            for t in found
        ],
        empty="No such tasks.",
    )


def _seconds(age: str) -> float:
    from reach_mq.protocol.durations import seconds_in

    if (seconds := seconds_in(age)) is None:
        raise ConfigError(f"--older-than takes seconds, or an age such as 10m, 2h or 1d, not `{age:.40}`.")
    return seconds
