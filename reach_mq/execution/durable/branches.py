"""Tells whether the asyncio tasks of a handler do nothing but wait for what its journal will give them.

asyncio has no public way to ask what a task waits for. Whatever is not recognised here counts as work, so a
change in asyncio could keep a handler from being suspended, but could not cut its work short.
"""

from __future__ import annotations

import asyncio
from collections.abc import Container, Iterable
from enum import IntEnum
from typing import Any

from reach_mq.execution.frames import frames_of, module_of

Task = asyncio.Task[Any]
# A handler's first call may open a connection, whose tasks are then taken for the handler's.
OUR_CONNECTIONS = ("aiormq", "aio_pika", "reach_mq.transport", "reach_mq.store", "redis")


class Doing(IntEnum):
    NOTHING = 0
    QUEUEING = 1  # for a lock, a queue or an event, which another branch may be about to free, or anyone else
    WORK = 2


def survey(main: Task, tasks: Iterable[Task], blocked: Container[object]) -> tuple[Doing, Doing]:
    """What the handler does, with all the tasks that it awaits, and what its other `tasks` do.

    `blocked` has the futures by which they wait for the journal.
    """
    ours = {main, *tasks}
    seen: set[asyncio.Future[Any]] = set()

    def most(start: list[asyncio.Future[Any]]) -> Doing:
        found = Doing.NOTHING
        while start and found is not Doing.WORK:
            if (each := start.pop()) not in seen and not each.done() and each not in blocked:
                seen.add(each)
                doing, awaited = _look_at(each, ours, blocked)
                found = max(found, doing)
                start += awaited
        return found

    return most([main]), most([task for task in ours if not _keeps_a_connection(task)])


def _look_at(
    future: asyncio.Future[Any], ours: set[Task], blocked: Container[object]
) -> tuple[Doing, list[asyncio.Future[Any]]]:
    """What it does itself, and the futures that it awaits."""
    if (gathered := getattr(future, "_children", None)) is not None:
        return Doing.NOTHING, list(gathered)
    waiter = getattr(future, "_fut_waiter", None) if future in ours else None
    if waiter is None or waiter.done() or not isinstance(future, asyncio.Task):
        return Doing.WORK, []
    if waiter in blocked or isinstance(waiter, asyncio.Task) or hasattr(waiter, "_children"):
        return Doing.NOTHING, [waiter]
    *_, frame = None, *frames_of(future)
    module = frame.f_globals.get("__name__") if frame else None
    if frame and module == "asyncio.taskgroups":
        return Doing.NOTHING, list(getattr(frame.f_locals.get("self"), "_tasks", [waiter]))
    in_wait = frame and module == "asyncio.tasks" and frame.f_code.co_name == "_wait"
    if frame and in_wait and frame.f_locals.get("timeout", 0) is None:
        return Doing.NOTHING, list(frame.f_locals.get("fs", [waiter]))
    return Doing.QUEUEING if module in ("asyncio.locks", "asyncio.queues") else Doing.WORK, []


def _keeps_a_connection(task: Task) -> bool:
    return module_of(task).startswith(OUR_CONNECTIONS)
