"""`reach check`: each mistake is reported with its file, line and fix."""

import json
from pathlib import Path

import pytest

from reach_mq.workflows.check import Check

WORKERS = Path(__file__).parents[2] / "workers"
PEOPLE = """
name: people
capabilities:
  - route_key: [person.find, whois]
    input_schema:
      type: object
      properties: {id: {type: string}, depth: {type: integer}, plan: {enum: [free, paid]}}
      required: [id]
      additionalProperties: false
    output_schema:
      type: object
      $defs: {Card: {type: object, properties: {number: {type: string}}}}
      properties:
        found: {type: boolean}
        age: {type: integer}
        kind: {enum: [adult, child]}
        cards: {type: array, items: {$ref: "#/$defs/Card"}}
        main: {anyOf: [{$ref: "#/$defs/Card"}, {type: "null"}]}
"""


@pytest.fixture
def problems(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def problems(*texts):
        check = Check()
        for name, text in zip("fghi", texts, strict=False):
            Path(f"{name}.yaml").write_text(text, encoding="utf-8")
            check.add_file(Path(f"{name}.yaml"))
        return [str(problem) for problem in check.problems()]

    return problems


def flow(keys, route_key="other"):
    """A workflow whose second node, on line 4, has `keys`."""
    first = "{node_id: a, route_key: whois, input_from: payload.id, mask: [main.number]}"
    return f"workflow: w\nnodes:\n  - {first}\n  - {{node_id: b, route_key: {route_key}, {keys}}}\n"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("input_form: payload", "nodes[1].input_form: Unknown key `input_form`. Did you mean `input_from`?"),
        ("condition: {not: {ref: payload.x, equal: 1}}", "Did you mean `equals`?"),
        ("input_from: {x: {ref: payload.x, defualt: 1}}", "Did you mean `default`?"),
        ("condition: {ref: payload.x}", "Give `ref` and a test"),
        ("condition: payload.x == 1", "Expected a mapping"),
        ("condition: {ref: payload.x, in: a}", "Expected a list"),
        ("input_from: {x: 3}", "Write a constant as `{value: ...}`"),
        ("input_from: {x: {default: 3}}", "Write a path, `{ref"),
        ("input_from: paylod.x", "nodes[1].input_from: No node `paylod`. Did you mean `payload`?"),
        ("input_from: __import__('os').getpid()", "A path starts at `payload`"),
        ("input_from: a.found", "under `a.output`"),
        ("input_from: item.x", "`item` exists only"),
        ("input_from: a.output.cards.*.number", "use `for_each`"),
        ("after: [a, aa]", "nodes[1].after[1]: No node `aa`"),
        ("input_from: b.output", "A cycle, in which each node waits for the next: b → b"),
        ("mask: [phone，address]", "A path cannot hold `，`"),
        ("mask: phone address, priority: 10", "nodes[1].priority"),
        ("on_error: ignore", "'fail' or 'skip'"),
        ("idempotency_key: a.output.main.number", "is masked, so all runs would share one key"),
        ("input_from: {kind: payload.x}, transform: {knd: {a: b}}", "Did you mean `kind`?"),
        ("input_from: a.output.fuond", "there is no field `fuond`. Did you mean `found`?"),
        ("input_from: a.output.main.numbr", "Did you mean `number`?"),
        ("input_from: a.output.cards.number", "a list has no field `number`"),
        ("input_from: a.output.age.years", "a value of type integer has no field"),
        ("for_each: a.output.cards, input_from: item.numbr", "Did you mean `number`?"),
        ("for_each: a.output.age", "needs a list, and this is of type integer"),
        ("condition: {ref: a.output.found, equals: no}", "'no' is not of type 'boolean'"),
        ("condition: {ref: a.output.kind, in: [adult, chlid]}", "'chlid' is not one of"),
        ("condition: {ref: a.output.age, gt: '18'}", "cannot be compared with '18'"),
    ],
)
def test_a_mistake_in_a_node(problems, keys, message):
    [problem] = problems(flow(keys), PEOPLE)
    assert problem.startswith("f.yaml:4:")
    assert ": error: " in problem
    assert message in problem


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("input_from: {}", "`person.find` needs the parameter `id`"),
        ("input_from: {id: a.output.age}", "is of type string, and gets integer"),
        ("input_from: {id: payload.id, dept: payload.n}", "no parameter `dept`. Did you mean `depth`?"),
        ("input_from: {id: {value: 1.10}}", "1.1 is not of type 'string'"),
        ("input_from: {id: {ref: payload.id, default: null}}", "None is not of type 'string'"),
        ("allow_fields: [depth]", "`id`, which `allow_fields` drops"),
        ("input_from: {id: payload.id, plan: a.output.kind}, transform: {plan: {adult: payed}}", "'payed'"),
        ("mask: [cards.*.numbr]", "hides nothing"),
    ],
)
def test_a_mapping_that_does_not_fit_is_found_once_the_capability_is_known(problems, keys, message):
    assert problems(flow(keys, "person.find")) == []
    [problem] = problems(flow(keys, "person.find"), PEOPLE)
    assert problem.startswith("f.yaml:4:")
    assert message in problem


