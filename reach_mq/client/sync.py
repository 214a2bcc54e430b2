"""The client for code that does not use asyncio."""

from __future__ import annotations

import asyncio
import atexit
import os
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from reach_mq.client.backend import CAPTURES
from reach_mq.client.client import Client
from reach_mq.client.mapping import check_map, key_of
from reach_mq.client.options import CallOptions, MapOptions, RouteOptions, StreamOptions, SubmitOptions
from reach_mq.client.real_thread import RealThread, gevent_has_patched
from reach_mq.client.remote import Call, check_is_call, result_of
from reach_mq.client.streaming import Notice
from reach_mq.client.task import Task
from reach_mq.client.tools import SyncTool, facts_of
from reach_mq.client.transactions import submit_from_thread
from reach_mq.protocol.errors import CLOSED, ConfigError
from reach_mq.protocol.messages import Reply, Route, Status, Update, Wait

if TYPE_CHECKING:
    from reach_mq.directory.views import Capability
    from reach_mq.files.file import File

T = TypeVar("T")


class Bridge:
    """Runs coroutines on another thread's event loop, and waits for them."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if self.loop.is_closed():
            work.close()
            raise ConfigError(CLOSED, "closed")
        return self._hand_over(work)

    def _hand_over(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        if asyncio._get_running_loop() is self.loop:
            work.close()
            raise ConfigError("This would block the event loop for good. In an `async def`, use `Context`.")
        future = self.start(work)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    def iterate(self, source: AsyncIterator[T]) -> Generator[T]:
        async def step() -> list[T]:
            async for item in source:
                return [item]
            return []

        async def close() -> None:
            while getattr(source, "ag_running", False):  # a cancelled step is still unwinding
                await asyncio.sleep(0.01)
            await source.aclose()  # type: ignore[attr-defined]

        try:
            while items := self.run(step()):
                yield items[0]
        finally:
            if self.loop.is_running():
                self.run(close())


class SyncTask:
    """`Task`, blocking."""

    def __init__(self, task: Task, bridge: Bridge) -> None:
        self.id = task.id
        self._task, self._bridge = task, bridge

    def __repr__(self) -> str:
        return f"SyncTask({self.id!r})"

    def status(self) -> Status:
        return self._bridge.run(self._task.status())

    def result(self, timeout: float | None = None) -> Reply:
        return self._bridge.run(self._task.result(timeout))

    def cancel(self) -> Status:
        return self._bridge.run(self._task.cancel())

    def updates(self, after: int = 0) -> Iterator[Update]:
        return self._bridge.iterate(self._task.updates(after))

    def signal(self, name: str, data: Any = None) -> None:
        self._bridge.run(self._task.signal(name, data))

    def waits(self) -> list[Wait]:
        return self._bridge.run(self._task.waits())


class _PlainThread:
    """Runs `serve` with the runner of a new loop. Under gevent, `RealThread` takes its place."""

    def __init__(self, serve: Callable[[asyncio.Runner], None]) -> None:
        runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self.loop = runner.get_loop()
        self._thread = threading.Thread(target=serve, args=(runner,), name="reach-client", daemon=True)
        self._thread.start()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def join(self) -> None:
        self._thread.join()


class _Runtime(Bridge):
    """A client with an event loop and a thread of its own."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self._stop = asyncio.Event()
        self._thread = RealThread(self._serve) if gevent_has_patched() else _PlainThread(self._serve)
        super().__init__(self._thread.loop)

    def _hand_over(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return self._thread.start(work)

    def _serve(self, runner: asyncio.Runner) -> None:
        with runner:
            runner.run(self._stop.wait())
            runner.run(self.client.close())

    def close(self) -> None:
        self.loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()


class SyncClient:
    """`Client`, blocking, with the same options. It connects on first use, and is safe across threads and forks."""

    def __init__(
        self,
        url: str | None = None,
        *,
        store: str | None = None,
        namespace: str | None = None,
        token: str | None = None,
    ) -> None:
        self._make: Callable[[], Client] = lambda: Client(url, store=store, namespace=namespace, token=token)
        self._has_url = url is not None
        self._lock = threading.Lock()
        self._current: _Runtime | None = None

    @property
    def _runtime(self) -> _Runtime:
        if CAPTURES and not self._has_url and asyncio._get_running_loop() is CAPTURES[-1].loop:
            raise ConfigError(
                "A `SyncClient` would block the event loop on which this `Fabric` runs. "
                "Use `SyncFabric`, or call it through `asyncio.to_thread`."
            )
        with self._lock:
            if self._current is None:
                self._current = _Runtime(self._make())
                _open.add(self)
            return self._current

    def __enter__(self) -> Self:
        try:
            self._runtime.run(self._runtime.client.__aenter__())
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            runtime, self._current = self._current, None
            _open.discard(self)
        if runtime:
            runtime.close()

    def call(self, capability: str | Call[Any], params: Any = None, **options: Unpack[CallOptions]) -> Reply:
        runtime = self._runtime
        return runtime.run(runtime.client.call(capability, params, **options))

    def run(self, call: Call[T], **options: Unpack[CallOptions]) -> T:
        check_is_call(call)
        return result_of(call, self.call(call, **options))

    def submit(
        self, capability: str | Call[Any], params: Any = None, **options: Unpack[SubmitOptions]
    ) -> SyncTask:
        runtime = self._runtime
        submit = partial(runtime.client.submit, capability, params)
        return SyncTask(submit_from_thread(runtime.run, submit, options), runtime)

    def stream(
        self, capability: str | Call[Any], params: Any = None, **options: Unpack[StreamOptions]
    ) -> Iterator[Any]:
        runtime = self._runtime
        return _calling_back(runtime.iterate(runtime.client._stream(capability, params, **options)))

    def map(
        self,
        capability: str,
        items: Iterable[Any],
        *,
        window: int = 128,
        key: Callable[[Any], str] | None = None,
        ordered: bool = True,
        **options: Unpack[MapOptions],
    ) -> Iterator[Reply]:
        check_map(window, options)
        runtime = self._runtime
        # `items` and `key` run in the caller's thread: they may block, or belong to it as a database cursor does.
        calls = (
            runtime.client.call(capability, item, idempotency_key=key_of(item, key), **options)
            for item in items
        )
        return in_window(map(runtime.start, calls), window, ordered)

    def task(self, task_id: str) -> SyncTask:
        async def find() -> Task:
            return runtime.client.task(task_id)

        runtime = self._runtime
        return SyncTask(runtime.run(find()), runtime)

    def file(self, reference: Any) -> File:
        async def find() -> File:
            return runtime.client.file(reference)

        runtime = self._runtime
        return runtime.run(find())

    def discover(self, prefix: str = "") -> list[Capability]:
        runtime = self._runtime
        return runtime.run(runtime.client.discover(prefix))

    def tools(self, *patterns: str) -> list[SyncTool]:
        runtime = self._runtime
        return [
            SyncTool(**facts_of(each), _call=self.call)
            for each in runtime.run(runtime.client.tools(*patterns))
        ]

    def route(self, text: str, *, split: bool = False, **options: Unpack[RouteOptions]) -> list[Route]:
        runtime = self._runtime
        return runtime.run(runtime.client.route(text, split=split, **options))

    def ask(
        self,
        text: str,
        params: Mapping[str, Any] | None = None,
        *,
        split: bool = False,
        **options: Unpack[CallOptions],
    ) -> list[Reply]:
        runtime = self._runtime
        return runtime.run(runtime.client.ask(text, params, split=split, **options))


def _calling_back(items: Generator[Any]) -> Iterator[Any]:
    """The callbacks run in the reader's thread, where they may block and use the client."""
    with closing(items):
        for item in items:
            if isinstance(item, Notice):
                item.function(item.argument)
            else:
                yield item


def in_window(futures: Iterator[Future[T]], window: int, ordered: bool) -> Iterator[T]:
    pending: deque[Future[T]] = deque()

    def take() -> T:
        future = pending[0] if ordered else wait(pending, return_when=FIRST_COMPLETED).done.pop()
        pending.remove(future)
        return future.result()

    try:
        for future in futures:
            pending.append(future)
            if len(pending) >= window:
                yield take()
        while pending:
            yield take()
    finally:
        for future in pending:
            future.cancel()


_open: set[SyncClient] = set()
_inherited: list[_Runtime | None] = []


@atexit.register
def _close_all() -> None:
    for client in list(_open):
        client.close()


def _start_afresh() -> None:
    # The parent's sockets must never be used or shut down here, so their owners are kept from being collected.
    while _open:
        client = _open.pop()
        _inherited.append(client._current)
        client._current, client._lock = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
