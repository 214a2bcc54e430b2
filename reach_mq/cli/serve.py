"""`reach serve`."""

from __future__ import annotations

import asyncio
import logging
import signal
from importlib.util import find_spec
from typing import Annotated

import typer

from reach_mq.cli.common import LogFormat, LogFormatOption, LogLevel, LogLevelOption, Url
from reach_mq.cli.mcp import Expose, Underscores
from reach_mq.protocol.errors import ConfigError

app = typer.Typer()

EXTRA = ("fastapi", "uvicorn", "jinja2", "prometheus_client", "python_multipart", "standardwebhooks")


@app.command()
def serve(
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but loopback needs REACH_API_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port to listen on. 0 takes a free one.")
    ] = 8080,
    url: Url = None,
    expose: Expose = None,
    underscores: Underscores = False,
    log_format: LogFormatOption = LogFormat.AUTO,
    log_level: LogLevelOption = LogLevel.INFO,
) -> None:
    """Run the gateway. It has REST, callbacks, HTTP agents, MCP, A2A and the console."""
    if not all(map(find_spec, EXTRA)):
        raise ConfigError("`reach serve` needs an extra: pip install 'reach-mq[server]'")
    from reach_mq.cli import logs
    from reach_mq.server.app import create_app
    from reach_mq.server.config import GatewaySettings
    from reach_mq.server.serving import serving

    logs.configure(log_format, log_level)
    for chatty in ("uvicorn", "mcp", "sse_starlette", "httpcore"):  # at debug level they quote bodies
        logging.getLogger(chatty).setLevel(logging.WARNING)
    gateway = create_app(GatewaySettings.load(url=url), host, expose or (), underscores)
    if gateway.state.mcp:
        gateway.state.exposure.announce()

    async def until_signalled() -> None:
        loop, stop, signals = asyncio.get_running_loop(), asyncio.Event(), (signal.SIGTERM, signal.SIGINT)
        for number in signals:
            loop.add_signal_handler(number, stop.set)
        async with serving(gateway, host, port):
            await stop.wait()
            for number in signals:  # a second one ends the process at once
                signal.signal(number, signal.SIG_DFL)

    asyncio.run(until_signalled())
