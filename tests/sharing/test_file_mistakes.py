"""A mistake in a file's groups, budgets or schedules is refused with its line, its place and the fix."""

import pytest

from reach_mq.agents.agent import handlers
from reach_mq.manifest.document import InvalidFile
from reach_mq.workflows.check import Check
from reach_mq.workflows.files import load_agent

SCHEMA = "input_schema: {chat: {type: string}, count: {type: integer}}\n"
# Both have four lines.
MANIFEST = "name: a\nroute_key: report.daily\nendpoint: http://127.0.0.1:9\n" + SCHEMA
WORKFLOW = "workflow: report.daily\nnodes:\n  - {node_id: one, route_key: work}\n" + SCHEMA
SEVERAL = (
    "name: a\nendpoint: http://127.0.0.1:9\ncapabilities:\n  - {route_key: one}\n  - {route_key: two%s}\n"
)
BUDGET = "budgets: {model: {tokens: 1000/min}}\nspend:\n  budget: model\n"
MISTAKES = [
    ("group_by: caht", 5, "group_by", "Did you mean `chat`?"),
    ("group_by: tenant", 5, "group_by", "meta.tenant"),
    ("group_by: meta._key", 5, "group_by", "starts with `_`"),
    ("group_by: [chat, count]", 5, "group_by", "one param"),
    ("group_by: chat, count", 5, "group_by", "one param"),
    ("group_by: true", 5, "group_by", "one param"),
    ("per_group: 2", 5, "per_group", "needs a `group_by`"),
    ("group_by: chat\nper_group: 0", 6, "per_group", "greater than or equal to 1"),
    ("schedules:\n  - cron: */5 * * * *", 6, "", "Quote the expression"),
    ("schedules:\n  - cron: * * * * *", 6, "", "Quote the expression"),
    ("schedules:\n  - cron: @daily", 6, "", "Quote the expression"),
    ("schedules:\n  - {cron: 0 9,17 * * *}", 6, "schedules[0]", "Quote it"),
    ("schedules:\n  - name: a\n    cron: 0 25 * * *", 7, "schedules[0].cron", "bad hour"),
    ("schedules:\n  name: a\n  cron: 7:00", 7, "schedules.cron", "30 9 * * mon-fri"),
    ("schedules:\n  name: a\n  every: 1:30", 7, "schedules.every", "90s, 5min"),
    ("schedules:\n  - every: yes", 6, "schedules[0].every", "90s, 5min"),
    ("schedules:\n  - every: 0", 6, "schedules[0].every", "from 0.1 seconds"),
    ("schedules:\n  - every: 5\n    catch_up: no", 7, "schedules[0].catch_up", "Expected seconds"),
    ("schedules:\n  - name: a", 6, "schedules[0]", "either `cron`"),
    ("schedules:\n  - cron: 0 9 * * *\n    timezone: Oslo", 7, "schedules[0].timezone", "`Europe/Oslo`"),
    ("schedules:\n  - cron: 0 9 * * *\n    time_zone: UTC", 7, "schedules[0].time_zone", "`timezone`"),
    ("schedules:\n  - every: 5\n  - every: 6", 7, "schedules[1]", "Give one a `name`"),
    ("schedules:\n  - every: 5\n    params: {count: no}", 7, "schedules[0].params", "could never run"),
    ("schedule: {every: 5}", 5, "schedule", "`schedules`"),
    ("spend: model", 5, "spend", "Declare it"),
    ("budgets: {model: {}}\nspend: modle", 6, "spend", "Did you mean `model`?"),
    ("budgets: {model: {}}\nspend: MODEL", 6, "spend", "Did you mean `model`?"),
    ("budgets: {model: {}}\nspend: [model]", 6, "spend", "one budget"),
    ("budgets: {model: {requests: 1/s}}", 5, "budgets.model", "`spend: model`"),
    ("budgets: {model: {request: 1/s}}\nspend: model", 5, "budgets.model.request", "`requests`?"),
    ("budgets: {model: {requests: 600}}\nspend: model", 5, "budgets.model.requests", "600/min"),
    ("budgets: {model: {tokens: 2k/min}}\nspend: model", 5, "budgets.model.tokens", "600/min"),
    (BUDGET, 5, "budgets.model.tokens", "an `estimate`"),
    (BUDGET + "  estimate: {token: 5}", 8, "spend.estimate.token", "`tokens`?"),
    (BUDGET + "  settle: {usd: cost}", 8, "spend.settle.usd", "`usd: null`"),
    (BUDGET + "  estimate: {tokens: 1001}", 8, "spend.estimate.tokens", "never fit 1000/min"),
    (BUDGET + "  estimate:\n    tokens: 2,000", 9, "spend.estimate.tokens", "digits alone"),
    (BUDGET + "  estimate: {tokens: true}", 8, "spend.estimate.tokens", "digits alone"),
    (BUDGET + "  settle: {tokens: 500}", 8, "spend.settle.tokens", "a path into the result"),
    (BUDGET + "  settle: {tokens: a + b}", 8, "spend.settle.tokens", "a list of paths"),
]


