"""`reach dead`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from reach_mq.cli.common import Json, Url, ago, err, out, print_json, print_table, with_fabric
from reach_mq.protocol.errors import ConfigError, ReachError

if TYPE_CHECKING:
    from reach_mq.admin.dead import Handled

app = typer.Typer()
group = typer.Typer(help="Read, replay and purge dead letters.", no_args_is_help=True)
app.add_typer(group, name="dead")

Ids = Annotated[list[str] | None, typer.Argument(metavar="ID", help="Task ids, from `reach dead list`.")]
All = Annotated[bool, typer.Option("--all", help="Take every dead letter. --capability narrows it.")]
Only = Annotated[str | None, typer.Option("--capability", help="Only the dead letters of this capability.")]


@group.command("list")
def list_letters(
    capability: Annotated[str | None, typer.Argument(metavar="CAP", help="The same as --capability.")] = None,
    only: Only = None,
    limit: Annotated[int, typer.Option(min=1, help="Show at most this many.")] = 1000,
    url: Url = None,
    json: Json = False,
) -> None:
    """List dead letters, with the key and reason of each."""
    from reach_mq.admin.dead import letters

    if capability and only and capability != only:
        raise ConfigError(f"Give one capability, not both `{capability:.120}` and `{only:.120}`.")
    found = with_fabric(url, lambda fabric: letters(fabric, capability=capability or only, limit=limit))
    if len(found) == limit:
        err.print(f"Only the first {limit} are shown. See --limit.")
    if json:
        return print_json([letter.model_dump(exclude={"body", "encoding"}) for letter in found])
    return print_table(
        ["TASK", "CAPABILITY", "KEY", "SINCE", "CODE", "REASON"],
        [
            (
                d.task_id,
                d.capability,
                d.idempotency_key,
                d.dead_at and ago(d.dead_at),
                d.error.code,
                " ".join(d.error.message.split())[:100],
            )
            for d in found
        ],
        empty="No dead letters.",
    )


@group.command()
def show(
    ids: Ids = None, every: All = False, capability: Only = None, url: Url = None, json: Json = False
) -> None:
    """Show dead letters whole, with their params."""
    from reach_mq.admin.dead import letters, params_of

    wanted = _chosen(ids, every)
    found = with_fabric(url, lambda fabric: letters(fabric, capability=capability, ids=wanted, bodies=True))
    shown = [letter.model_dump(mode="json") | {"params": params_of(letter)} for letter in found]
    print_json(shown, indent=None if json else 2)
    if missing := set(wanted or ()) - {letter.task_id for letter in found}:
        raise ReachError(
            "task_not_found", f"No dead letter `{min(missing)}`. `reach dead list` shows what there is."
        )


@group.command()
def replay(
    ids: Ids = None,
    every: All = False,
    capability: Only = None,
    force: Annotated[
        bool, typer.Option("--force", help="Even if it may already have had its effect.")
    ] = False,
    url: Url = None,
    json: Json = False,
) -> None:
    """Run dead tasks again, and print the new ids.

    Each is a new task with the same key and trace.
    """
    from reach_mq.admin import dead

    wanted = _chosen(ids, every)
    _report(
        with_fabric(url, lambda fabric: dead.replay(fabric, wanted, capability=capability, force=force)), json
    )


@group.command()
def purge(
    ids: Ids = None, every: All = False, capability: Only = None, url: Url = None, json: Json = False
) -> None:
    """Delete dead letters for good."""
    from reach_mq.admin import dead

    wanted = _chosen(ids, every)
    _report(with_fabric(url, lambda fabric: dead.purge(fabric, wanted, capability=capability)), json)


def _chosen(ids: list[str] | None, every: bool) -> list[str] | None:
    if ids and every:
        raise ConfigError("Give task ids or --all, not both.")
    if not ids and not every:
        raise ConfigError("Say which dead letters: give task ids from `reach dead list`, or --all.")
    return ids or None


def _report(handled: list[Handled], json: bool) -> None:
    if json:
        print_json(handled)
    elif not handled:
        err.print("No dead letters.")
    for one in () if json else handled:
        if one.reason:
            err.print(f"{one.task_id}: {one.reason}", style="red")
        elif one.new_task_id:
            was = "replayed" if one.outcome == "replayed" else "was already replayed"
            err.print(f"{one.task_id} {was} as {one.new_task_id}")
            print(one.new_task_id, flush=True)  # alone on stdout, for `reach task $(...)`
        else:
            out.print(f"{one.task_id} {one.outcome}")
    raise typer.Exit(int(any(one.reason for one in handled)))
