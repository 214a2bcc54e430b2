"""A2A's two addresses. Its SDK takes most of a second to import, so that waits for the first request."""

from __future__ import annotations

import asyncio
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from fastapi import APIRouter, Request, Response

from reach_mq.protocol.errors import ReachError

router = APIRouter(include_in_schema=False)


@router.get("/.well-known/agent-card.json")
async def agent_card(request: Request) -> Response:
    response: Response = await (await _load("card")).serve(request)
    return response


@router.post("/a2a")
async def a2a(request: Request) -> Response:
    response: Response = await (await _load("rpc")).serve(request)
    return response


async def _load(module: str) -> Any:
    if not find_spec("a2a"):
        raise ReachError("not_found", "A2A needs an extra: pip install 'reach-mq[a2a]'")
    return await asyncio.to_thread(import_module, f"reach_mq.server.a2a.{module}")
