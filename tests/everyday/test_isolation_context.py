"""In a process, a handler has the same context as in a thread, and ends its task in the same ways."""

import asyncio
import logging
import multiprocessing
import os
import sys
import threading
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta

import pytest
from pydantic import BaseModel

from reach_mq import Agent, Client, Context, Fail, File, ReachError, Retry, Status, SyncContext, remote
from reach_mq.protocol.errors import FileGone
from reach_mq.testing import Fabric


class Point(BaseModel):
    x: int


@dataclass
class OutOfStock(Fail):
    message: str


class Busy(Exception):
    """Like many errors of real libraries, it cannot be pickled."""

    def __init__(self, *, status):
        super().__init__(f"status {status}")
        self.status, self.lock = status, threading.Lock()


def retry_because(cause):
    retry = Retry(timedelta(seconds=1))
    retry.__cause__ = cause
    return retry


ERRORS = {
    "fail": lambda: Fail("NO", "Not today.", {"point": Point(x=1)}),
    "own fail": lambda: OutOfStock("None left."),
    "retry": Retry,
    "retry with a cause": lambda: retry_because(Busy(status=429)),
    "bug": lambda: KeyError("amqp://user:secret@host/"),
    "transient": lambda: ConnectionResetError("gone"),
    "retry_on": lambda: Busy(status=503),
    "not retry_on": lambda: Busy(status=400),
    "group": lambda: ExceptionGroup("both", [TimeoutError("a"), ConnectionError("b")]),
    "exit": lambda: SystemExit(4),
    "ctrl-c": KeyboardInterrupt,
    "cancelled": asyncio.CancelledError,
    "stop": StopIteration,
    "file gone": lambda: FileGone("sha256:00"),
}
MISTAKES = {
    "wrong result": lambda ctx: {"x": "no"},
    "bad chunk": lambda ctx: ctx.emit(float("nan")),
    "bad progress": lambda ctx: ctx.progress("half"),
    "forbidden child": lambda ctx: ctx.call("secret").unwrap(),
    "bad params": lambda ctx: ctx.call("echo", {"x": threading.Lock()}).unwrap(),
    "bad submit": lambda ctx: ctx.submit("echo", [1]),
    "bad option": lambda ctx: ctx.call("echo", priority=99),
    "error after a chunk": lambda ctx: (ctx.emit(1), end("transient", ctx)),
    "none": lambda ctx: Point(x=2),
}


def end(how: str, ctx: SyncContext) -> Point:
    if how in ERRORS:
        raise ERRORS[how]()
    return MISTAKES[how](ctx)


def is_busy(error):
    return error.status == 503


@pytest.mark.parametrize("repeatable", [True, False])
async def test_a_task_ends_as_it_would_in_a_thread(repeatable):
    async def endings(isolate):
        agent = Agent("ends", calls=["echo"])
        options = {"retries": 1, "retry_on": is_busy, "breaker": None, "repeatable": repeatable}
        agent.capability("end", isolate=isolate, **options)(end)
        async with Fabric(agent) as fabric:
            fabric.stub("secret", 1)
            found = {}
            for number, how in enumerate([*ERRORS, *MISTAKES]):
                task = await fabric.client.submit("end", {"how": how}, task_id=f"task-{number}")
                reply = await task.result(30)
                found[how] = reply.model_dump(include={"status", "result", "error", "attempts", "chunks"})
            return found

    isolated = await endings(True)
    assert isolated == await endings(False)
    assert isolated["none"]["result"] == {"x": 2}
    assert isolated["retry_on"]["attempts"] == (2 if repeatable else 1)


@asynccontextmanager
async def own_pid():
    yield os.getpid()


def helpers():
    agent = Agent("helpers")

    @agent.capability("double")
    async def double(point: Point, ctx: Context) -> Point:
        await ctx.emit("working")
        return Point(x=2 * point.x)

    @agent.capability("hang")
    async def hang():
        await asyncio.Event().wait()

    return agent


