"""`reach mcp`."""

from __future__ import annotations

import logging
from importlib.util import find_spec
from typing import Annotated

import typer

from reach_mq.cli.common import AnyUrl, run
from reach_mq.protocol.errors import ConfigError

app = typer.Typer()

Expose = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATTERN", help="Offer only these over MCP and A2A, as in 'text.*'. May be repeated."
    ),
]
Underscores = Annotated[
    bool, typer.Option("--underscores", help="Name MCP tools as text_summarize. Most hosts need it.")
]


@app.command()
def mcp(
    url: AnyUrl = None,
    expose: Expose = None,
    underscores: Underscores = False,
    timeout: Annotated[float, typer.Option(min=0, max=86400, help="Seconds that a call may take.")] = 300,
) -> None:
    """Offer the live capabilities as MCP tools, on stdio."""
    if not find_spec("mcp"):
        raise ConfigError("`reach mcp` needs an extra: pip install 'reach-mq[mcp]'")
    from reach_mq.cli import logs
    from reach_mq.client.backend import backend_for
    from reach_mq.server.exposure import Exposure
    from reach_mq.server.mcp.bridge import Bridge
    from reach_mq.settings import Settings

    settings, exposure = Settings.load(url=url), Exposure(expose or (), underscores)
    logs.configure()
    logging.getLogger("mcp").setLevel(logging.WARNING)
    exposure.announce()

    async def serve() -> None:
        backend = backend_for(settings)
        try:
            await backend.open()
            await Bridge(backend, exposure, settings.max_message_bytes, timeout).serve_stdio()
        finally:
            await backend.close()

    run(serve())
