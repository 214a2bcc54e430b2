"""The handle on a submitted task."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from reach_mq.client.backend import Tracker
from reach_mq.protocol.messages import Reply, Status, Update, Wait
from reach_mq.protocol.names import check_step_name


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
        try:
            async with asyncio.timeout(timeout):
                return await self._tracker.result()
        except TimeoutError:
            message = (
                f"Task {self.id} has not ended within {timeout} s. It goes on: wait again, or cancel it."
            )
            raise TimeoutError(message) from None

    async def cancel(self) -> Status:
        """Cancel the task unless it has ended. Gives the resulting status."""
        return await self._tracker.cancel()

    def updates(self, after: int = 0) -> AsyncIterator[Update]:
        """The updates with a `seq` above `after`, until the task ends."""
        return self._tracker.updates(max(after, 0))

    async def signal(self, name: str, data: Any = None) -> None:
        """Answer the `ctx.wait` with this name, now or when it comes. Raises `ReachError` if that is refused."""
        await self._tracker.signal(check_step_name(name, "a signal"), data)

    async def waits(self) -> list[Wait]:
        """What the task and its descendants are waiting to be told."""
        return await self._tracker.waits()
