"""Puts the gateway together."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

from reach_mq.client.broker import BrokerBackend
from reach_mq.server import errors
from reach_mq.server.guard import Guard
from reach_mq.settings import Settings


def create_app(settings: Settings) -> FastAPI:
    app = FastAPI(title="reach-mq", docs_url=None, redoc_url=None, lifespan=_running)
    app.state.settings = settings
    app.add_middleware(Guard, settings=settings)
    errors.install(app)

    @app.get("/healthz")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    return app


@asynccontextmanager
async def _running(app: FastAPI) -> AsyncIterator[None]:
    backend = BrokerBackend(app.state.settings, "gateway")
    async with backend.link:
        app.state.backend, app.state.link = backend, backend.link
        yield
