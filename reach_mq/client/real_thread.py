"""An event loop in a thread of the operating system, for a program that gevent has patched.

There `threading.Thread` makes a greenlet. asyncio notes its running loop for the whole thread, so all other
greenlets would seem to be inside that loop, and Django, for one, would refuse them every query.

The real thread has a gevent hub of its own, which serves the patched sockets and name look-ups. gevent's objects
belong to the thread that made them, so the two sides share none but the watcher that wakes a caller's hub.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from importlib import import_module
from typing import Any, TypeVar

from reach_mq.background import in_our_thread

T = TypeVar("T")
JOIN_POLL = 0.005


def gevent_has_patched() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return bool(monkey and monkey.is_module_patched("threading"))


class RealThread:
    """Runs `serve` with the runner of a new loop. Waiting for that loop lets other greenlets run."""

    def __init__(self, serve: Callable[[asyncio.Runner], None]) -> None:
        self._gevent = sys.modules["gevent"]
        self._new_selector = import_module("gevent.selectors").GeventSelector
        start_thread, new_lock = self._gevent.monkey.get_original(
            "_thread", ["start_new_thread", "allocate_lock"]
        )
        self._ended = False
        self._failure: BaseException | None = None
        self._starting = new_lock()
        self._starting.acquire()
        start_thread(self._run, (serve,))
        # This short wait lets no greenlet run, since the caller may hold a lock from before the patch.
        self._starting.acquire()
        if self._failure:
            raise self._failure

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """As `asyncio.run_coroutine_threadsafe`, but only the caller's thread touches the future."""
        future: Future[T] = Future()
        task: asyncio.Task[T]

        def begin() -> None:
            nonlocal task
            task = self.loop.create_task(work)
            task.add_done_callback(lambda _: task_ended.send())

        def deliver() -> None:
            task_ended.close()
            _copy_outcome(task, future)

        def pass_on_cancel(_: object) -> None:
            if future.cancelled():
                with suppress(RuntimeError):  # The loop is closed, and has cancelled its tasks.
                    self.loop.call_soon_threadsafe(lambda: task.cancel())

        # While it is active, the watcher also keeps the hub from concluding that nothing can wake the caller.
        task_ended = self._gevent.get_hub().loop.async_()
        task_ended.start(deliver)
        future.add_done_callback(pass_on_cancel)
        self.loop.call_soon_threadsafe(begin)
        return future

    def join(self) -> None:
        while not self._ended:
            self._gevent.sleep(JOIN_POLL)

    def _run(self, serve: Callable[[asyncio.Runner], None]) -> None:
        try:
            hub = self._gevent.get_hub()
            runner = asyncio.Runner(loop_factory=lambda: _Loop(self._new_selector(), self._gevent.getcurrent))
            self.loop = runner.get_loop()
        except BaseException as error:
            self._failure = error
            return
        finally:
            self._starting.release()
        try:
            serve(runner)
        finally:
            try:
                hub.destroy(destroy_loop=True)
            finally:
                self._ended = True


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self, selector: Any, current_greenlet: Callable[[], object]) -> None:
        self._current_greenlet, self._own_greenlet = current_greenlet, current_greenlet()
        super().__init__(selector)

    def call_soon(self, callback: Callable[..., object], *args: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        # What the loop starts as a thread is a greenlet beside it. Newer Pythons take that for the loop itself,
        # and finish its future without waking the loop.
        if self._current_greenlet() is not self._own_greenlet:
            return self.call_soon_threadsafe(callback, *args, context=context)
        return super().call_soon(callback, *args, context=context)

    def run_in_executor(self, executor: Any, func: Callable[..., T], *args: Any) -> asyncio.Future[T]:  # type: ignore[override]
        # The default pool's workers would be greenlets of this thread, which the main one cannot join at exit.
        if executor is None:
            return self.create_task(in_our_thread(func, *args))
        return super().run_in_executor(executor, func, *args)


def _copy_outcome(task: asyncio.Task[T], future: Future[T]) -> None:
    error = None if task.cancelled() else task.exception()
    if task.cancelled():
        future.cancel()
    if not future.set_running_or_notify_cancel():
        return
    if error is None:
        future.set_result(task.result())
    else:
        future.set_exception(error)
