"""What every contender shares: settings (which arrive in the environment) and the handler."""

import asyncio
import json
import mmap
import os
import threading

SETTINGS = json.loads(os.environ["BENCH_SETTINGS"])
URL: str = SETTINGS["url"]
QUEUE: str = SETTINGS["queue"]
WINDOW: int = SETTINGS["window"]  # tasks in flight, and the worker's prefetch
OPTIONS: dict[str, str] = SETTINGS["options"]
STEPS, AT_ONCE = 50, 64  # the steps of a durable run, and the runs that `many_steps` has under way

PAYLOAD = {  # 200 bytes as JSON
    "id": 123456,
    "user": "ada@example.org",
    "tags": ["alpha", "beta", "gamma"],
    "score": 0.875,
    "active": True,
    "text": "x" * 77,
}

# Handled tasks are counted in shared memory (a slot per process), so that
# learning when the queue has drained costs no broker traffic.
with open(SETTINGS["counter"], "r+b") as _file:
    _slots = memoryview(mmap.mmap(_file.fileno(), 0)).cast("Q")
_lock = threading.Lock()


def echo(payload):
    """The handler. Every contender's task must call this exactly once."""
    with _lock:
        _slots[os.getpid() % len(_slots)] += 1
    return payload


def handled() -> int:
    return sum(_slots)


def run(coroutine):
    """Run on uvloop, unless the option loop=asyncio is given."""
    if OPTIONS.get("loop") == "asyncio":
        return asyncio.run(coroutine)
    import uvloop

    return uvloop.run(coroutine)
