"""Calls in both directions between the worker and a child process, as pickles on a private socket."""

from __future__ import annotations

import asyncio
import contextvars
import itertools
import pickle
import struct
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

_LENGTH = struct.Struct("!Q")


class ChannelClosed(Exception):
    """The other side has gone, or has sent something that cannot be read."""


class Channel:
    """One end. `tell` calls a method of the other end's receiver, and `ask` awaits a coroutine of it."""

    def __init__(self, write: Callable[[bytes], None], receiver: object) -> None:
        self._write = write
        self.receiver = receiver
        self.context = contextvars.Context()  # in which the receiver's methods run
        self.closed = False
        self._unread = bytearray()
        self._numbers = itertools.count()
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self._answering: dict[int, asyncio.Task[Any]] = {}

    def tell(self, method: str, *arguments: Any) -> None:
        """Any thread may call it, if `write` allows that."""
        self._send("tell", method, arguments)

    def ask(self, method: str, *arguments: Any) -> asyncio.Future[Any]:
        """Cancelling the future cancels the coroutine at the other end."""
        answer: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        if self.closed:
            answer.set_exception(ChannelClosed())
            return answer
        number = next(self._numbers)
        self._send("ask", number, method, arguments)
        self._asked[number] = answer
        answer.add_done_callback(partial(self._withdraw, number))
        return answer

    def feed(self, data: bytes) -> None:
        """Take what the socket has given, and act on each message that is now whole."""
        unread = self._unread
        unread += data
        while len(unread) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(unread)[0]
            if len(unread) < end:
                return
            message = pickle.loads(unread[_LENGTH.size : end])
            del unread[:end]
            self._receive(message)

    def stop_answering(self) -> None:
        for task in self._answering.values():
            task.cancel()

    def close(self) -> None:
        self.closed = True
        self.stop_answering()
        while self._asked:
            _, answer = self._asked.popitem()
            if not answer.done():
                answer.set_exception(ChannelClosed())

    def _send(self, *message: Any) -> None:
        if not self.closed:
            data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
            self._write(_LENGTH.pack(len(data)) + data)

    def _receive(self, message: tuple[Any, ...]) -> None:
        match message:
            case "tell", method, arguments:
                self.context.run(getattr(self.receiver, method), *arguments)
            case "ask", number, method, arguments:
                self._begin(number, getattr(self.receiver, method)(*arguments))
            case "withdraw", number if number in self._answering:
                self._answering[number].cancel()
            case "answer", number, value, error:
                if (answer := self._asked.pop(number, None)) and not answer.done():
                    answer.set_result(value) if error is None else answer.set_exception(error)

    def _begin(self, number: int, work: Coroutine[Any, Any, Any]) -> None:
        task = asyncio.get_running_loop().create_task(work, context=self.context.copy())
        self._answering[number] = task
        task.add_done_callback(partial(self._answer, number))

    def _answer(self, number: int, task: asyncio.Task[Any]) -> None:
        del self._answering[number]
        if task.cancelled():
            self._send("answer", number, None, RuntimeError("The attempt ended before the answer came."))
        elif error := task.exception():
            self._send("answer", number, None, _picklable(error))
        else:
            self._send("answer", number, task.result(), None)

    def _withdraw(self, number: int, _answer: asyncio.Future[Any]) -> None:
        if self._asked.pop(number, None):
            self._send("withdraw", number)


def _picklable(error: BaseException) -> BaseException:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error
