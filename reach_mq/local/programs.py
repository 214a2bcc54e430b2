"""Programs from conda-forge, each fetched once into a folder of its own."""

from __future__ import annotations

import asyncio
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
    with locked(prefix.with_name(f"{prefix.name}.lock")):
        if not (receipt.exists() and receipt.read_bytes() == bytes(prefix)):
            shutil.rmtree(prefix, ignore_errors=True)
            with _outlasting_native_threads():
                asyncio.run(_install(package, version, prefix, downloads, say))
            receipt.write_bytes(bytes(prefix))
            shutil.rmtree(downloads, ignore_errors=True)
    return prefix


@contextmanager
def _outlasting_native_threads() -> Iterator[None]:
    """rattler's thread is still in `call_soon_threadsafe` when we wake. Python crashes if it exits then."""
    before = set(sys._current_frames())
    try:
        yield
    finally:
        while sys._current_frames().keys() - before - _python_threads():
            time.sleep(0.005)


def _python_threads() -> set[int | None]:
    return {each.ident for each in threading.enumerate() if not isinstance(each, threading._DummyThread)}


async def _install(package: str, version: str, prefix: Path, downloads: Path, say: Say | None) -> None:
    from rattler import Gateway, Subdir, VirtualPackage, VirtualPackageOverrides, install, solve
    from rattler.exceptions import GatewayError, InstallerError, IoError, SolverError

    if say:
        say(f"Looking for {package} {version} on conda-forge. This happens once.")
    try:
        records = await solve(
            ["conda-forge"],
            [f"{package} {version}.*"],
            gateway=Gateway(cache_dir=downloads / "index"),
            virtual_packages=VirtualPackage.detect(VirtualPackageOverrides.from_env()),
        )
        if say:
            say(f"Fetching {sum(record.size or 0 for record in records) / 1e6:.0f} MB into {prefix}")
        await install(records, prefix, cache_dir=downloads / "packages", show_progress=say is not None)
    except SolverError as error:
        raise ConfigError(
            f"conda-forge has no build of {package} {version} for this system ({Subdir.current()}). "
            + INSTEAD,
            "unsupported_platform",
        ) from error
    except (GatewayError, InstallerError, IoError) as error:
        raise Unavailable(
            f"Could not fetch {package} from conda-forge: {error}\n"
            f"Check the network and the free disk space, then try again. Or do without it: {INSTEAD}"
        ) from error
