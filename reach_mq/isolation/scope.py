"""A handler's context across the channel: `ChildScope` in the child calls `ScopeReceiver` in the worker."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import AsyncIterator
from functools import partial
from typing import Any, cast

from reach_mq.agents.budget import Spender
from reach_mq.agents.context import Scope
from reach_mq.agents.journal import Journal, current_step
from reach_mq.agents.policy import Policy
from reach_mq.agents.reports import progress_data
from reach_mq.agents.results import sendable
from reach_mq.agents.steps import Steps
from reach_mq.client.requests import attach_files_in_time, build_request, signal_data
from reach_mq.client.task import Task
from reach_mq.directory.views import Capability
from reach_mq.files.storage import Storage
from reach_mq.isolation.channel import Channel
from reach_mq.isolation.errors import Stopped
from reach_mq.isolation.logs import LogReceiver
from reach_mq.protocol.errors import ConfigError
from reach_mq.protocol.messages import Reply, Request, Status, TaskError, Update, Wait, with_storage

_reader_numbers = itertools.count()


class ChildScope:
    """The `Scope` of one attempt, and its `Calls`. It sends plain data, so the worker needs no class of the user's."""

    def __init__(
        self, channel: Channel, request: Request, storage: Storage, state: Any, policy: Policy
    ) -> None:
        self._channel, self.request, self._storage, self.state = channel, request, storage, state
        self._limit = storage.max_message_bytes
        self.cancelled = self.suspending = self.cleaning_up = False
        journal = cast(Journal, _Journal(self))
        self.steps = Steps(journal, policy, self._limit, asyncio.to_thread) if policy.durable else None
        # A thread that the handler has left behind must not speak for the next task of this process.
        self.ended = False

    @property
    def children(self) -> ChildScope:
        return self

    @property
    def spender(self) -> Spender:
        return cast(Spender, _Spender(self))

    def progress(self, fraction: float | None, message: str | None) -> None:
        data = progress_data(fraction, message, self._limit)
        if not self.ended:
            self._channel.tell("progress", data["fraction"], data["message"])

    def emit(self, chunk: Any) -> None:
        data = sendable(chunk, "chunk", self._limit)
        if not self.ended:
            self._channel.tell("emit", data, current_step.get())

    async def let_updates_leave(self) -> None:
        if not self.ended:
            await self.ask("let_updates_leave")

    async def call(self, capability: str, params: Any, **options: Any) -> Reply:
        try:
            params = await self.plain(capability, params, options.get("timeout"))
        except TaskError as error:
            return error.reply
        return self.with_storage(await self.ask("call", capability, params, options))

    def with_storage(self, reply: Reply) -> Reply:
        return with_storage(reply, self._storage)

    async def signal_data(self, data: Any) -> Any:
        return await signal_data(data, self._storage)

    async def submit(self, capability: str, params: Any, **options: Any) -> Task:
        if "transaction" in options:
            raise ConfigError(
                "An isolated handler's `ctx` cannot reach a transaction. Submit with a `SyncClient`."
            )
        params = await self.plain(capability, params, options.get("expires"))
        task_id = await self.ask("submit", capability, params, options)
        return _Submitted(self, task_id)

    async def discover(self, prefix: str) -> list[Capability]:
        capabilities: list[Capability] = await self.ask("discover", prefix)
        return capabilities

    async def within_reach(self) -> list[Capability]:
        capabilities: list[Capability] = await self.ask("within_reach")
        return capabilities

    async def ask(self, method: str, *arguments: Any) -> Any:
        if self.ended:
            raise ConfigError(
                "This context's attempt has ended. Use a context only until its handler returns."
            )
        try:
            return await self._channel.ask("within", current_step.get(), method, arguments)
        except Stopped as stop:
            self.cancelled, self.suspending = True, stop.args[0]
            raise asyncio.CancelledError from None

    async def plain(self, capability: str, params: Any, timeout: float | None = None) -> dict[str, Any]:
        """Raises `TaskError` for params that cannot be sent. Files are uploaded here, where their content is."""
        request = build_request(
            capability, params, limit=self._limit, timeout=timeout, trace_id=self.request.trace_id
        )
        await attach_files_in_time(request, self._storage)
        return request.params


