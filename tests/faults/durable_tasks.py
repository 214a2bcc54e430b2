"""The durable tasks of the chaos run, and what their caller does to them: it signals some and cancels others."""

import asyncio
import random
import time
from functools import partial

from reach_mq import ReachError, Status

CAPABILITIES = ["chaos.durable", "chaos.child", "chaos.undo"]
# As `plan.KINDS`. The comments say what the seconds are for.
KINDS = {
    "steps": (2, "chaos.durable", 0, 0.4),  # a step
    "sleep": (1, "chaos.durable", 1.2, 3),  # the sleep
    "pay": (1, "chaos.durable", 0, 0.6),  # an unrepeatable step, here and in the next three
    "pay_retried": (1, "chaos.durable", 0, 0.6),
    "pay_by_wallet": (1, "chaos.durable", 0, 0.6),
    "pay_declined": (0.5, "chaos.durable", 0, 0.6),
    "wait_early": (1, "chaos.durable", 0, 0),
    "wait_late": (1.5, "chaos.durable", 0, 2.5),  # from the opening of the wait to its signal
    "race": (1.5, "chaos.durable", 0.5, 3),  # the timeout of the wait
    "parent": (1, "chaos.durable", 0, 3),  # the child's sleep
    "book": (0.5, "chaos.durable", 0, 2),  # the sleep after the bookings, here and in the next
    "book_failed": (1, "chaos.durable", 0, 2),
    "book_cancelled": (1, "chaos.durable", 0, 2.5),  # from the start to the cancel
}
RACE_MARGIN = 0.05  # a signal is aimed at its wait's timeout, give or take so many seconds
POLL = 0.2


async def attend(handle, task, journal):
    """Do what a task of this kind needs from its caller, if anything."""
    kind, note = task["kind"], partial(journal.write, task=task["task"], key=task["key"])
    if kind == "wait_late":
        await _open_wait(handle)
        await asyncio.sleep(task["seconds"])
    elif kind == "race" and (wait := await _open_wait(handle)):
        margin = random.Random(task["seconds"]).uniform(-RACE_MARGIN, RACE_MARGIN)
        await asyncio.sleep(wait.until.timestamp() + margin - time.time())
    if kind in ("wait_early", "wait_late", "race"):
        await _signal(handle, f"for {task['key']}", note)
    elif kind == "book_cancelled":
        while await _through_outages(handle.status) is Status.QUEUED:
            await asyncio.sleep(POLL)
        await asyncio.sleep(task["seconds"])
        note("cancelling")
        await _through_outages(handle.cancel)


async def _signal(handle, data, note):
    try:
        await _through_outages(partial(handle.signal, "answer", data), partial(note, "signal_repeated"))
    except ReachError as error:
        note("signalled", data=data, answer=error.code)
    else:
        note("signalled", data=data, answer="accepted")


async def _open_wait(handle):
    """None if the task has ended first, as after a timeout, or as one that repeats a key."""
    while not (waits := await _through_outages(handle.waits)):
        if (await _through_outages(handle.status)).ended:
            return None
        await asyncio.sleep(POLL)
    return waits[0]


async def _through_outages(action, on_outage=lambda: None):
    while True:
        try:
            return await action()
        except ReachError as error:
            if error.code != "unavailable":
                raise
        on_outage()
        await asyncio.sleep(0.5)
