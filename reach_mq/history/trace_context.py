"""W3C Trace Context as text, which travels with a task whether or not a process has OpenTelemetry."""

from __future__ import annotations

import re
from typing import NamedTuple

from reach_mq.protocol.names import digest

_TRACE_ID = re.compile(r"(?!0{32})[0-9a-f]{32}")
_TRACEPARENT = re.compile(rf"00-({_TRACE_ID.pattern})-((?!0{{16}})[0-9a-f]{{16}})-([0-9a-f]{{2}})")
_STATE_ENTRY = re.compile(r"[a-z0-9][a-z0-9_*/@-]{0,255}=(?:(?![,=])[ -~]){1,256}")
MAX_STATE_ENTRIES = 32
MAX_STATE_LENGTH = 2000  # a worker rejects a request with more


class TraceContext(NamedTuple):
    """A span, as another process is told of it."""

    trace_id: str
    span_id: str
    flags: str
    tracestate: str | None = None

    @classmethod
    def parse(cls, traceparent: str | None, tracestate: str | None = None) -> TraceContext | None:
        """None if `traceparent` is missing or malformed."""
        found = _TRACEPARENT.fullmatch(traceparent or "")
        return cls(found[1], found[2], found[3], sendable_state(tracestate)) if found else None

    @classmethod
    def stand_in(cls, trace_id: str) -> TraceContext:
        """For a task that has no span, since a trace id cannot be passed on without one. It is not sampled."""
        return cls(trace_id if is_w3c(trace_id) else digest(trace_id), digest(trace_id)[:16], "00")

    @property
    def traceparent(self) -> str:
        return f"00-{self.trace_id}-{self.span_id}-{self.flags}"

    def headers(self) -> dict[str, str]:
        return {"traceparent": self.traceparent} | (
            {"tracestate": self.tracestate} if self.tracestate else {}
        )


def is_w3c(trace_id: str) -> bool:
    return bool(_TRACE_ID.fullmatch(trace_id))


def sendable_state(tracestate: str | None) -> str | None:
    """The well-formed entries, as many as fit. A caller's bad state must not fail its task."""
    entries = [entry.strip(" \t") for entry in (tracestate or "").split(",")]
    kept = list(filter(_STATE_ENTRY.fullmatch, entries))[:MAX_STATE_ENTRIES]
    while len(",".join(kept)) > MAX_STATE_LENGTH:
        kept.pop()
    return ",".join(kept) or None
