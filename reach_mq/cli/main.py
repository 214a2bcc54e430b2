"""The entry point of `reach`."""

from __future__ import annotations

import io
import sys

from reach_mq.cli.startup import lasting_imports


def main() -> None:
    with lasting_imports():
        from reach_mq.cli.app import app
        from reach_mq.cli.common import report
        from reach_mq.protocol.errors import ReachError

    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        app(prog_name="reach")
    except ReachError as error:
        sys.exit(report(error))
