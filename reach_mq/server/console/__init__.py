"""The operator's pages, rendered on the server, and `/metrics`."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.staticfiles import StaticFiles

from reach_mq.admin.traces import History
from reach_mq.admin.watch import INTERVAL, Watch
from reach_mq.background import Background
from reach_mq.server.console import capabilities, dead, fleet, session, sharing, tasks, waiting
from reach_mq.server.console.pages import refusal
from reach_mq.server.metrics import FabricMetrics

__all__ = ["install", "refusal", "running"]

PRUNE_INTERVAL = 60


def install(app: FastAPI) -> None:
    for module in (session, fleet, capabilities, tasks, waiting, sharing, dead):
        app.include_router(module.router, include_in_schema=False)
    app.mount("/console/static", StaticFiles(directory=Path(__file__).with_name("static")))
    app.add_api_route("/metrics", _metrics, methods=["GET", "HEAD"], include_in_schema=False)


@asynccontextmanager
async def running(app: FastAPI) -> AsyncIterator[None]:
    """Follow the stream and watch the queues."""
    app.state.history = history = History(app.state.fabric)
    app.state.watch = watch = Watch(history)
    app.state.metrics = FabricMetrics(history, watch)
    background = Background()
    background.spawn(history.follower.follow())
    background.spawn(watch.look())
    background.every(INTERVAL, watch.look)
    background.every(PRUNE_INTERVAL, history.prune)
    try:
        yield
    finally:
        await background.close()


async def _metrics(request: Request) -> Response:
    return Response(request.app.state.metrics.page(), media_type="text/plain; version=0.0.4")
