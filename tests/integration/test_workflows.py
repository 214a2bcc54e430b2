"""Workflows on a real broker."""

import asyncio
import json
from collections import Counter, defaultdict
from contextlib import asynccontextmanager

import pika
import pytest

from reach_mq import Agent, Client, Context, Fail, Worker
from reach_mq.workflows.files import load_agent
from reach_mq.workflows.run import FOR_EACH_WINDOW
from tests.support import Proxy, eventually

pytestmark = pytest.mark.in_memory


class Nodes:
    """Capabilities for workflows to call. `hold` waits until the test opens its gate."""

    def __init__(self):
        self.agent = Agent("nodes")
        self.seen = []
        self.holding = Counter()
        self.cancelled = []
        self.gates = defaultdict(asyncio.Event)

        @self.agent.capability("echo", concurrency=64)
        async def echo(**params):
            self.seen.append(params)
            if "fail" in params:
                raise Fail(params["fail"], "It went wrong.", {"why": "asked to"})
            return params

        @self.agent.capability("hold", concurrency=256)
        async def hold(gate: str, item: int = 0):
            self.holding[gate] += 1
            try:
                await self.gates[gate].wait()
            except asyncio.CancelledError:
                self.cancelled.append(gate)
                raise
            return item


@pytest.fixture
def nodes():
    return Nodes()


@pytest.fixture
def running(where, nodes, tmp_path):
    @asynccontextmanager
    async def running(*workflows):
        agents = []
        for text in workflows:
            (tmp_path / "flow.yaml").write_text(text, encoding="utf-8")
            agents.append(load_agent(tmp_path / "flow.yaml"))
        async with Worker(nodes.agent, *agents, **where), Client(**where) as client:
            try:
                yield client
            finally:
                for gate in nodes.gates.values():
                    gate.set()

    return running


LOAN = """
workflow: loan
nodes:
  - {node_id: 类型, route_key: echo, input_from: payload.用途}
  - node_id: customer
    route_key: echo
    input_from: payload.customer
    mask: [phone, cards.*.number]
    stop_if: {ref: customer.output.found, equals: false, code: NO_CUSTOMER}
  - node_id: score
    route_key: echo
    condition: {ref: 类型.output.用途, in: [房贷, no, 007]}
    input_from: {product: 类型.output.用途, profile: customer.output, model: {value: v7}}
    transform: {product: {房贷: home}}
    allow_fields: [product, model, profile.phone]
  - {node_id: review, route_key: echo, input_from: score.output.product}
  - {node_id: documents, route_key: echo, for_each: payload.documents, on_error: skip}
  - node_id: answer
    route_key: echo
    input_from:
      product: {ref: score.output.product, default: none}
      checks: {ref: documents.output, default: []}
"""
APPLICATION = {
    "用途": "房贷",
    "customer": {"found": True, "phone": "555", "cards": [{"number": "4111"}]},
    "documents": [{"url": "a"}, {"url": "b"}],
}


async def test_mapping_masks_and_progress(running):
    async with running(LOAN) as client:
        task = await client.submit("loan", APPLICATION, updates=True)
        reply = await task.result(60)
        progress = [update.data async for update in task.updates()]
    assert reply.unwrap() == {
        "类型": {"用途": "房贷"},
        "customer": {"found": True, "phone": "***", "cards": [{"number": "***"}]},
        "score": {"product": "home", "profile": {"phone": "***"}, "model": "v7"},
        "review": {"product": "home"},
        "documents": [{"url": "a"}, {"url": "b"}],
        "answer": {"product": "home", "checks": [{"url": "a"}, {"url": "b"}]},
    }
    expected = [f"{name}: {state}" for name in reply.result for state in ("running", "succeeded")]
    assert sorted(one["message"] for one in progress) == sorted(expected)
    fractions = [one["fraction"] for one in progress]
    assert (fractions, fractions[-1]) == (sorted(fractions), 1)


