"""Installs one package from conda-forge. `programs.py` runs this file as a script.

It has a process of its own because rattler's threads are still inside Python when its work is done, and
Python crashes if it shuts down then. Each line on stdout is a JSON pair of an event and its detail.
"""

from __future__ import annotations

import asyncio
import json
import os
import sys
import threading
import traceback
from pathlib import Path

from rattler import Gateway, Subdir, VirtualPackage, VirtualPackageOverrides, install, solve
from rattler.exceptions import GatewayError, InstallerError, IoError, SolverError

_go_ahead = threading.Event()


def _tell(event: str, detail: object = None) -> None:
    print(json.dumps([event, detail]), flush=True)


def _follow_parent() -> None:
    """The pipe on stdin closes when the parent ends, even by `kill -9`."""
    while os.read(sys.stdin.fileno(), 1):
        _go_ahead.set()
    os._exit(1)


async def _install(spec: str, prefix: Path, downloads: Path, show_progress: bool) -> None:
    try:
        records = await solve(
            ["conda-forge"],
            [spec],
            gateway=Gateway(cache_dir=downloads / "index"),
            virtual_packages=VirtualPackage.detect(VirtualPackageOverrides.from_env()),
        )
        _tell("size", sum(record.size or 0 for record in records))
        _go_ahead.wait()  # The progress bars would overwrite the line that the parent is printing.
        await install(records, prefix, cache_dir=downloads / "packages", show_progress=show_progress)
    except SolverError:
        _tell("no_build", str(Subdir.current()))
    except (GatewayError, InstallerError, IoError) as error:
        _tell("failed", str(error))
    else:
        _tell("installed")


if __name__ == "__main__":
    spec, prefix, downloads, progress = sys.argv[1:]
    threading.Thread(target=_follow_parent, daemon=True).start()
    try:
        asyncio.run(_install(spec, Path(prefix), Path(downloads), progress == "show"))
    except BaseException:  # A panic in rattler is no `Exception`.
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
