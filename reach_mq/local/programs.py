"""Programs from conda-forge, each fetched once into a folder of its own."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from reach_mq.local.files import locked
from reach_mq.protocol.errors import ConfigError, Unavailable

Say = Callable[[str], object]

INSTEAD = (
    "Run `docker compose up rabbitmq` in a checkout of reach-mq, "
    "or install RabbitMQ 3.13 or later yourself and set REACH_URL."
)


def require_unix() -> None:
    if sys.platform == "win32":
        raise ConfigError(f"The local broker needs Linux, macOS or WSL. {INSTEAD}", "unsupported_platform")


def fetch(package: str, version: str, home: Path, say: Say | None = None) -> Path:
    """Return the folder that holds `package` and all it needs. Only with `say` is progress shown."""
    prefix = (home / "programs" / f"{package}-{version}").resolve()
    downloads = prefix.with_name(f"{prefix.name}.downloads")
    # Written last, so an interrupted fetch starts over. It names the prefix because the programs
    # have that path built in: a folder that was moved is fetched again.
    receipt = prefix / "fetched"
    with locked(prefix.with_name(f"{prefix.name}.lock")) as lock:
        if not (receipt.exists() and receipt.read_bytes() == bytes(prefix)):
            shutil.rmtree(prefix, ignore_errors=True)
            _install(package, version, prefix, downloads, lock, say)
            receipt.write_bytes(bytes(prefix))
            shutil.rmtree(downloads, ignore_errors=True)
    return prefix


def _install(package: str, version: str, prefix: Path, downloads: Path, lock: int, say: Say | None) -> None:
    if say:
        say(f"Looking for {package} {version} on conda-forge. This happens once.")
    # The program may have added to its path, as a zipapp does, and rattler may be there.
    path = [os.environ.get("PYTHONPATH"), *sys.path]
    script = Path(__file__).with_name("installer.py")
    with subprocess.Popen(
        [
            sys.executable,
            "-P",
            script,
            f"{package} {version}.*",
            prefix,
            downloads,
            "show" if say else "hide",
        ],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path))},
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        pass_fds=[lock],  # If we are killed, the next fetch must still wait until the installer has gone.
        start_new_session=True,  # Ctrl-C comes to us alone, so the program decides what it means.
    ) as installer:
        try:
            outcome, detail = _await_outcome(installer, prefix, say)
        except BaseException:
            installer.kill()
            installer.wait()
            raise
    if outcome == "no_build":
        raise ConfigError(
            f"conda-forge has no build of {package} {version} for this system ({detail}). {INSTEAD}",
            "unsupported_platform",
        )
    if outcome != "installed":
        raise Unavailable(
            f"Could not fetch {package} from conda-forge: {detail}\n"
            f"Check the network and the free disk space, then try again. Or do without it: {INSTEAD}"
        )


def _await_outcome(installer: subprocess.Popen[bytes], prefix: Path, say: Say | None) -> tuple[str, str]:
    assert installer.stdin and installer.stdout
    for line in installer.stdout:
        try:
            event, detail = json.loads(line)
        except (ValueError, TypeError):
            continue  # Python's start-up can print too, through a `sitecustomize` for example.
        if event != "size":
            return event, detail
        if say:
            say(f"Fetching {detail / 1e6:.0f} MB into {prefix}")
        with suppress(BrokenPipeError):
            installer.stdin.write(b"\n")  # It waits for this before it draws its progress bars.
    return "failed", f"the installer ended with exit code {installer.wait()}"
