"""Sampling, and the trace headers that reach an HTTP agent."""

import json
from collections import Counter
from contextlib import asynccontextmanager

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio

from reach_mq import Agent, Client, Context, SyncContext, Worker
from reach_mq.history.trace_context import MAX_STATE_LENGTH, TraceContext, sendable_state
from reach_mq.workflows.files import load_agent
from tests.support.gateway import gateway
from tests.support.stand_in import StandIn

TRACE, SPAN, STATE = "ab" * 16, "cd" * 8, "rojo=1,congo=t61"


@pytest.fixture
def tracing(monkeypatch):
    def set_up(ratio):
        provider, exporter = TracerProvider(ParentBasedTraceIdRatio(ratio)), InMemorySpanExporter()
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # `set_tracer_provider` cannot be undone
        return exporter

    return set_up


@pytest.fixture
def chain(namespace, tmp_path):
    """`top` calls `middle`, a `def`, which calls `svc`, an HTTP agent."""
    agent, memory = Agent("chain", calls=["*"]), {"url": f"memory://{namespace}"}

    @agent.capability("top")
    async def top(ctx: Context):
        (await ctx.call("middle")).unwrap()

    @agent.capability("middle")
    def middle(ctx: SyncContext):
        ctx.submit("svc").result().unwrap()

    @asynccontextmanager
    async def running():
        with StandIn() as service:
            manifest = tmp_path / "agent.json"
            manifest.write_text(json.dumps({"name": "http", "route_key": "svc", "endpoint": service.url}))
            async with Worker(agent, load_agent(manifest), **memory):
                yield memory, service.requests

    return running


async def test_the_sampler_decides_for_each_whole_trace(chain, tracing):
    exporter = tracing(0.01)
    # The ratio sampler takes the traces whose low 64 bits are in its share of the range.
    ids = [f"{1:016x}{int(share * 2**64):016x}" for share in (0.005, 0.02, 0.5, 0.99)]
    async with chain() as (memory, requests), Client(**memory) as client:
        for trace_id in ids:
            assert (await client.call("top", trace_id=trace_id)).ok
    assert Counter(f"{span.context.trace_id:032x}" for span in exporter.get_finished_spans()) == {ids[0]: 6}
    parents = [TraceContext.parse(request.headers["traceparent"]) for request in requests]
    assert [(p.trace_id, p.flags) for p in parents] == list(zip(ids, ["01", "00", "00", "00"], strict=True))


@pytest.mark.parametrize(("sampled", "trace_id"), [(True, None), (False, None), (True, "order-7")])
async def test_an_http_agent_gets_the_real_span_and_the_callers_flag_and_state(
    chain, tracing, sampled, trace_id
):
    exporter = tracing(0 if sampled else 1)
    state = trace.TraceState.from_header([STATE])
    caller = trace.SpanContext(int(TRACE, 16), int(SPAN, 16), True, trace.TraceFlags(sampled), state)
    async with chain() as (memory, requests), gateway(memory) as served, Client(served.url) as client:
        with trace.use_span(trace.NonRecordingSpan(caller)):
            assert (await client.call("top", trace_id=trace_id)).ok
    parent = TraceContext.parse(requests[0].headers["traceparent"], requests[0].headers["tracestate"])
    assert (parent.trace_id, int(parent.flags), parent.tracestate) == (TRACE, sampled, STATE)
    ours = [span for span in exporter.get_finished_spans() if span.instrumentation_scope.name == "reach_mq"]
    names = {f"{span.context.span_id:016x}": span.name for span in ours}
    assert (names.get(parent.span_id), len(names)) == (("process svc", 7) if sampled else (None, 0))


@pytest.mark.parametrize("flags", ["00", "01"])
async def test_without_a_tracer_the_callers_span_is_passed_on(chain, flags):
    traceparent = f"00-{TRACE}-{SPAN}-{flags}"
    headers = [("traceparent", traceparent), *(("tracestate", entry) for entry in STATE.split(","))]
    async with chain() as (memory, requests), gateway(memory) as served:
        await served.http.post("/v1/tasks?wait=30", json={"capability": "top"}, headers=headers)
    assert (requests[0].headers["traceparent"], requests[0].headers["tracestate"]) == (traceparent, STATE)


@pytest.mark.parametrize("switched_off", [False, True])
async def test_a_placeholder_is_never_sampled(chain, tracing, monkeypatch, switched_off):
    if switched_off:
        monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
        tracing(1)
    async with chain() as (memory, requests), Client(**memory) as client:
        reply = await client.call("top")
    parent = TraceContext.parse(requests[0].headers["traceparent"], requests[0].headers["tracestate"])
    assert (parent.trace_id, parent.flags, parent.tracestate) == (reply.trace_id, "00", None)


def test_only_state_that_can_be_sent_is_kept():
    assert sendable_state("a=1 , ,b=2\r\nX: 1,c=货,D=4,t@v=5") == "a=1,t@v=5"
    long = sendable_state(",".join(f"k{n}={'v' * 200}" for n in range(32)))
    assert len(long) <= MAX_STATE_LENGTH and long.startswith("k0=") and long.endswith("v" * 200)
    assert TraceContext.parse(f"00-{'0' * 32}-{SPAN}-01", STATE) is None
