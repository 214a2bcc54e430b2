"""Tells from outside a frozen process which of its attempts may hold the GIL.

A thread that waits for the GIL wakes every few milliseconds to ask for it, and Linux counts those wake-ups. The
holder does not wait so: it computes, or sleeps in one long call. Elsewhere no thread can be ruled out.
"""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import NamedTuple

import psutil

from reach_mq.cli.board import Row

SAMPLE_SECONDS = 0.5
# Python asks for the GIL 200 times a second, and a crowded machine gives far fewer turns.
WAKE_UPS_OF_A_WAITER = 3


class Activity(NamedTuple):
    wake_ups: int
    computes: bool


async def possible_holders(pid: int, rows: list[Row]) -> list[Row]:
    """Empty if the holder works for no attempt that we know of."""
    # An `async def` runs on the event loop, whose thread has the id of the process.
    threads = {row.task_id: [*row.threads, pid] if row.is_async else row.threads for row in rows}
    if not psutil.LINUX:
        return [row for row in rows if row.threads] or [row for row in rows if row.is_async]
    holders = await _likeliest_holders({each for ids in threads.values() for each in ids})
    return [row for row in rows if holders.intersection(threads[row.task_id])]


async def _likeliest_holders(threads: set[int]) -> set[int]:
    before = _activities(threads)
    await asyncio.sleep(SAMPLE_SECONDS)
    after = _activities(threads)
    quiet = {
        thread
        for thread in before.keys() & after.keys()
        if after[thread].wake_ups - before[thread].wake_ups < WAKE_UPS_OF_A_WAITER
    }
    # Most that sleep have let go of the GIL, and wait for an answer. So one that computes is likelier.
    return {thread for thread in quiet if before[thread].computes and after[thread].computes} or quiet


def _activities(threads: set[int]) -> dict[int, Activity]:
    found = {}
    for thread in threads:
        with suppress(psutil.Error):
            view = psutil.Process(thread)  # Linux shows each thread as it does a process
            computes = view.status() == psutil.STATUS_RUNNING
            found[thread] = Activity(view.num_ctx_switches().voluntary, computes)
    return found
