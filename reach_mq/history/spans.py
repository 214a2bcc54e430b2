"""OpenTelemetry spans by the messaging conventions, in programs that have set up a tracer provider."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from reach_mq.protocol.messages import Reply, Request
from reach_mq.protocol.names import digest

_NO_SPAN = nullcontext()
_TRACEPARENT = re.compile(r"00-([0-9a-f]{32})-([0-9a-f]{16})-([0-9a-f]{2})")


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


def sending(request: Request) -> AbstractContextManager[Any]:
    return _span(trace, request, "send") if (trace := _api()) else _NO_SPAN


def processing(request: Request) -> AbstractContextManager[Any]:
    return _span(trace, request, "process") if (trace := _api()) else _NO_SPAN


def mark(span: Any, reply: Reply | None, code: str | None = None) -> None:
    """Note an error's code on the span. Its message may quote params, so it stays out."""
    code = reply.error.code if reply and reply.error else code
    if span and code:
        span.set_attribute("error.type", code)
        span.set_status(_api().StatusCode.ERROR)


@contextmanager
def _span(trace: Any, request: Request, operation: str) -> Iterator[Any]:
    attributes = {
        "messaging.system": "rabbitmq",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": request.capability,
        "messaging.message.id": request.task_id,
    }
    with trace.get_tracer("reach_mq").start_as_current_span(
        f"{operation} {request.capability}",
        context=None if current_trace_id() == request.trace_id else _remote_parent(trace, request),
        kind=trace.SpanKind.PRODUCER if operation == "send" else trace.SpanKind.CONSUMER,
        attributes=attributes,
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        if operation == "send" and (own := span.get_span_context()).is_valid:
            request.traceparent = f"00-{own.trace_id:032x}-{own.span_id:016x}-{own.trace_flags:02x}"
        yield span


def _remote_parent(trace: Any, request: Request) -> Any:
    """The caller's span. If it had none, a stand-in that gives the spans the trace id of the logs."""
    stand_in = f"00-{request.trace_id}-{digest(request.trace_id)[:16]}-01"
    if not (found := _TRACEPARENT.fullmatch(request.traceparent or "") or _TRACEPARENT.fullmatch(stand_in)):
        return None
    trace_id, span_id, flags = (int(part, 16) for part in found.groups())
    parent = trace.SpanContext(trace_id, span_id, is_remote=True, trace_flags=trace.TraceFlags(flags))
    return trace.set_span_in_context(trace.NonRecordingSpan(parent))
