"""The threads of `def` handlers."""

import threading

import pytest

from reach_mq.execution import threads
from reach_mq.execution.threads import HandlerThreads
from tests.support import eventually_sync


def alive(name):
    return sum(thread.name.startswith(f"{name}_") for thread in threading.enumerate())


def test_threads_end_after_a_burst_although_a_light_load_goes_on(monkeypatch):
    monkeypatch.setattr(threads, "IDLE_SECONDS", 0.5)
    pool, all_in = HandlerThreads("burst"), threading.Barrier(8)
    for future in [pool.submit(all_in.wait) for _ in range(8)]:
        future.result()

    eventually_sync(lambda: pool.submit(lambda: alive("burst")).result() == 1)
    eventually_sync(lambda: alive("burst") == 0)
    assert pool.submit(lambda: "again").result() == "again"


def test_no_job_is_lost_to_a_thread_that_is_just_ending(monkeypatch):
    monkeypatch.setattr(threads, "IDLE_SECONDS", 0.00001)
    pool = HandlerThreads("racing")
    assert [pool.submit(lambda n=n: n).result(10) for n in range(2000)] == list(range(2000))


def test_closing_lets_work_finish_and_then_ends_every_thread():
    pool, go_on = HandlerThreads("closing"), threading.Event()
    waiting = pool.submit(go_on.wait)
    with pytest.raises(SystemExit):
        pool.submit(exit).result()
    pool.close()
    assert pool.busy
    go_on.set()
    assert waiting.result() and not pool.busy
    eventually_sync(lambda: alive("closing") == 0, timeout=5)
