"""All commands of `reach`, in the order of its help."""

from __future__ import annotations

from typing import Annotated

import typer

from reach_mq.cli import (
    broker,
    check,
    controls,
    dead,
    demo,
    durable,
    fleet,
    mcp,
    produce,
    schedules,
    semantic,
    serve,
    store,
    tasks,
    tokens,
    trace,
    usage,
    worker,
)

app = typer.Typer(
    help="A RabbitMQ worker fabric for AI agents.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for module in (
    demo,
    broker,
    worker,
    produce,
    tasks,
    durable,
    trace,
    fleet,
    usage,
    schedules,
    dead,
    controls,
    store,
    check,
    semantic,
    serve,
    tokens,
    mcp,
):
    app.add_typer(module.app)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version  # slow to import

        print(f"reach-mq {version('reach-mq')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit."),
    ] = False,
) -> None:
    pass
