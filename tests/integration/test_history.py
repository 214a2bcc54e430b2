"""`reach trace`, following the stream, a worker's metrics and spans."""

import asyncio
import json
import sys

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from reach_mq import Agent, Client, Context, Worker
from reach_mq.admin.traces import History
from reach_mq.cli import health
from reach_mq.fabric.connection import FabricConnection
from reach_mq.history import index
from reach_mq.history.search import Search
from reach_mq.settings import Settings
from tests.support import Proxy, eventually, free_port
from tests.support.durable_shop import durable_shop, suspend_soon, suspended

agent = Agent("shop", version="1", calls=["stock", "charge"])


@agent.capability("order")
async def order(ctx: Context, card: str) -> None:
    await ctx.call("stock")
    await ctx.call("secret")
    await ctx.call("charge", {"card": card})


@agent.capability("stock")
async def stock() -> int:
    return 3


@agent.capability("charge", retries=1, backoff=0.01)
async def charge(card: str) -> None:
    raise ConnectionError(f"the bank hung up on {card}\x1b[2J")


def connected(where, url=None):
    return FabricConnection(
        Settings.load(url=url or where["url"], store_url=where["store"], namespace=where["namespace"])
    )


async def announce(fabric, *ids):
    for task_id in ids:
        fabric.events.emit("created", task_id=task_id, trace_id=task_id, capability="a")
        await fabric.events.flush()


async def listed(history):
    tasks, _ = await history.page(Search())
    return {task.task_id for task in tasks}


async def test_trace_needs_no_gateway(where, reach, reach_home, closed_url):
    async with Worker(agent, **where), Client(**where) as client:
        reply = await client.call("order", {"card": "4111-1111"})
        stuck = await client.submit("stock", delay=3600)

    tasks = json.loads(reach.run("trace", reply.trace_id, "--json").stdout)["tasks"]
    assert [(t["capability"], t["depth"], t["status"], t["attempts"], t["agent"]) for t in tasks] == [
        ("order", 0, "succeeded", 1, "shop@1"),
        ("stock", 1, "succeeded", 1, "shop@1"),
        ("secret", 1, "rejected", 0, None),
        ("charge", 1, "failed", 2, "shop@1"),
    ]
    assert tasks[0]["queue_ms"] >= 0 and tasks[0]["runtime_ms"] > 0
    (file,) = (reach_home / "history").glob("*.db")
    assert b"4111-1111" not in file.read_bytes()

    file.unlink()
    text = reach.run("trace", tasks[1]["task_id"]).stdout
    assert "├─ stock" in text and "└─ charge" in text and "forbidden" in text
    assert "the bank hung up" in text and "\x1b" not in text
    assert "Delayed: it starts in" in reach.run("trace", stuck.id).stdout

    missing = reach.run("trace", "nothing")
    assert missing.returncode == 1 and "No trace or task `nothing`" in missing.stderr


async def test_trace_shows_what_it_has_while_the_broker_is_away(where, reach):
    with Proxy(where["url"]) as proxy:
        async with connected(where, proxy.url) as fabric:
            await announce(fabric, "seen")
            await History(fabric).follower.catch_up()
        proxy.refuse()
        known, unknown = (reach.run("trace", name, "--url", proxy.url) for name in ("seen", "unseen"))
    assert known.returncode == 0 and "queued" in known.stdout and "out of date" in known.stderr
    assert unknown.returncode == 3


@pytest.mark.parametrize("count", [1, 12], ids=["shorter", "longer"])
async def test_a_new_stream_is_read_from_its_start(where, count):
    old, new = [f"old{n}" for n in range(5)], [f"new{n}" for n in range(count)]
    for ids in (old, new):
        async with connected(where) as fabric:
            await announce(fabric, *ids)
            history = History(fabric)
            await history.follower.catch_up()
            found = await listed(history)
            await fabric.transport.delete(fabric.topology.events)
    assert found == {*old, *new}


async def test_following_outlasts_a_lost_connection_and_a_deleted_file(where):
    with Proxy(where["url"]) as proxy:
        async with connected(where) as sender, connected(where, proxy.url) as fabric:
            history, sent = History(fabric), set()
            fabric.background.spawn(history.follower.follow())

            async def has_all():
                return await listed(history) == sent

            for number, mishap in enumerate([lambda: None, proxy.cut, history.index.path.unlink]):
                mishap()
                sent.add(str(number))
                await announce(sender, str(number))
                await eventually(has_all)


async def test_history_works_in_memory(namespace):
    async with FabricConnection(Settings.load(url=f"memory://{namespace}")) as fabric:
        history = History(fabric)
        await announce(fabric, "first")
        await history.follower.catch_up()
        assert await listed(history) == {"first"}


async def test_a_second_look_reads_only_what_is_new(where):
    async with connected(where) as fabric:
        history, heard = History(fabric), []
        await announce(fabric, "first")
        await history.follower.catch_up()
        await announce(fabric, "second")
        history.follower.listeners.append(lambda event: heard.append(event.task_id))
        await history.follower.catch_up()
        assert heard == ["second"]
        assert (await history.index.read(index.stories, ["first", "second"])).keys() == {"first", "second"}


