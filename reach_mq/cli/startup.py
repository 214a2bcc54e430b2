"""A quicker start and exit: the garbage collector would spend a quarter of a short command on imports."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_imports() -> Iterator[None]:
    """What is imported here stays until the end, so the collector never searches it."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
