"""`reach signal` and `reach settle`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer

from reach_mq.cli import params as parsing
from reach_mq.cli.common import AnyUrl, Json, Url, err, print_json, printable, run, with_fabric
from reach_mq.protocol.errors import ConfigError, ReachError

if TYPE_CHECKING:
    from reach_mq.admin.settling import Settlement
    from reach_mq.client.task import Task
    from reach_mq.protocol.messages import Wait

app = typer.Typer()

TaskId = Annotated[str, typer.Argument(metavar="ID", help="The task's id.")]


@app.command()
def signal(
    task_id: TaskId,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name of the wait.")],
    pairs: Annotated[
        list[str] | None, typer.Argument(metavar="KEY=VALUE", help="The data, typed by the wait's schema.")
    ] = None,
    data: Annotated[
        str | None, typer.Option(metavar="JSON|@FILE|-", help="The data as any JSON, such as true.")
    ] = None,
    url: AnyUrl = None,
    json: Json = False,
) -> None:
    """Answer a durable task's wait, now or before it comes."""
    texts = parsing.split_pairs(pairs or [], "--data")
    given = None if data is None else parsing.any_json(data, "--data")
    if texts and data is not None and not isinstance(given, dict):
        raise ConfigError("KEY=VALUE adds to an object, and --data is none. Give only one of them.")
    run(_signal(url, task_id, name, texts, given))
    if json:
        print_json({"task_id": task_id, "name": name})


async def _signal(url: str | None, task_id: str, name: str, texts: dict[str, str], data: Any) -> None:
    from reach_mq.admin.journals import answering_command, fields_of
    from reach_mq.client.client import Client

    async with Client(url) as client:
        task = client.task(task_id)
        # The task's own waits are listed first, so they win over those of its key's holder or a descendant.
        wait = next((each for each in await _open_waits(task) if each.name == name), None)
        if texts:
            data = (data or {}) | parsing.typed(texts, fields_of(wait.schema if wait else None))
        await task.signal(name, data)
        others = [] if wait and wait.task_id == task_id else await _open_waits(task)
    if wait and wait not in others:
        err.print(f"`{name}` is answered.")
        return
    err.print(f"The task has no open wait `{name}`. The signal is kept.", style="yellow")
    for other in others:
        err.print(printable(f"Open: {answering_command(other)}"))


async def _open_waits(task: Task) -> list[Wait]:
    """A token may signal a task that it cannot read. If there is none, the signal says so."""
    try:
        return await task.waits()
    except ReachError as error:
        if error.code != "task_not_found":
            raise
        return []


@app.command()
def settle(
    task_id: TaskId,
    result: Annotated[
        str | None, typer.Option(metavar="JSON|@FILE|-", help="The effect did happen, and gave this.")
    ] = None,
    failed: Annotated[bool, typer.Option("--failed", help="It did not happen, and is not wanted.")] = False,
    step: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which one, if several outcomes are unknown.")
    ] = None,
    url: Url = None,
    json: Json = False,
) -> None:
    """Say what became of an unknown outcome. A durable task goes on under the id that is printed."""
    from reach_mq.admin import settling

    if failed == (result is not None):
        raise ConfigError(
            "Give either --result JSON, if the effect did happen, or --failed, if it did not and is not "
            "wanted. To try it again, use `reach dead replay ID --force`."
        )
    value = None if result is None else parsing.any_json(result, "--result")
    done = with_fabric(
        url, lambda fabric: settling.settle(fabric, task_id, happened=not failed, result=value, step=step)
    )
    if json:
        return print_json(done)
    for line in _what_follows(done, failed):
        err.print(printable(line))
    if done.new_task_id:
        print(done.new_task_id, flush=True)  # alone on stdout, for `reach task $(...)`
    return None


def _what_follows(done: Settlement, failed: bool) -> list[str]:
    lines = []
    if done.new_task_id:
        lines.append(f"Settled. It goes on as {done.new_task_id}.")
    if done.undoing:
        lines.append("Settled. It was cancelled or is overdue, so only its undos run.")
    if done.still_unknown:
        names = ", ".join(f"`{name}`" for name in done.still_unknown)
        lines.append(f"Settled, but it cannot go on yet. Still unknown: {names}.")
    if not lines and done.durable:
        lines.append("Settled. It is not replayed: it was cancelled or is overdue, or its parent sees to it.")
    if not lines:
        later = "fail as `settled_failed`" if failed else "get this result"
        lines.append(f"Settled. Nothing runs now, and later tasks with its key {later}.")
    return lines
