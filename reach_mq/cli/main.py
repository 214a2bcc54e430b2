"""The entry point of `reach`."""

from __future__ import annotations

import io
import sys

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


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        app(prog_name="reach")
    except ReachError as error:
        sys.exit(report(error))
