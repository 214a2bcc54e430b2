"""No error of reach-mq's own runs an unrepeatable task again, or sends a task round for ever."""

import asyncio
import json
import logging
import threading
from dataclasses import dataclass

import pytest

from reach_mq import Agent, Context, Fail, ReachError, Retry, Status
from reach_mq.admin import dead
from reach_mq.execution import admission, attempt, executor, replies
from reach_mq.execution.health import Health
from reach_mq.protocol.messages import Request
from reach_mq.store import retention, rules
from reach_mq.store.records import Query, Record
from tests.support import eventually
from tests.support.fleet import echo_agent

pytestmark = pytest.mark.in_memory


@dataclass
class Declined(Fail):
    code: str
    message: str
    amount: int


@dataclass
class Bare(Fail):
    amount: int


@dataclass
class Busy(Retry):
    provider: str


class Treacherous(Fail):
    def __init__(self):
        pass

    @property
    def code(self):
        raise RuntimeError


def broken(*_, **__):
    raise RuntimeError("A bug of ours.")


async def drained(fleet, agent):
    """Once the worker is gone, a message that it had not acked would be back in the queue."""
    await fleet.stop(agent)
    return await fleet.depth("cap.echo") == 0


@pytest.mark.parametrize(
    ("error", "code", "runs"),
    [
        (Declined("DECLINED", "No funds.", 5), "DECLINED", 1),
        (Bare(5), "Bare", 1),
        (Busy("bank"), "handler_error", 2),
        (Treacherous(), "outcome_unknown", 1),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, Exception) else "",
)
async def test_an_exception_that_never_called_our_init_ends_its_task(fleet, error, code, runs):
    async def refuse(_):
        raise error

    agent = await fleet.start(echo_agent(work=refuse, repeatable=False, retries=1, backoff=0))
    reply = await fleet.client.call("echo", timeout=30)
    assert (reply.status, reply.error.code, len(agent.ran)) == (Status.FAILED, code, runs)
    assert await drained(fleet, agent)


@pytest.mark.parametrize(
    ("owner", "name", "repeatable", "code", "runs"),
    [
        (admission.Admission, "admit", False, "internal_error", 0),
        (rules, "claim", False, "internal_error", 0),
        (attempt.Attempt, "__init__", False, "internal_error", 0),
        (attempt.Attempt, "run", False, "internal_error", 0),
        (executor, "decide", True, "internal_error", 1),
        (executor, "decide", False, "outcome_unknown", 1),
        (rules, "release", False, "outcome_unknown", 1),
    ],
)
@pytest.mark.on_broker
async def test_a_bug_at_any_step_ends_the_task_as_a_dead_letter(
    fleet, monkeypatch, owner, name, repeatable, code, runs
):
    agent = await fleet.start(echo_agent(repeatable=repeatable))
    monkeypatch.setattr(owner, name, broken)

    reply = await fleet.client.call("echo", timeout=30)

    assert (reply.status, reply.error.code, len(agent.ran)) == (Status.FAILED, code, runs)
    assert [letter.task_id for letter in await dead.letters(fleet.fabric)] == [reply.task_id]
    assert await drained(fleet, agent)


async def test_a_bug_in_decoding_makes_one_dead_letter(fleet, monkeypatch):
    agent = await fleet.start(echo_agent())
    monkeypatch.setattr(executor, "decode_request", broken)
    await fleet.publish(task_id="t")
    (letter,) = await eventually(lambda: dead.letters(fleet.fabric))
    assert (letter.error.code, await drained(fleet, agent), agent.ran) == ("internal_error", True, [])


async def test_an_unknown_outcome_that_could_not_be_recorded_is_recorded_once_its_handler_stops(
    fleet, monkeypatch
):
    may_stop, runs, store = threading.Event(), [], await fleet.fabric.store()
    agent = Agent("shop")

    @agent.capability("pay", repeatable=False, timeout=0.05)
    def pay() -> None:
        runs.append(1)
        may_stop.wait(30)
        raise KeyError

    await fleet.start(agent)
    with monkeypatch.context() as patch:
        patch.setattr(rules, "release", broken)
        first = await fleet.client.call("pay", idempotency_key="k", timeout=30)
    may_stop.set()

    second = await fleet.client.call("pay", idempotency_key="k", timeout=30)
    assert (first.error.code, second.error.code, runs) == ("outcome_unknown", "outcome_unknown", [1])
    assert await store.in_doubt("pay", "k")


