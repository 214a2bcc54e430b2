"""What the routes share: how a body is read, and how they reach the fabric."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute
from pydantic_core import from_json

from reach_mq.fabric.connection import FabricConnection
from reach_mq.protocol.errors import ReachError
from reach_mq.server.errors import documented
from reach_mq.server.visitor import SCOPE_KEY, Visitor

WITH_A_BODY = (400, 415)


class _Parsed(Request):
    data: Any

    async def json(self) -> Any:
        return self.data


class _JsonRoute(APIRoute):
    """Parses as workers do. The standard library would let NaN and lone surrogates through."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def parse_first(request: Request) -> Response:
            request = _Parsed(request.scope, request.receive)
            if self.body_field and (self.body_field.field_info.is_required() or await request.body()):
                request.data = parse_json(await request.body(), request.headers.get("content-type", ""))
            return await handle(request)

        return parse_first


def parse_json(body: bytes, content_type: str) -> Any:
    if content_type.partition(";")[0].strip().lower() != "application/json":
        raise ReachError("unsupported_media_type", "Send JSON, with `Content-Type: application/json`.")
    try:
        return from_json(body.decode("utf-8-sig"), allow_inf_nan=False)
    except ValueError as error:
        raise ReachError("invalid_message", f"The body is not UTF-8 JSON: {error}.") from None


def new_router(tag: str) -> APIRouter:
    return APIRouter(
        prefix="/v1", tags=[tag], route_class=_JsonRoute, responses=documented(401, 403, 413, 422, 503)
    )


async def _fabric(request: Request) -> FabricConnection:
    fabric: FabricConnection = request.app.state.fabric
    return fabric


async def _visitor(request: Request) -> Visitor:
    visitor: Visitor = request.scope[SCOPE_KEY]
    return visitor


Fabric = Annotated[FabricConnection, Depends(_fabric)]
Who = Annotated[Visitor, Depends(_visitor)]
