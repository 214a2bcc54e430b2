"""When the processes of an isolated capability start and end."""

import asyncio
import os
import signal
import time
from contextlib import asynccontextmanager
from functools import partial

import psutil
import pytest

from reach_mq import Agent, Status, SyncContext
from reach_mq.isolation import pool
from reach_mq.protocol.errors import ConfigError
from reach_mq.testing import Fabric
from tests.everyday.isolated import alive, note, noted, unruly_agent, wait_for_file
from tests.support import eventually


@asynccontextmanager
async def noting(folder):
    """Files in `folder` make it fail, or hold it up."""
    note(folder / "began", os.getpid())
    if (folder / "broken").exists():
        raise OSError("The model is missing.")
    while (folder / "hold start").exists():
        await asyncio.sleep(0.01)
    yield os.getpid()
    while (folder / "hold end").exists():
        await asyncio.sleep(0.01)
    note(folder / "left", os.getpid())


@pytest.fixture
def lifespan(tmp_path):
    return partial(noting, tmp_path)


def gated_agent(folder, **options):
    agent = Agent("gated", lifespan=partial(noting, folder))

    @agent.capability("gated", isolate=True, **options)
    def gated(ctx: SyncContext):
        note(folder / "ran", os.getpid())
        wait_for_file(folder / "gate")
        return ctx.state

    return agent


async def test_processes_start_up_to_the_concurrency_and_each_has_one_lifespan(tmp_path):
    # Not their descendants, since a server that other tests share starts processes when it likes.
    before = set(psutil.Process().children())
    async with Fabric(gated_agent(tmp_path, concurrency=3)) as fabric:
        assert len(noted(tmp_path / "began")) == 1
        tasks = [await fabric.client.submit("gated") for _ in range(7)]
        await eventually(lambda: len(noted(tmp_path / "ran")) == 3)
        (tmp_path / "gate").touch()
        pids = {str((await task.result()).unwrap()) for task in tasks}
    assert len(pids) == 3
    assert sorted(noted(tmp_path / "began")) == sorted(noted(tmp_path / "left")) == sorted(pids)
    assert str(os.getpid()) not in pids
    assert alive(pids) == []
    assert set(psutil.Process().children()) <= before


async def test_idle_processes_end_but_one(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0.05)
    async with Fabric(gated_agent(tmp_path)) as fabric:
        tasks = [await fabric.client.submit("gated") for _ in range(3)]
        await eventually(lambda: len(noted(tmp_path / "ran")) == 3)
        (tmp_path / "gate").touch()
        assert all([(await task.result()).ok for task in tasks])
        await eventually(lambda: len(alive(noted(tmp_path / "began"))) == 1)
        assert len(noted(tmp_path / "left")) == 2
        assert [(await fabric.client.call("gated")).result] == alive(noted(tmp_path / "began"))
        assert len(noted(tmp_path / "began")) == 3


async def test_the_worker_has_its_own_lifespan_if_another_capability_needs_it(lifespan):
    agent = unruly_agent(lifespan)

    @agent.capability("threaded")
    def threaded(ctx: SyncContext):
        return ctx.state

    async with Fabric(agent) as fabric:
        assert (await fabric.client.call("threaded")).result == os.getpid()
        assert (await fabric.client.call("unruly")).unwrap() != os.getpid()


async def test_a_lifespan_that_fails_fails_the_start(lifespan, tmp_path):
    (tmp_path / "broken").touch()
    with pytest.raises(Exception, match="The model is missing") as raised:
        await Fabric(unruly_agent(lifespan)).__aenter__()
    assert raised.type.__name__ == "OSError"
    assert "in noting" in str(raised.value.__cause__)
    assert alive(noted(tmp_path / "began")) == []


async def test_a_lifespan_that_is_no_context_manager_is_refused():
    with pytest.raises(ConfigError, match="asynccontextmanager"):
        await Fabric(unruly_agent(dict)).__aenter__()


async def test_a_killed_process_is_replaced_and_the_wait_for_it_is_not_the_handlers_time(lifespan, tmp_path):
    async with Fabric(unruly_agent(lifespan, timeout=1, retries=0)) as fabric:
        (tmp_path / "hold start").touch()
        await fabric.client.call("unruly", {"then": "segfault"})
        await eventually(lambda: len(noted(tmp_path / "began")) == 2)
        task = await fabric.client.submit("unruly")
        await eventually(lambda: len(fabric.calls("unruly")) == 2)
        past_its_timeout = time.monotonic() + 1.2
        await eventually(lambda: time.monotonic() > past_its_timeout)
        (tmp_path / "hold start").unlink()
        assert str((await task.result()).unwrap()) == noted(tmp_path / "began")[1]


async def test_a_process_that_fails_to_start_leaves_no_doubt(lifespan, tmp_path):
    async with Fabric(unruly_agent(lifespan, repeatable=False, retries=1)) as fabric:
        (tmp_path / "broken").touch()
        await fabric.client.call("unruly", {"then": "exit"})
        reply = await fabric.client.call("unruly", idempotency_key="k")
        assert (reply.error.message, reply.attempts) == ("OSError: The model is missing.", 2)
        (tmp_path / "broken").unlink()
        assert (await fabric.client.call("unruly", idempotency_key="k")).ok


async def test_a_deadline_that_passes_before_a_process_is_ready_leaves_no_doubt(lifespan, tmp_path):
    async with Fabric(unruly_agent(lifespan, repeatable=False)) as fabric:
        (tmp_path / "hold start").touch()
        await fabric.client.call("unruly", {"then": "exit"})
        task = await fabric.client.submit("unruly", idempotency_key="k", expires=1)
        assert (await task.result()).status is Status.TIMEOUT
        assert len(fabric.calls("unruly")) == 2
        (tmp_path / "hold start").unlink()
        assert (await fabric.client.call("unruly", idempotency_key="k")).ok


async def test_a_start_that_hangs_is_given_up(lifespan, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "START_SECONDS", 1)
    monkeypatch.setattr(pool, "START_FACTOR", 0)
    async with Fabric(unruly_agent(lifespan, retries=0)) as fabric:
        (tmp_path / "hold start").touch()
        await fabric.client.call("unruly", {"then": "exit"})
        assert "took more than 1 s in a new process" in (await fabric.client.call("unruly")).error.message
    assert alive(noted(tmp_path / "began")) == []


async def test_a_process_that_dies_while_idle_costs_no_task(caplog):
    async with Fabric(unruly_agent(retries=0)) as fabric:
        first = (await fabric.client.call("unruly")).unwrap()
        os.kill(first, signal.SIGKILL)
        await eventually(lambda: "an idle process of an isolated handler died" in caplog.text)
        assert (await fabric.client.call("unruly")).unwrap() != first


async def test_a_lifespan_that_does_not_end_is_killed(lifespan, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(pool, "STOP_SECONDS", 0.2)
    async with Fabric(unruly_agent(lifespan)):
        (tmp_path / "hold end").touch()
    assert "did not leave its lifespan in time" in caplog.text
    assert alive(noted(tmp_path / "began")) == []
