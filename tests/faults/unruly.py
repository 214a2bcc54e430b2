"""Handlers that raise and return whatever Python allows."""

import asyncio
import concurrent.futures
import os
import sys
from functools import reduce
from typing import Any

from pydantic import BaseModel, field_serializer

from reach_mq import Agent, Fail, Retry

agent = Agent("unruly")


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("no text")

    __repr__ = __str__


class Exiting(Exception):
    def __str__(self):
        sys.exit(1)


class Falsy(Exception):
    def __len__(self):
        return 0


class Unserialisable(BaseModel):
    field: int = 1

    @field_serializer("field")
    def _fail(self, _value):
        raise RuntimeError("no JSON")


def throw(error):
    raise error


def cycle():
    items = []
    items.append(items)
    return items


def nested(depth):
    return reduce(lambda inner, _: [inner], range(depth), [])


def recurse():
    return recurse()


def own_cause():
    error = ValueError("circular")
    error.__cause__ = error.__context__ = error
    raise error


RAISES = {
    "sys_exit": lambda: sys.exit(3),
    "keyboard_interrupt": lambda: throw(KeyboardInterrupt()),
    "generator_exit": lambda: throw(GeneratorExit()),
    "base_exception": lambda: throw(BaseException("bare")),
    "cancelled_error": lambda: throw(asyncio.CancelledError()),
    "future_cancelled": lambda: throw(concurrent.futures.CancelledError()),
    "stop_iteration": lambda: next(iter([])),
    "stop_async_iteration": lambda: throw(StopAsyncIteration()),
    "memory_error": lambda: throw(MemoryError()),
    "recursion": recurse,
    "group": lambda: throw(BaseExceptionGroup("several", [ValueError(), SystemExit()])),
    "unprintable": lambda: throw(Unprintable()),
    "exits_when_printed": lambda: throw(Exiting()),
    "falsy": lambda: throw(Falsy()),
    "own_cause": own_cause,
    "surrogate_text": lambda: throw(ValueError("\ud800\x00")),
    "huge_text": lambda: throw(ValueError("x" * 2_000_000)),
    "retry_after_nan": lambda: throw(Retry(float("nan"))),
    "retry_after_negative": lambda: throw(Retry(-1)),
    "retry_after_text": lambda: throw(Retry("Wed, 21 Oct")),
}
FAILS = {
    "details_with_nan": lambda: throw(Fail("NO", "no", {"a": float("nan")})),
    "details_with_cycle": lambda: throw(Fail("NO", "no", {"a": cycle()})),
    "details_with_object": lambda: throw(Fail("NO", "no", object())),
    "details_too_large": lambda: throw(Fail("NO", "no", {"a": "x" * 20_000_000})),
    "message_with_surrogate": lambda: throw(Fail("NO", "\ud800")),
    "message_too_large": lambda: throw(Fail("NO", "x" * 20_000_000)),
}
RETURNS = {
    "nan": lambda: {"a": float("nan")},
    "infinity": lambda: [float("inf")],
    "cycle": cycle,
    "object": object,
    "binary": lambda: b"\xff",
    "surrogate": lambda: "\ud800",
    "surrogate_key": lambda: {"\ud800": 1},
    "deep": lambda: nested(150),
    "very_deep": lambda: nested(100_000),
    "huge_number": lambda: 10**100_000,
    "failing_model": Unserialisable,
}
FITS = {
    "deepest": lambda: nested(99),
    "nul_and_emoji": lambda: "\x00\U0001f407",
    "large": lambda: "x" * 8_000_000,
    "big_number": lambda: 10**30,
}
ACTS = {**RAISES, **FAILS, **RETURNS, **FITS, "huge": lambda: "x" * 20_000_000, "pid": os.getpid}
OPTIONS = {"breaker": None, "concurrency": 1, "retries": 1, "backoff": 0.1}


@agent.capability("on_the_loop", **OPTIONS)
async def on_the_loop(act: str) -> Any:
    return ACTS[act]()


@agent.capability("in_a_thread", **OPTIONS)
def in_a_thread(act: str) -> Any:
    return ACTS[act]()


@agent.capability("in_a_generator", **OPTIONS)
def in_a_generator(act: str):
    yield ACTS[act]()


@agent.capability("cancels_itself", **OPTIONS)
async def cancels_itself() -> None:
    asyncio.current_task().cancel()
    await asyncio.sleep(60)


@agent.capability("exits_in_a_subtask", **OPTIONS)
async def exits_in_a_subtask() -> None:
    await asyncio.gather(on_the_loop("sys_exit"))


@agent.capability("bad_predicate", retry_on=lambda error: error.status == 503, **OPTIONS)
async def bad_predicate() -> None:
    raise ValueError("has no status")
