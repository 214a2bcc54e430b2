"""Code that knows nothing of reach-mq, on a real broker."""

import asyncio
import gzip
import json
import logging
import re
import sys
import time
from contextlib import asynccontextmanager
from email.utils import formatdate

import httpx
import pytest

from reach_mq import Client, Worker
from reach_mq.manifest.build import http_agent
from reach_mq.manifest.endpoint import retry_after
from reach_mq.manifest.model import Manifest
from reach_mq.protocol.errors import ConfigError
from reach_mq.testing import Fabric
from reach_mq.workflows.files import load_agent
from tests.support import free_port
from tests.support.stand_in import Answer, StandIn

pytestmark = pytest.mark.in_memory

STOCK = """
from reach_mq import Context

def lookup(sku, warehouses, seen):
    seen.append(sku)
    return {"units": [len(sku)] * warehouses, "seen": seen}

async def double(n: int) -> int:
    return n * 2

def count(to):
    yield from range(to)

async def relay(n, ctx: Context):
    return (await ctx.call("stock.double", {"n": n})).unwrap()

def wrong():
    return {"units": "many"}
"""
AGENT = """
name: stock
version: 1.10
calls: stock.double
retries: 0
capabilities:
  - route_key: [stock.lookup, inventory]
    handler: stock:lookup
    description: Counts units.
    examples: [no, 有货吗]
    input_schema:
      sku: {type: string, required: true, max_length: 4}
      warehouses: {type: integer, default: 3}
      seen: {type: array, default: []}
  - {route_key: stock.double, handler: "stock:double"}
  - {route_key: stock.count, handler: "stock:count", input_schema: {to: {type: integer, default: 3}}}
  - {route_key: stock.relay, handler: "stock:relay", input_schema: {n: {type: integer, default: 4}}}
  - {route_key: stock.wrong, handler: "stock:wrong", output_schema: {units: {type: array}}}
"""


@pytest.mark.on_broker
async def test_plain_functions_join_unchanged(reach, where, tmp_path):
    folder = tmp_path / "库存 service"
    folder.mkdir()
    (folder / "stock.py").write_text(STOCK)
    (folder / "agent.yaml").write_text(AGENT, encoding="utf-8-sig", newline="\r\n")
    await asyncio.to_thread(reach.spawn("worker", folder / "agent.yaml").wait_for, "worker ready")

    async with Client(**where) as client:
        for name in ("stock.lookup", "inventory"):
            reply = await client.call(name, {"sku": "007"})
            assert (reply.unwrap(), reply.agent) == ({"units": [3, 3, 3], "seen": ["007"]}, "stock@1.10")
        assert (await client.call("stock.double", {"n": 21})).unwrap() == 42
        assert [chunk async for chunk in client.stream("stock.count")] == [0, 1, 2]
        assert (await client.call("stock.relay")).unwrap() == 8
        assert (await client.call("stock.wrong")).error.code == "invalid_result"

        for params in ({}, {"sku": "12345"}, {"sku": "1", "warehouses": "x"}, {"sku": "1", "warehose": 1}):
            reply = await client.call("stock.lookup", params)
            assert (reply.status, reply.error.code) == ("rejected", "invalid_params")
        assert "`warehouses`" in reply.error.message

        [lookup] = await client.discover("stock.lookup")
        assert lookup.description == "Counts units."
        assert lookup.input_schema["required"] == ["sku"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "needs a `handler` or an `endpoint`"),
        ("handler: nowhere:f", "3:1: error: handler: Cannot import `nowhere`"),
        ("handler: math:sqr", "`math` has no `sqr`. Did you mean `sqrt`?"),
        ("handler: math:pi", "is not a function"),
        ("handler: json:mine", "Another module named `json` is already imported"),
        ("endpoint: http://127.0.0.1/${NOT_SET}", "3:1: error: endpoint: The environment variable NOT_SET"),
        ("endpoint: 127.0.0.1/${TOKEN}", "must be a URL"),
        (
            "endpoint: http://127.0.0.1/\nheaders: {A: '${TOKEN}'}",
            "4:1: error: headers: The value of the header",
        ),
    ],
)
def test_a_manifest_that_cannot_run_says_where_and_why(tmp_path, monkeypatch, line, message):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("TOKEN", "s3cret\nX-Other: 1")
    (tmp_path / "json.py").write_text("def mine(): ...")
    (tmp_path / "a.yaml").write_text(f"name: a\nroute_key: a\n{line}")
    with pytest.raises(ConfigError, match=re.escape(message)) as refusal:
        load_agent(tmp_path / "a.yaml")
    assert "s3cret" not in str(refusal.value)


@pytest.fixture
def service():
    with StandIn() as service:
        yield service


@pytest.fixture
def serving(where, service, tmp_path):
    @asynccontextmanager
    async def serving(**keys):
        manifest = {"name": "http", "route_key": "svc", "endpoint": service.url, "backoff_ms": [0], **keys}
        (tmp_path / "agent.json").write_text(json.dumps(manifest))
        async with Worker(load_agent(tmp_path / "agent.json"), **where), Client(**where) as client:
            yield client

    return serving


