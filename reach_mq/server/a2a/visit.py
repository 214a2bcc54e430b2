"""One request over A2A: who has sent it, and the skills and tasks that are theirs."""

from __future__ import annotations

from typing import Any

from fastapi import Request

from reach_mq.client.broker import BrokerBackend
from reach_mq.directory.views import Capability
from reach_mq.fabric.connection import FabricConnection
from reach_mq.server.exposure import Exposure
from reach_mq.server.visitor import SCOPE_KEY, Visitor
from reach_mq.store.records import Record

#: The key of meta that holds A2A's `contextId`.
CONTEXT = "context_id"


class Visit:
    def __init__(self, http: Request) -> None:
        self.http = http
        self.visitor: Visitor = http.scope[SCOPE_KEY]
        self.exposure: Exposure = http.app.state.exposure
        self.backend: BrokerBackend = self.visitor.backend
        self.fabric: FabricConnection = self.backend.fabric

    async def skills(self) -> dict[str, Capability]:
        live = await self.backend.discover("")
        return {
            each.name: each for each in live if self.exposure.has(each.name) and self.visitor.sees(each.name)
        }

    async def record(self, task_id: str) -> Record:
        return await self.visitor.exposed_task(task_id, self.exposure)

    def url_of(self, file: dict[str, Any]) -> str:
        """With the size, the URL says all that a reference needs, so it can be sent back."""
        return f"{self.http.base_url}v1/files/{file['digest']}?size={file.get('size')}"

    @property
    def gateway_stops(self) -> bool:
        return bool(self.http.app.state.stopping.is_set())

    async def is_over(self) -> bool:
        return self.gateway_stops or await self.http.is_disconnected()


def context_of(record: Record) -> str:
    """A task that came by another way is a context of its own."""
    return (record.meta or {}).get(CONTEXT) or record.task_id
