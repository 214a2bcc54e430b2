"""`reach trace`."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from reach_mq.cli.common import Json, Url, err, out, print_json, print_table, printable, with_fabric
from reach_mq.protocol.errors import ReachError, Unavailable

if TYPE_CHECKING:
    from reach_mq.fabric.connection import FabricConnection
    from reach_mq.history.traces import Trace, TracedTask

app = typer.Typer()


@app.command()
def trace(
    some_id: Annotated[str, typer.Argument(metavar="ID", help="The id of a trace, or of any task in it.")],
    limit: Annotated[
        int, typer.Option(min=1, max=10**9, help="Show about this many tasks; successes are left out first.")
    ] = 1000,
    url: Url = None,
    json: Json = False,
) -> None:
    """Show a trace as a tree. Each task has its queue time, run time, attempts, agent and error."""
    found = with_fabric(url, lambda fabric: _look(fabric, some_id.strip(), limit), broker=False)
    if json:
        print_json(found)
    else:
        _print(found)


async def _look(fabric: FabricConnection, some_id: str, limit: int) -> Trace:
    import asyncio

    from reach_mq.admin.traces import History

    history = History(fabric)
    notice = asyncio.get_running_loop().call_later(2, err.print, "Reading the events since the last look…")
    try:
        await fabric.connect()
        await history.follower.catch_up()
        await history.prune()
    except Unavailable as outage:
        try:
            found = await history.trace(some_id, limit, patient=False)
        except ReachError:
            raise outage from None
        err.print(f"This may be out of date. {outage}", style="yellow")
        return found
    finally:
        notice.cancel()
    return await history.trace(some_id, limit)


def _print(trace: Trace) -> None:
    from reach_mq.history.usage import usage_in_words

    start = min(task.created_at for task in trace.tasks)
    out.print(printable(f"Trace {trace.trace_id}, from {start:%Y-%m-%d %H:%M:%S} UTC"))
    rows = _rows(trace.tasks, start)
    print_table(["CAPABILITY", "STATUS", "AT", "QUEUED", "RAN", "ATTEMPTS", "AGENT", "TASK"], rows, empty="")
    if trace.usage:
        out.print("\n" + printable(f"Used in all: {usage_in_words(trace.usage)}"))
    for task in trace.tasks:
        error = task.error and f"{task.error.code}: {task.error.message}".removesuffix(": ")
        if notes := [note for note in (error, task.waiting) if note]:
            out.print("\n" + printable(f"{task.capability} {task.task_id}"), style="bold")
            for note in notes:
                out.print(f"  {printable(note)}")
    if left_out := trace.total - len(trace.tasks):
        err.print(f"{left_out:,} more tasks are not shown. Raise --limit to see them.")
    if trace.note:
        err.print(trace.note, style="yellow")


def _rows(tasks: list[TracedTask], start: datetime) -> Iterator[tuple[object, ...]]:
    """Below each task stands what has happened within it, and then its children."""
    from reach_mq.history.traces import duration

    def at(moment: datetime) -> str:
        return f"+{duration(max(0, (moment - start).total_seconds()) * 1000)}"

    for task, branch, below in zip(tasks, _branches(tasks), [*tasks[1:], None], strict=True):
        name = task.capability + (f" [{task.step}]" if task.step else "")
        yield (
            branch + name,
            task.status + (" (replayed)" if task.replayed else ""),
            at(task.created_at),
            duration(task.queue_ms),
            duration(task.runtime_ms),
            task.attempts,
            task.agent,
            task.task_id,
        )
        trunk = branch.replace("├─", "│ ").replace("└─", "  ")
        trunk += "│  " if below and below.depth > task.depth else "   "
        for each in task.timeline:
            status = (each.status or "") + (f" ({each.code:.40})" if each.code else "")
            ran = duration(each.runtime_ms) if each.status else ""
            yield (
                f"{trunk}· {each.label:.80}",
                status,
                at(each.began),
                "",
                ran,
                "",
                "",
                "",
            )


def _branches(tasks: list[TracedTask]) -> list[str]:
    """The lines of the tree. From the bottom up, it is known which levels go on below."""
    branches: list[str] = []
    goes_on: set[int] = set()
    for task in reversed(tasks):
        trunk = "".join("│  " if level in goes_on else "   " for level in range(1, task.depth))
        branches.append(trunk + ("├─ " if task.depth in goes_on else "└─ ") if task.depth else "")
        goes_on = {level for level in goes_on if level < task.depth} | {task.depth}
    return branches[::-1]
