"""Moves bytes between queues. Knows nothing of tasks."""

from __future__ import annotations

from pkgutil import resolve_name
from urllib.parse import urlsplit

from reach_mq.protocol.errors import ConfigError
from reach_mq.transport.base import Transport

SCHEMES = {
    "amqp": "reach_mq.transport.amqp.transport:AmqpTransport",
    "amqps": "reach_mq.transport.amqp.transport:AmqpTransport",
    "memory": "reach_mq.transport.memory:MemoryTransport",
}


def transport_for(urls: list[str], name: str) -> Transport:
    """The transport, not yet open. `name` labels its connections in the broker's UI."""
    for scheme in (urlsplit(url).scheme for url in urls):
        if scheme not in SCHEMES:
            raise ConfigError(f"This needs a broker's URL (amqp://, amqps:// or memory://), not {scheme}://.")
    transport: Transport = resolve_name(SCHEMES[scheme])(urls, name)
    return transport
