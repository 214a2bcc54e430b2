"""The agents in workers/, on a real broker."""

import asyncio
import json
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pytest

from reach_mq import Client, TaskError, Worker
from reach_mq.testing import Fabric
from reach_mq.workflows.files import load_agent
from tests.support.chat_model import event
from tests.support.stand_in import Answer, StandIn
from workers import desk, faq, shop, translator

AFTER_SALES = Path(desk.__file__).with_name("after_sales.yaml")


async def test_the_after_sales_desk(reach, where, reach_home):
    worker = reach.spawn("worker", "workers.desk", "workers.shop", "workers.faq", AFTER_SALES)
    await asyncio.to_thread(worker.wait_for, "worker ready")
    async with Client(**where) as client:

        async def say(message):
            reply = await client.call("desk.after_sales", {"message": message})
            return (reply.result["action"], reply.result["answer"]) if reply.ok else reply.error.code

        kettle = ("refund", "We will collect the kettle and refund ¥129.00.")
        assert await asyncio.gather(say("I want to return order A1001"), say("Refund a1001!")) == [kettle] * 2
        assert await say("订单Ａ１００２的耳机坏了，我要退货") == (
            "refund",
            "我们会上门取回耳机，并退款 399.00 元。",
        )
        assert await say("A1004 我要退款") == ("decline", "背包已签收 45 天，超过了 30 天的退货期。")
        assert await say("我的快递 A1003 到哪了") == ("answer", "您的台灯正在运输中，最新位置：Wuhan 武汉。")
        assert await say("I don't want a refund. Where is A1005?") == (
            "answer",
            "We delivered the lamp 30 days ago.",
        )
        assert await say("水壶多少钱？") == ("answer", "水壶：129.00 元。")
        assert await say("How do I get an invoice?") == (
            "answer",
            "Download it from the order page once you have paid.",
        )
        assert (await say("I want to return my kettle"))[0] == "ask"
        assert await say("Please refund order Z9999") == await say("订单 A9999 退货") == "ORDER_NOT_FOUND"

        assert (await client.call("desk.return_goods", {"text": "退 A1005"})).unwrap()["refund_fen"] == 26850
        assert (await client.call("desk.track_parcel", {"text": "where is it"})).unwrap()["action"] == "ask"
        assert (await client.call("desk.track_parcel", {"text": "B1234?"})).error.code == "ORDER_NOT_FOUND"
        assert (await client.call("desk.quote_price", {"text": "Lamp?"})).unwrap()["text"] == "lamp: ¥89.50."

    with closing(sqlite3.connect(reach_home / "shop.db")) as db:
        refunds = db.execute("SELECT order_id, amount_fen FROM refunds").fetchall()
    assert refunds == [("A1001", 12900), ("A1002", 39900)]


async def test_phone_and_address_never_reach_the_solution_and_a_price_takes_another_branch():
    async with Fabric(desk.agent, desk.parcels, shop.agent, faq.agent, load_agent(AFTER_SALES)) as fabric:
        assert (await fabric.client.call("desk.after_sales", {"message": "How much is the kettle?"})).ok
        assert (len(fabric.calls("product.prices")), fabric.calls("order.lookup")) == (1, [])

        message = "Return A1001. I am at 1 Example Road, phone 555-0101."
        assert (await fabric.client.call("desk.after_sales", {"message": message})).ok
        sent = json.dumps(fabric.calls("desk.solution")[-1])
    assert "kettle" in sent
    assert [word for word in ("phone", "address", "555", "Example Road") if word in sent] == []


def events(*pieces, end="stop"):
    choices = [{"delta": {"content": piece}} for piece in pieces]
    choices += [{"delta": {}, "finish_reason": end}] if end else []
    lines = [f"data: {json.dumps({'choices': [choice]}, ensure_ascii=False)}\r\n\r\n" for choice in choices]
    return (": keep-alive\n\n" + "".join(lines) + ("data: [DONE]\n\n" if end else "")).encode()


@pytest.fixture
def model(monkeypatch):
    with StandIn() as model:
        monkeypatch.setenv("LLM_BASE_URL", model.url + "/v1")
        monkeypatch.setenv("LLM_MODEL", "tiny")
        monkeypatch.setenv("LLM_API_KEY", "k3y")
        yield model


async def test_the_translator_streams_as_the_model_writes(model, where):
    heard = threading.Event()

    def slowly():
        yield events("你", end=None)
        if heard.wait(30):
            yield events("好\u2028", "！")

    model.answers = [Answer(body=slowly)]
    chunks = []
    async with Worker(translator.agent, **where), Client(**where) as client:
        async for chunk in client.stream("text.translate", {"text": "Hello!", "to": "中文"}):
            chunks.append(chunk)
            heard.set()
    assert chunks == ["你", "好\u2028", "！"]
    [request] = model.requests
    assert (request.path, request.headers["Authorization"]) == ("/v1/chat/completions", "Bearer k3y")
    assert (request.body["model"], request.body["stream"]) == ("tiny", True)
    assert request.body["messages"][1] == {"role": "user", "content": "Hello!"}


async def test_the_translator_retries_what_may_pass_and_nothing_else(model, where):
    async with Worker(translator.agent, **where), Client(**where) as client:

        async def translate(*answers):
            model.answers, model.requests = [*answers, Answer(body=events("Hi"))], []
            reply = await client.call("text.translate", {"text": "你好"})
            return reply.result["text"] if reply.ok else reply.error.code, len(model.requests)

        assert await translate(Answer(429, headers={"Retry-After": "2"})) == ("Hi", 2)
        assert model.requests[1].at - model.requests[0].at >= 2
        assert await translate(Answer(500)) == ("Hi", 2)
        assert await translate(Answer(None)) == ("Hi", 2)
        assert await translate(Answer(401)) == ("handler_error", 1)
        assert await translate(Answer(body=events("H", end="length"))) == ("TRANSLATION_CUT_SHORT", 1)
        for reason in ("model_length", "content_filter", "tool_calls", "something new"):
            assert await translate(Answer(body=events("H", end=reason))) == ("TRANSLATION_CUT_SHORT", 1)
        assert await translate(Answer(body=events(end="error"))) == ("Hi", 2)
        assert await translate(Answer(body=events("H", end="error"))) == ("handler_error", 1)
        assert await translate(Answer(body=events("H", end=None) + b"data: [DONE]\n\n")) == (
            "handler_error",
            1,
        )
        for refusal in (event(refusal="I cannot.") + events(), events(end="refusal")):
            assert await translate(Answer(body=refusal)) == ("TRANSLATION_REFUSED", 1)
        assert await translate(Answer(body=events("Hello", end="eos"))) == ("Hello", 1)

        model.answers, model.requests = [Answer(body=events("H", end=None))], []
        with pytest.raises(TaskError, match="ended before the translation did"):
            [chunk async for chunk in client.stream("text.translate", {"text": "你好"})]
        assert len(model.requests) == 1


def test_the_translator_names_a_missing_setting(reach):
    done = reach.run("worker", "workers.translator", env={"LLM_BASE_URL": None, "LLM_MODEL": "tiny"})
    assert done.returncode != 0
    assert "Error: LLM_BASE_URL: Field required." in done.stderr
    assert "Traceback" not in done.stderr