async def test_a_reader_that_another_overtakes_does_not_start_again(where):
    async with connected(where) as fabric:
        follower, other, heard = History(fabric).follower, History(fabric).follower, []
        await announce(fabric, "first")
        await other.catch_up()
        find_end = follower._end

        async def overtaken():
            end = await find_end()
            await other.catch_up()
            return end

        follower._end = overtaken
        follower.listeners.append(heard.append)
        await follower.catch_up()
        assert heard == []


@pytest.mark.parametrize("options", [(), ("--processes", "2")], ids=["one process", "two"])
async def test_a_workers_metrics(where, reach, options):
    port = free_port()
    worker = reach.spawn(
        "worker",
        "tests.integration.test_history",
        "--health-host",
        "127.0.0.1",
        "--health-port",
        str(port),
        *options,
    )
    await asyncio.to_thread(worker.wait_for, "worker ready", count=2 if options else 1)
    async with Client(**where) as client, httpx.AsyncClient(trust_env=False, timeout=30) as http:
        for _ in range(3):
            await client.call("order", {"card": "1"})

        async def totals():
            page = (await http.get(f"http://127.0.0.1:{port}/metrics")).text
            samples = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
            wanted = [
                ("tasks_total", {"capability": "order", "status": "succeeded"}),
                ("task_duration_seconds_count", {"capability": "stock"}),
                ("attempts_total", {"capability": "charge"}),
                ("refused_calls_total", {"capability": "order", "code": "forbidden"}),
                ("ready", {}),
            ]
            return [
                sum(
                    s.value
                    for s in samples
                    if s.name == f"reach_worker_{name}" and labels.items() <= s.labels.items()
                )
                for name, labels in wanted
            ] == [3, 3, 6, 3, 2 if options else 1]

        await eventually(totals)


def test_metrics_name_the_extra_that_they_need(monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    for pages in (health.metrics(Worker(agent)), health.merged_metrics([])):
        status, text = pages["/metrics"]()
        assert status == 501 and "reach-mq[server]" in text


@pytest.fixture
def tracing(monkeypatch):
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # `set_tracer_provider` cannot be undone
    return provider.get_tracer("test"), exporter


@pytest.mark.in_memory
async def test_steps_are_spans_of_their_run_and_a_suspension_is_no_error(where, tracing, monkeypatch):
    suspend_soon(monkeypatch)
    async with Worker(durable_shop().agent, **where), Client(**where) as client:
        task = await suspended(await client.submit("refund"))
        await task.signal("approval", {"ok": True})
        assert (await task.result(30)).ok
    send, first, read, card, second = sorted(
        tracing[1].get_finished_spans(), key=lambda span: span.start_time
    )
    assert [span.name for span in (first, read, card, second)] == [
        "process refund",
        "step read",
        "step card",
        "process refund",
    ]
    assert read.parent.span_id == card.parent.span_id == first.context.span_id
    assert first.parent.span_id == second.parent.span_id == send.context.span_id
    assert [span.status.is_ok for span in (first, read, card, second)] == [True, True, False, True]
    assert [(event.name, event.attributes["reach.wait"]) for event in first.events] == [("wait", "approval")]


async def test_spans_join_the_callers(where, tracing):
    tracer, exporter = tracing
    async with Worker(agent, **where), Client(**where) as client:
        with tracer.start_as_current_span("checkout"):
            reply = await client.call("order", {"card": "4111-1111"})
    spans = {span.context.span_id: span for span in exporter.get_finished_spans()}
    assert {f"{span.context.trace_id:032x}" for span in spans.values()} == {reply.trace_id}
    assert sorted((spans[span.parent.span_id].name, span.name) for span in spans.values() if span.parent) == [
        ("checkout", "send order"),
        ("process order", "send charge"),
        ("process order", "send stock"),
        ("send charge", "process charge"),
        ("send charge", "process charge"),
        ("send order", "process order"),
        ("send stock", "process stock"),
    ]
    failed = next(span for span in spans.values() if span.name == "process charge")
    assert failed.kind.name == "CONSUMER" and not failed.status.is_ok
    assert (failed.attributes["messaging.system"], failed.attributes["error.type"]) == (
        "rabbitmq",
        "ConnectionError",
    )
    assert all("4111-1111" not in span.to_json() for span in spans.values())


async def test_without_a_current_span_they_have_the_trace_id_of_the_logs(where, tracing):
    async with Worker(agent, **where), Client(**where) as client:
        reply = await client.call("stock")
    assert [f"{span.context.trace_id:032x}" for span in tracing[1].get_finished_spans()] == [
        reply.trace_id
    ] * 2


@pytest.mark.in_memory
async def test_a_span_has_the_meta_without_its_private_keys(where, tracing):
    async with Worker(durable_shop().agent, **where), Client(**where) as client:
        await client.call("wire", meta={"tenant": "acme", "_token": "s3cret"})
    spans = [dict(span.attributes) for span in tracing[1].get_finished_spans()]
    assert any(span.get("reach.meta.tenant") == "acme" for span in spans)
    assert "s3cret" not in repr(spans)
