"""Reads a task's updates as a stream of chunks."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

from reach_mq.background import Clock
from reach_mq.client.backend import Tracker
from reach_mq.client.task import Task
from reach_mq.protocol.aliases import reader_for
from reach_mq.protocol.messages import Request, Status, TaskError, Update, Wait, error_reply

T = TypeVar("T")
OnRewind = Callable[[int], object]
OnWait = Callable[[Wait], object]


class Notice(NamedTuple):
    """A callback that is due between two chunks. It is called where the chunks are read."""

    function: Callable[[Any], object]
    argument: Any


@runtime_checkable
class _KeepsUpdates(Protocol):
    def take_updates(self) -> AsyncIterator[Update]: ...


def take_updates(tracker: Tracker) -> AsyncIterator[Update]:
    """All updates, for a task's only reader. A tracker that keeps them lets go of those that were read."""
    return tracker.take_updates() if isinstance(tracker, _KeepsUpdates) else tracker.updates(0)


async def chunks(
    task: Task,
    request: Request,
    now: Clock,
    on_rewind: OnRewind | None,
    on_wait: OnWait | None,
) -> AsyncGenerator[Any]:
    """The task's chunks, and `Notice`s. Raises `TaskError` unless they all stand, and it succeeds in time."""
    reading = _Reading(request, now)
    updates = take_updates(task._tracker)
    seq = 0
    while update := await reading.in_time(anext(updates, None)):
        reading.durable |= bool(update.durable)
        reading.check_attempt(update.attempt)
        seq += 1
        if update.seq != seq:
            # A stale 0.1.0 worker's update took the place of one of this attempt. Only the reply has the rest.
            break
        if update.kind == "chunk":
            reading.seen, reading.attempt = reading.seen + 1, update.attempt
            yield update.data
        elif update.kind == "rewind":
            if not on_rewind:
                raise reading.started_over(" Or pass `on_rewind`, to go on from the chunks that stand.")
            reading.seen = update.data
            yield Notice(on_rewind, update.data)
        elif update.kind == "wait" and on_wait:
            yield Notice(on_wait, reader_for(Wait).validate_python(update.data))
    for chunk in await reading.rest(task):
        yield chunk


class _Reading:
    def __init__(self, request: Request, now: Clock) -> None:
        self._request, self._now = request, now
        self.seen = self.attempt = 0
        self.durable = False
        # The keys of a task's children follow from its own. Under a new key they would all run again.
        self._again = (
            f"Stream it again with the idempotency key `{request.key}`, "
            "so that nothing that has succeeded is repeated."
        )

    async def in_time(self, step: Awaitable[T]) -> T:
        # A second late, so that the worker's own word comes first. What has arrived is never overdue.
        left = self._request.seconds_left(self._now)
        try:
            async with asyncio.timeout(None if left is None else left + 1):
                return await step
        except TimeoutError:
            message = f"The stream did not end by the deadline. {self._again}"
            raise self._broken("timeout", message, Status.TIMEOUT) from None

    def check_attempt(self, attempt: int) -> None:
        if self.seen and attempt != self.attempt and not self.durable:
            raise self.started_over()

    def started_over(self, hint: str = "") -> TaskError:
        message = f"The task started over, so the chunks so far are void. {self._again}{hint}"
        return self._broken("restarted", message)

    async def rest(self, task: Task) -> list[Any]:
        """What only the reply has."""
        reply = await self.in_time(task.result())
        result = reply.unwrap()
        self.check_attempt(reply.attempts)
        if reply.streamed:
            return list(result[self.seen :])  # all of them, if the reply is an earlier task's
        if reply.chunks > self.seen and not reply.replayed:
            raise self._broken(
                "unavailable",
                f"The task succeeded, but only {self.seen} of {reply.chunks} chunks arrived. A call with the "
                f"idempotency key `{self._request.key}` gives its result, and runs nothing again.",
            )
        return [result] if not self.seen and result is not None else []

    def _broken(self, code: str, message: str, status: Status = Status.FAILED) -> TaskError:
        return TaskError(error_reply(self._request, status, code, message, {"final": False}))
