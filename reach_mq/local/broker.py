"""The broker behind `reach broker`: one node for each REACH_HOME."""

from __future__ import annotations

import json
import socket
from dataclasses import asdict, dataclass
from pathlib import Path

from reach_mq.local.daemon import HOST, listening
from reach_mq.local.files import locked
from reach_mq.local.node import Node, Ports, PortTaken
from reach_mq.local.programs import Say, fetch, require_unix
from reach_mq.protocol.errors import ConfigError

RABBITMQ_VERSION = "4.2"
PORT = 5672
UI_PORT = 15672
STARTS = 3  # at most, while the ports that we choose ourselves turn out to be taken


@dataclass(frozen=True)
class Running:
    url: str
    ui_url: str
    port: int
    ui_port: int
    pid: int


class LocalBroker:
    def __init__(self, home: Path) -> None:
        self.home = home
        self.folder = home / "broker"
        self._node = Node(self.folder)
        self._ports_file = self.folder / "ports.json"
        self._lock_file = home / "broker.lock"

    def status(self) -> Running | None:
        process = self._node.server.process
        if process is None:
            return None
        ports = Ports(**json.loads(self._ports_file.read_bytes()))
        return Running(ports.url, ports.ui_url, ports.amqp, ports.ui, process.pid)

    def up(self, port: int = PORT, ui_port: int = UI_PORT, say: Say | None = None) -> Running:
        """Start the broker, fetching it first if need be. One that already runs keeps its own ports."""
        require_unix()
        with locked(self._lock_file):
            if running := self.status():
                self._node.wait()
                return running
            _check_ports(port, ui_port)
            prefix = fetch("rabbitmq-server", RABBITMQ_VERSION, self.home, say)
            if say:
                say("Starting RabbitMQ.")
            self._node.stop()  # a node that crashed has left its port mapper behind
            ports = self._start(prefix, port, ui_port)
            return Running(
                ports.url, ports.ui_url, port, ui_port, int(self._node.server.pid_file.read_text())
            )

    def _start(self, prefix: Path, port: int, ui_port: int) -> Ports:
        """Another program can take any of the four ports between our look at it and RabbitMQ's use of it."""
        self.folder.mkdir(mode=0o700, exist_ok=True)
        for _ in range(STARTS):
            ports = Ports(port, ui_port, *_two_free_ports())
            self._ports_file.write_text(json.dumps(asdict(ports)))
            try:
                self._node.start(prefix, ports)
                return ports
            except PortTaken as error:
                taken = error.port
            if taken in (port, ui_port):
                raise _in_use(taken, "--port" if taken == port else "--ui-port")
        raise ConfigError(
            f"Port {taken} is in use. It was free when it was chosen for RabbitMQ's internal use. "
            "Run `reach broker up` again, which chooses another.",
            "port_in_use",
        )

    def down(self) -> bool:
        """Stop the broker and keep its queues. Return whether it was running."""
        if not self.folder.is_dir():
            return False
        with locked(self._lock_file):
            was_running = self._node.server.process is not None
            self._node.stop()
            return was_running


def _check_ports(port: int, ui_port: int) -> None:
    if port == ui_port:
        raise ConfigError(f"--port and --ui-port are both {port}. Give each its own.")
    for number, option in ((port, "--port"), (ui_port, "--ui-port")):
        if listening(number):
            raise _in_use(number, option)
        try:
            socket.create_server((HOST, number)).close()
        except OSError as error:
            raise ConfigError(
                f"Cannot listen on port {number}: {error.strerror}. {_choose(option)}"
            ) from None


def _two_free_ports() -> tuple[int, int]:
    with socket.create_server((HOST, 0)) as one, socket.create_server((HOST, 0)) as another:
        return one.getsockname()[1], another.getsockname()[1]


def _in_use(port: int, option: str) -> ConfigError:
    use_it = " If that is a RabbitMQ, you can use it as it is: set REACH_URL." if option == "--port" else ""
    return ConfigError(f"Port {port} is in use. {_choose(option)}{use_it}", "port_in_use")


def _choose(option: str) -> str:
    return f"Choose another with `reach broker up {option} N`."
