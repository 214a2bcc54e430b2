"""An isolated handler is ended alone, with nothing left running."""

import asyncio
import os
import signal
import time
from contextlib import suppress

import psutil
import pytest

from reach_mq import Agent, Client, Status, SyncContext, Worker
from reach_mq.testing import Fabric
from tests.everyday.isolated import alive, note, noted, unruly_agent
from tests.support import eventually

WORKER = """
from tests.everyday.isolated import unruly_agent

agent = unruly_agent(retries=0)
"""


@pytest.fixture
def journal(tmp_path):
    """Whatever a failing test has left running is ended."""
    began = time.time() - 2
    yield (file := str(tmp_path / "journal"))
    for pid in alive(noted(file)):
        with suppress(psutil.Error):
            if (process := psutil.Process(pid)).create_time() > began:
                process.kill()


async def all_running(journal):
    await eventually(lambda: len(alive(noted(journal))) == 4)


async def test_a_spinning_handler_is_killed_with_its_programs_before_each_retry(journal):
    async with Fabric(unruly_agent(timeout=2, retries=1)) as fabric:
        reply = await fabric.client.call("unruly", {"then": "spin", "journal": journal})
        assert (reply.status, reply.attempts) == (Status.TIMEOUT, 2), reply.error
        assert (len(noted(journal)), alive(noted(journal))) == (8, [])
        assert (await fabric.client.call("unruly")).ok


@pytest.mark.parametrize(
    ("then", "words"), [("segfault", "was killed by SIGSEGV"), ("exit", "exited with code 3")]
)
async def test_a_death_fails_only_its_own_task(journal, tmp_path, caplog, then, words):
    caplog.set_level("INFO", "reach_mq")
    gate = tmp_path / "gate"
    async with Fabric(unruly_agent()) as fabric:
        bystander = await fabric.client.submit("unruly", {"gate": str(gate)})
        await eventually(lambda: "handler began" in caplog.text)
        reply = await fabric.client.call("unruly", {"then": then, "journal": journal})
        assert (reply.status, reply.error.code, reply.attempts) == (Status.FAILED, "handler_error", 1)
        assert reply.error.message == f"ProcessDied: The handler's process {words}."
        assert (len(noted(journal)), alive(noted(journal))) == (4, [])
        gate.touch()
        spared = await bystander.result()
        assert (spared.ok, spared.attempts) == (True, 1)
    assert f"handler began pid={noted(journal)[0]}" in caplog.text
    assert ("in segfault" in caplog.text) == (then == "segfault")


async def test_a_cancel_kills_only_its_own_process(journal, tmp_path):
    gate = tmp_path / "gate"
    async with Fabric(unruly_agent()) as fabric:
        bystander = await fabric.client.submit("unruly", {"gate": str(gate)})
        task = await fabric.client.submit("unruly", {"then": "spin", "journal": journal})
        await all_running(journal)
        assert await task.cancel() is Status.CANCELLED
        await eventually(lambda: not alive(noted(journal)))
        gate.touch()
        spared = await bystander.result()
        assert (spared.ok, spared.attempts) == (True, 1)


async def test_a_handler_sees_the_cancel_and_is_killed_all_the_same(journal, monkeypatch):
    monkeypatch.setattr("reach_mq.isolation.child.NOTICE", 20)
    agent = Agent("polite")

    @agent.capability("polite", isolate=True)
    def polite(ctx: SyncContext):
        note(journal, os.getpid())
        while not ctx.cancelled:
            time.sleep(0.01)
        note(f"{journal}.seen", "cancelled")

    async with Fabric(agent) as fabric:
        task = await fabric.client.submit("polite")
        await eventually(lambda: noted(journal))
        await task.cancel()
        await eventually(lambda: not alive(noted(journal)))
    assert noted(f"{journal}.seen") == ["cancelled"]


@pytest.mark.parametrize("then", ["spin", "segfault"])
async def test_an_unrepeatable_run_that_is_killed_or_dies_is_unknown(then):
    async with Fabric(unruly_agent(repeatable=False, timeout=1)) as fabric:
        first = await fabric.client.call("unruly", {"then": then}, idempotency_key="k")
        second = await fabric.client.call("unruly", {"then": then}, idempotency_key="k")
        assert [first.error.code, second.error.code] == ["outcome_unknown"] * 2
        assert len(fabric.calls("unruly")) == 1


@pytest.mark.in_memory
async def test_the_end_of_the_grace_period_kills_and_hands_the_task_back(where, journal):
    async with Client(**where) as client:
        async with Worker(unruly_agent(), grace=0, **where):
            task = await client.submit("unruly", {"then": "spin", "journal": journal})
            await all_running(journal)
        assert alive(noted(journal)) == []
        successor = Agent("unruly")
        successor.capability("unruly")(lambda **_: "done")
        async with Worker(successor, **where):
            assert (await task.result(30)).result == "done"


@pytest.mark.in_memory
async def test_a_timeout_is_retried_even_with_no_grace_period(where):
    async with (
        Client(**where) as client,
        Worker(unruly_agent(timeout=0.2, retries=1, backoff=0), grace=0, **where),
    ):
        reply = await client.call("unruly", {"then": "spin"})
    assert (reply.status, reply.attempts) == (Status.TIMEOUT, 2)


async def start_worker(reach, *options):
    (reach.folder / "app.py").write_text(WORKER)
    worker = reach.spawn("worker", "app.py", *options)
    return await asyncio.to_thread(worker.wait_for, "worker ready")


def family_of(worker):
    return psutil.Process(worker.pid).children(recursive=True)


async def test_all_ends_when_the_worker_is_killed(where, reach, journal):
    worker = await start_worker(reach)
    async with Client(**where) as client:
        await client.submit("unruly", {"then": "spin", "journal": journal})
        await all_running(journal)
    family = family_of(worker)
    # A worker inside another program has no reaper, so the isolation must manage without.
    [reaper] = [process for process in family if "reaper.py" in " ".join(process.cmdline())]
    reaper.kill()
    worker.kill()
    await eventually(lambda: not alive([*noted(journal), *(process.pid for process in family)]))


@pytest.mark.parametrize("sender", ["terminal", "service manager"])
async def test_a_signal_to_all_leaves_a_handler_its_grace_period(where, reach, tmp_path, sender):
    worker, gate = await start_worker(reach), tmp_path / "gate"
    async with Client(**where) as client:
        task = await client.submit("unruly", {"gate": str(gate)})
        await eventually(lambda: worker.logs("handler began"))
        family = family_of(worker)
        if sender == "terminal":
            os.killpg(worker.pid, signal.SIGINT)
        else:
            for process in (worker, *family):
                process.terminate()
        await eventually(lambda: worker.logs("worker stopping"))
        gate.touch()
        reply = await task.result(30)
    assert (reply.result, reply.attempts) == (worker.logs("handler began")[0]["pid"], 1)
    assert await asyncio.to_thread(worker.wait) == 0
    assert alive(process.pid for process in family) == []
