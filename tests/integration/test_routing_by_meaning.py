"""The router agent, `route`, `ask` and their commands, on a real broker."""

import asyncio
import json
import threading

import pytest

from reach_mq import Agent, Client, Context, Fail, TaskError, Worker
from reach_mq.semantic import Router
from reach_mq.semantic.agent import router_agent
from reach_mq.semantic.encoders import load_encoder
from reach_mq.semantic.router import MAX_CHARACTERS
from tests.support import eventually

pytestmark = pytest.mark.slow

BOTH = "I want to return this jacket, and where is my parcel?"
OFF_TOPIC = "Who painted the Mona Lisa?"


class WatchedEncoder:
    def __init__(self):
        self.model, self.seen, self.threads = load_encoder(), [], set()

    def encode(self, text):
        self.seen.append(text)
        self.threads.add(threading.current_thread())
        return self.model.encode(text)


def shop():
    agent = Agent("shop")

    @agent.capability(
        "order.return",
        examples=["I want to return these shoes", "Can I get a refund?", "Take this coat back"],
    )
    async def take_back(text: str, order_id: str = "", count: int = 1) -> dict:
        """Return an item."""
        if order_id == "lost":
            raise Fail("ORDER_NOT_FOUND", "No such order.")
        return {"text": text, "order_id": order_id, "count": count}

    @agent.capability("parcel.track", examples=["Where is my package?", "Has it shipped?", "Track my parcel"])
    async def track(question: str) -> dict:
        """Find a parcel."""
        return {"question": question}

    @agent.capability("art.painter", examples=[OFF_TOPIC], text_param=False)
    async def painter(text: str) -> str:
        return "Leonardo"

    return agent


def accounts(*examples):
    agent = Agent("accounts")

    @agent.capability("account.password", examples=examples)
    async def reset(text: str) -> str:
        """Reset a password."""
        return "sent"

    return agent


@pytest.fixture
def encoder():
    return WatchedEncoder()


@pytest.fixture
async def client(where, encoder):
    """A client of a fabric with the shop and a router."""
    async with (
        Worker(shop(), **where),
        Client(**where) as client,
        Worker(router_agent(Router([], encoder), client), **where),
    ):
        await eventually(lambda: client.route("track my parcel"))
        yield client


@pytest.mark.in_memory
async def test_route_decides_among_capabilities_that_take_text(client):
    routes = await client.route(BOTH, split=True)
    assert [(route.capability, route.text) for route in routes] == [
        ("order.return", "I want to return this jacket"),
        ("parcel.track", "where is my parcel?"),
    ]
    assert [route.text for route in await client.route(BOTH)] == [BOTH]
    assert await client.route(OFF_TOPIC) == await client.route("") == []
    with pytest.raises(TaskError, match=f"invalid_params.*{MAX_CHARACTERS}"):
        await client.route("x" * (MAX_CHARACTERS + 1))


@pytest.mark.in_memory
async def test_ask_gives_each_its_part_and_the_params_it_declares(client):
    replies = await client.ask(BOTH, {"order_id": "A1", "unknown": 1}, split=True)
    assert [reply.unwrap() for reply in replies] == [
        {"text": "I want to return this jacket", "order_id": "A1", "count": 1},
        {"question": "where is my parcel?"},
    ]
    assert replies[0].trace_id == replies[1].trace_id

    [reply] = await client.ask(OFF_TOPIC)
    assert (reply.status, reply.error.code) == ("rejected", "no_route")


@pytest.mark.in_memory
async def test_an_agent_that_asks_keeps_to_its_allow_list(client, where):
    front = Agent("front", calls=["parcel.*"])

    @front.capability("front.desk", text_param=False)
    async def desk(text: str, ctx: Context) -> list:
        replies = await ctx.ask(text, split=True)
        return [(reply.capability, reply.error and reply.error.code) for reply in replies]

    async with Worker(front, **where):
        reply = await client.call("front.desk", {"text": BOTH}, timeout=60)
    assert reply.unwrap() == [["order.return", "forbidden"], ["parcel.track", None]]


@pytest.mark.in_memory
async def test_it_follows_the_directory_and_embeds_only_what_changed_off_the_loop(client, where, encoder):
    text = "I have lost my password"

    async def refused():
        return not await client.route(text)

    assert await refused()
    encoder.seen.clear()
    async with Worker(accounts("I forgot my password"), **where):
        [route] = await eventually(lambda: client.route(text))
        assert route.capability == "account.password"
    await eventually(refused)
    assert [seen for seen in encoder.seen if seen != text] == ["Reset a password.", "I forgot my password"]
    assert threading.current_thread() not in encoder.threads


async def test_reach_ask(client, reach):
    def ask(*arguments):
        return asyncio.to_thread(reach.run, "ask", *arguments)

    done = await ask("I want a refund", "order_id=1001", "count=2")
    assert (done.returncode, done.stderr) == (0, "order.return:\n")
    assert json.loads(done.stdout) == {"text": "I want a refund", "order_id": "1001", "count": 2}

    done = await ask(BOTH, "order_id=lost", "--split", "--json")
    assert done.returncode == 1
    assert [reply["status"] for reply in json.loads(done.stdout)] == ["failed", "succeeded"]

    done = await ask("I want a refund", "--meta", "tenant=acme", "--json")
    record = await client.task(json.loads(done.stdout)[0]["task_id"])._tracker.record()
    assert record.meta == {"tenant": "acme"}

    done = await ask(BOTH, "--split", "--dry-run")
    assert [line.split()[0] for line in done.stdout.splitlines()[1:]] == ["order.return", "parcel.track"]

    done = await ask(OFF_TOPIC)
    assert (done.returncode, done.stdout) == (1, "")
    assert "no_route" in done.stderr


def test_without_a_router_reach_ask_says_to_start_one(reach):
    done = reach.run("ask", "where is my parcel")
    assert done.returncode == 1
    assert "reach router" in done.stderr


async def test_one_message_reaches_two_after_sales_capabilities_in_either_language(reach, where):
    router = reach.spawn("router")
    desk = reach.spawn("worker", "workers.text", "workers.faq", "workers.desk", "workers.shop")
    for process in (router, desk):
        await asyncio.to_thread(process.wait_for, "worker ready")

    async with Client(**where) as client:
        await eventually(lambda: client.route("where is my parcel"))
        for text in (
            BOTH,
            "I'd like to return the jacket I bought. Also, can you tell me where my package is?",
            "我想退掉这件夹克，另外我的包裹到哪了？",
            "这件外套我要退货，顺便查一下我的快递到哪里了",
        ):
            replies = await client.ask(text, {"order_id": "A1001"}, split=True, timeout=60)
            assert [(reply.capability, reply.unwrap()["action"]) for reply in replies] == [
                ("desk.return_goods", "refund"),
                ("desk.track_parcel", "answer"),
            ], text
            assert [reply.agent for reply in replies] == ["desk@1.0.0", "parcels@1.0.0"]

    router.terminate()
    assert await asyncio.to_thread(router.wait) == 0
