"""The handle on a submitted task."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable
from typing import Any, Protocol, TypeVar, runtime_checkable

from reach_mq.background import Clock
from reach_mq.client.backend import Tracker
from reach_mq.protocol.messages import Reply, Request, Status, TaskError, Update, error_reply

T = TypeVar("T")


class Task:
    """A task that can be followed or cancelled, from any process that shares the store."""

    def __init__(self, task_id: str, tracker: Tracker) -> None:
        self.id = task_id
        self._tracker = tracker

    def __repr__(self) -> str:
        return f"Task({self.id!r})"

    async def status(self) -> Status:
        return await self._tracker.status()

    async def result(self, timeout: float | None = None) -> Reply:
        """Wait for the reply. A `TimeoutError` leaves the task running."""
        async with asyncio.timeout(timeout):
            return await self._tracker.result()

    async def cancel(self) -> Status:
        """Cancel the task unless it has ended. Gives the resulting status."""
        return await self._tracker.cancel()

    def updates(self, after: int = 0) -> AsyncIterator[Update]:
        """Progress and chunks with a `seq` above `after`, until the task ends."""
        return self._tracker.updates(max(after, 0))


@runtime_checkable
class _KeepsUpdates(Protocol):
    def take_updates(self) -> AsyncIterator[Update]: ...


def take_updates(tracker: Tracker) -> AsyncIterator[Update]:
    """All updates, for a task's only reader. A tracker that keeps them lets go of those that were read."""
    return tracker.take_updates() if isinstance(tracker, _KeepsUpdates) else tracker.updates(0)


async def chunks(task: Task, request: Request, now: Clock = time.time) -> AsyncIterator[Any]:
    """The task's chunks. Raises `TaskError` unless they are all of one attempt, and it succeeds in time."""
    seen, attempt, seq = 0, 0, 0
    # The keys of a task's children follow from its own. Under a new key they would all run again.
    again = f"Stream it again with the idempotency key `{request.key}`, so that nothing that has succeeded is repeated."

    def broken(code: str, message: str, status: Status = Status.FAILED) -> TaskError:
        return TaskError(error_reply(request, status, code, message, {"final": False}))

    async def in_time(step: Awaitable[T]) -> T:
        # A second late, so that the worker's own word comes first. What has arrived is never overdue.
        left = request.seconds_left(now)
        try:
            async with asyncio.timeout(None if left is None else left + 1):
                return await step
        except TimeoutError:
            message = f"The stream did not end by the deadline. {again}"
            raise broken("timeout", message, Status.TIMEOUT) from None

    started_over = f"The task started over, so the chunks so far are void. {again}"
    updates = take_updates(task._tracker)
    while update := await in_time(anext(updates, None)):
        if seen and update.attempt != attempt:
            raise broken("restarted", started_over)
        seq += 1
        if update.seq != seq:
            # A stale 0.1.0 worker's update took the place of one of this attempt. Only the reply has the rest.
            break
        if update.kind == "chunk":
            seen, attempt = seen + 1, update.attempt
            yield update.data
    reply = await in_time(task.result())
    result = reply.unwrap()
    if seen and reply.attempts != attempt:
        raise broken("restarted", started_over)
    if reply.streamed:
        for chunk in result[seen:]:  # all of them, if the reply is an earlier task's
            yield chunk
    elif reply.chunks > seen and not reply.replayed:
        raise broken(
            "unavailable",
            f"The task succeeded, but only {seen} of {reply.chunks} chunks arrived. "
            f"A call with the idempotency key `{request.key}` gives its result, and runs nothing again.",
        )
    elif not seen and result is not None:
        yield result
