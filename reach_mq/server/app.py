"""Puts the gateway together."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from importlib.util import find_spec
from typing import Any

from fastapi import Depends, FastAPI, Request, Response

from reach_mq.agents.agent import Agent
from reach_mq.client.broker import BrokerBackend
from reach_mq.protocol.errors import ConfigError, ReachError
from reach_mq.server import console, errors, roles
from reach_mq.server.a2a import routes as a2a
from reach_mq.server.api import agents, durable, files, operations, service, sharing, tasks
from reach_mq.server.authenticator import FRESH, Authenticator
from reach_mq.server.callbacks import courier
from reach_mq.server.config import GatewaySettings
from reach_mq.server.exposure import Exposure
from reach_mq.server.guard import Guard, is_console, is_loopback
from reach_mq.server.outbound import LOOPBACK, AllowList, Outbound
from reach_mq.server.registry import Registry
from reach_mq.server.visitor import SCOPE_KEY
from reach_mq.settings import Settings
from reach_mq.worker.runtime import WorkerRuntime

GRACE = 15  # seconds for running callbacks and HTTP agents' tasks, when the gateway stops


class _Gateway(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """The guard is no dependency of the routes, so FastAPI does not know of the token."""
        document = super().openapi()
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        if self.state.settings.api_token:
            document["security"] = [{"token": []}]
        return document


def create_app(
    settings: Settings, host: str = "127.0.0.1", expose: Sequence[str] = (), underscores: bool = False
) -> FastAPI:
    """`host` is the address that it will listen on. `expose` chooses the MCP tools and A2A skills."""
    own = settings if isinstance(settings, GatewaySettings) else GatewaySettings.load(**dict(settings))
    assert isinstance(own, GatewaySettings)
    _check(own, host)
    app = _Gateway(
        title="reach-mq",
        summary="Submit and follow tasks, register HTTP agents, and operate the fabric.",
        version=service.VERSION,
        docs_url=None,  # both pages would load their scripts from another site
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        lifespan=_running,
        dependencies=[Depends(_authorise)],
    )
    app.state.settings, app.state.stopping = own, asyncio.Event()
    app.state.allowed = AllowList(own.outbound_allow.strip() or (LOOPBACK if is_loopback(host) else ""))
    app.add_middleware(Guard, settings=own, refuse=_refuse)
    errors.install(app, _refuse)
    for module in (tasks, durable, files, agents, operations, sharing, service, a2a):
        app.include_router(module.router)
    console.install(app)
    app.state.exposure = Exposure(expose, underscores)
    _install_mcp(app, app.state.exposure)
    return app


async def _authorise(request: Request) -> None:
    roles.require(request.scope[SCOPE_KEY], f"{request.method} {request.scope['route'].path}")


def _refuse(request: Request, error: ReachError, status: int | None = None) -> Response:
    """A person gets a page, also after a slip in the address. Some programs ask for HTML too, but of the API."""
    path = request.scope["path"]
    is_api = path.startswith(("/v1", "/mcp", "/a2a", "/.well-known", "/healthz", "/metrics", "/openapi.json"))
    if is_console(path) or (not is_api and "text/html" in request.headers.get("accept", "")):
        return console.refusal(request, error, status)
    return errors.refusal(error, status)


def _check(settings: Settings, host: str) -> None:
    if settings.over_http:
        raise ConfigError("REACH_URL names a gateway, and a gateway needs the broker. Pass `--url amqp://…`.")
    if not settings.api_token and not is_loopback(host):
        raise ConfigError(
            f"Without a token the gateway listens only on loopback, and `{host}` is not that. "
            "Set REACH_API_TOKEN, for example to the output of `openssl rand -hex 32`."
        )


def _install_mcp(app: FastAPI, exposure: Exposure) -> None:
    if find_spec("mcp"):
        from reach_mq.server.mcp.http import Endpoint

        app.state.mcp = Endpoint(exposure)
        app.add_route("/mcp", app.state.mcp, include_in_schema=False)
        return

    app.state.mcp = None

    async def missing(_: Request) -> Response:
        raise ReachError("not_found", "MCP needs an extra: pip install 'reach-mq[mcp]'")

    app.add_route("/mcp", missing, ["POST"], include_in_schema=False)


@asynccontextmanager
async def _running(app: FastAPI) -> AsyncIterator[None]:
    state = app.state
    settings: GatewaySettings = state.settings

    def new_worker(agent: Agent) -> WorkerRuntime:
        return WorkerRuntime([agent], settings, GRACE)

    async def wake_followers_at_the_stop() -> None:
        await state.stopping.wait()
        fabric.watches.wake_all()  # they would see it only at their next look

    async with AsyncExitStack() as stack:
        state.backend = backend = BrokerBackend(settings, "gateway")
        state.fabric = fabric = backend.fabric
        stack.push_async_callback(backend.close)
        store = await fabric.store()
        await backend.open()
        state.authenticator = Authenticator(backend)
        await state.authenticator.read()
        fabric.background.every(FRESH, state.authenticator.end_revoked_requests)
        fabric.background.spawn(wake_followers_at_the_stop())
        await stack.enter_async_context(console.running(app))
        outbound = await stack.enter_async_context(Outbound(state.allowed))
        await stack.enter_async_context(new_worker(courier(settings, outbound, fabric)))
        state.registry = Registry(store, state.allowed, outbound, new_worker, settings.agent_silence)
        await stack.enter_async_context(state.registry)
        if state.mcp:
            await stack.enter_async_context(state.mcp.running(backend, settings, state.stopping))
        yield
