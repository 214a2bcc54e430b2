"""What is said of waits, sleeps and undos before a file runs."""

from pathlib import Path

import pytest

from reach_mq.agents.agent import handlers
from reach_mq.manifest.schemas import any_schema, misfit
from reach_mq.workflows.check import Check
from reach_mq.workflows.files import load_agent
from reach_mq.workflows.mermaid import flowchart

SHOP = """
name: shop
capabilities:
  - {route_key: seat.book, output_schema: {seat: {type: string}}}
  - {route_key: seat.release, input_schema: {seat: {type: string, required: true}}}
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def check(*texts):
        found = Check()
        for name, text in zip("fg", texts, strict=False):
            Path(f"{name}.yaml").write_text(text, encoding="utf-8")
            found.add_file(Path(f"{name}.yaml"))
        return found

    return check


def flow(*nodes):
    """The first of `nodes` is on line 4."""
    lines = "".join(f"  - {{node_id: {name}, {keys}}}\n" for name, keys in zip("bcd", nodes, strict=False))
    return f"workflow: w\nnodes:\n  - {{node_id: a, route_key: seat.book}}\n{lines}"


@pytest.mark.parametrize(
    ("keys", "place", "message"),
    [
        ("after: a", "", "The key `route_key` is missing. A node that calls nothing has `wait` or"),
        ("route_key: x, wait: go", ".wait", "Give each a node of its own"),
        ("route_key: x, sleep_ms: 0", ".sleep_ms", "Give each a node of its own"),
        ("wait: go, sleep_ms: 5", ".sleep_ms", "To limit the wait, use `timeout_ms`."),
        ("wait: false", ".wait", "as in `wait: approval`"),
        ("wait: [a, b]", ".wait", "Name one signal"),
        ("wait: 5000", ".wait", "use `sleep_ms`"),
        ("wait: 3 days", ".wait", "use `sleep_ms`"),
        ("wait: payload.name", ".wait", "cannot be a path"),
        ("wait: 'Is this fine?'", ".wait", "Text for people goes in `question`."),
        ("wait: {timeout: 5}", ".wait.timeout", "Did you mean `timeout_ms`?"),
        ("wait: {timeout_ms: 5}, timeout_ms: 6", ".timeout_ms", "Keep one."),
        ("wait: go, input_from: payload", ".input_from", "go in the `question`"),
        ("wait: go, for_each: payload.all", ".for_each", "a workflow of its own"),
        ("sleep_ms: 5, priority: 1", ".priority", "a node with `sleep_ms` makes none"),
        ("sleep_ms: 5, timeout_ms: 9", ".timeout_ms", "Remove `timeout_ms`."),
        ("sleep_ms: -1", ".sleep_ms", "greater than or equal to 0"),
        ("sleep: 5", ".sleep", "Did you mean `sleep_ms`?"),
        ("route_key: x, timeout_ms: 2592000001", ".timeout_ms", "30 days"),
        ("route_key: x, question: Why", ".question", "is for a node with `wait`"),
        ("sleep_ms: 5, schema: {ok: {}}", ".schema", "is for a node with `wait`"),
        ("wait: go, schema: {ok: boolean}", ".schema", "Write the field as `ok: {type: string}`"),
        ("wait: go, schema: {type: object, ok: {type: boolean}}", ".schema", "belongs under `properties`"),
        ("wait: go, schema: {type: bool}", ".schema", "At `type`"),
        ("wait: go, question: aa.output.seat", ".question", "No node `aa`. Did you mean `a`?"),
        ("wait: {question: {x: a.output.sat}}", ".wait.question.x", "Did you mean `seat`?"),
        ("wait: go, schema: {ok: {}}, stop_if: {ref: b.output.okk, equals: 1}", ".stop_if", "mean `ok`?"),
        ("route_key: x, undo: {input_from: payload}", ".undo", "The key `route_key` is missing."),
        (
            "route_key: x, undo: {route_key: y, input_from: {id: b.output.id}}",
            ".undo.input_from.id",
            "same id",
        ),
        ("route_key: x, undo: {route_key: y, input_from: item}", ".undo.input_from", "with `for_each`"),
        ("route_key: x, undo: w", ".undo", "cannot be its own undo"),
        ("route_key: x, input_from: {}, undo: seat.release", ".undo", "needs the parameter `seat`"),
    ],
)
def test_a_mistake_is_reported_with_its_line_and_its_fix(check, keys, place, message):
    [problem] = check(flow(keys), SHOP).problems()
    assert (problem.line, problem.severity, problem.place) == (4, "error", f"nodes[1]{place}")
    assert message in problem.message


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            flow("wait: go", "wait: go"),
            "f.yaml:5:18: error: nodes[2].wait: `b` may wait for `go` at the same",
        ),
        (flow("wait: c", "sleep_ms: 1"), "`c` is also the id of a node that sleeps."),
        (
            flow("sleep_ms: 0") + "durable: false",
            "f.yaml:5:1: error: durable: `b` has a `wait`, `sleep_ms` or",
        ),
        (flow("wait: go, question: 'Pay ${payload.n}?'"), "warning: nodes[1].question: `{payload.n}` is not"),
        (
            flow("wait: go, question: {n: paylod.n}"),
            "warning: nodes[1].question.n: `paylod.n` is shown as text",
        ),
        (
            flow("route_key: x, idempotency_key: payload.n, undo: y"),
            "warning: nodes[1].undo: Runs share this",
        ),
        (flow("route_key: x, undo: seat.releas"), "Did you mean `seat.release`?"),
        (
            "{name: a, route_key: b, endpoint: '${URL}', durable: true}",
            "durable: `durable` is for a `handler`",
        ),
        (
            "name: a\ndurable: true\ncapabilities:\n  - {route_key: b, handler: 'm:f', repeatable: false}",
            "f.yaml:4:36: error: capabilities[0].repeatable: A `durable` handler runs again",
        ),
    ],
)
def test_what_shows_between_keys(check, text, message):
    [problem] = check(text, SHOP).problems()
    assert message in str(problem)


def test_two_nodes_may_wait_for_one_signal_in_turn(check):
    assert check(flow("wait: go, after: c", "sleep_ms: 1, after: d", "wait: go")).problems() == []


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": {"type": "string", "required": True}}, {"type": "a"}, {}),
        ({"type": "string", "enum": ["yes", 1]}, "1", "no"),
        ({"enum": [1, 2]}, 2, 3),
        ({"type": "object", "required": ["ok"]}, {"ok": 1}, {}),
        ({"properties": {"ok": {"type": "boolean"}}}, {"ok": True}, {"ok": 1}),
        ({"type": "array", "items": {"type": "integer"}}, [1], ["a"]),
    ],
)
def test_a_signals_schema_need_not_be_that_of_an_object(schema, good, bad):
    read = any_schema(schema)
    assert misfit(good, read, read) is None
    assert misfit(bad, read, read)


@pytest.mark.parametrize(
    ("keys", "durable"),
    [("route_key: x", False), ("wait: go", True), ("sleep_ms: 0", True), ("route_key: x, undo: y", True)],
)
def test_what_makes_a_file_durable(check, keys, durable):
    check(flow(keys))
    assert handlers(load_agent(Path("f.yaml")))["w"].policy.durable is durable


def test_the_graph_shows_waits_sleeps_and_undos(check):
    found = check(flow("wait: go, question: a.output", "sleep_ms: 50, after: b", "route_key: x, undo: y"))
    agent = load_agent(Path("f.yaml"))
    assert agent.calls == found.unknown() == ["seat.book", "x", "y"]
    assert handlers(agent)["w"].description.graph["nodes"] == [
        {"node_id": "a", "route_key": "seat.book", "waits_for": []},
        {"node_id": "b", "route_key": "", "waits_for": ["a"], "wait": "go"},
        {"node_id": "c", "route_key": "", "waits_for": ["b"], "sleep_ms": 50},
        {"node_id": "d", "route_key": "x", "waits_for": [], "undo": "y"},
    ]
    drawn = {line.strip() for line in flowchart(found.workflows[0][1]).splitlines()}
    labels = {'n1["b<br/>wait for go"]', 'n2["c<br/>sleep 50 ms"]', 'n3["d<br/>x<br/>undone by y"]'}
    assert labels | {"n0 --> n1", "n1 -.-> n2"} <= drawn
