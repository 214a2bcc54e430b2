"""The assistant's loop, with the real shop and a scripted model."""

import json
from contextlib import asynccontextmanager

import pytest

from reach_mq import TaskError
from reach_mq.testing import Fabric
from tests.support import eventually
from tests.support.chat_model import ending, event, tool_call
from tests.support.stand_in import Answer
from workers import assistant, shop

HEADPHONES = {"order_id": "A1002", "amount_fen": 39_900}
KETTLE = {"order_id": "A1001", "amount_fen": 12_900}


def says(*tokens, end="stop", used=None):
    return Answer(
        body=b"".join(event(content=token) for token in tokens) + (ending(end, used) if end else b"")
    )


def calls(*wanted, end="tool_calls", used=None):
    events = [piece for index, call in enumerate(wanted) for piece in tool_call(index, f"c{index}", *call)]
    return Answer(body=b"".join(events) + (ending(end, used) if end else b""))


def told(model):
    """What the tools gave, as the model last heard it."""
    return [json.loads(m["content"]) for m in model.requests[-1].body["messages"] if m["role"] == "tool"]


def refunds():
    with shop.database() as db:
        return [dict(row) for row in db.execute("SELECT order_id, amount_fen FROM refunds")]


async def read(client, **params):
    chunks = []

    def rewind(standing):
        del chunks[standing:]

    async for chunk in client.stream("assistant.chat", {"message": "Hi", **params}, on_rewind=rewind):
        chunks.append(chunk)
    return chunks


@asynccontextmanager
async def waiting_for_approval(model, params):
    model.answers = [calls(("order_refund", params)), says("So it is.")]
    async with Fabric(assistant.agent, shop.agent, clock="manual") as fabric:
        task = await fabric.client.submit("assistant.chat", {"message": "My money back, please."})
        (wait,) = await eventually(task.waits)
        assert (wait.name, wait.question) == ("approval-1-1", "Refund ¥399.00 of order A1002?")
        assert refunds() == []
        yield fabric, task
        assert (await task.result(30)).unwrap() == {"text": "So it is.", "turns": 2}
    assert len(model.requests) == 2


async def test_it_streams_and_uses_several_tools_in_a_turn(model, client):
    lookup = tool_call(0, "a", "order_lookup", {"order_id": "A1001"})
    prices = tool_call(1, "b", "product_prices", {"mentioned_in": "水壶"})
    interleaved = [lookup[0], prices[0], lookup[1], *prices[1:], *lookup[2:]]
    noise = b': ping\n\ndata: {"choices": []}\r\n\r\n' + event(
        role="assistant", content=None, tool_calls=None
    )
    first = Answer(body=noise + event(content="Wait.") + b"".join(interleaved) + ending("tool_calls"))
    model.answers = [first, calls(("order_refund", KETTLE)), says("退了", "\u2028。")]
    history = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Yes?"}]

    assert await read(client, history=history) == ["Wait.", "\n", "退了", "\u2028。"]

    assert refunds() == [KETTLE]
    found, priced, paid = told(model)
    assert found["order"]["amount_fen"] == priced["prices"][0]["price_fen"] == paid["amount_fen"] == 12_900
    request = model.requests[-1]
    assert (request.path, request.headers["Authorization"]) == ("/v1/chat/completions", "Bearer k3y")
    assert (request.body["model"], request.body["stream"]) == ("tiny", True)
    messages = request.body["messages"]
    assert messages[1:4] == [*history, {"role": "user", "content": "Hi"}]
    assert [call["id"] for call in messages[4]["tool_calls"]] == [m["tool_call_id"] for m in messages[5:7]]
    assert "555-0101" not in str(messages) and "Example Road" not in str(messages)
    tools = {tool["function"]["name"]: tool["function"] for tool in request.body["tools"]}
    assert tools.keys() == {"order_lookup", "product_prices", "order_refund"}
    assert tools["order_refund"]["parameters"]["required"] == ["order_id", "amount_fen"]
    assert tools["order_lookup"]["description"] == shop.lookup.__doc__


@pytest.mark.parametrize("index", [{}, {"index": 0}], ids=["no index", "one index"])
async def test_it_tells_calls_apart_by_their_ids_and_goes_on_after_stop(model, client, index):
    signed = {"google": {"thought_signature": "s1"}}
    pieces = [
        {"id": "a", "function": {"name": "product_prices"}, "extra_content": signed},
        {"id": "b", "function": {"name": "order_lookup", "arguments": '{"order_id":'}},
        {"id": "", "function": {"name": None, "arguments": '"A1003"}'}},
    ]
    body = b"".join(event(tool_calls=[piece | index]) for piece in pieces) + ending("stop")
    model.answers = [Answer(body=body), says("Here.")]
    assert await read(client) == ["Here."]
    priced, found = told(model)
    assert (len(priced["prices"]), found["order"]["order_id"]) == (4, "A1003")
    assert model.requests[1].body["messages"][2]["tool_calls"][0]["extra_content"] == signed


