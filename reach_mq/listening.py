"""The socket of a gateway or of a worker's health port."""

from __future__ import annotations

import socket

from reach_mq.protocol.errors import ConfigError


def listen(host: str, port: int, *, flags: str) -> socket.socket:
    """`flags` are those with which the user chooses another address."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on {host}:{port} ({error.strerror}). Choose another {flags}."
        ) from None
