"""A2A's two addresses. Its SDK takes most of a second to import, so that waits for the first request."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from fastapi import APIRouter, Request, Response

from reach_mq.background import in_our_thread
from reach_mq.protocol.errors import ReachError

router = APIRouter(include_in_schema=False)
_loaded: dict[str, Any] = {}  # `sys.modules` also has a module that a thread is still importing


@router.get("/.well-known/agent-card.json")
async def agent_card(request: Request) -> Response:
    response: Response = await (await _load("card")).serve(request)
    return response


@router.post("/a2a")
async def a2a(request: Request) -> Response:
    response: Response = await (await _load("rpc")).serve(request)
    return response


async def _load(module: str) -> Any:
    if module not in _loaded:
        if not find_spec("a2a"):
            raise ReachError("not_found", "A2A needs an extra: pip install 'reach-mq[a2a]'")
        _loaded[module] = await in_our_thread(import_module, f"reach_mq.server.a2a.{module}")
    return _loaded[module]
