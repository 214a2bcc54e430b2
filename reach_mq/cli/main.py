"""The entry point of `reach`."""

from __future__ import annotations

import io
import sys
from typing import Annotated

import typer

from reach_mq.cli import (
    broker,
    check,
    controls,
    dead,
    demo,
    fleet,
    mcp,
    produce,
    semantic,
    serve,
    tasks,
    trace,
    worker,
)
from reach_mq.cli.common import report
from reach_mq.protocol.errors import ReachError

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
    trace,
    fleet,
    dead,
    controls,
    check,
    semantic,
    serve,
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


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        app(prog_name="reach")
    except ReachError as error:
        sys.exit(report(error))
