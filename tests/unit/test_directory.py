"""The roster's bookkeeping, the breaker's pauses, and which schemas fit together."""

import pytest
from pydantic import BaseModel, TypeAdapter, create_model

from reach_mq.directory.compatibility import incompatibility
from reach_mq.directory.roster import Roster
from reach_mq.execution.decide import Outcome
from reach_mq.execution.health import Health
from reach_mq.protocol.control import Description, Heartbeat, Offer
from tests.support.clock import ManualClock

FAILURE = Outcome("raised", error=KeyError())


@pytest.fixture
def clock():
    return ManualClock()


def beat(instance, capability="echo", **offer):
    return Heartbeat(instance=instance, agent="a@1", capabilities={capability: Offer(**offer)})


def test_a_state_of_a_later_version_counts_as_taking_no_tasks():
    assert beat("i", state="warming").capabilities["echo"].state == "stalled"


@pytest.mark.parametrize("pool", ["a", "a@", "a@1@2", "a/b@1", "客服@1"])
def test_a_heartbeat_whose_pool_could_name_no_lane_is_refused(pool):
    with pytest.raises(ValueError, match="pattern"):
        Heartbeat(instance="i", agent=pool)


def test_fifteen_seconds_of_silence_is_gone(clock):
    roster = Roster(clock)
    roster.hear(beat("talks"))
    roster.hear(beat("silent", aliases=["say"]))
    clock.now = 14
    roster.hear(beat("talks"))
    roster.forget_silent()
    assert roster.resolve("say") == "echo"
    clock.now = 16
    roster.forget_silent()
    assert ([each.id for each in roster.instances("echo")], roster.names()) == (["talks"], ["echo"])


def test_a_key_keeps_its_capability_while_others_go():
    roster = Roster()
    for name in ("text.a", "text.b", "text.c", "reach.route"):
        roster.hear(beat(name, name))
    before = {key: roster.below("*", key) for key in map(str, range(100))}
    assert set(before.values()) == {"text.a", "text.b", "text.c"}
    roster.hear(Heartbeat(instance="text.c", agent="a@1", leaving=True))
    assert all(roster.below("*", key) == name for key, name in before.items() if name != "text.c")


def test_the_pause_before_a_trial_doubles_from_5_to_30_seconds(clock):
    health, trials = Health(1, clock), []
    health.observe("first", FAILURE)
    for clock.now in range(100):
        if health.wants_trial:
            trials.append(clock.now)
            health.observe("trial", FAILURE)
    assert trials == [5, 15, 35, 65, 95]
    health.observe("trial", Outcome("returned"))
    assert not health.breaker_open


def test_failures_are_forgotten_in_time(clock):
    health = Health(None, clock)
    for _ in range(50):
        health.observe("t", FAILURE)
    assert health.error_rate() > 0.95
    clock.now = 180
    assert health.error_rate() < 0.02


class Tree(BaseModel):
    children: list["Tree"]


def record(**fields):
    return create_model("Record", **fields)


def described(params=dict, result=dict):
    schemas = [TypeAdapter(each).json_schema() for each in (params, result)]
    return Description(name="echo", input_schema=schemas[0], output_schema=schemas[1])


@pytest.mark.parametrize(
    ("side", "old", "new", "problem"),
    [
        ("params", record(a=int), record(a=int, b=(int, 0)), None),
        ("params", record(a=int), record(a=(float | None, None)), None),
        ("params", Tree, Tree, None),
        ("params", record(a=int), record(a=int, b=int), "only one requires `params.b`"),
        ("params", record(a=int | None), record(a=int), "`params.a` is integer or null in one and integer"),
        ("params", record(a=list[record(b=int)]), record(a=list[record(b=str)]), "`params.a[].b` is integer"),
        ("result", record(a=float), record(a=int, b=str), None),
        ("result", record(a=int), dict, None),
        ("result", record(a=int, b=int), record(a=int), "only one gives `result.b`"),
        ("result", str, str | None, "`result` is string in one and string or null"),
    ],
)
def test_incompatible_schemas(side, old, new, problem):
    found = incompatibility(described(**{side: old}), described(**{side: new}))
    assert found.startswith(problem) if problem else found is None