async def test_conditions_skips_and_stops(running, nodes):
    async with running(LOAN) as client:
        for word in ("no", "007"):
            assert (await client.call("loan", APPLICATION | {"用途": word})).unwrap()["review"] == {
                "product": word
            }

        result = (
            await client.call("loan", APPLICATION | {"用途": "car", "documents": [{"fail": "BLURRED"}]})
        ).unwrap()
        assert list(result) == ["类型", "customer", "answer", "_errors"]
        assert result["answer"] == {"product": "none", "checks": []}
        assert result["_errors"] == {"documents": {"code": "BLURRED", "message": "It went wrong."}}

        nodes.seen.clear()
        reply = await client.call("loan", APPLICATION | {"customer": {"found": False}})
        assert (reply.status, reply.error.code, reply.attempts) == ("failed", "NO_CUSTOMER", 1)
        assert not any("product" in params for params in nodes.seen)

        reply = await client.call("loan", {"用途": "car", "documents": []})
        assert reply.error.code == "missing_value"
        assert reply.error.message.startswith("Node `customer`: `payload.customer` does not exist.")


async def test_a_nested_workflow_answers_and_fails_like_any_node(running):
    inner = "{workflow: inner, nodes: [{node_id: leaf, route_key: echo}], output: leaf.output}"
    outer = """
    workflow: outer
    input_schema: {items: {type: array, default: [{n: 1}]}}
    nodes:
      - {node_id: each, route_key: inner, for_each: payload.items}
      - {node_id: never, route_key: echo, condition: {ref: payload.items, exists: false}}
    output: {all: each.output, skipped: never.output.x}
    """
    async with running(inner, outer) as client:
        assert (await client.call("outer")).unwrap() == {"all": [{"n": 1}], "skipped": None}
        assert (await client.call("outer", {"items": 1})).error.code == "invalid_params"
        error = (await client.call("outer", {"items": [{}, {"fail": "BROKEN"}]})).error
    assert (error.code, error.message) == ("BROKEN", "Node `each[1]`: Node `leaf`: It went wrong.")
    assert error.details == {"why": "asked to", "node": "each", "capability": "inner"}


async def test_two_runs_with_one_business_key_make_one_call(running, nodes):
    flow = "{workflow: w, nodes: [{node_id: a, route_key: echo, idempotency_key: [payload.id]}]}"
    async with running(flow) as client:
        replies = await asyncio.gather(*(client.call("w", {"id": id}) for id in (1, 1, 2)))
    assert [reply.unwrap()["a"]["id"] for reply in replies] == [1, 1, 2]
    assert sorted(params["id"] for params in nodes.seen) == [1, 2]


async def test_a_failed_run_resumes_under_its_key(running, nodes):
    flow = """
    workflow: w
    nodes:
      - {node_id: first, route_key: echo}
      - {node_id: second, route_key: hold, after: first, input_from: {gate: {value: g}}, timeout_ms: 2000}
    """
    async with running(flow) as client:
        assert (await client.call("w", {"n": 1}, idempotency_key="k")).error.details["node"] == "second"
        nodes.gates["g"].set()
        assert (await client.call("w", {"n": 1}, idempotency_key="k")).unwrap() == {
            "first": {"n": 1},
            "second": 0,
        }
    assert nodes.seen == [{"n": 1}]


BRANCHES = """
workflow: branches
nodes:
  - {node_id: left, route_key: hold, input_from: {gate: {value: left}}}
  - {node_id: right, route_key: hold, input_from: {gate: {value: right}}}
  - {node_id: after_left, route_key: echo, after: left, input_from: {step: {value: after_left}}}
  - {node_id: join, route_key: echo, after: [after_left, right], input_from: {step: {value: join}}}
"""


async def test_a_slow_branch_holds_up_only_what_waits_for_it(running, nodes):
    async with running(BRANCHES) as client:
        task = await client.submit("branches")
        await eventually(lambda: nodes.holding == {"left": 1, "right": 1})
        nodes.gates["left"].set()
        await eventually(lambda: nodes.seen)
        assert nodes.seen == [{"step": "after_left"}]
        nodes.gates["right"].set()
        assert (await task.result(60)).unwrap()["join"] == {"step": "join"}


