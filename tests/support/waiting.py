"""Wait on a condition, not for a time."""

import asyncio
import inspect
import time

INTERVAL = 0.05


async def eventually(predicate, timeout=30):
    """Call `predicate`, sync or async, until it returns something true, and return that."""
    deadline = time.monotonic() + timeout
    while True:
        value = predicate()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        _give_up_after(deadline, predicate, value)
        await asyncio.sleep(INTERVAL)


def eventually_sync(predicate, timeout=30):
    """The blocking twin of `eventually`."""
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        _give_up_after(deadline, predicate, value)
        time.sleep(INTERVAL)
    if inspect.isawaitable(value):
        raise TypeError("An async predicate needs `await eventually(...)`.")
    return value


def _give_up_after(deadline, predicate, value):
    if time.monotonic() > deadline:
        raise AssertionError(f"Timed out waiting for {predicate!r}, which last returned {value!r}")
