"""`Worker.run()` borrows SIGTERM and SIGINT from the program, and gives them back."""

import asyncio
import multiprocessing
import signal

import pytest

from reach_mq import Worker
from reach_mq.worker.presence import Presence
from tests.support import eventually
from tests.support.fleet import echo_agent

pytestmark = pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["TERM", "INT"])


@pytest.fixture(autouse=True)
def pytests_own_handlers_come_back():
    found = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    yield
    for number, handler in found.items():
        signal.signal(number, handler)


async def start(namespace):
    worker = Worker(echo_agent(), url=f"memory://{namespace}")
    running = asyncio.create_task(worker.run())
    await eventually(lambda: worker.ready)
    return running


async def cancel(running):
    running.cancel()
    await asyncio.wait([running])


def send(number):
    """A signal that nobody handles must fail the test, and not end the whole run."""
    assert signal.getsignal(number) not in (signal.SIG_DFL, signal.default_int_handler)
    signal.raise_signal(number)


def listen(how, number):
    """Gives the list of what the program's handler has heard."""
    heard = []
    if how == "loop":
        asyncio.get_running_loop().add_signal_handler(number, heard.append, number)
    else:
        signal.signal(number, lambda number, _frame: heard.append(number))
    return heard


@pytest.mark.parametrize("found", [signal.SIG_IGN, signal.SIG_DFL], ids=["ignored", "default"])
async def test_an_ignored_or_default_signal_is_so_again(namespace, number, found):
    signal.signal(number, found)
    running = await start(namespace)
    send(number)
    await running
    assert signal.getsignal(number) == found


@pytest.mark.parametrize("how", ["signal", "loop"])
async def test_the_programs_handler_hears_only_what_comes_after_the_run(namespace, number, how):
    heard = listen(how, number)
    running = await start(namespace)
    send(number)
    await running
    assert heard == []
    send(number)
    assert await eventually(lambda: heard) == [number]


@pytest.mark.parametrize("how", ["signal", "loop"])
async def test_a_handler_that_is_set_during_the_run_stays(namespace, number, how):
    earlier = listen("signal", number)
    running = await start(namespace)
    later = listen(how, number)
    await cancel(running)
    send(number)
    assert (await eventually(lambda: later), earlier) == ([number], [])


@pytest.mark.parametrize("how", ["signal", "loop"])
@pytest.mark.parametrize("ends_first", [0, 1])
async def test_overlapping_runs_end_in_either_order(namespace, number, how, ends_first):
    heard = listen(how, number)
    runs = [await start(namespace), await start(namespace)]
    await cancel(runs.pop(ends_first))
    send(number)
    await runs[0]
    assert heard == []
    send(number)
    assert await eventually(lambda: heard) == [number]


async def test_one_signal_stops_every_run(namespace, number):
    runs = [await start(namespace), await start(namespace)]
    send(number)
    await eventually(lambda: all(run.done() for run in runs), timeout=10)


async def test_a_forked_child_gets_its_handler_back_from_a_run_of_its_own(namespace, number):
    async def in_child():
        signal.signal(number, signal.SIG_IGN)
        await cancel(await start(f"{namespace}child"))
        assert signal.getsignal(number) == signal.SIG_IGN

    running = await start(namespace)
    child = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(in_child()), daemon=True)
    child.start()
    await eventually(lambda: child.exitcode is not None)
    await cancel(running)
    assert child.exitcode == 0


async def test_a_cancel_that_comes_as_the_first_heartbeat_is_sent_ends_the_run(
    namespace, number, monkeypatch
):
    beat, found = Presence.beat, signal.getsignal(number)

    async def beat_and_be_cancelled(*args, **options):
        monkeypatch.setattr(Presence, "beat", beat)
        await beat(*args, **options)
        running.cancel()

    monkeypatch.setattr(Presence, "beat", beat_and_be_cancelled)
    running = asyncio.create_task(Worker(echo_agent(), url=f"memory://{namespace}").run())
    await eventually(running.done, timeout=10)
    assert (running.cancelled(), signal.getsignal(number)) == (True, found)
