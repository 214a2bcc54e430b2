"""The assistant's budget for its model, and its conversations as groups."""

import threading

import pytest

from reach_mq import Budget, Status
from reach_mq.testing import Fabric
from tests.assistant.test_loop import HEADPHONES, calls, says
from tests.support import eventually
from tests.support.chat_model import event
from tests.support.stand_in import Answer
from workers import assistant, shop


def asked(model):
    return [request.body["messages"][1]["content"] for request in model.requests]


def say(client, message, conversation=None):
    return client.submit("assistant.chat", {"message": message, "conversation_id": conversation})


async def test_each_turn_is_settled_once_with_the_count_of_the_model(model):
    model.answers = [calls(("order_refund", HEADPHONES), used=310), says("Paid.", used=45)]
    async with Fabric(assistant.agent, shop.agent, clock="manual") as fabric:
        task = await say(fabric.client, "Refund it.")
        await eventually(task.waits)
        await fabric.advance(3600)
        await task.signal("approval-1-1", {"ok": True})
        assert (await task.result(30)).usage == {"model": {"requests": 2, "tokens": 355}}
    assert model.requests[0].body["stream_options"] == {"include_usage": True}


async def test_a_turn_that_is_cut_short_is_counted_too(model, client):
    model.answers = [says("Well", end="length", used=4096)]
    reply = await client.call("assistant.chat", {"message": "Hi"})
    assert (reply.error.code, reply.usage["model"]["tokens"]) == ("ANSWER_CUT_SHORT", 4096)


@pytest.mark.parametrize("tail", [b"data: [DONE]\n\n", b"", b'data: {"usage": {"tot'])
async def test_without_a_count_the_answer_stands_and_the_estimate_counts(model, client, tail):
    model.answers = [Answer(body=event("stop", content="Hello.") + tail)]
    reply = await client.call("assistant.chat", {"message": "Hi"})
    assert (reply.unwrap()["text"], len(model.requests)) == ("Hello.", 1)
    assert reply.usage["model"]["tokens"] > assistant.TOKENS_OF_AN_ANSWER


async def test_a_turn_waits_until_its_estimate_fits(model, monkeypatch):
    monkeypatch.setattr(assistant, "MODEL", Budget("model", tokens="5000/min"))
    model.answers = [says("Short.", used=10), says("Long.", used=4500), says("Late.")]
    async with Fabric(assistant.agent, shop.agent, clock="manual") as fabric:
        for message in "abc":
            await say(fabric.client, message)
            await fabric.advance(10)
        assert asked(model) == ["a", "b"]
        await fabric.advance(45)
        assert asked(model) == ["a", "b", "c"]


@pytest.mark.parametrize(("status", "meanwhile"), [(429, ["a"]), (503, ["a", "b"])])
async def test_only_a_429_holds_up_other_conversations(model, status, meanwhile):
    model.answers = [Answer(status, headers={"Retry-After": "7"}), says("Hello.", used=20)]
    async with Fabric(assistant.agent, shop.agent, clock="manual") as fabric:
        first = await say(fabric.client, "a", "c1")
        await fabric.advance(1)
        await say(fabric.client, "b", "c2")
        await fabric.advance(5)
        assert asked(model) == meanwhile
        await fabric.advance(2)
        assert sorted(asked(model)) == ["a", "a", "b"]
        usage = (await first.result(30)).usage["model"]
    assert (usage["requests"], usage["tokens"] == 20) == (2, status == 429)


async def test_the_messages_of_one_conversation_are_answered_in_order(model, client):
    may_end = threading.Event()

    def slowly():
        may_end.wait(30)
        yield says("At last.").body

    model.answers = [Answer(body=slowly), says("Hello.")]
    try:
        tasks = [await say(client, "first", "c1")]
        await eventually(lambda: model.requests)
        tasks += [await say(client, message, "c1") for message in ("second", "third")]
        (await (await say(client, "other", "c2")).result(30)).unwrap()
        assert asked(model) == ["first", "other"]
    finally:
        may_end.set()
    assert [(await task.result(30)).status for task in tasks] == [Status.SUCCEEDED] * 3
    assert asked(model) == ["first", "other", "second", "third"]


async def test_a_conversation_goes_on_while_its_refund_waits_for_approval(model):
    model.answers = [calls(("order_refund", HEADPHONES)), says("It is being looked at.")]
    async with Fabric(assistant.agent, shop.agent, clock="manual") as fabric:
        refund = await say(fabric.client, "Refund it.", "c1")
        later = await say(fabric.client, "Any news?", "c1")
        assert (await later.result(30)).unwrap()["text"] == "It is being looked at."
        assert [wait.name for wait in await refund.waits()] == ["approval-1-1"]
