"""Mistakes that are caught before anything runs, and the small pure rules."""

import json
import pickle
import socket
from pathlib import Path

import pytest

from reach_mq import Agent, Client, ReachError, Reply, TaskError, Worker
from reach_mq.agents.policy import Policy
from reach_mq.cli.params import typed
from reach_mq.protocol.errors import redact
from reach_mq.protocol.schemas import schemas
from reach_mq.settings import Settings
from reach_mq.topology import RUNG_MS, Topology


def takes_a_socket(connection: socket.socket): ...


def twice():
    agent = Agent("a")
    agent.capability("x")(lambda: None)
    agent.capability("y", aliases=["x"])(lambda: None)


@pytest.mark.parametrize(
    ("mistake", "hint"),
    [
        (lambda: Agent("a@b"), "agent's name"),
        (lambda: Agent("客服"), "ASCII"),
        (lambda: Agent("a", 1.10), "agent's version"),
        (lambda: Agent("a", weight=-1), "weight"),
        (lambda: Agent("a", calls=["Text.*"]), "lower-case"),
        (lambda: Agent("a").capability("reach.mine"), "reserved"),
        (lambda: Agent("a").capability(print), "needs a name"),
        (lambda: Agent("a").capability("x", rate="10/sec"), '"10/s"'),
        (lambda: Agent("a").capability("x", concurrency=0), "concurrency"),
        (lambda: Agent("a").capability("x", backoff=[]), "backoff"),
        (lambda: Agent("a").capability("x")(lambda ctx: None), "`Context`"),
        (lambda: Agent("a").capability("x")(takes_a_socket), "JSON cannot carry"),
        (lambda: Agent("a").capability("x", text_param="txt")(lambda text: None), "Did you mean `text`?"),
        (lambda: Agent("a").capability("x", input_schema={"type": "str"})(lambda: None), "JSON Schema"),
        (twice, "twice"),
        (lambda: Worker(Agent("a")), "offers nothing"),
        (lambda: Worker([Agent("a")]), "Worker(*agents)"),
        (lambda: Client(namespace="a.b"), "REACH_NAMESPACE"),
        (lambda: Client("localhost:5672"), "amqp://"),
    ],
)
def test_a_mistake_is_named_with_its_fix(mistake, hint):
    with pytest.raises(ReachError) as raised:
        mistake()
    assert hint in raised.value.message


@pytest.mark.parametrize(
    "options",
    [{"priority": 10}, {"delay": 31 * 86400}, {"expires": -1}, {"idempotency_key": ""}, {"topic": "a b"}],
)
async def test_a_wrong_option_is_refused_before_connecting(options):
    with pytest.raises(ValueError):
        await Client().submit("x", **options)


def test_arguments_beat_the_environment_which_beats_dotenv(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(".env").write_bytes(
        b"\xef\xbb\xbfREACH_MAX_RETRY=7\r\nREACH_NAMESPACE=file\r\nREACH_MAX_DEPTH=2\r\nOTHER=1\r\n"
    )
    monkeypatch.setenv("REACH_NAMESPACE", "environment")
    monkeypatch.setenv("REACH_MAX_DEPTH", "3")
    settings = Settings.load(namespace="argument", url=None)
    assert (settings.namespace, settings.max_depth, settings.max_retry) == ("argument", 3, 7)
    assert settings.store == f"sqlite:///{settings.home}/store.db"


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        ("amqp://me:p@ss/w@host/", "amqp://me:***@host/"),
        ("amqp://a:x@one,amqp://b:y@two", "amqp://a:***@one,amqp://b:***@two"),
        (
            "redis://:x@db/0 and redis://db?password=y&db=1",
            "redis://:***@db/0 and redis://db?password=***&db=1",
        ),
        ("http://host:80/ for me@example.org", "http://host:80/ for me@example.org"),
    ],
)
def test_passwords_in_urls_are_hidden(text, hidden):
    assert redact(text) == hidden


@pytest.mark.parametrize(
    ("spec", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"type": "string"}, "null", "null"),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "null", None),
        ({"type": ["string", "integer"]}, "01234", "01234"),
        ({"type": "integer"}, "007", 7),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '["A", 1]', ["A", 1]),
        ({"$ref": "#/$defs/Size"}, "10", "10"),
        (None, "3", 3),
        (None, "01234", "01234"),
    ],
)
def test_a_value_on_the_command_line_follows_its_schema(spec, text, value):
    result = typed({"x": text}, {"properties": {"x": spec}, "$defs": {"Size": {"enum": ["10", "XL"]}}})["x"]
    assert (result, type(result)) == (value, type(value))


def test_backoff_doubles_up_to_five_minutes_and_a_list_is_exact():
    assert [Policy().delay(spent, 0) for spent in (0, 1, 2, 9, 5000)] == [1, 2, 4, 300, 300]
    assert Policy().delay(2, 1) == 5
    assert [Policy(backoff=[3, 7]).delay(spent, 0.9) for spent in range(3)] == [3, 7, 7]


@pytest.mark.parametrize("seconds", [0.001, 0.125, 1, 59.9, 30 * 86400])
def test_the_rungs_add_up_to_the_delay_rounded_up(seconds):
    assert 0 <= sum(RUNG_MS << rung for rung in Topology().rungs(seconds)) - seconds * 1000 < RUNG_MS


def test_errors_survive_pickling():
    error = pickle.loads(
        pickle.dumps(TaskError(Reply(status="failed", error={"code": "NO", "message": "m"})))
    )
    assert (type(error), str(error), error.reply.status) == (TaskError, "NO: m", "failed")


def test_the_published_schemas_are_those_of_the_models():
    files = Path(__file__).parents[2].glob("docs/schemas/*.json")
    assert {file.stem: json.loads(file.read_text()) for file in files} == schemas()
