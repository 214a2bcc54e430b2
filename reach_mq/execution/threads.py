"""The threads in which one capability's `def` handlers run."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any

from reach_mq.execution import busy_threads

IDLE_SECONDS = 10.0

Job = tuple["Future[Any]", Callable[[], Any]]
Inbox = SimpleQueue[Job | None]


class HandlerThreads:
    """A pool whose idle threads end, and with them what libraries keep for each thread, such as connections.

    The standard library's pool keeps its threads for good. This one needs no limit: the slots bound its work.
    """

    def __init__(self, name: str) -> None:
        self._names = (f"{name}_{number}" for number in itertools.count())
        self._lock = threading.Lock()
        # The thread that was busy last gets the next job, so that a light load lets all others end.
        self._idle: list[Inbox] = []
        self._working = 0
        self._closed = False

    @property
    def busy(self) -> bool:
        return self._working > 0

    def submit(self, work: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            inbox = self._idle.pop() if self._idle else self._start_thread()
            self._working += 1
        inbox.put((future, busy_threads.noted(work)))
        return future

    def close(self) -> None:
        """Idle threads end now, and the others when their work is done."""
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().put(None)

    def _start_thread(self) -> Inbox:
        inbox: Inbox = SimpleQueue()
        threading.Thread(target=self._serve, args=(inbox,), name=next(self._names), daemon=False).start()
        return inbox

    def _serve(self, inbox: Inbox) -> None:
        while job := self._next_job(inbox):
            self._do(inbox, *job)
            del job  # or an idle thread would keep the last task's params and result

    def _next_job(self, inbox: Inbox) -> Job | None:
        try:
            return inbox.get(timeout=IDLE_SECONDS)
        except Empty:
            with self._lock:
                if inbox in self._idle:
                    self._idle.remove(inbox)
                    return None
            return inbox.get()  # it was chosen for a job at the last moment

    def _do(self, inbox: Inbox, future: Future[Any], work: Callable[[], Any]) -> None:
        if not future.set_running_or_notify_cancel():
            self._rest(inbox)
            return
        # The thread rests before the future ends, so that the task which gets the slot next finds it.
        try:
            result = work()
        except BaseException as error:
            self._rest(inbox)
            future.set_exception(error)
            del future  # The traceback holds this frame, and that cycle would keep the handler's locals.
        else:
            self._rest(inbox)
            future.set_result(result)

    def _rest(self, inbox: Inbox) -> None:
        with self._lock:
            self._working -= 1
            if self._closed:
                inbox.put(None)
            else:
                self._idle.append(inbox)
