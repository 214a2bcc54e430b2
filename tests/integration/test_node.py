"""The Node.js agent and producer in workers/node, against Python's."""

import asyncio
import json
import os

import pytest

from reach_mq import Agent, Client, Worker
from reach_mq.transport.base import Message
from tests.support import Process, eventually
from tests.support.gateway import gateway
from tests.support.node import installed_copy
from tests.support.processes import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return installed_copy(ROOT / "workers" / "node", tmp_path_factory.mktemp("node") / "examples")


@pytest.fixture
def node(folder, where, tmp_path):
    started = []

    def start(*arguments):
        env = os.environ | {"REACH_URL": where["url"], "REACH_NAMESPACE": where["namespace"]}
        started.append(Process(["node", *arguments], tmp_path / f"node-{len(started)}.log", env, folder))
        return started[-1]

    yield start
    for process in started:
        process.close()


@pytest.mark.parametrize("queue_type", ["classic", "quorum"])
async def test_python_calls_the_node_agent_and_shares_its_queue(node, where, monkeypatch, queue_type):
    monkeypatch.setenv("REACH_QUEUE_TYPE", queue_type)
    await asyncio.to_thread(node("agent.js").wait_for, "agent ready")
    async with Client(**where) as client:
        reply = await client.call("text.slug", {"text": "Crème brûlée, 你好!"}, timeout=60)
        assert (reply.result, reply.agent) == ({"slug": "creme-brulee-你好"}, "slugs@1.0.0")
        assert (await client.call("text.slug", {"text": 1}, timeout=60)).error.code == "invalid_params"

        fabric = client._backend.fabric
        for garbage in (b"\xff", b"null", b"[]"):
            await fabric.transport.publish(Message(fabric.topology.tasks, "text.slug", garbage))
        delayed = await client.submit("text.slug", {"text": "Later On"}, delay=0.2)
        assert (await delayed.result(60)).result == {"slug": "later-on"}

        rival = Agent("rival")
        rival.capability("text.slug")(lambda text: {"slug": "python"})
        async with Worker(rival, **where):  # the broker would refuse it, if their queue arguments differed
            directed = await client.call("text.slug", {"text": "A B"}, agent="slugs", timeout=60)
        assert directed.result == {"slug": "a-b"}


async def test_the_node_agent_is_listed_described_served_by_the_gateway_and_leaves(node, where, reach):
    agent = await asyncio.to_thread(node("agent.js").wait_for, "agent ready")
    (listed,) = await eventually(lambda: json.loads(reach.run("agents", "--json").stdout))
    assert (listed["agent"], listed["version"], listed["capabilities"]) == ("slugs", "1.0.0", ["text.slug"])
    async with gateway(where) as served, Client(served.url) as client:

        async def described():
            return [found for found in await client.discover("text.") if found.description]

        (capability,) = await eventually(described)
        assert capability.input_schema["required"] == ["text"]
        assert (await client.call("text.slug", {"text": "By HTTP"})).result == {"slug": "by-http"}
        agent.terminate()
        assert await asyncio.to_thread(agent.wait) == 0
        await eventually(lambda: "text.slug" not in served.app.state.fabric.directory.providers, timeout=9)


async def test_the_node_producer_calls_a_python_agent(node, where):
    agent = Agent("shop")
    agent.capability("text.shout")(lambda text: text.upper())
    async with Worker(agent, **where):
        found, missing = node("call.js", "text.shout", '{"text": "grüß"}'), node("call.js", "text.whisper")
        assert [await asyncio.to_thread(process.wait) for process in (found, missing)] == [0, 1]
    assert json.loads(found.output)["result"] == "GRÜSS"
    assert json.loads(missing.output)["error"]["code"] == "capability_not_found"
