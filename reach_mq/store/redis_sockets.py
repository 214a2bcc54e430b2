"""Connections to Redis that do not look up its name in the loop's default pool, as the library's own do."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import redis.asyncio

from reach_mq.background import connect_by_name


class Connection(redis.asyncio.Connection):
    _address = ""

    async def _connect(self) -> None:
        await connect_by_name(self.host, self._connect_to, self.socket_connect_timeout)

    async def _connect_to(self, address: str) -> None:
        self._address = address
        await super()._connect()  # type: ignore[no-untyped-call]

    def _connection_arguments(self) -> Mapping[str, Any]:
        arguments = {**super()._connection_arguments(), "host": self._address}
        return arguments | {"server_hostname": self.host} if "ssl" in arguments else arguments


class TlsConnection(Connection, redis.asyncio.SSLConnection):
    pass
