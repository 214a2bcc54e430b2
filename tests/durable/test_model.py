"""Programs of steps, waits, children and undos, under any order of mishaps. `model/witness.py` has the promises.

For a longer search, set REACH_TEST_EXAMPLES to the number of examples. Those are then new on each run.
"""

import os

import pytest
from hypothesis import HealthCheck, given, settings

from tests.durable.model.programs import Child, Emit, Raise, Sleep, Step, Swallow, Together, Undo, Wait
from tests.durable.model.scenarios import SCENARIOS
from tests.durable.model.world import TTL, Act, Mishap, Scenario, play

EXAMPLES = int(os.environ.get("REACH_TEST_EXAMPLES", 0))
PAY = Step(repeatable=False, seconds=0.1)
UNKNOWN = Step(("error", "ok"), repeatable=False)
DECLINED = Step(("fail", "ok"), uses=1, chunks=1)


@pytest.mark.slow
@pytest.mark.timeout(240 + EXAMPLES)
@settings(
    max_examples=EXAMPLES or 50,
    derandomize=not EXAMPLES,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
@given(SCENARIOS)
def test_every_promise_holds(scenario):
    play(scenario)


@pytest.mark.slow
@pytest.mark.parametrize("what", ["dies before", "dies after", "no answer"])
def test_a_mishap_at_each_write_and_publish_of_a_booking_that_is_undone(what):
    program = (Undo(), DECLINED, PAY, Undo(seconds=0.1), Child(Step(seconds=0.5), "submit"), Raise())
    for nth in range(200):
        witness = play(Scenario(program, (Mishap("any", nth, what),)))
        # A payment that is settled as failed ends the handler before its second undo.
        was_settled = any(each.settled for each in witness.tasks_of("p"))
        assert witness.called["p"] == ["p.3", "p.0"] or (was_settled and witness.called["p"] == ["p.0"])
        if not witness.mishaps:
            break
    assert 30 < nth < 199


def test_of_a_signal_and_a_timeout_one_wins():
    winners = set()
    for seed, after in enumerate([1.9, 2, 2.01, 2.02, 2.03, 2.05, 2.2]):
        mishaps = (Mishap("take", 0, "dies after"),) * (seed % 2)
        witness = play(
            Scenario((Wait(2, uses=1), Raise("retry")), mishaps, (Act(after, "signal"),), seed=seed)
        )
        assert (witness.answers["p.0"] == {0: None}) == ("p.0" in witness.too_late)
        winners.add(witness.answers["p.0"][0])
    assert winners == {1, None}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda parts: Together((parts, (Sleep(3),)), "gather"),
        lambda parts: Together((parts, (Wait(8, uses=1),)), "group"),
        lambda parts: Swallow(parts),
        lambda parts: Swallow(parts, returns=True),
    ],
    ids=["gather", "group", "goes on", "returns"],
)
def test_branches_and_catching_everything_change_nothing(wrap):
    program = (Undo(), wrap((DECLINED, Step(chunks=2), Sleep(4), Wait(), PAY)), Emit(), Step())
    witness = play(Scenario(program))
    steps = [name for name, part in witness.parts.items() if isinstance(part, Step)]
    assert [len(witness.executions[name]) for name in steps] == [1, 1, 1, 1]
    assert [bool(each.success) for each in witness.tasks_of("p")] == [True]
    assert len(witness.executions["p"]) > 1


# Orders of events that a short search would seldom hit.
RARE = {
    "a child that was streaming is settled": Scenario(
        (Child(Step(("error",), False, chunks=2), "stream"),), (), (Act(1, "settle"),)
    ),
    "a step dies amid its chunks": Scenario((Emit(), Step(chunks=2, seconds=1)), (), (Act(0.5, "outage"),)),
    "a replay is cancelled before it starts": Scenario(
        (Undo(), UNKNOWN), (), (Act(1, "outage"), Act(0, "settle"), Act(0.1, "cancel"))
    ),
    "a settled child is tried again, and cancelled before that starts": Scenario(
        (Undo(), Child((Undo(seconds=1), UNKNOWN))),
        (Mishap("claim", 3, "stalls"),),
        (Act(1, "settle"), Act(0.5, "cancel")),
    ),
    "a child fails while it is being undone": Scenario(
        (Undo(), Child((Undo(seconds=1), Raise()), uses=2), Raise())
    ),
    "a child runs on while its parent is to be undone": Scenario(
        (Undo(), Child(Step(seconds=3), "submit"), Sleep(0.5), Raise())
    ),
    "a child and a journal are older than the TTL": Scenario(
        (Child(PAY), Child((Step(),), "join"), UNKNOWN, Sleep(2 * TTL), Raise("retry")),
        (),
        (Act(1, "settle"),),
    ),
    "a signal comes while the task is being suspended": Scenario(
        (Wait(),), (Mishap("release", 0, "stalls"),), (Act(2, "signal"),)
    ),
    "a frozen worker wakes within a step that another has finished": Scenario(
        (Step(), Step(seconds=7), Raise("retry")), (Mishap("write", 0, "freezes"),)
    ),
    "a second task and a copy come while the first waits": Scenario(
        (Step(chunks=1), Wait(), PAY), (), (Act(2, "submit"), Act(0.5, "duplicate", 1), Act(0.5, "cancel"))
    ),
    "a second task comes after the undo": Scenario((Undo(), Raise("error")), (), (Act(1, "submit"),)),
}


@pytest.mark.parametrize("scenario", RARE.values(), ids=list(RARE))
def test_a_rare_order_of_events(scenario):
    assert play(scenario).mishaps == len(scenario.mishaps)
