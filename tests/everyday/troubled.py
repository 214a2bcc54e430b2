"""Handlers that hang, hold the GIL or grow. Their runs go into the journal."""

import asyncio
import ctypes
import os
import re
import threading
import time
from pathlib import Path

from reach_mq import Agent, Context, SyncContext
from tests.faults import subject
from tests.faults.subject import journal

agent = Agent("troubled")
kept = []


def wait_for_nothing():
    threading.Event().wait()


def hang(ctx: SyncContext) -> None:
    with journal.run(ctx):
        wait_for_nothing()


async def hang_in_a_thread(ctx: Context) -> None:
    with journal.run(ctx):
        await asyncio.to_thread(wait_for_nothing)


async def hang_on_the_loop(ctx: Context) -> None:
    hang(ctx)


def hold(ctx: SyncContext, seconds: int = 0, gate: str = "") -> str:
    """Holds the GIL once the file `gate` is there: asleep for `seconds`, or else computing for good."""
    with journal.run(ctx) as run:
        while gate and not Path(gate).exists():
            time.sleep(0.02)
        if seconds:
            ctypes.PyDLL(None).sleep(seconds)
        else:
            re.fullmatch(r"(a+)+", "a" * 80 + "b")
        return run


async def hold_in_a_thread(ctx: Context, seconds: int = 0) -> str:
    return await asyncio.to_thread(hold, ctx, seconds)


async def hold_on_the_loop(ctx: Context, seconds: int = 0) -> str:
    return hold(ctx, seconds)


def grow(mebibytes: int) -> int:
    kept.append(b"x" * (mebibytes * 2**20))
    return os.getpid()


HANGING = {"timeout": 0.5, "concurrency": 2}
CAPABILITIES = {
    **subject.CAPABILITIES,
    "hang": (hang, HANGING),
    "hang_in_a_thread": (hang_in_a_thread, HANGING),
    "hang_on_the_loop": (hang_on_the_loop, HANGING),
    "slow_single": (subject.thread, {"concurrency": 1}),
    "brief": (subject.thread, {"timeout": 3, "backoff": 0}),
    "hold": (hold, {}),
    "overstay": (hold, {"timeout": 3}),
    "overstay_charge": (hold, {"timeout": 3, "repeatable": False}),
    "overstay_in_a_thread": (hold_in_a_thread, {"timeout": 3}),
    "overstay_on_the_loop": (hold_on_the_loop, {"timeout": 3}),
    "grow": (grow, {}),
}
for name in os.environ.get("SERVE", "").split():
    function, options = CAPABILITIES[name]
    agent.capability(name, **options)(function)