async def test_the_context_has_its_facts_and_its_children():
    agent = Agent("parent", calls=["double", "hang"], lifespan=own_pid)

    @agent.capability("parent", isolate=True)
    def parent(ctx: SyncContext):
        doubling, hanging = ctx.submit("double", {"x": 5}, updates=True), ctx.submit("hang")
        with pytest.raises(TimeoutError):
            hanging.result(timeout=0.05)
        return {
            "facts": [ctx.task_id, ctx.trace_id, ctx.idempotency_key, ctx.attempt, ctx.cancelled],
            "has deadline": ctx.deadline is not None,
            "own state": ctx.state == os.getpid(),
            "main thread": threading.current_thread() is threading.main_thread(),
            "called": ctx.call("double", Point(x=1)).unwrap(Point).x,
            "updates": [update.data for update in doubling.updates()],
            "submitted": [doubling.result().result, doubling.status(), hanging.cancel()],
        }

    async with Fabric(agent, helpers()) as fabric:
        reply = await fabric.client.call("parent", idempotency_key="key")
    assert reply.unwrap() == {
        "facts": [reply.task_id, reply.trace_id, "key", 1, False],
        "has deadline": True,
        "own state": True,
        "main thread": True,
        "called": 2,
        "updates": ["working"],
        "submitted": [{"x": 10}, "succeeded", "cancelled"],
    }


async def test_a_retry_after_a_kill_skips_the_child_that_has_succeeded():
    agent = Agent("parent", calls=["double"])

    @agent.capability("parent", isolate=True, timeout=2)
    def parent(ctx: SyncContext):
        reply = ctx.call("double", {"x": 1})
        if ctx.attempt == 1:
            threading.Event().wait()
        return reply.replayed

    async with Fabric(agent, helpers()) as fabric:
        assert (await fabric.client.call("parent")).unwrap() is True
        assert fabric.calls("double") == [{"x": 1}]


async def test_a_generator_streams_with_its_progress():
    agent = Agent("counter")

    @agent.capability("count", isolate=True)
    def count(size: int, ctx: SyncContext):
        ctx.progress(0.5, "half")
        yield from ("a" * size, Point(x=1))

    async with Fabric(agent) as fabric:
        task = await fabric.client.submit("count", {"size": 1}, updates=True)
        updates = [update.data async for update in task.updates()]
        reply = await task.result()
        large = [chunk async for chunk in fabric.client.stream("count", {"size": 3_000_000})]
    assert updates == [{"fraction": 0.5, "message": "half"}, "a", {"x": 1}]
    assert reply.streamed
    assert large == ["a" * 3_000_000, {"x": 1}]


async def test_hooks_run_in_the_process_and_see_the_meta():
    agent, seen = Agent("hooked"), []

    @agent.capability("work", isolate=True)
    def work():
        return [*seen, os.getpid()]

    @agent.around
    async def admit(ctx):
        if "tenant" not in ctx.meta:
            raise Fail("NO_TENANT")
        yield

    @agent.around
    def remember(ctx):
        seen.extend([ctx.capability, ctx.meta["tenant"], os.getpid()])
        yield

    async with Fabric(agent) as fabric:
        assert (await fabric.client.call("work")).error.code == "NO_TENANT"
        *noted, pid = (await fabric.client.call("work", meta={"tenant": "acme"})).unwrap()
    assert (noted, seen) == (["work", "acme", pid], [])


@remote("append")
def append(document: File) -> File: ...


@pytest.mark.parametrize("size", [10, 200_000], ids=["inline", "stored"])
async def test_files_go_in_and_out_of_a_process_and_its_children(size):
    agent = Agent("files", calls=["append"])

    @agent.capability("append")
    def appending(document: File) -> File:
        return File.from_bytes(document.read_sync() + b"2")

    @agent.capability("work", isolate=True)
    def work(document: File, ctx: SyncContext) -> File:
        longer = ctx.run(append(File.from_bytes(document.read_sync() + b"1")))
        return File.from_bytes(longer.read_sync() + b"3")

    async with Fabric(agent) as fabric:
        reply = await fabric.client.call("work", {"document": File.from_bytes(b"x" * size)})
        assert await reply.unwrap(File).read() == b"x" * size + b"123"