def written(tmp_path, text, name="agent.yaml"):
    (path := tmp_path / name).write_text(text)
    return path


def checked(*paths, **options):
    check = Check()
    for path in paths:
        check.add_file(path)
    return check.problems(**options)


def refusal(tmp_path, text):
    """`reach check` must say what a worker says."""
    path = written(tmp_path, text)
    with pytest.raises(InvalidFile) as refused:
        load_agent(path)
    assert checked(path) == refused.value.problems
    (problem,) = refused.value.problems
    assert problem.file == str(path)
    return problem


@pytest.mark.parametrize("head", [MANIFEST, WORKFLOW], ids=["manifest", "workflow"])
@pytest.mark.parametrize(("text", "line", "place", "fix"), MISTAKES, ids=[each[0][-40:] for each in MISTAKES])
def test_a_mistake_in_either_kind_of_file(tmp_path, head, text, line, place, fix):
    problem = refusal(tmp_path, head + text + "\n")
    assert (problem.line, problem.place) == (line, place)
    assert fix in problem.message


@pytest.mark.parametrize(
    ("text", "place", "fix"),
    [
        (WORKFLOW + "group_by: one.output.id", "group_by", "before any node runs"),
        (WORKFLOW + "group_by: payload", "group_by", "Name one value"),
        (WORKFLOW + "group_by: payload.meta.tenant", "group_by", "leave out `payload.`"),
        (WORKFLOW + "durable: true\n" + BUDGET + "  settle: {tokens: n}", "spend.settle", "cannot `settle`"),
        (SEVERAL % "" + "schedules: [{every: 5}]", "schedules[0]", "`capability: one`"),
        (SEVERAL % "" + "spend: model", "spend", "no budget `model`"),
        (SEVERAL % ", spend: model", "capabilities[1].spend", "no budget `model`"),
        (SEVERAL % ", schedules: []", "capabilities[1]", "beside `name`"),
    ],
)
def test_a_mistake_in_one_kind_of_file(tmp_path, text, place, fix):
    problem = refusal(tmp_path, text)
    assert problem.place == place
    assert fix in problem.message


def test_a_group_by_is_held_against_the_signature_of_a_function(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    path = written(tmp_path, "name: a\nroute_key: b\nhandler: textwrap:dedent\ngroup_by: txt")
    with pytest.raises(InvalidFile, match=r"agent.yaml:4:1: error: group_by: .* Did you mean `text`"):
        load_agent(path)


def test_an_item_may_opt_out_of_the_defaults(tmp_path):
    defaults = "group_by: chat\nper_group: 2\nbudgets: {model: {}}\nspend: model"
    one, two = handlers(
        load_agent(written(tmp_path, SEVERAL % ", group_by: null, spend: null" + defaults))
    ).values()
    assert (one.policy.group_by, one.policy.per_group, one.meter.budget.name) == ("chat", 2, "model")
    assert (two.policy.group_by, two.policy.per_group, two.meter) == (None, 1, None)


def test_check_holds_a_schedule_against_other_files(tmp_path):
    text = """schedules:
      - {capability: report.dayly, every: 5}
      - {capability: report.daily, every: 5, params: {count: many}}
      - {capability: elsewhere, every: 5}
    """
    paths = written(tmp_path, SEVERAL % "" + text), written(tmp_path, MANIFEST, "report.yaml")
    misspelt, unfit = checked(*paths)
    assert (misspelt.severity, misspelt.line, unfit.severity, unfit.line) == ("warning", 7, "error", 8)
    assert "Did you mean `report.daily`?" in misspelt.message
    assert [problem.severity for problem in checked(*paths, knows_all=True)] == ["error"] * 3


def test_check_holds_settle_against_the_output_schema(tmp_path):
    text = MANIFEST + "output_schema: {tokens: {type: integer}}\n" + BUDGET
    text += "  estimate: {tokens: 5}\n  settle: {tokens: %s}"
    assert checked(written(tmp_path, text % "tokens")) == []
    (problem,) = checked(written(tmp_path, text % "tokns"))
    assert (problem.place, problem.severity) == ("spend.settle.tokens", "error")
    assert "Did you mean `tokens`?" in problem.message


def test_check_warns_of_a_limit_that_is_only_settled(tmp_path):
    (problem,) = checked(written(tmp_path, MANIFEST + BUDGET + "  settle: {tokens: used}"))
    assert (problem.severity, problem.line) == ("warning", 8)
    assert "has no `estimate`" in problem.message
