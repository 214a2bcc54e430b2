"""Where the shipped folders are, and how two processes take turns with a file."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from reach_mq.protocol.errors import ConfigError


def bundled(name: Literal["workers", "broker_config"]) -> Path:
    """A folder that is inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    for folder in (package / "_bundled" / name, package.parent / name):
        if folder.is_dir():
            return folder
    raise ConfigError(f"This installation has no `{name}` folder. Install reach-mq again.")


@contextmanager
def locked(path: Path) -> Iterator[int]:
    """Wait for sole use of `path`. Gives a file descriptor, and the lock lasts while any process has that open."""
    import fcntl  # absent on Windows, where the rest of the package must still import

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a")
    except OSError as error:
        raise ConfigError(
            f"Cannot write to {path.parent}: {error.strerror}. Set REACH_HOME to a folder of your own."
        ) from None
    with file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file.fileno()