async def test_the_model_hears_of_its_bad_calls_and_of_failures(model, client):
    bad = [
        ("desk_solution", {}, "unknown_tool"),
        ("order_lookup", '{"order_id": ', "invalid_params"),
        ("order_lookup", '["A1001"]', "invalid_params"),
        ("order_lookup", {"order": "A1001"}, "invalid_params"),
        ("order_refund", '{"order_id": "A1001", "amount_fen": NaN}', "invalid_params"),
        ("order_refund", {"order_id": "A1001", "amount_fen": "all"}, "invalid_params"),
        ("order_refund", {"order_id": "A1001", "amount_fen": 10**400}, "invalid_params"),
        ("order_refund", {"order_id": "A1001? No, ¥1 of A1002", "amount_fen": 39_900}, "invalid_params"),
        ("order_refund", {"order_id": "Z9999", "amount_fen": 1}, "ORDER_NOT_FOUND"),
        ("order_refund", {"order_id": "A1001", "amount_fen": 20_000}, "BAD_AMOUNT"),
    ]
    model.answers = [calls(*(call[:2] for call in bad)), calls(("order_refund", KETTLE)), says("Done.")]
    assert await read(client) == ["Done."]
    assert [outcome.get("error") for outcome in told(model)] == [*(call[2] for call in bad), None]
    assert refunds() == [KETTLE]
    assert model.requests[1].body["messages"][2]["tool_calls"][1]["function"]["arguments"] == "{}"


@pytest.mark.parametrize("amount", [39_900, "39900"], ids=repr)
async def test_a_large_refund_is_paid_once_it_is_approved(model, amount):
    async with waiting_for_approval(model, HEADPHONES | {"amount_fen": amount}) as (_, task):
        await task.signal("approval-1-1", {"ok": True})
    assert refunds() == [HEADPHONES]


async def test_a_refund_that_is_declined_is_not_paid(model):
    async with waiting_for_approval(model, HEADPHONES) as (_, task):
        await task.signal("approval-1-1", {"ok": False, "reason": "They are worn."})
    assert (told(model), refunds()) == ([{"error": "NOT_APPROVED", "message": "They are worn."}], [])


async def test_a_refund_that_nobody_answers_is_not_paid(model):
    async with waiting_for_approval(model, HEADPHONES) as (fabric, _):
        await fabric.advance(3 * 86400 + 1)
    assert (told(model), refunds()) == (
        [{"error": "NOT_APPROVED", "message": "Nobody answered in time."}],
        [],
    )


async def test_only_the_turn_that_met_a_passing_fault_is_asked_again(model, client):
    faults = [
        Answer(429, headers={"Retry-After": "0.05"}),
        Answer(408),
        Answer(500),
        Answer(None),
        says(),
        says("Ha", "lf", end=None),
        calls(("order_refund", KETTLE), end=None),
        Answer(body=event(content="Half") + b'data: {"choi'),
        Answer(body=event(content="Half") + b'data: {"error": {"message": "overloaded"}}\n\n'),
    ]
    for fault in faults:
        model.answers, model.requests = [calls(("product_prices", {})), fault, says("Whole.")], []
        assert await read(client) == ["Whole."], fault
        _, failed, again = model.requests
        assert failed.body == again.body
    assert refunds() == []


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        (Answer(401), "handler_error"),
        (says("Well", end="content_filter"), "ANSWER_CUT_SHORT"),
        (calls(("order_refund", KETTLE), end="length"), "ANSWER_CUT_SHORT"),
        (says("Well", end="unheard_of"), "ANSWER_CUT_SHORT"),
    ],
)
async def test_what_will_not_pass_fails_at_once(model, client, answer, code):
    model.answers = [answer]
    with pytest.raises(TaskError) as failure:
        await read(client)
    assert (failure.value.code, len(model.requests), refunds()) == (code, 1, [])


async def test_the_turns_are_limited_and_the_last_uses_no_tool(model, client):
    model.answers = [*[calls(("product_prices", {}))] * 7, calls(("order_refund", KETTLE))]
    reply = await client.call("assistant.chat", {"message": "Hi"})
    assert (reply.error.code, len(model.requests), refunds()) == ("TOO_MANY_TURNS", 8, [])


async def test_without_the_shop_it_says_what_to_start(model):
    async with Fabric(assistant.agent) as fabric:
        reply = await fabric.client.call("assistant.chat", {"message": "Hi"})
    assert "reach worker workers.shop" in reply.error.message
    assert model.requests == []