async def test_a_bug_after_a_retry_was_recorded_leaves_no_doubt(fleet, monkeypatch):
    agent = Agent("shop", calls=["echo"])

    @agent.capability("pay", repeatable=False)
    async def pay(ctx: Context) -> None:
        await ctx.call("echo")
        raise Retry

    await fleet.start(agent, echo_agent())
    monkeypatch.setattr(retention, "keep_for_parent", broken)
    reply = await fleet.client.call("pay", idempotency_key="k", timeout=30)
    assert (reply.error.code, await (await fleet.fabric.store()).in_doubt("pay", "k")) == (
        "internal_error",
        False,
    )


async def test_a_log_filter_that_raises_does_not_end_a_task_that_waits_for_a_later_version(
    fleet, monkeypatch
):
    seen = []

    def refuse_lists(record):
        if "requires" in record.msg:
            seen.append(record)
            raise TypeError
        return True

    monkeypatch.setattr(logging.getLogger("reach_mq.worker"), "filters", [refuse_lists])
    agent = await fleet.start(echo_agent())
    await fleet.publish(task_id="t", requires=["teleporting"])
    await eventually(lambda: seen)
    await fleet.stop(agent)
    assert await dead.letters(fleet.fabric) == []


@pytest.mark.parametrize(("owner", "name"), [(Health, "observe"), (replies, "callback_id")])
async def test_a_bug_beside_a_success_leaves_it_a_success(fleet, monkeypatch, owner, name):
    agent = await fleet.start(echo_agent(repeatable=False))
    monkeypatch.setattr(owner, name, broken)
    task = await fleet.client.submit("echo", callback_url="https://example.com/hook")
    assert ((await task.result(30)).ok, await drained(fleet, agent), agent.ran) == (True, True, [0])


async def test_a_dead_letter_that_cannot_be_wrapped_is_kept_bare(fleet, monkeypatch):
    agent = await fleet.start(echo_agent(work=broken))
    monkeypatch.setattr(replies, "dead_letter", broken)
    reply = await fleet.client.call("echo", timeout=30)
    (letter,) = await dead.letters(fleet.fabric)
    assert (letter.task_id, letter.error.code) == (reply.task_id, "handler_error")
    assert await drained(fleet, agent)


class FromTheFuture(Record):
    def encode(self):
        return json.dumps({"task_id": self.task_id, "capability": "echo", "status": "hibernating"}).encode()


@pytest.mark.on_broker
async def test_a_record_that_cannot_be_read_fails_alone(each_store, fleet):
    agent, store = await fleet.start(echo_agent(repeatable=False, concurrency=64)), await fleet.fabric.store()
    odd = [f"odd-{n}" for n in range(5)]
    for task_id in odd:
        await store.change(lambda ledger, task_id=task_id: ledger.save(FromTheFuture(task_id, "echo")))
    await fleet.pause()
    calls = asyncio.gather(*(fleet.client.call("echo", {"n": n}, timeout=60) for n in range(60)))
    for task_id in odd:
        await fleet.fabric.publisher.send(
            fleet.fabric.publisher.message_for(Request(task_id=task_id, capability="echo"))
        )

    async def all_wait():
        return await fleet.depth("cap.echo") == 65

    await eventually(all_wait)
    await fleet.resume()  # so that all are claimed in one commit

    assert [reply.result for reply in await calls] == sorted(agent.ran) == list(range(60))
    assert await drained(fleet, agent)
    letters = await dead.letters(fleet.fabric)
    assert {letter.task_id: letter.error.code for letter in letters} == dict.fromkeys(
        odd, "unreadable_record"
    )
    assert len(await store.find(Query(limit=1000))) == 60
    with pytest.raises(ReachError, match="upgrade this process"):
        await store.record(odd[0])
