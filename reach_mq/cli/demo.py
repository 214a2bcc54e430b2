"""`reach demo`: a broker, the example workers, and a tour."""

from __future__ import annotations

import asyncio
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

import typer

from reach_mq.cli.common import Url, err, out, run
from reach_mq.cli.serve import EXTRA as SERVER_EXTRA
from reach_mq.protocol.errors import ReachError, Unavailable

if TYPE_CHECKING:
    from reach_mq.settings import Settings

app = typer.Typer()
TARGETS = ["workers.text", "workers.faq", "workers.web", "workers.desk", "workers.shop"]
DURABLE_TARGETS = ["workers/after_sales.yaml", "workers.vouchers"]


@app.command()
def demo(
    keep: Annotated[bool, typer.Option("--keep", help="Leave the workers running until Ctrl-C.")] = False,
    ui_port: Annotated[
        int, typer.Option(min=1, max=65535, help="The UI's port, if it starts a broker.")
    ] = 15672,
    url: Url = None,
) -> None:
    """Run real tasks through example workers. Starts a local RabbitMQ if none answers."""
    from reach_mq.settings import Settings

    with suppress(asyncio.CancelledError):  # by SIGTERM
        run(_demo(Settings.load(url=url), ui_port, keep))


async def _demo(settings: Settings, ui_port: int, keep: bool) -> None:
    from reach_mq.cli.tour import tour

    this = asyncio.current_task()
    assert this is not None
    with suppress(NotImplementedError):
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, this.cancel)
    places = await _broker(settings, ui_port)
    async with AsyncExitStack() as stack:
        err.print("Starting the example workers.")
        targets = await _targets(settings)
        workers = await stack.enter_async_context(_running(settings, "worker ready", "worker", *targets))
        await tour(settings, workers)
        if keep and all(map(find_spec, SERVER_EXTRA)):
            port = _free_port(8080)
            await stack.enter_async_context(_running(settings, "gateway ready", "serve", "--port", str(port)))
            places.append(f"Console: http://127.0.0.1:{port}/")
        out.print("\n" + "\n".join([*places, f"The workers' log: {workers.log}"]))
        if keep:
            out.print('The workers run until Ctrl-C. Try: reach call faq.search query="invoice"')
            await asyncio.Event().wait()


async def _targets(settings: Settings) -> list[str]:
    """A store that 0.1.0 made takes no durable handlers, and a demo must not upgrade it."""
    from reach_mq.fabric.connection import open_store

    store = await open_store(settings)
    try:
        return TARGETS + DURABLE_TARGETS if await store.upgraded() else TARGETS
    finally:
        await store.close()


async def _broker(settings: Settings, ui_port: int) -> list[str]:
    """Make sure that one answers. Gives what to tell the user of it."""
    from reach_mq.fabric.connection import FabricConnection
    from reach_mq.local import LocalBroker
    from reach_mq.settings import LOOPBACK

    address, local = urlsplit(settings.urls[0]), LocalBroker(settings.home)
    port = address.port or 5672
    try:
        async with FabricConnection(settings):
            running = local.status()
    except Unavailable:
        if address.scheme != "amqp" or address.hostname not in LOOPBACK:
            raise
        running = await asyncio.to_thread(local.up, port, ui_port, err.print)
        if running.port != port:
            raise Unavailable(f"The local broker runs on another port. Set REACH_URL={running.url}") from None
    if not running or running.port != port:
        return [f"RabbitMQ UI: usually http://{address.hostname}:{ui_port}/#/queues"]
    return [
        f"RabbitMQ UI: {running.ui_url.rstrip('/')}/#/queues (guest / guest)",
        "The broker stays up until `reach broker down`.",
    ]


@asynccontextmanager
async def _running(settings: Settings, ready: str, *arguments: str) -> AsyncIterator[_Command]:
    command = _Command(settings, ready, arguments)
    try:
        await command.start()
        yield command
    finally:
        await command.stop()


class _Command:
    """A `reach` command in a process of its own. It has started once it logs `ready`."""

    def __init__(self, settings: Settings, ready: str, arguments: tuple[str, ...]) -> None:
        self._ready, self._arguments, self._env = ready, arguments, _environment(settings)
        self._process: asyncio.subprocess.Process | None = None
        settings.home.mkdir(parents=True, exist_ok=True)
        self.log = settings.home / f"demo-{arguments[0]}.log"
        self.log.write_bytes(b"")

    @property
    def pid(self) -> int:
        assert self._process
        return self._process.pid

    async def start(self) -> None:
        from reach_mq.local import bundled

        command, earlier = (sys.executable, "-m", "reach_mq", *self._arguments), self.log.stat().st_size
        with self.log.open("ab") as output:
            self._process = await asyncio.create_subprocess_exec(
                *command, cwd=bundled("workers").parent, env=self._env, stdout=output, stderr=output
            )
        while self._ready not in (text := self.log.read_bytes()[earlier:].decode(errors="replace")):
            if self._process.returncode is not None:
                raise ReachError("demo_failed", f"`reach {self._arguments[0]}` did not start:\n{text}")
            await asyncio.sleep(0.1)

    async def kill(self) -> None:
        assert self._process
        self._process.kill()
        await self._process.wait()

    async def stop(self) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                self._process.terminate()
            await self._process.wait()


def _environment(settings: Settings) -> dict[str, str]:
    """A command runs in another folder, where neither `.env` nor a relative path would be found."""
    store = settings.store or ""
    if store.startswith("sqlite:///"):
        store = f"sqlite:///{Path(store.removeprefix('sqlite:///')).expanduser().absolute()}"
    same = {"url": settings.url, "store_url": store} | settings.model_dump(
        include={"home", "namespace", "queue_type"}
    )
    return os.environ | {f"REACH_{name.upper()}": str(value) for name, value in same.items()}


def _free_port(wanted: int) -> int:
    try:
        listener = socket.create_server(("127.0.0.1", wanted))
    except OSError:
        listener = socket.create_server(("127.0.0.1", 0))
    with listener:
        return int(listener.getsockname()[1])
