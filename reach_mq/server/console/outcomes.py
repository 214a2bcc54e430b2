"""What a trace came to, and which of its failures had a part in that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from reach_mq.history.traces import TracedTask
from reach_mq.protocol.messages import Status
from reach_mq.protocol.names import replay_id


class Summary(NamedTuple):
    # The tasks at the top, each as its latest replay. The one that was asked for comes first.
    outcomes: list[TracedTask]
    causes: list[TracedTask]  # what still waits, and then the deepest failures
    survived: list[TracedTask]  # failures after which the run went on, or which were replayed
    replays: dict[str, TracedTask]  # by the id of the original
    replayed: dict[str, str]  # the id of each replay's original


def summarise(tasks: Sequence[TracedTask], chosen: str) -> Summary:
    """`tasks` has each parent before its children."""
    by_id = {task.task_id: task for task in tasks}
    replays = {each: by_id[replay_id(each)] for each in by_id if replay_id(each) in by_id}
    top: dict[str, str] = {}
    is_past: dict[str, bool] = {}  # it, or a task above it, has succeeded or has been replayed
    for task in tasks:
        parent = task.parent_id if task.depth else None
        top[task.task_id] = top[parent] if parent else task.task_id
        is_over = task.status is Status.SUCCEEDED or task.task_id in replays
        is_past[task.task_id] = is_over or bool(parent and is_past[parent])
    first = top.get(chosen)
    while first in replays:
        first = replays[first].task_id
    outcomes = [task for task in tasks if not task.depth and task.task_id not in replays]
    outcomes.sort(key=lambda task: (task.task_id != first, task.status is Status.SUCCEEDED))
    troubled = [task for task in tasks if task.status is not Status.SUCCEEDED]
    troubled = [task for task in troubled if task.depth or task.task_id in replays]
    troubled.sort(key=lambda task: (task.status.ended, -task.depth))
    survived = {task.task_id: task for task in troubled if task.status.ended and is_past[task.task_id]}
    return Summary(
        outcomes,
        [task for task in troubled if task.task_id not in survived],
        list(survived.values()),
        replays,
        {replay.task_id: original for original, replay in replays.items()},
    )