async def test_an_endpoint_gets_the_bare_params_and_the_headers(serving, service, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("TOKEN", "s3cret")
    service.answers = [Answer(503, headers={"Set-Cookie": "a=1"}), Answer(body={"units": [2]})]
    async with serving(
        endpoint=service.url + "/in?key=${TOKEN}",
        headers={"Authorization": "Bearer ${TOKEN}"},
        input_schema={"n": {"type": "integer", "default": 3}},
    ) as client:
        reply = await client.call("svc", {"ctx": "货"}, idempotency_key="订单\r\nX: 1")

    assert (reply.unwrap(), reply.attempts) == ({"units": [2]}, 2)
    for attempt, request in enumerate(service.requests, start=1):
        assert (request.path, request.body) == ("/in?key=s3cret", {"ctx": "货", "n": 3})
        headers = request.headers
        assert headers["Authorization"] == "Bearer s3cret"
        assert headers["Idempotency-Key"] == "%E8%AE%A2%E5%8D%95%0D%0AX:%201"
        assert re.fullmatch(f"00-{reply.trace_id}-[0-9a-f]{{16}}-00", headers["traceparent"])
        assert (headers["Reach-Task-Id"], headers["Reach-Capability"]) == (reply.task_id, "svc")
        assert headers["Reach-Attempt"] == str(attempt)
        assert "Cookie" not in headers
    assert "s3cret" not in caplog.text


async def outcome(client, service, answer):
    """How a task ends whose first request gets `answer`, and how many requests it made."""
    service.answers, service.requests = [answer, Answer(body="second")], []
    reply = await client.call("svc", timeout=30)
    return reply.result if reply.ok else reply.error.code, len(service.requests)


async def test_each_kind_of_answer(serving, service, monkeypatch):
    monkeypatch.setenv("REACH_MAX_MESSAGE_BYTES", "20000")
    cases = [
        (Answer(204), (None, 1)),
        (Answer(200, "好".encode("gbk"), {"Content-Type": "text/plain; charset=gbk"}), ("好", 1)),
        *((Answer(status), ("second", 2)) for status in (408, 429, 500, 503, None)),
        (Answer(404, {"code": "NO_SKU", "message": "Gone."}), ("NO_SKU", 1)),
        (Answer(403, b"<html>"), ("http_403", 1)),
        (Answer(307, headers={"Location": service.url + "/moved"}), ("handler_error", 1)),
        (Answer(200, b"<html>"), ("handler_error", 1)),
        (Answer(200, "x" * 20_001), ("handler_error", 1)),
        (Answer(200, gzip.compress(b"1"), {"Content-Encoding": "gzip"}), ("handler_error", 1)),
    ]
    async with serving() as client:
        assert [await outcome(client, service, answer) for answer, _ in cases] == [end for _, end in cases]


async def test_retry_after_is_honoured(serving, service):
    async with serving() as client:
        assert await outcome(client, service, Answer(503, headers={"Retry-After": "1"})) == ("second", 2)
    assert service.requests[1].at - service.requests[0].at >= 1


def test_retry_after_in_each_spelling():
    assert [retry_after(header) for header in ("7", "", "soon", "-1", "9" * 400)] == [
        7,
        None,
        None,
        None,
        86400,
    ]
    assert retry_after(formatdate(time.time() + 600, usegmt=True)) == pytest.approx(600, abs=60)
    assert retry_after(formatdate(0, usegmt=True)) == 0


async def test_what_must_not_repeat_is_retried_only_if_it_cannot_have_happened(serving, service):
    async with serving(repeatable=False) as client:
        assert await outcome(client, service, Answer(429)) == ("second", 2)
        for answer in (
            Answer(503, headers={"Retry-After": "0"}),
            Answer(408),
            Answer(None),
            Answer(200, b"?"),
        ):
            assert await outcome(client, service, answer) == ("outcome_unknown", 1)
    async with serving(repeatable=False, retries=2, endpoint=f"http://127.0.0.1:{free_port()}") as client:
        reply = await client.call("svc")
    assert (reply.error.code, reply.attempts) == ("handler_error", 3)


async def test_a_manifest_from_the_network_reads_no_variable_and_imports_nothing(where, service, monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cret")
    sent = []

    class Recording(httpx.AsyncHTTPTransport):
        async def handle_async_request(self, request):
            sent.append(request.url.port)
            return await super().handle_async_request(request)

    keys = {"name": "remote", "route_key": "svc"}
    async with Recording() as transport:
        with pytest.raises(ConfigError, match="cannot have a `handler`"):
            http_agent(Manifest(**keys, handler="json:dumps"), transport)
        agent = http_agent(Manifest(**keys, endpoint=service.url, headers={"A": "${TOKEN}"}), transport)
        async with Worker(agent, **where), Client(**where) as client:
            assert (await client.call("svc")).ok
    assert sent == [service.server_port]
    assert service.requests[0].headers["A"] == "${TOKEN}"


async def test_a_handler_that_takes_one_model_works_beside_a_schema_with_defaults(tmp_path):

    source = "from pydantic import BaseModel\nclass Box(BaseModel):\n    n: int = 3\ndef size(box: Box): return box.n"
    (tmp_path / "boxes.py").write_text(source)
    manifest = (
        "{name: a, route_key: size, handler: 'boxes:size', input_schema: {n: {type: integer, default: 3}}}"
    )
    (tmp_path / "boxes.yaml").write_text(manifest)
    async with Fabric(load_agent(tmp_path / "boxes.yaml")) as fabric:
        assert [(await fabric.client.call("size", params)).result for params in ({}, {"n": 5})] == [3, 5]