@pytest.mark.parametrize(
    "keys",
    [
        "for_each: a.output.cards, input_from: {id: item.number, depth: a.output.age}, mask: [cards.number]",
        "input_from: {id: a.output.age}, transform: {id: {1: one}}",
        "input_from: {id: a.output.cards.0.number, x: payload.x}, allow_fields: [id]",
        "stop_if: {any: [{ref: b.output.found, equals: false}, {ref: a.output.age, lt: 17.5}]}",
    ],
)
def test_a_mapping_that_fits(problems, keys):
    assert problems(flow(keys, "person.find"), PEOPLE) == []


def test_mistakes_across_nodes_and_files(problems):
    nodes = "workflow: w\nnodes:\n" + "".join(
        f"- {{node_id: {name}, route_key: c, after: {other}}}\n" for name, other in ("ab", "bc", "ca")
    )
    assert "a → b → c → a" in problems(nodes)[0]
    assert "Two nodes are named `a`" in problems(flow("").replace("node_id: b", "node_id: a"))[0]
    assert "cannot call itself" in problems(flow("", "w"))[0]
    assert (
        "call each other" in problems(flow("", "v"), flow("", "w").replace("workflow: w", "workflow: v"))[0]
    )
    assert "501 nodes are over the limit of 500" in problems("workflow: w\nnodes: [" + "{}, " * 501 + "]")[0]


def test_warnings(problems):
    skippable = flow("on_error: skip")
    tester = "  - {node_id: c, route_key: other, condition: %s}\n"
    [in_test] = problems(skippable + tester % "{ref: b.output.x, not_equals: 1}")
    assert "warning: nodes[2].condition: `b` may be skipped, and then `b.output.x` does not exist" in in_test
    assert problems(skippable + tester % "{ref: b.output.x, exists: true, not_equals: 1}") == []
    assert problems(skippable + "output: {x: b.output.x, y: {ref: b.output, default: 0}}") == [
        "f.yaml:5:10: warning: output.x: `b` may be skipped, and then this is null. "
        "If you expect that, give a `default`."
    ]
    assert "is one word" in problems(flow("condition: {ref: payload.x, in: [退货，换货]}"))[0]
    assert "Did you mean `person.find`?" in problems(flow("", "person.fnd"), PEOPLE)[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "route_key: a\ntimeout: 5",
            "f.yaml:3:1: error: timeout: Unknown key `timeout`. Did you mean `timeout_ms`",
        ),
        (
            "capabilities: [{route_key: a, retrys: 1}]",
            "capabilities[0].retrys: Unknown key `retrys`. Did you",
        ),
        ("", "`route_key` is missing"),
        ("route_key: Stock Lookup", "f.yaml:2:1: error: route_key: 'Stock Lookup' is not a capability name"),
        ("route_key: [a, b, a]", "route_key[2]: `a` is named twice"),
        ("route_key: a\ncapabilities: [{route_key: b}]", "either `route_key` or `capabilities`"),
        ("capabilities: [{route_key: a, weight: 1}, {route_key: b, weight: 2}]", "for the whole agent"),
        ("route_key: a\nhandler: stock.py:lookup", "`module:function`"),
        ("route_key: a\nhandler: a:b\nendpoint: http://localhost", "not both"),
        ("route_key: a\nendpoint: localhost:80", "f.yaml:3:1: error: endpoint: The endpoint must be a URL"),
        ("route_key: a\nbackoff_ms: [1s]", "f.yaml:3:1: error: backoff_ms: Expected milliseconds"),
        ("route_key: a\ninput_schema: {$schema: 7, type: object, properties: {}}", "`$schema` must be"),
        ("route_key: a\nrate: often", "f.yaml:3:1: error: rate: `often` is not a rate"),
        ("route_key: a\ninput_schema: {n: {type: int}}", "Did you mean `integer`?"),
        ("route_key: a\ninput_schema: {n: {type: string, requird: true}}", "Did you mean `required`?"),
        ("route_key: a\ninput_schema: {n: {type: boolean, default: no}}", "The default of `n` does not fit"),
        (
            "route_key: a\ninput_schema: {type: object, properties: {n: {$ref: other.json}}}",
            "part of this schema",
        ),
    ],
)
def test_a_mistake_in_a_manifest(problems, text, message):
    [problem] = problems(f"name: a\n{text}")
    assert message in problem