class _Journal:
    """Each method of a `Journal` is asked of the worker. Only params and replies need more than that."""

    def __init__(self, scope: ChildScope) -> None:
        self._scope = scope

    def __getattr__(self, method: str) -> Any:
        return partial(self._scope.ask, "journal", method)

    async def join(self, task_ids: list[str]) -> list[Reply]:
        return [
            self._scope.with_storage(reply) for reply in await self._scope.ask("journal", "join", task_ids)
        ]

    async def open_stream(self, capability: str, params: Any, options: dict[str, Any]) -> Any:
        params = await self._scope.plain(capability, params, options.get("timeout"))
        return await self._scope.ask("journal", "open_stream", capability, params, options)

    async def on_failure(self, name: str, capability: str, params: Any) -> None:
        params = await self._scope.plain(capability, params)
        await self._scope.ask("journal", "on_failure", name, capability, params)


class _Spender:
    def __init__(self, scope: ChildScope) -> None:
        self._scope = scope

    def __getattr__(self, method: str) -> Any:
        return partial(self._scope.ask, "spender", method)


class _Submitted(Task):
    def __init__(self, scope: ChildScope, task_id: str) -> None:
        super().__init__(task_id, tracker := _Tracker(scope, task_id))
        self._result = tracker.result

    async def result(self, timeout: float | None = None) -> Reply:
        return await self._result(timeout)  # the worker must know of it, or it might suspend the handler


class _Tracker:
    """Follows a submitted task through the worker, which has the real `Task`."""

    def __init__(self, scope: ChildScope, task_id: str) -> None:
        self._scope, self._task_id = scope, task_id

    async def status(self) -> Status:
        return Status(await self._scope.ask("task_status", self._task_id))

    async def result(self, timeout: float | None = None) -> Reply:
        return self._scope.with_storage(await self._scope.ask("task_result", self._task_id, timeout))

    async def signal(self, name: str, data: Any) -> None:
        await self._scope.ask("signal_task", self._task_id, name, await self._scope.signal_data(data))

    async def waits(self) -> list[Wait]:
        return list(await self._scope.ask("task_waits", self._task_id))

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

    def emit(self, chunk: Any, step: str | None) -> None:
        within = current_step.set(step)
        try:
            self._scope.emit(chunk)
        finally:
            current_step.reset(within)

    async def within(self, step: str | None, method: str, arguments: tuple[Any, ...]) -> Any:
        current_step.set(step)
        try:
            return await getattr(self, method)(*arguments)
        except asyncio.CancelledError:
            if self._scope.steps and self._scope.cancelled:
                raise Stopped(self._scope.suspending) from None
            raise

    async def spender(self, method: str, *arguments: Any) -> Any:
        return await getattr(self._scope.spender, method)(*arguments)

    async def journal(self, method: str, *arguments: Any) -> Any:
        assert self._scope.steps
        return await getattr(self._scope.steps.journal, method)(*arguments)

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

    async def within_reach(self) -> list[Capability]:
        return await self._scope.children.within_reach()

    async def task_status(self, task_id: str) -> Status:
        return await self._submitted[task_id].status()

    async def task_result(self, task_id: str, timeout: float | None) -> Reply:
        return await self._submitted[task_id].result(timeout)

    async def signal_task(self, task_id: str, name: str, data: Any) -> None:
        await self._submitted[task_id].signal(name, data)

    async def task_waits(self, task_id: str) -> list[Wait]:
        return await self._submitted[task_id].waits()

    async def cancel_task(self, task_id: str) -> Status:
        return await self._submitted[task_id].cancel()

    async def next_update(self, reader: int, task_id: str, after: int) -> Update | None:
        if reader not in self._readers:
            self._readers[reader] = self._submitted[task_id].updates(after)
        return await anext(self._readers[reader], None)

    async def stop_reading(self, reader: int) -> None:
        # asyncio closes an async generator once nothing refers to it.
        self._readers.pop(reader, None)
