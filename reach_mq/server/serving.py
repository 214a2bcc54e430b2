"""Runs the gateway on uvicorn."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from fastapi import FastAPI

from reach_mq.listening import listen
from reach_mq.protocol.log import get_logger

log = get_logger("reach_mq.gateway")

LAST_ANSWERS = 5  # seconds for the requests that are under way when the gateway stops
KEEP_ALIVE = 75  # longer than load balancers keep an idle connection, or they would meet closed ones


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they belong to the program around us


@asynccontextmanager
async def serving(app: FastAPI, host: str, port: int) -> AsyncIterator[str]:
    """Gives the URL. We enter the lifespan ourselves, because uvicorn would turn its errors into log lines."""
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,  # a query may hold an idempotency key
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE,
        timeout_graceful_shutdown=LAST_ANSWERS,
    )
    with listen(host, port, flags="--host or --port") as listener:
        # Connections inherit it. Without it, each answer's body waits 40 ms behind its headers.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        async with app.router.lifespan_context(app):
            server = _Server(config)
            running = asyncio.create_task(server.serve([listener]))
            log.info("gateway ready", url=url)
            try:
                yield url
            finally:
                app.state.stopping.set()
                server.should_exit = True
                await running
