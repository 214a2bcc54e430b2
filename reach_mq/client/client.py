"""The producer's API."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterable, Mapping
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from reach_mq.client import asking
from reach_mq.client.backend import CAPTURES, Backend, backend_for
from reach_mq.client.mapping import check_map, key_of, windowed
from reach_mq.client.options import CallOptions, MapOptions
from reach_mq.client.remote import Call, check_is_call, result_of, unpacked
from reach_mq.client.requests import build_request
from reach_mq.client.streaming import Notice, OnRewind, OnWait, chunks
from reach_mq.client.task import Task
from reach_mq.client.tools import Tool, check_tool_patterns, facts_of, listings
from reach_mq.history.spans import current_trace_id
from reach_mq.protocol.errors import ConfigError, ReachError
from reach_mq.protocol.messages import DEFAULT_PRIORITY, Reply, Route, TaskError, new_trace_id
from reach_mq.protocol.names import ROUTE

if TYPE_CHECKING:
    from reach_mq.directory.views import Capability
    from reach_mq.files.file import File

R = TypeVar("R")
DEFAULT_TIMEOUT = 300.0


class Client:
    """Asks for capabilities by name. Use it with `async with`, on one event loop."""

    def __init__(
        self,
        url: str | None = None,
        *,
        store: str | None = None,
        namespace: str | None = None,
        token: str | None = None,
    ) -> None:
        from reach_mq.settings import Settings  # slow to import, and not needed until now

        self._settings = Settings.load(url=url, store_url=store, namespace=namespace, api_token=token)
        self._has_url, self._has_token = url is not None, token is not None
        self._limit = self._settings.max_message_bytes
        self._current: Backend | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._streams: set[Task] = set()

    @property
    def _backend(self) -> Backend:
        loop = None
        with suppress(RuntimeError):  # `task` needs none
            loop = asyncio.get_running_loop()
        if CAPTURES and not self._has_url:
            return CAPTURES[-1](loop)
        if self._loop and loop and loop is not self._loop:
            self._forget_a_closed_loop()
            if self._loop:
                raise ConfigError(
                    "This client belongs to another event loop. Make one for each, or use `SyncClient`."
                )
        self._loop = loop or self._loop
        if self._current is None:
            if self._has_token and not self._settings.over_http:
                raise ConfigError(
                    "Only a gateway checks a `token`, and this client would go to the broker, with all its rights. "
                    "Give it the gateway's URL, or no token."
                )
            self._current = backend_for(self._settings)
        return self._current

    def _forget_a_closed_loop(self) -> None:
        if self._loop and self._loop.is_closed():
            self._current, self._loop = None, None  # its connections ended with their loop

    async def __aenter__(self) -> Self:
        await self._backend.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._forget_a_closed_loop()
        # A stream that was left with `break` is finalised only later.
        await asyncio.gather(*map(self._leave, list(self._streams)))
        if self._current:
            backend, self._current, self._loop = self._current, None, None
            await backend.close()

    async def _leave(self, stream: Task) -> None:
        if stream in self._streams:
            with suppress(ReachError, TimeoutError):
                await stream.cancel()
            self._streams.discard(stream)

    async def call(
        self,
        capability: str | Call[Any],
        params: Any = None,
        *,
        timeout: float | None = DEFAULT_TIMEOUT,
        priority: int = DEFAULT_PRIORITY,
        idempotency_key: str | None = None,
        trace_id: str | None = None,
        agent: str | None = None,
        require_agent: bool = False,
        meta: Mapping[str, str] | None = None,
    ) -> Reply:
        """Run a task and give its reply, by the timeout. Never raises for what happened to the task."""
        capability, params = unpacked(capability, params)
        backend = self._backend
        try:
            request = build_request(
                capability,
                params,
                limit=self._limit,
                clock=backend.now,
                timeout=timeout,
                priority=priority,
                idempotency_key=idempotency_key,
                trace_id=trace_id,
                agent=agent,
                meta=meta,
            )
        except TaskError as error:
            return error.reply
        return await backend.call(request, require_agent=require_agent)

    async def run(self, call: Call[R], **options: Unpack[CallOptions]) -> R:
        """The result of a `@remote` function's call, as its declared type. Raises `TaskError`."""
        check_is_call(call)
        return result_of(call, await self.call(call, **options))

    async def submit(
        self,
        capability: str | Call[Any],
        params: Any = None,
        *,
        expires: float | None = None,
        delay: float | None = None,
        callback_url: str | None = None,
        topic: str | None = None,
        updates: bool = False,
        reply: bool = True,
        priority: int = DEFAULT_PRIORITY,
        idempotency_key: str | None = None,
        trace_id: str | None = None,
        agent: str | None = None,
        require_agent: bool = False,
        task_id: str | None = None,
        meta: Mapping[str, str] | None = None,
        transaction: object = None,
    ) -> Task:
        """Queue a task, and return once it cannot be lost. Raises `ReachError` if it is refused.

        With a `transaction` on the store's PostgreSQL, the task runs if that commits, and never if it rolls back.
        """
        capability, params = unpacked(capability, params)
        backend = self._backend
        request = build_request(
            capability,
            params,
            limit=self._limit,
            clock=backend.now,
            timeout=expires,
            delay=delay,
            callback_url=callback_url,
            topic=topic,
            updates=updates,
            priority=priority,
            idempotency_key=idempotency_key,
            trace_id=trace_id,
            agent=agent,
            meta=meta,
            task_id=task_id,
        )
        tracker = await backend.submit(
            request, reply=reply, require_agent=require_agent, transaction=transaction
        )
        return Task(request.task_id, tracker)

    async def stream(
        self,
        capability: str | Call[Any],
        params: Any = None,
        *,
        timeout: float | None = DEFAULT_TIMEOUT,
        priority: int = DEFAULT_PRIORITY,
        idempotency_key: str | None = None,
        trace_id: str | None = None,
        agent: str | None = None,
        require_agent: bool = False,
        meta: Mapping[str, str] | None = None,
        on_rewind: OnRewind | None = None,
        on_wait: OnWait | None = None,
    ) -> AsyncIterator[Any]:
        """A task's chunks. Leaving early cancels it.

        Raises `TaskError` if it fails or starts over. To try again, pass the error's `idempotency_key`.
        For a durable task, `on_rewind` gets the number of chunks that stand when the rest are taken back,
        and `on_wait` each `Wait` that it opens. Both may be `async def`.
        """
        items = self._stream(
            capability,
            params,
            timeout=timeout,
            priority=priority,
            idempotency_key=idempotency_key,
            trace_id=trace_id,
            agent=agent,
            require_agent=require_agent,
            meta=meta,
            on_rewind=on_rewind,
            on_wait=on_wait,
        )
        async with aclosing(items):
            async for item in items:
                if not isinstance(item, Notice):
                    yield item
                elif inspect.isawaitable(called := item.function(item.argument)):
                    await called

    async def _stream(
        self,
        capability: str | Call[Any],
        params: Any,
        *,
        timeout: float | None = DEFAULT_TIMEOUT,
        priority: int = DEFAULT_PRIORITY,
        idempotency_key: str | None = None,
        trace_id: str | None = None,
        agent: str | None = None,
        require_agent: bool = False,
        meta: Mapping[str, str] | None = None,
        on_rewind: OnRewind | None = None,
        on_wait: OnWait | None = None,
    ) -> AsyncGenerator[Any]:
        """The chunks, and a `Notice` for each callback that is due."""
        capability, params = unpacked(capability, params)
        backend = self._backend
        request = build_request(
            capability,
            params,
            limit=self._limit,
            clock=backend.now,
            timeout=timeout,
            priority=priority,
            idempotency_key=idempotency_key,
            trace_id=trace_id,
            agent=agent,
            meta=meta,
            live=True,
        )
        task = Task(request.task_id, await backend.submit(request, reply=True, require_agent=require_agent))
        self._streams.add(task)
        try:
            async for chunk in chunks(task, request, backend.now, on_rewind, on_wait):
                yield chunk
            self._streams.discard(task)
        except ReachError as error:
            error.idempotency_key = request.key
            raise
        finally:
            await self._leave(task)

    def map(
        self,
        capability: str,
        items: Iterable[Any] | AsyncIterable[Any],
        *,
        window: int = 128,
        key: Callable[[Any], str] | None = None,
        ordered: bool = True,
        **options: Unpack[MapOptions],
    ) -> AsyncIterator[Reply]:
        """One `call` for each item, `window` at a time. With `key`, a second run skips what has succeeded."""
        check_map(window, options)

        async def call(item: Any) -> Reply:
            return await self.call(capability, item, idempotency_key=key_of(item, key), **options)

        return windowed(call, items, window, ordered)

    def task(self, task_id: str) -> Task:
        return Task(task_id, self._backend.track(task_id))

    def file(self, reference: Any) -> File:
        """The file for a reference in a chunk, or in a result that was not unwrapped with a type."""
        from reach_mq.files.file import file_in

        return file_in(self._backend.storage, reference)

    async def discover(self, prefix: str = "") -> list[Capability]:
        """The capabilities that have a live instance and whose names start with `prefix`."""
        return await self._backend.discover(prefix)

    async def tools(self, *patterns: str) -> list[Tool]:
        """The live capabilities that match, or all, as tools for a model. Raises `Unavailable` for no match."""
        check_tool_patterns(patterns)
        return [Tool(**facts_of(each), _call=self.call) for each in listings(await self.discover(), patterns)]

    async def route(self, text: str, *, split: bool = False, timeout: float = 30) -> list[Route]:
        """The capabilities that fit the text. Raises `TaskError` if no router answers."""
        return (await self.call(ROUTE, {"text": text, "split": split}, timeout=timeout)).unwrap(list[Route])

    async def ask(
        self,
        text: str,
        params: Mapping[str, Any] | None = None,
        *,
        split: bool = False,
        **options: Unpack[CallOptions],
    ) -> list[Reply]:
        """Call what fits the text, side by side and in one trace. Takes the options of `call`."""
        options["trace_id"] = options.get("trace_id") or current_trace_id() or new_trace_id()
        return await asking.ask(self.call, self.discover, text, params, split, dict(options))