async def test_cancelling_a_workflow_stops_its_running_nodes(running, nodes):
    outer = "{workflow: outer, nodes: [{node_id: inner, route_key: branches}]}"
    async with running(BRANCHES, outer) as client:
        task = await client.submit("outer")
        await eventually(lambda: nodes.holding.total() == 2)
        await task.cancel()
        assert (await task.result(60)).status == "cancelled"
        await eventually(lambda: sorted(nodes.cancelled) == ["left", "right"])
    assert nodes.seen == []


async def test_timeouts_of_a_node_and_of_the_whole_run(running, nodes):
    hold = "node_id: slow, route_key: hold, input_from: payload.gate"
    node_limit = f"{{workflow: node_limit, nodes: [{{{hold}, timeout_ms: 300, on_error: skip}}]}}"
    run_limit = f"{{workflow: run_limit, timeout_ms: 3000, nodes: [{{{hold}}}]}}"
    async with running(node_limit, run_limit) as client:
        assert (await client.call("node_limit", {"gate": "a"})).unwrap()["_errors"]["slow"][
            "code"
        ] == "timeout"
        reply = await client.call("run_limit", {"gate": "b"})
        assert (reply.status, reply.attempts) == ("timeout", 1)
        await eventually(lambda: "b" in nodes.cancelled)


@pytest.mark.on_broker
async def test_a_field_outside_allow_fields_is_not_in_the_published_bytes(running, where):
    flow = """
    workflow: w
    nodes:
      - {node_id: a, route_key: echo, allow_fields: [name, order.total, cards.*.kind], priority: 8}
    """
    payload = {
        "name": "Kettle",
        "phone": "hidden-1",
        "order": {"total": 5, "address": "hidden-2"},
        "cards": [{"kind": "debit", "number": "hidden-3"}],
    }
    async with running(flow) as client:
        with pika.BlockingConnection(pika.URLParameters(where["url"] + "%2F")) as connection:
            channel = connection.channel()
            tap = channel.queue_declare("", exclusive=True).method.queue
            channel.queue_bind(tap, f"{where['namespace']}.tasks", "echo")
            assert (await client.call("w", payload)).ok
            _, properties, body = await eventually(lambda: (got := channel.basic_get(tap))[0] and got)
    assert json.loads(body)["params"] == {
        "name": "Kettle",
        "order": {"total": 5},
        "cards": [{"kind": "debit"}],
    }
    assert b"hidden" not in body + b"".join(properties.encode())
    assert properties.priority == 8


@pytest.mark.on_broker
async def test_200_runs_at_once_all_finish(running, nodes):
    flow = """
    workflow: w
    nodes:
      - {node_id: first, route_key: hold, input_from: {gate: {value: all}, item: payload.n}}
      - {node_id: left, route_key: echo, input_from: {n: first.output}}
      - {node_id: right, route_key: echo, input_from: {n: first.output}}
    output: {left: left.output.n, right: right.output.n}
    """
    async with running(flow) as client:
        runs = asyncio.gather(*(client.call("w", {"n": n}) for n in range(200)))
        await eventually(lambda: nodes.holding["all"] == 200, timeout=90)
        nodes.gates["all"].set()
        assert [reply.unwrap() for reply in await runs] == [{"left": n, "right": n} for n in range(200)]
    assert len(nodes.seen) == 400


