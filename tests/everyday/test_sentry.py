"""The Sentry recipe, with the real SDK in a real worker. Its events go to a file."""

import json
import secrets

import pytest

from reach_mq import SyncClient
from tests.support.recipes import recipe, write_files

AGENT = """
import asyncio, json, threading
import sentry_sdk
from sentry_sdk.transport import Transport
from reach_mq import Agent, Context, Fail, Retry, SyncContext
from reporting import report_to_sentry

class ToFile(Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            with open("events.jsonl", "a") as file:
                file.write(json.dumps(event) + "\\n")

sentry_sdk.get_client().transport = ToFile()
agent = Agent("watched", calls=["*"])
agent.around(report_to_sentry)
in_threads, on_loop = threading.Barrier(8), asyncio.Barrier(8)

def act(how, ctx):
    credential = ctx.meta.get("_token")
    ctx.log.info("acting")
    if how == "fail":
        raise Fail("DECLINED")
    if how == "fail in a group":
        raise ExceptionGroup("", [Fail("DECLINED")])
    if how == "retry" and ctx.attempt == 1:
        raise Retry(after=0)
    if how == "lose the connection" and ctx.attempt < 3:
        raise ConnectionError("lost")
    if how == "break":
        raise ValueError(ctx.meta.get("tenant", "nobody"))

@agent.capability("def", backoff=0.01)
def in_thread(how: str, ctx: SyncContext, together: bool = False):
    if together:
        in_threads.wait()
    act(how, ctx)

@agent.capability("async", backoff=0.01)
async def on_the_loop(how: str, ctx: Context, together: bool = False):
    if together:
        await on_loop.wait()
    act(how, ctx)

@agent.capability("parent")
async def parent(child: str, ctx: Context):
    (await ctx.call(child, {"how": "break"})).unwrap()
"""
pytestmark = pytest.mark.parametrize("capability", ["def", "async"])


@pytest.fixture
def client(reach, where, tmp_path):
    write_files(tmp_path, {"reporting.py": recipe("reporting.py"), "watched.py": AGENT, "events.jsonl": ""})
    reach.spawn("worker", "watched.py", env={"SENTRY_DSN": None}).wait_for("worker ready")
    with SyncClient(**where) as client:
        yield client


@pytest.fixture
def events(tmp_path):
    return lambda: [json.loads(line) for line in (tmp_path / "events.jsonl").read_text().splitlines()]


def message(event):
    return event["exception"]["values"][-1]["value"]


def test_each_failure_is_reported_once_with_its_own_tags_and_no_credential(client, events, capability):
    token, expected = secrets.token_hex(), {}
    params = {"how": "break", "together": True}
    tasks = [
        client.submit(capability, params, meta={"tenant": f"t{n}", f"only{n}": "x", "_token": token})
        for n in range(8)
    ]
    for n, task in enumerate(tasks):
        assert task.result(60).error.code == "handler_error"
        expected[f"t{n}"] = {"tenant": f"t{n}", f"only{n}": "x", "task_id": task.id}
    expected["nobody"] = {"task_id": client.call(capability, {"how": "break"}).task_id}

    assert len(events()) == 9
    for event in events():
        assert event["tags"] == expected[message(event)] | {"capability": capability, "attempt": 1}
    assert token not in json.dumps(events())


def test_what_a_handler_raises_on_purpose_is_no_error(client, events, capability):
    assert client.call(capability, {"how": "fail"}).error.code == "DECLINED"
    assert client.call(capability, {"how": "fail in a group"}).error.code == "DECLINED"
    assert client.call(capability, {"how": "retry"}).ok
    assert events() == []

    assert client.call(capability, {"how": "lose the connection"}).ok
    assert [event["tags"]["attempt"] for event in events()] == [1, 2]


def test_a_childs_failure_is_not_reported_again_by_its_parent(client, events, capability):
    assert not client.call("parent", {"child": capability}, meta={"tenant": "acme"}).ok
    [event] = events()
    assert (event["tags"]["capability"], event["tags"]["tenant"]) == (capability, "acme")
