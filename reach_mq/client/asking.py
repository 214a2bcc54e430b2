"""Routing by meaning, from the caller's side. The router only decides; the calls are the caller's own."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from itertools import starmap
from typing import TYPE_CHECKING, Any

from reach_mq.protocol.messages import ErrorInfo, Reply, Route, Status
from reach_mq.protocol.names import ROUTE

if TYPE_CHECKING:
    from reach_mq.directory.views import Capability

CallFunction = Callable[..., Awaitable[Reply]]


async def ask(
    call: CallFunction,
    discover: Callable[[str], Awaitable[list[Capability]]],
    text: str,
    params: Mapping[str, Any] | None,
    split: bool,
    options: dict[str, Any],
) -> list[Reply]:
    # These two are meant for the capability that answers, so the router's call leaves them out.
    for_router = {name: value for name, value in options.items() if name not in ("agent", "idempotency_key")}
    decision = await call(ROUTE, {"text": text, "split": split}, **for_router)
    if not decision.ok:
        return [decision]
    if not (routes := decision.unwrap(list[Route])):
        error = ErrorInfo(
            code="no_route", message="No capability fits this text. Rephrase it, or call one by name."
        )
        return [decision.model_copy(update={"status": Status.REJECTED, "result": None, "error": error})]
    known = {capability.name: capability for capability in await discover("")}

    async def answer(number: int, route: Route) -> Reply:
        capability = known.get(route.capability)
        if not capability or not capability.text_param:
            error = ErrorInfo(
                code="no_agent", message=f"`{route.capability}` fits, but no live instance takes text."
            )
            gone = {"capability": route.capability, "status": Status.REJECTED, "result": None, "error": error}
            return decision.model_copy(update=gone)
        declared = capability.input_schema.get("properties", {})
        own = {name: value for name, value in (params or {}).items() if name in declared}
        # Each route is a child with its own step. The suffix is part of stored keys, so it must not change.
        step = {"step": f"{options['step']}[{number}]"} if options.get("step") else {}
        return await call(route.capability, {**own, capability.text_param: route.text}, **options | step)

    return list(await asyncio.gather(*starmap(answer, enumerate(routes))))
