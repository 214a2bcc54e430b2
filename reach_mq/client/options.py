"""The options of a call, for type checkers. `Client.call` and `Client.submit` have their defaults."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypedDict

from reach_mq.protocol.messages import Wait


class _Placing(TypedDict, total=False):
    priority: int
    trace_id: str | None
    agent: str | None
    require_agent: bool
    meta: Mapping[str, str] | None


class MapOptions(_Placing, total=False):
    timeout: float | None


class CallOptions(MapOptions, total=False):
    idempotency_key: str | None


class StreamOptions(CallOptions, total=False):
    on_rewind: Callable[[int], object] | None
    on_wait: Callable[[Wait], object] | None


class RouteOptions(TypedDict, total=False):
    timeout: float


class SubmitOptions(_Placing, total=False):
    expires: float | None
    delay: float | None
    callback_url: str | None
    topic: str | None
    updates: bool
    reply: bool
    idempotency_key: str | None
    task_id: str | None
    transaction: object
