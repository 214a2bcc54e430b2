"""`reach broker`: a real RabbitMQ on this machine."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

import typer

from reach_mq.cli.common import Json, Url, err, out, print_json
from reach_mq.protocol.errors import ConfigError, Unavailable

if TYPE_CHECKING:
    from reach_mq.local import LocalBroker, Running

app = typer.Typer()
group = typer.Typer(help="Run a real RabbitMQ on this machine, without Docker or root.", no_args_is_help=True)
app.add_typer(group, name="broker")

Port = Annotated[
    int | None, typer.Option(min=1, max=65535, help="The AMQP port. Default: that of REACH_URL, or 5672.")
]
UiPort = Annotated[int | None, typer.Option(min=1, max=65535, help="The web UI's port. Default: 15672.")]


@group.command()
def up(port: Port = None, ui_port: UiPort = None, url: Url = None) -> None:
    """Start RabbitMQ and its web UI in the background. The first run fetches it."""
    from reach_mq.local.broker import PORT, UI_PORT

    broker, expected = _find(url)
    if url and port not in (None, expected):
        raise ConfigError(f"--url names port {expected} and --port names {port}. Give one of them.")
    running = broker.up(port or expected or PORT, ui_port or UI_PORT, say=err.print)
    if port not in (None, running.port) or ui_port not in (None, running.ui_port):
        raise ConfigError(
            f"The local broker already runs, with --port {running.port} --ui-port {running.ui_port}. "
            "To move it, run `reach broker down` first."
        )
    _describe(broker, running)
    if running.port != expected or url:
        err.print(f"For other commands to find it: export REACH_URL={running.url}")


@group.command()
def down(url: Url = None) -> None:
    """Stop the local RabbitMQ. Its queues and their messages are kept."""
    broker, _ = _find(url)
    if broker.down():
        out.print(f"RabbitMQ has stopped. Its queues are kept in {broker.folder}")
    else:
        out.print("The local broker is not running.")


@group.command()
def status(url: Url = None, as_json: Json = False) -> None:
    """Say whether the local RabbitMQ runs, and where. Exit 3 if it does not."""
    broker, _ = _find(url)
    running = broker.status()
    if as_json:
        print_json(
            {"running": bool(running), "folder": broker.folder, **(asdict(running) if running else {})}
        )
    elif running:
        _describe(broker, running)
    if not running:
        raise Unavailable("The local broker is not running. Start it with `reach broker up`.")


@group.command()
def definitions(url: Url = None) -> None:
    """Print a RabbitMQ definitions file. It has the exchanges and policies of REACH_NAMESPACE."""
    from reach_mq import topology
    from reach_mq.settings import Settings

    print_json(topology.definitions(Settings.load(url=url).namespace), indent=2)


def _find(url: str | None) -> tuple[LocalBroker, int | None]:
    """The local broker, and the port on this machine where other commands look for a broker, if any."""
    from reach_mq.local.broker import PORT, LocalBroker
    from reach_mq.settings import LOOPBACK, Settings

    settings = Settings.load(url=url)
    broker = LocalBroker(settings.home)
    address = urlsplit(settings.urls[0])
    port = (address.port or PORT) if address.scheme == "amqp" and address.hostname in LOOPBACK else None
    if url and port is None:
        raise ConfigError(
            "`reach broker` manages only the broker on this machine, such as amqp://localhost:5672/. "
            "To check another, run `reach doctor`."
        )
    if url and (running := broker.status()) and running.port != port:
        raise ConfigError(f"The local broker runs on port {running.port}, not {port}. Leave out --url.")
    return broker, port


def _describe(broker: LocalBroker, running: Running) -> None:
    out.print(f"RabbitMQ is running (pid {running.pid}).")
    out.print(f"  URL     {running.url}")
    out.print(f"  Web UI  {running.ui_url}  (user guest, password guest)")
    out.print(f"  Files   {broker.folder}")
