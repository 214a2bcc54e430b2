"""Whatever a handler raises or returns, its task ends in a known state and its worker goes on."""

import pytest

from reach_mq import Status
from tests.faults import unruly
from tests.faults.scene import Scene
from tests.support import eventually_sync

STYLES = ["on_the_loop", "in_a_thread", "in_a_generator"]


@pytest.fixture(scope="module")
def call(broker, tmp_path_factory):
    with Scene(broker, tmp_path_factory.mktemp("unruly")) as scene:
        worker = scene.worker(target="tests.faults.unruly")

        def call(capability, **params):
            assert worker.returncode is None, "an earlier test has ended the worker"
            reply = scene.client.call(capability, params, timeout=30)
            # It has one slot, so this also shows that the slot is free again.
            style = capability if capability in STYLES else STYLES[0]
            assert scene.client.call(style, {"act": "pid"}, timeout=30).result in (worker.pid, [worker.pid])
            assert scene.client.task(reply.task_id).result(5) == reply
            if reply.error and reply.error.code != "NO":
                assert len(scene.messages(f"dead.{capability}", task_id=reply.task_id)) == 1
            return reply

        yield call
        scene.stop(worker)
        assert not [text for text in ("Logging error", "could not be handled") if text in worker.output]


@pytest.mark.parametrize("style", STYLES)
class TestInEachStyle:
    @pytest.mark.parametrize("act", unruly.RAISES)
    def test_an_exception_fails_the_task(self, call, style, act):
        reply = call(style, act=act)
        assert (reply.status, reply.error.code) == (Status.FAILED, "handler_error")
        assert reply.attempts == (2 if act.startswith("retry") else 1)
        assert 0 < len(reply.error.message) < 2000

    @pytest.mark.parametrize("act", unruly.FAILS)
    def test_a_fail_keeps_its_code(self, call, style, act):
        reply = call(style, act=act)
        assert (reply.status, reply.error.code) == (Status.FAILED, "NO")

    @pytest.mark.parametrize("act", [*unruly.RETURNS, "huge"])
    def test_a_result_that_cannot_be_sent_fails_the_task(self, call, style, act):
        reply = call(style, act=act)
        assert reply.status is Status.FAILED
        assert (reply.error.code, reply.attempts) == ("too_large" if act == "huge" else "invalid_result", 1)


@pytest.mark.parametrize("act", unruly.FITS)
def test_a_result_within_the_limits_arrives_whole(call, act):
    assert call("in_a_thread", act=act).unwrap() == unruly.FITS[act]()


@pytest.mark.parametrize("capability", ["cancels_itself", "bad_predicate"])
def test_a_handler_cannot_take_its_worker_along(call, capability):
    reply = call(capability)
    assert (reply.status, reply.error.code, reply.attempts) == (Status.FAILED, "handler_error", 1)


def test_an_exit_in_a_task_that_a_handler_started_fails_no_neighbour(scene):
    """asyncio lets such a `SystemExit` out of the event loop, past every handler."""
    scene.worker("tests.faults.unruly", "--processes", 1)
    neighbour = scene.client.submit("work", {"gate": "gate"})
    scene.started(neighbour.id)

    culprit = scene.client.submit("exits_in_a_subtask")
    eventually_sync(lambda: culprit.status() is not Status.QUEUED)
    scene.open_gate()

    assert culprit.result(90).status is Status.FAILED
    assert neighbour.result(30).ok
