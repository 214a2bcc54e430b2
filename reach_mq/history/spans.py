"""OpenTelemetry spans by the messaging conventions, in programs that have set up a tracer provider.

Other programs make no spans, and pass on the caller's as it came.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from reach_mq.history.trace_context import TraceContext, is_w3c, sendable_state
from reach_mq.protocol.messages import Request
from reach_mq.protocol.meta import public

_NO_SPAN = nullcontext()
_running: ContextVar[Request | None] = ContextVar("reach_mq.running", default=None)


def _api() -> Any:
    # Never imported by us: a program that does not trace pays nothing.
    trace = sys.modules.get("opentelemetry.trace")
    if trace and not isinstance(
        trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider
    ):
        return trace
    return None


def current_trace_id() -> str | None:
    trace = _api()
    context = trace and trace.get_current_span().get_span_context()
    return f"{context.trace_id:032x}" if context and context.is_valid else None


def outgoing(trace_id: str) -> TraceContext | None:
    """The parent for what a handler asks of others: the current span, or else the span of its caller."""
    if (trace := _api()) and (current := _describe(trace.get_current_span(), trace_id)):
        return current
    running = _running_in(trace_id)
    return TraceContext.parse(running.traceparent, running.tracestate) if running else None


def sending(request: Request) -> AbstractContextManager[Any]:
    if trace := _api():
        return _sending(trace, request)
    # Only a handler has a caller whose span can be passed on.
    if _running.get() and (caller := outgoing(request.trace_id)):
        request.traceparent, request.tracestate = caller.traceparent, caller.tracestate
    return _NO_SPAN


def processing(request: Request) -> AbstractContextManager[Any]:
    trace = _api()
    return _processing(trace, request) if trace or request.traceparent else _NO_SPAN


def stepping(name: str) -> AbstractContextManager[Any]:
    """A step of a durable handler, in the run in which it is really done."""
    if not (trace := _api()):
        return _NO_SPAN
    span: AbstractContextManager[Any] = trace.get_tracer("reach_mq").start_as_current_span(
        f"step {name}", attributes={"reach.step": name}, record_exception=False, set_status_on_exception=False
    )
    return span


def note_wait(name: str) -> None:
    """A durable handler has opened a wait, within the current span."""
    if trace := _api():
        trace.get_current_span().add_event("wait", {"reach.wait": name})


def mark(span: Any, code: str) -> None:
    """Note an error's code on the span. Its message may quote params, so it stays out."""
    if span:
        span.set_attribute("error.type", code)
        span.set_status(_api().StatusCode.ERROR)


@contextmanager
def _sending(trace: Any, request: Request) -> Iterator[Any]:
    with _span(trace, request, "send", below_current=_belongs_to_current_span(request)) as span:
        if own := _describe(span, request.trace_id):
            request.traceparent, request.tracestate = own.traceparent, own.tracestate
        yield span


@contextmanager
def _processing(trace: Any, request: Request) -> Iterator[Any]:
    token = _running.set(request)
    try:
        with _span(trace, request, "process", below_current=False) if trace else _NO_SPAN as span:
            yield span
    finally:
        _running.reset(token)


def _running_in(trace_id: str) -> Request | None:
    """The task whose handler this is, if it is of that trace."""
    running = _running.get()
    return running if running and running.trace_id == trace_id else None


def _belongs_to_current_span(request: Request) -> bool:
    current = current_trace_id()
    if current is None or current == request.trace_id:
        return current is not None
    if request.traceparent:
        return False
    return bool(_running_in(request.trace_id)) or not is_w3c(request.trace_id)


def _span(
    trace: Any, request: Request, operation: str, *, below_current: bool
) -> AbstractContextManager[Any]:
    about = {
        "name": f"{operation} {request.capability}",
        "kind": trace.SpanKind.PRODUCER if operation == "send" else trace.SpanKind.CONSUMER,
        "attributes": {
            "messaging.system": "rabbitmq",
            "messaging.operation.name": operation,
            "messaging.operation.type": operation,
            "messaging.destination.name": request.capability,
            "messaging.message.id": request.task_id,
            **{f"reach.meta.{key}": value for key, value in (public(request.meta) or {}).items()},
        },
    }
    span: AbstractContextManager[Any] = trace.get_tracer("reach_mq").start_as_current_span(
        **about,
        context=None if below_current else _remote_parent(trace, request, about),
        record_exception=False,
        set_status_on_exception=False,
    )
    return span


def _remote_parent(trace: Any, request: Request, about: dict[str, Any]) -> Any:
    """The caller's span. If it had none, a stand-in that gives the spans the trace id of the logs."""
    parent = TraceContext.parse(request.traceparent, request.tracestate) or _sampled_as_root(
        trace, TraceContext.stand_in(request.trace_id), about
    )
    context = trace.SpanContext(
        int(parent.trace_id, 16),
        int(parent.span_id, 16),
        is_remote=True,
        trace_flags=trace.TraceFlags(int(parent.flags, 16)),
        trace_state=trace.TraceState.from_header([parent.tracestate or ""]),
    )
    return trace.set_span_in_context(trace.NonRecordingSpan(context))


def _sampled_as_root(trace: Any, stand_in: TraceContext, about: dict[str, Any]) -> TraceContext:
    """Samplers follow a span's parent. So the stand-in carries what the sampler says of a span without one."""
    sampler = getattr(trace.get_tracer_provider(), "sampler", None)
    if sampler is None:  # a provider other than the SDK's cannot be asked, and must not lose every span
        return stand_in._replace(flags="01")
    no_parent = trace.set_span_in_context(trace.INVALID_SPAN)
    verdict = sampler.should_sample(
        no_parent, int(stand_in.trace_id, 16), about["name"], about["kind"], about["attributes"]
    )
    return stand_in._replace(
        flags="01" if verdict.decision.is_sampled() else "00",
        tracestate=verdict.trace_state.to_header() if verdict.trace_state else None,
    )


def _describe(span: Any, trace_id: str) -> TraceContext | None:
    """None unless the span is real. A tracer that is switched off gives back the parent, even a stand-in."""
    context = span.get_span_context()
    span_id = f"{context.span_id:016x}"
    if not context.is_valid or (context.is_remote and span_id == TraceContext.stand_in(trace_id).span_id):
        return None
    state = sendable_state(context.trace_state.to_header())
    return TraceContext(f"{context.trace_id:032x}", span_id, f"{context.trace_flags:02x}", state)
