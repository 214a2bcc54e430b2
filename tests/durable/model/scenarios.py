"""Strategies for programs, and for what happens around them."""

from dataclasses import replace
from functools import partial

from hypothesis import strategies as st

from tests.durable.model.programs import DEPTH, Child, Emit, Raise, Sleep, Step, Swallow, Together, Undo, Wait
from tests.durable.model.world import TTL, Act, Mishap, Scenario


def one_of(*values):
    return st.sampled_from(values)


def some(elements, least, most):
    return st.lists(elements, min_size=least, max_size=most).map(tuple)


USES = one_of(0, 1, 2)
STEPS = st.builds(
    Step,
    outcomes=some(one_of("ok", "ok", "ok", "fail", "retry", "error"), 1, 3),
    repeatable=one_of(True, True, False),
    uses=USES,
    chunks=one_of(0, 1, 2),
    seconds=one_of(0, 0.1, 1, 7),
    stubborn=one_of(False, False, True),
)
SIMPLE = [
    STEPS,
    st.builds(Undo, fails=one_of(False, False, True), seconds=one_of(0, 0.5)),
    st.builds(Wait, timeout=one_of(None, 0.5, 2, 3), uses=USES),
    st.builds(Sleep, one_of(0.5, 2, 2, 2, TTL + 5)),
]


def programs(depth=0, branching=False):
    """Chunks outside steps must be the same on each run, so branches emit none."""
    body = st.one_of(STEPS, programs(depth + 1)) if depth + 1 < DEPTH else STEPS
    how, timeout = one_of("call", "join", "submit", "stream"), one_of(None, None, None, 2)
    # Nothing within a step catches a failure, since one that the step ends with does not stand.
    inner = st.one_of(STEPS.map(partial(replace, uses=0)), st.builds(Child, STEPS, one_of("call", "stream")))
    outer = st.builds(replace, STEPS, repeatable=st.just(True), inner=some(inner, 1, 2))
    kinds = [*SIMPLE, outer, st.builds(Child, body, how, USES, st.booleans(), timeout)]
    if branching:
        return some(st.one_of(kinds), 1, 2)
    kinds += [
        st.builds(Together, some(programs(depth, True), 2, 3), one_of("gather", "group")),
        st.builds(Swallow, programs(depth, True), st.booleans()),
        one_of(Emit(), Raise("retry")),
    ]
    endings = one_of((), (), (Raise("fail"),), (Raise("error"),))
    return st.builds(tuple.__add__, some(st.one_of(kinds), 1, 5 - depth), endings)


RULES = ("claim", "release", "write", "take", "rest", "add_updates", "look_at_wait", "start_child")
RARE_RULES = ("add_undo", "call_next", "stop_child", "watch", "stop_for_child", "message_settled")
WHAT = one_of("dies before", "dies after", "no answer", "stalls", "freezes", "stops")
MISHAPS = st.one_of(
    st.builds(Mishap, st.just("any"), st.integers(0, 40), WHAT),
    st.builds(Mishap, one_of("publish", *RULES), st.integers(0, 5), WHAT),
    st.builds(Mishap, one_of(*RARE_RULES), st.integers(0, 1), WHAT),
)
ACTS = st.builds(
    Act,
    after=one_of(0, 0.02, 0.1, 0.5, 1, 2, 3, 6),
    what=one_of(
        *["signal", "submit", "cancel", "settle"] * 2, "replay", "duplicate", "kill", "stop", "outage"
    ),
    which=st.integers(0, 5),
)
SCENARIOS = st.builds(
    Scenario,
    program=programs(),
    mishaps=some(MISHAPS, 0, 6),
    acts=some(ACTS, 0, 8),
    deadline=one_of(None, None, None, 1, 4),
    seed=st.integers(0, 1000),
)
