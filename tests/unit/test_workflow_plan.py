"""The pure part of a workflow: conditions, mappings, masks and what runs next."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reach_mq.manifest.paths import keep, mask, split
from reach_mq.manifest.reader import parse
from reach_mq.protocol.errors import Fail
from reach_mq.workflows import plan
from reach_mq.workflows.model import Condition, Node, Workflow
from reach_mq.workflows.values import holds


def node(text):
    return Node.model_validate(parse(f"{{node_id: n, route_key: c, {text}}}")[0])


def params(text, payload):
    return [call.params for call in plan.calls(node(text), {"payload": payload})]


def keys(text, payload):
    return [call.idempotency_key for call in plan.calls(node(text), {"payload": payload})]


ABSENT = object()


@pytest.mark.parametrize(
    ("test", "true_of", "false_of"),
    [
        ("equals: 1", [1, 1.0, "1"], [True, 2, None, ABSENT]),
        ("equals: false", [False], [0, "", None, ABSENT]),
        ("equals: '1'", ["1"], [1]),
        ("equals: null", [None], [0, "null", ABSENT]),
        ("not_equals: a", ["b", None, ABSENT], ["a"]),
        ("in: [no, 007, 1.10, 退货]", ["no", "007", "1.10", 1.1, "退货"], [False, 7, "1.1", ["no"], ABSENT]),
        ("not_in: [a, b]", ["c", ABSENT], ["a"]),
        ("exists: true", [0, None], [ABSENT]),
        ("exists: false", [ABSENT], [0, None]),
        ("gt: 1, lte: 2.5", [1.5, 2.5], [1, 3, None, ABSENT]),
        ("gte: 2026-01-01, lt: 2026-02-01", ["2026-01-01"], ["2025-12-31", "2026-02-01"]),
    ],
)
def test_tests(test, true_of, false_of):
    condition = Condition.model_validate(parse(f"{{ref: payload.x, {test}}}")[0])
    verdicts = [holds(condition, {"payload": {} if x is ABSENT else {"x": x}}) for x in true_of + false_of]
    assert verdicts == [True] * len(true_of) + [False] * len(false_of)


def test_combined_tests():
    a, b, c = ({"ref": f"payload.{name}", "exists": True} for name in "abc")
    condition = Condition.model_validate({"all": [{"any": [a, b]}, {"not": c}]})
    cases = ["", "a", "b", "ab", "ac", "c"]
    assert [case for case in cases if holds(condition, {"payload": dict.fromkeys(case)})] == ["a", "b", "ab"]


def test_text_does_not_slip_past_a_numeric_bound():
    with pytest.raises(Fail, match=r"cannot test `payload\.x`: it is text"):
        holds(Condition.model_validate({"ref": "payload.x", "gt": 1000}), {"payload": {"x": "5000"}})


PAYLOAD = {"订单": {"号": "A1"}, "tags": ["a", "b"], "n": 1, "none": None}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", PAYLOAD),
        ("input_from: {}", {}),
        ("input_from: payload.订单", {"号": "A1"}),
        ("input_from: payload.tags", {"tags": ["a", "b"]}),
        ("input_from: {a: payload.tags.1, b: 'payload.tags[0]'}", {"a": "b", "b": "a"}),
        ("input_from: {a: {value: payload.n}, b: {value: null}}", {"a": "payload.n", "b": None}),
        (
            "input_from: {a: {ref: payload.x, default: 2}, b: {ref: payload.none, default: 2}}",
            {"a": 2, "b": None},
        ),
        ("input_from: {a: {ref: payload.tags.__class__, default: 0}}", {"a": 0}),
        ("input_from: payload.tags, transform: {tags: {a: no}}", {"tags": ["no", "b"]}),
        ("input_from: payload.n, transform: {n: {1: one}}", {"n": "one"}),
        ("allow_fields: [订单.号, tags.1, n.deeper]", {"订单": {"号": "A1"}, "tags": ["b"]}),
        ("allow_fields: n", {"n": 1}),
        ("allow_fields: []", {}),
        ("allow_fields: ", {}),
    ],
)
def test_params(text, expected):
    before = json.dumps(PAYLOAD)
    assert params(text, PAYLOAD) == [expected]
    assert json.dumps(PAYLOAD) == before


def test_a_missing_value_names_the_path_and_the_fix():
    with pytest.raises(Fail, match=r"missing_value: `payload\.x` does not exist.*default"):
        params("input_from: payload.x", {})


def test_for_each():
    payload = {"docs": [{"url": "a"}, "b"], "k": 1}
    assert params("for_each: payload.docs", payload) == [{"url": "a"}, {"item": "b"}]
    assert params("for_each: payload.docs, input_from: payload.k", payload) == [{"k": 1}, {"k": 1}]
    assert params("for_each: {ref: payload.x, default: []}", payload) == []
    with pytest.raises(Fail, match="needs a list, and got a number"):
        params("for_each: payload.k", payload)
    with pytest.raises(Fail, match=r"too_large: .*50,001 items; the limit is 50,000"):
        next(plan.calls(node("for_each: payload.x"), {"payload": {"x": [0] * 50_001}}))


def test_business_keys():
    both = "idempotency_key: [payload.a, payload.b]"
    assert keys(both, {"a": "c7", "b": 12}) == ["c7:12"]
    assert keys(both, {"a": "x:y", "b": "z"}) != keys(both, {"a": "x", "b": "y:z"})
    assert len(keys(both, {"a": "x" * 999, "b": {"c": 1}})[0]) == 32
    assert keys("for_each: payload.x, idempotency_key: item", {"x": ["p", "q"]}) == ["p", "q"]
    assert keys("for_each: payload.x, idempotency_key: payload.a", {"x": [0, 0], "a": "k"}) == ["k:0", "k:1"]
    for blank in ({}, {"b": None}, {"b": ""}):
        with pytest.raises(Fail, match=r"`payload\.b` is missing or empty"):
            keys(both, {"a": 1, **blank})


@pytest.mark.parametrize("path", ["cards.*.number", "cards[*].number", "cards.number", "*.*.number"])
def test_mask_and_keep_go_through_lists(path):
    value = {"cards": [{"number": 1, "kind": "v"}, {"kind": "m"}]}
    assert mask(value, [split(path)]) == {"cards": [{"number": "***", "kind": "v"}, {"kind": "m"}]}
    assert keep(value, [split(path)]) == {"cards": [{"number": 1}, {}]}


STEPS = st.sampled_from(["a", "b", "0", "*"])
VALUES = st.recursive(
    st.just("secret"), lambda inner: st.lists(inner, max_size=3) | st.dictionaries(STEPS, inner, max_size=3)
)


@settings(deadline=None, database=None)
@given(VALUES, st.lists(st.lists(STEPS, min_size=1, max_size=3).map(tuple), min_size=1, max_size=3))
def test_keep_keeps_exactly_what_mask_hides(value, paths):
    def secrets(value):
        return json.dumps(value).count("secret")

    value = {"a": value}
    assert secrets(keep(value, paths)) + secrets(mask(value, paths)) == secrets(value)


FLOW = """
workflow: w
nodes:
  - {node_id: a, route_key: c, mask: [phone], stop_if: {ref: a.output.phone, equals: banned, code: BANNED}}
  - {node_id: b, route_key: c, on_error: skip}
  - {node_id: needs_b, route_key: c, input_from: b.output}
  - {node_id: spares_b, route_key: c, input_from: {x: {ref: b.output, default: 0}}, after: a}
"""


def test_what_runs_next_follows_from_the_results():
    workflow = Workflow.model_validate(parse(FLOW)[0])
    a, b, needs_b, spares_b = workflow.nodes
    start = plan.Results({"payload": {}})
    assert plan.due(workflow, start) == [a, b]

    no_b = start.failed(b, Fail("DOWN", "It is down."))
    assert plan.due(workflow, no_b) == [a, needs_b]
    assert not plan.should_run(needs_b, no_b.scope)

    later = no_b.skipped(needs_b).succeeded(a, {"phone": "555"})
    assert plan.due(workflow, later) == [spares_b]
    assert plan.should_run(spares_b, later.scope)
    assert plan.result(workflow, later) == {
        "a": {"phone": "***"},
        "_errors": {"b": {"code": "DOWN", "message": "It is down."}},
    }
    assert plan.due(workflow, start) == [a, b]
    with pytest.raises(Fail, match="BANNED"):
        start.succeeded(a, {"phone": "banned"})
    with pytest.raises(Fail, match="DOWN"):
        start.failed(a, Fail("DOWN"))