async def test_for_each_keeps_order_and_a_bounded_number_in_flight(running, nodes):
    flow = """
    workflow: w
    nodes:
      - {node_id: each, route_key: hold, for_each: payload.items, input_from: {gate: {value: g}, item: item}}
    """
    items = [n % 7 for n in range(500)]
    async with running(flow) as client:
        task = await client.submit("w", {"items": items})
        await eventually(lambda: nodes.holding["g"] >= FOR_EACH_WINDOW)
        # At the lowest priority, this passes through the queue after all that the workflow has published.
        nodes.gates["open"].set()
        assert (await client.call("hold", {"gate": "open"}, priority=0)).ok
        assert nodes.holding["g"] == FOR_EACH_WINDOW
        nodes.gates["g"].set()
        assert (await task.result(120)).unwrap() == {"each": items}
        assert nodes.holding["g"] == 500

        assert (await client.call("w", {"items": []})).unwrap() == {"each": []}
        assert (await client.call("w", {"items": [0] * 50_001})).error.code == "too_large"
        assert nodes.holding["g"] == 500


DURABLE = """
workflow: durable
nodes:
  - {node_id: a, route_key: work, input_from: {name: {value: a}}}
  - {node_id: b, route_key: work, input_from: {name: {value: b}, before: a.output}}
  - {node_id: c, route_key: work, for_each: payload.names, input_from: {name: item, before: b.output}}
  - {node_id: d, route_key: work, input_from: {name: {value: d}, before: c.output.1}}
output: {path: d.output}
"""


@pytest.mark.on_broker
async def test_a_run_outlives_its_worker_killed_at_each_node_in_turn(reach, where, tmp_path):
    (tmp_path / "flow.yaml").write_text(DURABLE)
    agent, runs = Agent("steady"), Counter()

    def start():
        return reach.spawn("worker", "flow.yaml", env={"REACH_LEASE": 2}).wait_for("worker ready")

    @agent.capability("work", repeatable=False)
    async def work(name: str, ctx: Context, before: str = "") -> str:
        runs[name] += 1
        if name == victim:
            process.kill()  # the node's work is done, and the workflow will never hear of it
        return before + name

    process = await asyncio.to_thread(start)
    async with Worker(agent, **where), Client(**where) as client:
        for victim in ("a", "b", "c1", "d"):  # noqa: B007
            runs.clear()
            task = await client.submit("durable", {"names": ["c0", "c1", "c2"]})
            await eventually(lambda killed=process: killed.returncode is not None)
            process = await asyncio.to_thread(start)
            assert (await task.result(60)).unwrap() == {"path": "abc1d"}
            assert runs == dict.fromkeys(["a", "b", "c0", "c1", "c2", "d"], 1)


@pytest.mark.on_broker
async def test_a_node_that_still_runs_when_its_workflow_resumes_is_not_started_twice(
    reach, where, nodes, tmp_path
):
    (tmp_path / "flow.yaml").write_text(BRANCHES)
    first = reach.spawn("worker", "flow.yaml", env={"REACH_LEASE": 2})
    await asyncio.to_thread(first.wait_for, "worker ready")
    async with Worker(nodes.agent, **where), Client(**where) as client:
        task = await client.submit("branches")
        await eventually(lambda: nodes.holding.total() == 2)
        first.kill()
        nodes.gates["left"].set()
        async with Worker(load_agent(tmp_path / "flow.yaml"), **where):
            await eventually(lambda: nodes.seen)
            nodes.gates["right"].set()
            assert (await task.result(60)).ok
    assert (nodes.holding, nodes.cancelled) == ({"left": 1, "right": 1}, [])


@pytest.mark.on_broker
async def test_a_run_goes_on_after_its_worker_lost_the_broker(where, nodes, tmp_path):
    (tmp_path / "flow.yaml").write_text(BRANCHES)
    with Proxy(where["url"]) as proxy:
        flow = Worker(load_agent(tmp_path / "flow.yaml"), **where | {"url": proxy.url})
        async with flow, Worker(nodes.agent, **where), Client(**where) as client:
            task = await client.submit("branches")
            await eventually(lambda: nodes.holding.total() == 2)
            accepted = proxy.accepted
            proxy.cut()
            nodes.gates["left"].set()
            nodes.gates["right"].set()
            assert (await task.result(60)).ok
            assert proxy.accepted > accepted
    assert nodes.holding == {"left": 1, "right": 1}
    assert nodes.seen == [{"step": "after_left"}, {"step": "join"}]
