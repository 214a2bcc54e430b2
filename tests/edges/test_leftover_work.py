"""No retry starts beside a thread, a program or a task that the attempt before it began through asyncio."""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from reach_mq import Agent, Context, Fail, Retry, Status, Worker
from tests.support import eventually
from tests.support.fleet import echo_agent
from tests.support.waiting import has_status

pytestmark = pytest.mark.in_memory


class Work:
    """Slow work for a first attempt. It ends a while after that attempt has."""

    def __init__(self):
        self.attempt_over, self.running = threading.Event(), False

    def blocking(self):
        self.running = True
        self.attempt_over.wait(30)
        threading.Event().wait(0.7)  # longer than a retry without a backoff takes to come round
        self.running = False

    async def awaited(self):
        self.running = True
        await eventually(self.attempt_over.is_set)
        await asyncio.sleep(0.7)
        self.running = False


async def drop_the_connection():
    await asyncio.sleep(0.05)
    raise ConnectionError


def in_own_pool(work):
    return asyncio.get_running_loop().run_in_executor(ThreadPoolExecutor(1), work.blocking)


WAYS = {
    "to_thread": lambda work: asyncio.to_thread(work.blocking),
    "an executor of its own": in_own_pool,
    "its own wait_for": lambda work: asyncio.wait_for(asyncio.to_thread(work.blocking), 0.1),
    "shield": lambda work: asyncio.shield(work.awaited()),
    "a branch of gather": lambda work: asyncio.gather(work.awaited(), drop_the_connection()),
}


@pytest.mark.parametrize("way", WAYS)
async def test_a_retry_waits_for_what_its_attempt_left_running(fleet, way):
    agent, work = Agent("slow"), Work()

    @agent.capability("slow", timeout=0.3, backoff=0)
    async def slow(ctx: Context) -> bool:
        if ctx.attempt == 1:
            try:
                await WAYS[way](work)
            finally:
                work.attempt_over.set()
        return work.running

    await fleet.start(agent)
    reply = await fleet.client.call("slow", timeout=30)
    assert (reply.attempts, reply.result) == (2, False)


