"""One private RabbitMQ node: its own folder, ports and Erlang port mapper, all on loopback."""

from __future__ import annotations

import os
import re
import shutil
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from reach_mq.local.daemon import HOST, Daemon
from reach_mq.local.files import bundled
from reach_mq.protocol.errors import ConfigError, Unavailable

# The `rabbitmq-server` script fails in a path with a space, such as macOS's `Application Support`,
# so Erlang is started directly. The allocator and buffer sizes are the ones RabbitMQ uses.
ERLANG_FLAGS = (
    "-noinput -boot start_sasl -s rabbit boot +W w +pc unicode +t 5000000 +zdbbl 128000",
    "+fnl",  # file names as bytes: otherwise the web UI cannot be served from a path beyond Latin-1
    "+MBas ageffcbf +MHas ageffcbf +MBlmbcs 512 +MHlmbcs 512 +MMmcs 30",
    "+sbwt none +sbwtdcpu none +sbwtdio none",  # no busy-waiting: workers need the same cores
    "-kernel prevent_overlapping_partitions false -syslog logger [] -syslog syslog_error_logger false",
)
# How RabbitMQ's output names a port that is taken: one of its listeners', or the one for other nodes.
TAKEN_PORT = re.compile(rb"(\d+)},\s*eaddrinuse|dist_port_already_used,\s*(\d+)")


class PortTaken(ConfigError):
    def __init__(self, port: int) -> None:
        super().__init__(
            f"Port {port} is in use, so RabbitMQ could not start. Free it, and start again.", "port_in_use"
        )
        self.port = port


@dataclass(frozen=True)
class Ports:
    amqp: int
    ui: int
    distribution: int
    epmd: int

    @property
    def url(self) -> str:
        return f"amqp://guest:guest@{HOST}:{self.amqp}/"

    @property
    def ui_url(self) -> str:
        return f"http://{HOST}:{self.ui}/"


class Node:
    """The nodes of a cluster have different names, and share one `epmd` and its port."""

    def __init__(self, folder: Path, name: str = "reach", epmd: Daemon | None = None) -> None:
        self.folder = folder.resolve()
        self.name = f"{name}@localhost"
        self.server = Daemon(folder, "rabbitmq")
        self.epmd = epmd or Daemon(folder, "epmd")
        self._owns_epmd = epmd is None

    def start(self, prefix: Path, ports: Ports, conf: Sequence[str] = ()) -> None:
        """Start the RabbitMQ in `prefix`, with `conf` added to rabbitmq.conf, and wait until it serves."""
        try:
            self.launch(prefix, ports, conf)
            self.wait()
        except BaseException:
            self.stop(grace=5)
            raise

    def launch(self, prefix: Path, ports: Ports, conf: Sequence[str] = ()) -> None:
        self._configure(ports, conf)
        env = self.environment(prefix, ports)
        if self.epmd.process is None:
            self._start_epmd(prefix, ports.epmd, env)
        self.server.start([prefix / "bin/erl", *" ".join(ERLANG_FLAGS).split()], env)

    def wait(self) -> None:
        try:
            # The ports open a moment before the boot ends, so wait for the last line of the banner.
            self.server.wait_until(lambda: b" completed with " in self.server.log_file.read_bytes())
        except Unavailable:
            if taken := TAKEN_PORT.search(self.server.log_file.read_bytes()):
                raise PortTaken(int(taken[1] or taken[2])) from None
            raise

    def stop(self, grace: float = 60) -> None:
        """Stop every process of the node. Its queues stay on disk."""
        self.server.stop(grace)
        if self._owns_epmd:
            self.epmd.stop(grace=0)

    def environment(self, prefix: Path, ports: Ports) -> dict[str, str]:
        """Built from nothing, so that the settings of another RabbitMQ on this machine stay out."""
        return {
            "PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
            "HOME": str(self.folder),  # Erlang keeps its cookie there
            "LANG": "C.UTF-8",
            "ERL_LIBS": str(prefix / "lib/rabbitmq/plugins"),
            "ERL_EPMD_ADDRESS": HOST,
            "ERL_EPMD_PORT": str(ports.epmd),
            # These also bind the short-lived Erlang nodes that RabbitMQ starts.
            "ERL_AFLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
            "ERL_MAX_PORTS": "65536",
            "RABBITMQ_HOME": str(prefix / "lib/rabbitmq"),
            "RABBITMQ_NODENAME": self.name,
            "RABBITMQ_DIST_PORT": str(ports.distribution),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder / "logs"),
            "SYS_PREFIX": str(self.folder),  # every other default path starts here, not at /
        }

    def _start_epmd(self, prefix: Path, port: int, env: dict[str, str]) -> None:
        self.epmd.start([prefix / "bin/epmd"], env)
        try:
            # RabbitMQ would take any listener on this port for its port mapper, and wait for it for ever.
            self.epmd.wait_until(lambda: self.epmd.listens_on(port))
        except Unavailable:
            try:  # epmd ends without a word when its port is taken
                socket.create_server((HOST, port)).close()
            except OSError:
                raise PortTaken(port) from None
            raise

    def _configure(self, ports: Ports, conf: Sequence[str]) -> None:
        shipped = bundled("broker_config")
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name in ("enabled_plugins", "definitions.json"):
            shutil.copyfile(shipped / name, self.folder / name)
        try:
            shared = (shipped / "rabbitmq.conf").read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise ConfigError(f"{shipped / 'rabbitmq.conf'} is not UTF-8. Save it as UTF-8.") from None
        lines = [
            shared,
            "# Written at every start. Of two lines with one key, the later one counts.",
            "definitions.local.path = definitions.json",
            f"listeners.tcp.default = {HOST}:{ports.amqp}",
            f"management.tcp.ip = {HOST}",
            f"management.tcp.port = {ports.ui}",
            f"distribution.listener.interface = {HOST}",
            "log.file.rotation.size = 10485760",
            "log.file.rotation.count = 2",
            *conf,
        ]
        (self.folder / "rabbitmq.conf").write_text("\n".join(lines) + "\n", encoding="utf-8")
