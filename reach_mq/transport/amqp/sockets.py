"""Opens the socket to a broker. aiormq's own way looks up the name and loads certificates in the default pool."""

from __future__ import annotations

import asyncio
from typing import Any

import aiormq
from aiormq.connection import TransportFactory
from yarl import URL

from reach_mq.background import connect_by_name, in_our_thread


class Sockets(TransportFactory):
    async def create(self, url: URL, **options: Any) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        certificates = options.pop("ssl_context_provider")
        if url.scheme == "amqps":
            options |= {"ssl": await in_our_thread(certificates._create_context), "server_hostname": url.host}
        try:
            return await connect_by_name(
                url.host or "", lambda address: asyncio.open_connection(address, url.port, **options)
            )
        except OSError as error:
            raise aiormq.AMQPConnectionError(*error.args) from error
