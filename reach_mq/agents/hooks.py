"""Hooks: generators that wrap each run of a handler."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, closing, contextmanager, suppress
from typing import Any

from reach_mq.protocol.errors import ConfigError


class Hook:
    """It may raise an error in place of the handler's. It cannot hide one, since it has no result to give."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._name = getattr(function, "__qualname__", type(function).__name__)
        faces = (function, type(function).__call__) if callable(function) else ()
        self.is_async = any(map(inspect.isasyncgenfunction, faces))
        if not self.is_async and not any(map(inspect.isgeneratorfunction, faces)):
            raise ConfigError(
                f"The hook `{self._name}` must be a generator function: give it one `yield`, where the handler "
                "runs, and no `@contextmanager`."
            )
        try:
            inspect.signature(function).bind(None)
        except TypeError:
            raise ConfigError(f"The hook `{self._name}` must take one argument, the context.") from None

    @contextmanager
    def around(self, context: Any) -> Iterator[None]:
        with closing(self._function(context)) as generator:
            try:
                next(generator)
            except StopIteration:
                raise self._wrong("ended before its `yield`") from None
            try:
                yield
            except BaseException as error:
                with suppress(StopIteration):
                    generator.throw(error)
                raise
            with suppress(StopIteration):
                next(generator)
                raise self._wrong("yielded twice")

    @asynccontextmanager
    async def around_async(self, context: Any) -> AsyncIterator[None]:
        async with aclosing(self._function(context)) as generator:
            try:
                await anext(generator)
            except StopAsyncIteration:
                raise self._wrong("ended before its `yield`") from None
            try:
                yield
            except BaseException as error:
                with suppress(StopAsyncIteration):
                    await generator.athrow(error)
                raise
            with suppress(StopAsyncIteration):
                await anext(generator)
                raise self._wrong("yielded twice")

    def _wrong(self, what: str) -> ConfigError:
        return ConfigError(f"The hook `{self._name}` {what}. It must yield once, or raise `Fail` to refuse.")
