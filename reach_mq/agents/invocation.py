"""One run of a handler's function within its hooks, on the event loop or in a thread.

A decorator hides what a function is. So what follows the call depends on what it returns.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, ExitStack
from typing import Any, Protocol

from reach_mq.agents.context import Context, Scope
from reach_mq.agents.crossing import DurableBridge, FromAnyLoop, held_on_loop, start_on_loop
from reach_mq.agents.function import Function
from reach_mq.agents.hooks import Hook
from reach_mq.agents.place import Place, current_place
from reach_mq.agents.results import BadResult, Chunks, send_result_files, sendable
from reach_mq.agents.signature import Signature
from reach_mq.agents.steps import InThread
from reach_mq.agents.sync_context import SyncContext
from reach_mq.client.sync import Bridge
from reach_mq.protocol.files import keep_written_files, mentions_files
from reach_mq.protocol.given_schema import GivenSchema


class Handler(Protocol):
    """What an invocation needs of `agents/handler.py`."""

    callable: Function
    signature: Signature
    hooks: list[Hook]
    given_output: GivenSchema | None
    is_async: bool


class Invocation:
    """Each way to run gives the result as plain JSON data. That of a stream is its `Chunks`."""

    def __init__(self, handler: Handler, arguments: dict[str, Any], scope: Scope, limit: int) -> None:
        self._handler, self._arguments, self._scope, self._limit = handler, arguments, scope, limit
        self._loop = asyncio.get_running_loop()

    async def on_loop(self, in_thread: InThread) -> Any:
        handler = self._handler
        current_place.set(Place(self._scope, asyncio.current_task()))
        try:
            value = self._call(Context(self._scope) if handler.signature.context else None)
        except RuntimeError as error:
            if handler.callable.is_async_def or "event loop" not in str(error):
                raise
            # The wrapper has tried to run a loop of its own, so the function beneath it has not begun.
            handler.is_async = False
            return await in_thread(self._call_in_thread)
        return await self._finish(value)

    async def on_loop_within_hooks(self, in_thread: InThread) -> Any:
        context = Context(self._scope)
        async with AsyncExitStack() as stack:
            try:
                for hook in self._handler.hooks:
                    if hook.is_async:
                        await stack.enter_async_context(hook.around_async(context))
                    else:
                        stack.enter_context(hook.around(context))
                return await self.on_loop(in_thread)
            finally:
                self._scope.cleaning_up = True

    def in_thread(self) -> Any:
        if not self._handler.hooks:
            return self._call_in_thread()
        scope, bridge = self._scope, Bridge(self._loop)
        with ExitStack() as stack:
            for hook in self._handler.hooks:
                if hook.is_async:
                    stack.enter_context(held_on_loop(bridge, scope, hook.around_async(Context(scope))))
                else:
                    stack.enter_context(hook.around(self._sync_context()))
            if scope.cancelled:  # a hook has taken all the time
                raise asyncio.CancelledError
            return self._call_in_thread()

    def _call(self, context: object) -> Any:
        parameter = self._handler.signature.context
        return self._handler.callable.call(self._arguments, {parameter.name: context} if parameter else {})

    def _call_in_thread(self) -> Any:
        handler = self._handler
        current_place.set(Place(self._scope, None))
        context: object = self._sync_context()
        if handler.callable.has_async_core:
            context = FromAnyLoop(Context(self._scope), Bridge(self._loop))
        try:
            value = self._call(context)
        except StopIteration as error:  # a future cannot hold it, and would never end
            raise RuntimeError("The handler raised StopIteration") from error
        if inspect.isawaitable(value) or isinstance(value, AsyncIterator):
            if isinstance(context, SyncContext) and not handler.signature.wants_sync_context:
                # A `def` gets a blocking context whatever it asks for. This one has handed it to a coroutine.
                context.__class__ = Context  # type: ignore[assignment]
            return start_on_loop(
                Bridge(self._loop), self._finish(value), lambda: self._scope.cancelled
            ).result()
        if handler.callable.is_generator and isinstance(value, Iterator | list | tuple):
            return self._stream_in_thread(value)
        data = self._as_data(value, "result")
        if mentions_files(data):
            # It is not cancelled, because even a late result proves that an unrepeatable effect has happened.
            sending = send_result_files(data, "result", self._limit, lambda: not self._scope.cancelled)
            Bridge(self._loop).run(sending)
        return self._whole(data)

    async def _finish(self, value: Any) -> Any:
        if inspect.isawaitable(value):
            value = await value
        # A wrapper may have left out an `await`. But a result can be awaitable too, as some ORMs' rows are.
        while inspect.iscoroutine(value):
            value = await value
        if isinstance(value, AsyncIterator):
            return await self._stream(value)
        if self._handler.callable.is_generator and isinstance(value, Iterator | list | tuple):
            return await self._stream(_each(value))
        data = self._as_data(value, "result")
        if mentions_files(data):
            await send_result_files(data, "result", self._limit)
        return self._whole(data)

    async def _stream(self, source: AsyncIterator[Any]) -> Any:
        chunks = Chunks()
        try:
            async for chunk in source:
                await self._emit(self._as_data(chunk, "chunk"), chunks)
        finally:
            if inspect.isasyncgen(source):
                await source.aclose()
        return self._whole(chunks)

    def _stream_in_thread(self, source: Any) -> Any:
        chunks, bridge = Chunks(), Bridge(self._loop)
        try:
            for chunk in source:
                if self._scope.cancelled:
                    raise asyncio.CancelledError
                bridge.run(self._emit(self._as_data(chunk, "chunk"), chunks))
        finally:
            if inspect.isgenerator(source):
                source.close()
        return self._whole(chunks)

    async def _emit(self, data: Any, chunks: Chunks) -> None:
        if mentions_files(data):
            await send_result_files(data, "chunk", self._limit)
        chunks.add(data, self._limit)
        self._scope.emit(data)
        await self._scope.let_updates_leave()

    def _as_data(self, value: Any, what: str) -> Any:
        keep_written_files()
        return sendable(self._handler.signature.as_annotated(value), what, self._limit, with_files=True)

    def _whole(self, result: Any) -> Any:
        if isinstance(result, Chunks):
            sendable(result, "result", self._limit)  # the list is one level deeper than its chunks
        if (schema := self._handler.given_output) and (problem := schema.problem(result)):
            raise BadResult("invalid_result", f"The result does not fit the output schema: {problem}.")
        return result

    def _sync_context(self) -> SyncContext:
        return SyncContext(Context(self._scope), (DurableBridge if self._scope.steps else Bridge)(self._loop))


async def _each(items: Any) -> AsyncIterator[Any]:
    for item in items:
        yield item
