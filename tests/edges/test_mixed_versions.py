"""Two versions of an agent, or of reach-mq, serve one capability."""

import json
from collections import Counter

import pytest
from pydantic import BaseModel, field_validator

from reach_mq import Agent, Context, Retry, Status
from reach_mq.admin import dead
from reach_mq.protocol.control import FEATURES
from reach_mq.protocol.messages import Request
from tests.support import eventually
from tests.support.fleet import by_pool, echo_agent

pytestmark = pytest.mark.in_memory


class Old(BaseModel):
    text: str

    @field_validator("text")
    @classmethod
    def short(cls, text):
        assert len(text) < 10
        return text


class New(BaseModel):
    text: str
    lang: str = "en"


def summarizer(model, version, *, retries=0, **options):
    agent = Agent("summarizer", version, **options)

    @agent.capability("summarize")
    async def summarize(job: model, ctx: Context) -> str:
        if ctx.attempt <= retries:
            raise Retry(0.1)
        return model.__name__

    return agent


async def answers(fleet, params, count=12, **options):
    return [reply async for reply in fleet.client.map("summarize", [params] * count, timeout=60, **options)]


@pytest.mark.parametrize(
    ("version", "options"),
    [("2", {}), ("1", {}), ("2", {"weight": 1}), ("2", {"standby": True}), ("2", {"retries": 2})],
    ids=["a new version", "the same version", "a canary", "a standby", "through retries"],
)
@pytest.mark.on_broker
async def test_a_task_goes_to_the_release_that_accepts_it(fleet, version, options):
    await fleet.start(summarizer(Old, "1"), summarizer(New, version, **options))
    for params in (New(text="hi"), {"text": "too long for the old one"}):
        assert Counter(reply.result for reply in await answers(fleet, params)) == {"New": 12}
    assert not await dead.letters(fleet.fabric)


async def test_what_no_release_may_take_is_rejected(fleet):
    await fleet.start(summarizer(Old, "1"), summarizer(Old, "2"), summarizer(New, "3", weight=0))
    replies = [
        *await answers(fleet, {"text": 5}),
        *await answers(fleet, New(text="only for the pool without traffic")),
        *await answers(fleet, New(text="hi"), agent="summarizer@1"),
    ]
    assert {(reply.status, reply.error.code) for reply in replies} == {(Status.REJECTED, "invalid_params")}
    assert by_pool(await answers(fleet, New(text="hi"), agent="summarizer@3")) == {"summarizer@3": 12}


async def test_a_task_that_has_run_fails_and_is_not_rejected(fleet):
    new = await fleet.start(summarizer(New, "2", retries=3))
    task = await fleet.client.submit("summarize", New(text="hi"))

    async def has_run():
        return (await (await fleet.fabric.store()).record(task.id)).instance

    await eventually(has_run)
    await fleet.stop(new)
    await fleet.start(summarizer(Old, "1"))

    reply = await task.result(30)
    assert (reply.status, reply.error.code) == (Status.FAILED, "invalid_params")
    await eventually(lambda: dead.letters(fleet.fabric))


@pytest.mark.on_broker
async def test_unknown_fields_of_a_request_and_a_record_outlast_a_retry_and_a_replay(each_store, fleet):
    async def fail(_):
        raise ConnectionError

    await fleet.start(echo_agent(work=fail, retries=1, backoff=0))
    store, later = await fleet.fabric.store(), {"group": {"name": "a", "place": None}}

    def write_as_a_later_version(ledger):
        if record := ledger.record("t"):
            vars(record).update(later)
            ledger.save(record)

    await store.enqueue(Request(task_id="t", capability="echo"))
    await store.change(write_as_a_later_version)
    await fleet.publish(task_id="t", **later)

    (letter,) = await eventually(lambda: dead.letters(fleet.fabric, bodies=True))
    (stored,) = await store._read(["t"])
    assert (json.loads(letter.body)["attempt"], json.loads(stored)["status"]) == (2, "failed")
    assert json.loads(letter.body)["group"] == json.loads(stored)["group"] == later["group"]

    await dead.replay(fleet.fabric, ["t"])
    (again,) = await eventually(lambda: dead.letters(fleet.fabric, bodies=True))
    assert (json.loads(again.body)["replay_of"], json.loads(again.body)["group"]) == ("t", later["group"])


async def test_a_request_waits_for_a_worker_that_has_what_it_requires(fleet):
    agent = await fleet.start(echo_agent(concurrency=1))
    await fleet.publish(task_id="later", requires=["teleport"], params={"n": 1})
    await fleet.publish(task_id="brief", requires=["teleport"], timeout_ms=100, params={"n": 2})
    store = await fleet.fabric.store()

    brief = await eventually(lambda: store.record("brief"))
    assert (brief.status, await store.record("later"), agent.ran) == (Status.TIMEOUT, None, [])

    FEATURES.add("teleport")  # as after an upgrade
    try:
        await eventually(lambda: agent.ran == [1])
    finally:
        FEATURES.remove("teleport")
