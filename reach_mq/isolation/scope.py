"""A handler's context across the channel: `ChildScope` in the child calls `ScopeReceiver` in the worker."""

from __future__ import annotations

import itertools
from collections.abc import AsyncIterator
from typing import Any

from reach_mq.agents.context import Scope
from reach_mq.agents.reports import progress_data
from reach_mq.agents.results import sendable
from reach_mq.client.requests import attach_files_in_time, build_request
from reach_mq.client.task import Task
from reach_mq.directory.views import Capability
from reach_mq.files.storage import Storage
from reach_mq.isolation.channel import Channel
from reach_mq.isolation.logs import LogReceiver
from reach_mq.protocol.errors import ConfigError
from reach_mq.protocol.messages import Reply, Request, Status, TaskError, Update, with_storage

_reader_numbers = itertools.count()


class ChildScope:
    """The `Scope` of one attempt, and its `Calls`. It sends plain data, so the worker needs no class of the user's."""

    def __init__(self, channel: Channel, request: Request, storage: Storage, state: Any) -> None:
        self._channel, self.request, self._storage, self.state = channel, request, storage, state
        self._limit = storage.max_message_bytes
        self.cancelled = False
        # A thread that the handler has left behind must not speak for the next task of this process.
        self.ended = False

    @property
    def children(self) -> ChildScope:
        return self

    def progress(self, fraction: float | None, message: str | None) -> None:
        data = progress_data(fraction, message, self._limit)
        if not self.ended:
            self._channel.tell("progress", data["fraction"], data["message"])

    def emit(self, chunk: Any) -> None:
        data = sendable(chunk, "chunk", self._limit)
        if not self.ended:
            self._channel.tell("emit", data)

    async def let_updates_leave(self) -> None:
        if not self.ended:
            await self.ask("let_updates_leave")

    async def call(self, capability: str, params: Any, **options: Any) -> Reply:
        try:
            params = await self._plain(capability, params, options.get("timeout"))
        except TaskError as error:
            return error.reply
        return with_storage(await self.ask("call", capability, params, options), self._storage)

    async def submit(self, capability: str, params: Any, **options: Any) -> Task:
        params = await self._plain(capability, params)
        task_id = await self.ask("submit", capability, params, options)
        return Task(task_id, _Tracker(self, task_id))

    async def discover(self, prefix: str) -> list[Capability]:
        capabilities: list[Capability] = await self.ask("discover", prefix)
        return capabilities

    async def ask(self, method: str, *arguments: Any) -> Any:
        if self.ended:
            raise ConfigError(
                "This context's attempt has ended. Use a context only until its handler returns."
            )
        return await self._channel.ask(method, *arguments)

    async def _plain(self, capability: str, params: Any, timeout: float | None = None) -> dict[str, Any]:
        """Raises `TaskError` for params that cannot be sent. Files are uploaded here, where their content is."""
        request = build_request(
            capability, params, limit=self._limit, timeout=timeout, trace_id=self.request.trace_id
        )
        await attach_files_in_time(request, self._storage)
        return request.params


class _Tracker:
    """Follows a submitted task through the worker, which has the real `Task`."""

    def __init__(self, scope: ChildScope, task_id: str) -> None:
        self._scope, self._task_id = scope, task_id

    async def status(self) -> Status:
        return Status(await self._scope.ask("task_status", self._task_id))

    async def result(self) -> Reply:
        reply: Reply = await self._scope.ask("task_result", self._task_id)
        return reply

    async def cancel(self) -> Status:
        return Status(await self._scope.ask("cancel_task", self._task_id))

    async def updates(self, after: int) -> AsyncIterator[Update]:
        reader = next(_reader_numbers)
        try:
            while update := await self._scope.ask("next_update", reader, self._task_id, after):
                yield update
        finally:
            if not self._scope.ended:
                await self._scope.ask("stop_reading", reader)


class ScopeReceiver(LogReceiver):
    """Does in the worker, with the attempt's real scope, what the child asks for."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._submitted: dict[str, Task] = {}
        self._readers: dict[int, AsyncIterator[Update]] = {}

    def progress(self, fraction: float | None, message: str | None) -> None:
        self._scope.progress(fraction, message)

    def emit(self, chunk: Any) -> None:
        self._scope.emit(chunk)

    async def let_updates_leave(self) -> None:
        await self._scope.let_updates_leave()

    async def call(self, capability: str, params: Any, options: dict[str, Any]) -> Reply:
        return await self._scope.children.call(capability, params, **options)

    async def submit(self, capability: str, params: Any, options: dict[str, Any]) -> str:
        task = await self._scope.children.submit(capability, params, **options)
        self._submitted[task.id] = task
        return task.id

    async def discover(self, prefix: str) -> list[Capability]:
        return await self._scope.children.discover(prefix)

    async def task_status(self, task_id: str) -> Status:
        return await self._submitted[task_id].status()

    async def task_result(self, task_id: str) -> Reply:
        return await self._submitted[task_id].result()

    async def cancel_task(self, task_id: str) -> Status:
        return await self._submitted[task_id].cancel()

    async def next_update(self, reader: int, task_id: str, after: int) -> Update | None:
        if reader not in self._readers:
            self._readers[reader] = self._submitted[task_id].updates(after)
        return await anext(self._readers[reader], None)

    async def stop_reading(self, reader: int) -> None:
        # asyncio closes an async generator once nothing refers to it.
        self._readers.pop(reader, None)