def test_the_command_checks_the_desk_against_its_python_agents(offline_reach, tmp_path):
    targets = ["workers.desk", "workers.shop", WORKERS / "faq.py"]
    done = offline_reach.run("check", WORKERS / "after_sales.yaml", *targets, "--json")
    assert (done.returncode, json.loads(done.stdout)) == (
        0,
        {"ok": True, "problems": [], "unknown_capabilities": []},
    )

    text = (WORKERS / "after_sales.yaml").read_text(encoding="utf-8").replace("order.phone", "order.fone")
    (tmp_path / "typo.yaml").write_text(text, encoding="utf-8")
    line = text[: text.index("order.fone")].count("\n") + 1
    done = offline_reach.run("check", "typo.yaml", "missing.yaml", *targets)
    assert done.returncode == 1
    assert done.stdout.splitlines() == [
        "missing.yaml: error: Cannot read the file: No such file or directory.",
        f"typo.yaml:{line}:12: error: nodes[2].mask[0]: `order.fone` hides nothing: "
        "there is no field `fone`. Did you mean `phone`?",
    ]


def test_mermaid(offline_reach, tmp_path):
    (tmp_path / "f.yaml").write_text(
        """
        workflow: w
        nodes:
          - {node_id: end, route_key: a.b, stop_if: {ref: end.output, exists: false, code: '"]<b>'}}
          - {node_id: 核对, route_key: c, for_each: end.output}
          - {node_id: z, route_key: d, after: 核对, condition: {ref: payload.x, exists: true}}
        """,
        encoding="utf-8",
    )
    done = offline_reach.run("check", "f.yaml", "--mermaid")
    assert [line.strip() for line in done.stdout.splitlines()] == [
        "flowchart TD",
        'start(["w"])',
        'n0["end<br/>a.b<br/>may stop with #34;#93;#60;b#62;"]',
        'n1["核对<br/>c<br/>for each of end.output"]',
        'n2{{"z<br/>d"}}',
        "start --> n0",
        "n0 --> n1",
        "n1 -.-> n2",
    ]


def test_with_a_url_the_live_capabilities_are_known(reach, where, closed_url, tmp_path):
    (tmp_path / "f.yaml").write_text(
        "workflow: w\nnodes:\n"
        "- {node_id: a, route_key: text.keywords, input_from: {text: payload.x, cuont: {value: 2}}}\n"
        "- {node_id: b, route_key: absent}\n"
    )
    reach.spawn("worker", "workers.text").wait_for("worker ready")
    done = reach.run("check", "f.yaml", "--json", "--url", where["url"])
    wrong, absent = json.loads(done.stdout)["problems"]
    assert (done.returncode, wrong["line"], wrong["place"]) == (1, 3, "nodes[0].input_from.cuont")
    assert "Did you mean `count`?" in wrong["message"]
    assert (absent["severity"], absent["place"]) == ("error", "nodes[1].route_key")
    assert reach.run("check", "f.yaml", "--url", closed_url).returncode == 3