def runs(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def test_a_timeout_ends_the_program_and_its_children_before_the_retry(fleet):
    agent, pids = Agent("slow"), []

    @agent.capability("slow", timeout=1, backoff=0)
    async def slow(ctx: Context) -> list[int]:
        if ctx.attempt == 1:
            deaf_to_sigterm = "trap '' TERM; sleep 60 & echo $!; wait"
            program = await asyncio.create_subprocess_shell(deaf_to_sigterm, stdout=asyncio.subprocess.PIPE)
            pids.extend([program.pid, int(await program.stdout.readline())])
            await program.wait()
        return [pid for pid in pids if runs(pid)]

    await fleet.start(agent)
    reply = await fleet.client.call("slow", timeout=30)
    assert (reply.attempts, reply.result, len(pids)) == (2, [], 2)


async def test_a_program_is_left_alone_when_no_retry_follows(fleet):
    agent, programs = Agent("launcher"), []

    @agent.capability("launch")
    async def launch(fails: bool) -> None:
        programs.append(await asyncio.create_subprocess_exec(sys.executable, "-c", "input()", stdin=-1))
        if fails:
            raise Fail("NO")

    await fleet.start(agent)
    for fails in (False, True):
        assert (await fleet.client.call("launch", {"fails": fails}, timeout=30)).ok != fails
    for program in programs:
        await program.communicate(b"\n")
    assert [program.returncode for program in programs] == [0, 0]


async def test_a_task_that_never_ends_only_delays_the_retry(where, client):
    agent, keepers = Agent("lazy"), []

    @agent.capability("lazy")
    async def lazy(ctx: Context) -> None:
        if ctx.attempt == 1:
            keepers.append(asyncio.create_task(asyncio.Event().wait()))  # as a connection's reader
            raise Retry(0)

    async with Worker(agent, **where, grace=0.3):
        assert (await client.call("lazy", timeout=30)).ok
    assert keepers[0].cancel()


async def test_a_thread_that_outlasts_the_grace_period_ends_the_task_and_holds_its_key(where, client):
    agent, release, begun = Agent("stuck"), threading.Event(), []

    @agent.capability("stuck", timeout=0.2)
    async def stuck() -> None:
        begun.append(release.is_set())
        await asyncio.to_thread(release.wait, 60)

    async with Worker(agent, **where, grace=0.3) as worker:
        first = await client.call("stuck", idempotency_key="k", timeout=30)
        second = await client.submit("stuck", idempotency_key="k")
        await eventually(lambda: not worker.ready)
        release.set()
        assert (await second.result(30)).ok
    assert (first.status, first.attempts, begun) == (Status.TIMEOUT, 1, [False, True])


async def test_a_thread_in_a_branch_that_outlasts_the_wait_rules_out_the_retry(where, client):
    agent, release, begun = Agent("stuck"), threading.Event(), []

    @agent.capability("stuck", backoff=0)
    async def stuck(ctx: Context) -> None:
        begun.append(ctx.attempt)
        await asyncio.gather(asyncio.to_thread(release.wait, 60), drop_the_connection())

    async with Worker(agent, **where, grace=0.3):
        reply = await client.call("stuck", timeout=30)
        release.set()
    assert (reply.status, begun) == (Status.FAILED, [1])


async def test_a_program_in_a_branch_that_outlasts_the_wait_ends_before_the_retry(where, client):
    agent, pids = Agent("slow"), []

    async def run_a_program():
        program = await asyncio.create_subprocess_exec("sleep", "60")
        pids.append(program.pid)
        await program.wait()

    async def fail_once_it_runs():
        await eventually(lambda: pids)
        raise ConnectionError

    @agent.capability("slow", backoff=0)
    async def slow(ctx: Context) -> bool:
        if ctx.attempt == 1:
            await asyncio.gather(run_a_program(), fail_once_it_runs())
        return runs(pids[0])

    async with Worker(agent, **where, grace=0.3):
        assert (await client.call("slow", timeout=30)).result is False


@pytest.mark.on_broker
async def test_a_worker_that_stops_during_the_wait_leaves_the_retry_to_another(where, client):
    agent, release, gave_up = Agent("slow"), threading.Event(), asyncio.Event()

    @agent.capability("slow", backoff=0)
    async def slow(ctx: Context) -> bool:
        if ctx.attempt == 1:
            await stopping.wait()
            try:
                await asyncio.wait_for(asyncio.to_thread(release.wait, 60), 0.5)
            finally:
                gave_up.set()
        return release.is_set()

    stopping = asyncio.Event()
    async with Worker(agent, **where, grace=2):
        task = await client.submit("slow")
        await eventually(lambda: has_status(task, Status.RUNNING))
        stopping.set()
    assert gave_up.is_set()
    release.set()
    async with Worker(agent, **where):
        reply = await task.result(30)
    assert (reply.attempts, reply.result) == (2, True)


async def test_a_cancel_during_the_wait_leaves_no_doubt_about_a_payment_that_asked_for_a_retry(fleet):
    agent, keepers = Agent("lazy"), []

    @agent.capability("pay", repeatable=False)
    async def pay() -> None:
        if not keepers:
            keepers.append(asyncio.create_task(asyncio.Event().wait()))
            raise Retry(0)

    await fleet.start(agent)
    task = await fleet.client.submit("pay", idempotency_key="k")
    await eventually(lambda: has_status(task, Status.RETRYING))
    assert await task.cancel() is Status.CANCELLED
    assert (await fleet.client.call("pay", idempotency_key="k", timeout=30)).ok
    assert keepers[0].cancel()


async def test_the_loops_methods_take_their_own_keywords(namespace):
    async with Worker(echo_agent(), url=f"memory://{namespace}"):
        loop = asyncio.get_running_loop()
        assert await loop.create_task(coro=asyncio.sleep(0, 7), name="named") == 7
        assert await loop.run_in_executor(executor=None, func=int) == 0


async def test_the_event_loop_is_left_as_it_was_found(namespace):
    loop, agent = asyncio.get_running_loop(), Agent("any")
    agent.capability("any")(lambda: None)
    before = loop.create_task, loop.run_in_executor
    async with Worker(agent, url=f"memory://{namespace}"), Worker(agent, url=f"memory://{namespace}"):
        assert await asyncio.to_thread(int, "7") == 7
    assert (loop.create_task, loop.run_in_executor) == before
