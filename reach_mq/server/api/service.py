"""About the gateway itself."""

import asyncio
from importlib.metadata import version
from typing import Literal

from fastapi import APIRouter

from reach_mq.protocol.errors import ReachError, Unavailable
from reach_mq.protocol.messages import Model
from reach_mq.server.api.common import Fabric
from reach_mq.server.errors import documented

VERSION = version("reach-mq")

router = APIRouter(tags=["service"])


class About(Model):
    version: str
    namespace: str


class Health(Model):
    status: Literal["ok"]


@router.get("/v1", responses=documented(401, 403))
async def about(fabric: Fabric) -> About:
    """A cheap way to check a URL and a token."""
    return About(version=VERSION, namespace=fabric.settings.namespace)


@router.get("/healthz", responses=documented(503), openapi_extra={"security": []})
async def health(fabric: Fabric) -> Health:
    """Whether the gateway reaches the broker, and can write to the store. It needs no token, so it names no address."""
    if not fabric.transport.connected:
        raise Unavailable("The broker is out of reach.")
    try:
        async with asyncio.timeout(3):
            await (await fabric.store()).check()
    except (ReachError, TimeoutError):
        raise Unavailable(
            "The store is out of reach, or takes no writes. `reach doctor` says which."
        ) from None
    return Health(status="ok")
