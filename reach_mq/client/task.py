"""The handle on a submitted task."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable
from typing import Any, TypeVar

from reach_mq.client.backend import Tracker
from reach_mq.protocol.errors import TaskError
from reach_mq.protocol.messages import Reply, Request, Status, Update, error_reply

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


async def chunks(task: Task, request: Request) -> AsyncIterator[Any]:
    """The task's chunks. Raises `TaskError` unless they are all of one attempt, and it succeeds in time."""
    seen, attempt = 0, 0

    def broken(code: str, message: str, status: Status = Status.FAILED) -> TaskError:
        return TaskError(error_reply(request, status, code, message, {"final": False}))

    async def in_time(step: Awaitable[T]) -> T:
        # A second late, so that the worker's own word comes first. What has arrived is never overdue.
        left = request.seconds_left()
        try:
            async with asyncio.timeout(None if left is None else left + 1):
                return await step
        except TimeoutError:
            raise broken("timeout", "The stream did not end by the deadline.", Status.TIMEOUT) from None

    started_over = "The task started over, so the chunks so far are void. Stream it again."
    updates = task.updates()
    while update := await in_time(anext(updates, None)):
        if seen and update.attempt != attempt:
            raise broken("restarted", started_over)
        if update.kind == "chunk":
            seen, attempt = seen + 1, update.attempt
            chunk, update.data = update.data, None  # we are its only reader, so it need not be kept
            yield chunk
    reply = await in_time(task.result())
    result = reply.unwrap()
    if seen and reply.attempts != attempt:
        raise broken("restarted", started_over)
    if reply.streamed:
        for chunk in result[seen:]:  # all of them, if the reply is an earlier task's
            yield chunk
    elif reply.chunks > seen and not reply.replayed:
        raise broken(
            "unavailable", f"Only {seen} of {reply.chunks} chunks arrived. `task(id)` has the result."
        )
    elif not seen and result is not None:
        yield result