async def test_a_context_that_was_kept_cannot_speak_for_the_next_task():
    agent, kept = Agent("keeper", calls=["*"]), []

    @agent.capability("keep", isolate=True, concurrency=1)
    def keep(ctx: SyncContext):
        kept.append(ctx)
        kept[0].emit("from the first")
        try:
            return kept[0].call("nothing").status
        except ReachError as error:
            return error.message

    async with Fabric(agent) as fabric:
        first, second = [await fabric.client.call("keep") for _ in range(2)]
    assert (first.chunks, first.result) == (1, Status.REJECTED)
    assert second.chunks == 0
    assert "attempt has ended" in second.result


def square(number):
    logging.getLogger("fork").warning("squaring")
    return number * number


@pytest.mark.parametrize("method", ["fork", "spawn"])
async def test_a_handler_may_use_multiprocessing(method):
    agent = Agent("squares")

    @agent.capability("squares", isolate=True, timeout=30, retries=0)
    def squares():
        with multiprocessing.get_context(method).Pool(2) as pool:
            return pool.map(square if method == "fork" else abs, [-2, 3])

    async with Fabric(agent) as fabric:
        assert (await fabric.client.call("squares")).unwrap() == ([4, 9] if method == "fork" else [2, 3])


async def test_a_stub_takes_the_place_of_an_isolated_handler():
    agent = Agent("real")
    agent.capability("where", isolate=True)(lambda: sys.exit("the real one"))
    async with Fabric(agent) as fabric:
        fabric.stub("where", lambda: os.getpid())
        assert (await fabric.client.call("where")).unwrap() == os.getpid()


LOGGING = """
import logging
import structlog
from reach_mq import Agent, SyncContext

agent = Agent("talker")
audit = logging.getLogger("audit")
audit.addHandler(logging.FileHandler("audit.log"))

def talk(ctx: SyncContext):
    structlog.contextvars.bind_contextvars(order=7)
    ctx.log.info("ours", thing=range(3), items=[1, 2])
    structlog.get_logger().warning("structlog %s", "too", url="amqp://user:secret@host/")
    audit.info("stdlib %d", 3, extra={"user": "ann"})
    audit.debug("too quiet")
    try:
        1 / 0
    except ZeroDivisionError:
        audit.exception("caught")
    raise LookupError("lost")

agent.capability("threaded")(talk)
agent.capability("isolated", isolate=True)(talk)
"""


async def test_logs_are_the_workers_lines_with_the_tasks_fields(where, reach, tmp_path):
    (tmp_path / "talker.py").write_text(LOGGING)
    worker = await asyncio.to_thread(reach.spawn("worker", "talker.py").wait_for, "worker ready")
    lines = {}
    async with Client(**where) as client:
        for name in ("threaded", "isolated"):
            reply = await client.call(name)
            lines[name] = [line for line in worker.logs() if line.get("task_id") == reply.task_id]
            assert {(line["trace_id"], line["capability"]) for line in lines[name]} == {
                (reply.trace_id, name)
            }

    def comparable(line):
        varying = ("task_id", "trace_id", "capability", "timestamp", "runtime_ms", "exception", "message")
        return {name: value for name, value in line.items() if name not in varying}

    assert list(map(comparable, lines["isolated"])) == list(map(comparable, lines["threaded"]))
    events = ["ours", "structlog too", "stdlib 3", "caught", "handler raised", "task ended"]
    assert [line["event"] for line in lines["isolated"]] == events
    caught, raised = (line["exception"] for line in lines["isolated"][3:5])
    assert "1 / 0" in caught
    assert 'raise LookupError("lost")' in raised
    assert raised.endswith("LookupError: lost")
    assert (tmp_path / "audit.log").read_text().count("stdlib 3") == 2
