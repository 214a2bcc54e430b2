"""`@agent.around`."""

import asyncio
import threading
from contextlib import contextmanager
from contextvars import ContextVar

import pytest

from reach_mq import Agent, ConfigError, Context, Fail, File, Status, SyncContext
from reach_mq.agents.crossing import POLL
from reach_mq.testing import Fabric
from tests.support import eventually

KINDS = ["def", "async def", "generator", "async generator", "lambda"]
current = ContextVar("current", default="")


def agent_with(kind, work, **options):
    """Its capability `it` is of that kind, and does `work()`."""

    def plain():
        return work()

    async def coroutine():
        return work()

    def generator():
        yield work()

    async def async_generator():
        yield work()

    functions = dict(
        zip(KINDS, [plain, coroutine, generator, async_generator, lambda: coroutine()], strict=True)
    )
    agent = Agent("a")
    agent.capability("it", aliases=["alias"], **options)(functions[kind])
    return agent


def add_hook(agent, is_async, manager):
    def hook(ctx):
        with manager(ctx):
            yield

    async def async_hook(ctx):
        with manager(ctx):
            yield

    agent.around(async_hook if is_async else hook)


async def reply_of(agent, **options):
    async with Fabric(agent) as fabric:
        return await fabric.client.call("alias", timeout=20, **options)


@pytest.mark.parametrize("kind", KINDS)
async def test_hooks_of_both_kinds_wrap_a_handler_outermost_first_with_their_variables(kind):
    story = []
    agent = agent_with(kind, lambda: story.append(f"run in {current.get()}"))
    for name, is_async in zip("abcd", [False, True, False, True], strict=True):

        @contextmanager
        def noting(ctx, name=name):
            story.append(f"{name} {ctx.capability} {ctx.meta['tenant']}")
            token = current.set(current.get() + name)
            yield
            story.append(f"left {current.get()}")
            current.reset(token)

        add_hook(agent, is_async, noting)
    assert (await reply_of(agent, meta={"tenant": "t"})).ok
    entered = [f"{name} it t" for name in "abcd"]
    assert story == [*entered, "run in abcd", "left abcd", "left abc", "left ab", "left a"]


@pytest.mark.parametrize("kind", ["def", "async def", "generator"])
async def test_a_def_hook_runs_where_the_handler_does(kind):
    seen = []
    agent = agent_with(kind, lambda: seen.append(threading.get_ident()))

    @agent.around
    def hook(ctx):
        assert isinstance(ctx, Context if kind == "async def" else SyncContext)
        seen.append(threading.get_ident())
        yield
        seen.append(threading.get_ident())

    assert (await reply_of(agent)).ok
    assert seen == [seen[0]] * 3 and (seen[0] == threading.get_ident()) == (kind == "async def")


def broken():
    raise KeyError("x")


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("kind", KINDS)
class TestErrors:
    async def test_a_hook_sees_the_error_and_may_turn_it_into_a_fail(self, kind, is_async):
        @contextmanager
        def translating(ctx):
            try:
                yield
            except KeyError as error:
                raise Fail("missing", str(error)) from None

        add_hook(agent := agent_with(kind, broken), is_async, translating)
        error = (await reply_of(agent)).error
        assert (error.code, error.message) == ("missing", "'x'")

    async def test_a_hook_that_swallows_the_error_makes_no_success_of_it(self, kind, is_async):
        add_hook(agent := agent_with(kind, broken), is_async, lambda ctx: pytest.raises(KeyError))
        assert (await reply_of(agent)).error.message == "KeyError: 'x'"

    async def test_a_hooks_own_error_is_retried_as_the_handlers_and_keeps_that_from_running(
        self, kind, is_async
    ):
        runs = []

        @contextmanager
        def flaky(ctx):
            if ctx.attempt == 1:
                raise ConnectionError
            yield

        add_hook(agent := agent_with(kind, lambda: runs.append(1)), is_async, flaky)
        reply = await reply_of(agent)
        assert (reply.ok, reply.attempts, runs) == (True, 2, [1])


async def test_a_hook_sees_a_result_that_cannot_be_sent():
    agent, seen = agent_with("def", object), []

    @agent.around
    def hook(ctx):
        try:
            yield
        except Exception as error:
            seen.append(error.code)

    assert [(await reply_of(agent)).error.code] == seen == ["invalid_result"]


async def test_an_async_hook_is_held_until_a_stopped_def_has_returned():
    release, story = threading.Event(), []
    agent = agent_with(
        "def", lambda: story.append("returned" if release.wait(30) else "stuck"), timeout=0.05, retries=0
    )

    @agent.around
    async def lock(ctx):
        try:
            yield
        finally:
            story.append("released")

    async with Fabric(agent) as fabric:
        assert (await fabric.client.call("it")).status is Status.TIMEOUT
        release.set()
        await eventually(lambda: len(story) == 2)
    assert story == ["returned", "released"]


@pytest.mark.parametrize("kind", ["def", "async def"])
async def test_a_handler_does_not_begin_once_a_hook_has_taken_all_the_time(kind):
    runs, ended = [], []
    agent = agent_with(kind, lambda: runs.append(1), timeout=0.05, retries=0)

    @agent.around
    async def waiting(ctx):
        try:
            await asyncio.sleep(3600)
        finally:
            ended.append(1)
        yield

    assert (await reply_of(agent)).status is Status.TIMEOUT
    assert (runs, ended) == ([], [1])


def never(ctx):
    return
    yield


async def twice(ctx):
    yield
    yield


@pytest.mark.parametrize(("hook", "said"), [(never, "ended before its `yield`"), (twice, "yielded twice")])
async def test_a_hook_must_yield_once(hook, said):
    agent = agent_with("def", lambda: None)
    agent.around(hook)
    assert f"`{hook.__name__}` {said}" in (await reply_of(agent)).error.message


def test_what_is_no_hook_is_refused():
    def without_context():
        yield

    for wrong in (lambda ctx: None, contextmanager(never), "name"):
        with pytest.raises(ConfigError, match="must be a generator function"):
            Agent("a").around(wrong)
    with pytest.raises(ConfigError, match="one argument"):
        Agent("a").around(without_context)


async def test_a_stop_spares_an_async_hooks_clean_up_and_an_unrepeatable_defs_late_file():
    agent, stopped = Agent("a"), threading.Event()

    @agent.around
    async def slow_to_leave(ctx):
        yield
        await asyncio.sleep(3 * POLL)

    @agent.capability("it", repeatable=False, timeout=0.05)
    def charge() -> File:
        stopped.wait(30)
        return File.from_bytes(bytes(50 * 2**20))

    async with Fabric(agent) as fabric:
        assert (await fabric.client.call("it", idempotency_key="k")).error.code == "outcome_unknown"
        stopped.set()

        async def replayed():
            return (await fabric.client.call("it", idempotency_key="k")).replayed

        await eventually(replayed)
