"""Wait on a condition, not for a time."""

import asyncio
import inspect
import time


def _pause(deadline, timeout, longest=0.2):
    """It looks often at first, and less often in a long wait, where looking would cost more than the work."""
    waited = timeout - (deadline - time.monotonic())
    return min(0.01 + waited / 10, longest)


async def eventually(predicate, timeout=30, longest_pause=0.2):
    """Call `predicate`, sync or async, until it returns something true, and return that."""
    deadline = time.monotonic() + timeout
    while True:
        value = predicate()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        _give_up_after(deadline, predicate, value)
        await asyncio.sleep(_pause(deadline, timeout, longest_pause))


def eventually_sync(predicate, timeout=30):
    """The blocking twin of `eventually`."""
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        _give_up_after(deadline, predicate, value)
        time.sleep(_pause(deadline, timeout))
    if inspect.isawaitable(value):
        raise TypeError("An async predicate needs `await eventually(...)`.")
    return value


async def has_status(task, status):
    return await task.status() is status


def _give_up_after(deadline, predicate, value):
    if time.monotonic() > deadline:
        raise AssertionError(f"Timed out waiting for {predicate!r}, which last returned {value!r}")
