"""Work that takes its time: tasks beside the main flow, chores that repeat, and retries during an outage."""

from __future__ import annotations

import asyncio
import contextvars
import ipaddress
import socket
import ssl
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Generic, TypeVar

from reach_mq.protocol.errors import Unavailable
from reach_mq.protocol.log import get_logger

T = TypeVar("T")
Q = TypeVar("Q")
log = get_logger("reach_mq")

#: Gives seconds that only go forward. Parts that age something take one, so that a test can move time.
Clock = Callable[[], float]

TICK = 0.25
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 1.0
FAILURES_BEFORE_WARNING = 5  # a short hiccup is not worth a line, and a long outage is worth only one


class Background:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        # It gets an empty context, or its log lines would name whichever task happened to start it.
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    def every(self, seconds: float, chore: Callable[[], Awaitable[object]]) -> None:
        async def repeat() -> None:
            while True:
                await asyncio.sleep(until_next_tick() if seconds == TICK else seconds)
                try:
                    await chore()
                except Exception as error:
                    _report(error)

        self.spawn(repeat())

    async def close(self) -> None:
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks, timeout=0.5)

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            _report(error)


class Batcher(Generic[Q, T]):
    """Batches questions: those asked while one call of `answer` runs go into the next call.

    `answer` must return its results in the order of the questions.
    """

    def __init__(self, answer: Callable[[list[Q]], Awaitable[Sequence[T]]], most: int) -> None:
        self._answer, self._most = answer, most
        self._asked: list[tuple[Q, asyncio.Future[T]]] = []
        self._answering: asyncio.Task[None] | None = None

    async def ask(self, question: Q) -> T:
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._asked.append((question, future))
        if not self._answering or self._answering.done():
            self._answering = asyncio.create_task(self._answer_all(), context=contextvars.Context())
        return await future

    async def _answer_all(self) -> None:
        while self._asked:
            batch, self._asked = self._asked[: self._most], self._asked[self._most :]
            try:
                answers = await self._answer([question for question, _ in batch])
            except (Exception, asyncio.CancelledError) as error:
                # Those who came meanwhile would each wait out the same outage.
                batch, self._asked = batch + self._asked, []
                for future in (future for _, future in batch if not future.done()):
                    future.set_exception(
                        error if isinstance(error, Exception) else Unavailable("It has closed.")
                    )
                return
            for (_, future), answer in zip(batch, answers, strict=True):
                if not future.done():
                    future.set_result(answer)


class Sleepers:
    """An event that does not stay set. It wakes those who sleep at that moment."""

    __slots__ = ("_sleeping",)

    def __init__(self) -> None:
        self._sleeping: set[asyncio.Future[None]] = set()

    async def sleep(self, at_most: float | None = None) -> None:
        loop = asyncio.get_running_loop()
        self._sleeping.add(sleeper := loop.create_future())
        timer = None if at_most is None else loop.call_later(at_most, self._wake, sleeper)
        try:
            await sleeper
        finally:
            self._sleeping.remove(sleeper)
            if timer:
                timer.cancel()

    def wake_all(self) -> None:
        for sleeper in self._sleeping:
            self._wake(sleeper)

    @staticmethod
    def _wake(sleeper: asyncio.Future[None]) -> None:
        if not sleeper.done():
            sleeper.set_result(None)


def until_next_tick() -> float:
    """Waking an idle process costs more than its frequent chores do. So those all run on the same ticks."""
    return TICK - asyncio.get_running_loop().time() % TICK


def _report(error: BaseException) -> None:
    if isinstance(error, Unavailable):  # the outage itself is reported once, where it is noticed
        log.debug("background work postponed", reason=error.message)
    else:
        log.error("background work failed", exc_info=error)


async def wait(event: asyncio.Event, seconds: float | None) -> None:
    """Until the event is set or the time is up."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


async def in_our_thread(function: Callable[..., T], *args: Any) -> T:
    """As `asyncio.to_thread`, but not in the loop's default pool, which handlers can fill.

    Each call gets a thread of its own. So it waits for no other call, and does not hold up the process's exit.
    """
    outcome: Future[T] = Future()
    context = contextvars.copy_context()

    def work() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(context.run(function, *args))
            except BaseException as error:
                outcome.set_exception(error)

    threading.Thread(target=work, name="reach-chore", daemon=True).start()
    return await asyncio.wrap_future(outcome)


async def connect_by_name(
    host: str, connect: Callable[[str], Awaitable[T]], lookup_timeout: float | None = None
) -> T:
    """Call `connect` with each address of `host` until one answers. asyncio would look it up in the default pool."""
    try:
        addresses = [str(ipaddress.ip_address(host))]
    except ValueError:
        async with asyncio.timeout(lookup_timeout):
            found = await in_our_thread(socket.getaddrinfo, host, None, 0, socket.SOCK_STREAM)
        addresses = [str(entry[4][0]) for entry in found]
    for address in addresses[:-1]:
        try:
            return await connect(address)
        except ssl.SSLError:
            raise  # it did answer, and the next address's refusal would hide what is wrong
        except OSError:
            continue
    return await connect(addresses[-1])


async def retry_while_unavailable(
    work: Callable[[], Awaitable[T]], as_long_as: Callable[[], bool] = lambda: True
) -> T:
    """Do `work`, and try again while the broker or the store is away.

    Once `as_long_as` gives false, the last `Unavailable` is raised.
    """
    pause, failures = FIRST_PAUSE, 0
    while True:
        try:
            return await work()
        except Unavailable as error:
            if not as_long_as():
                raise
            failures += 1
            if failures == FAILURES_BEFORE_WARNING:
                log.warning("still trying", reason=error.message)
        await asyncio.sleep(pause)
        pause = min(pause * 2, LONGEST_PAUSE)
