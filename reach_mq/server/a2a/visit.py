"""One request over A2A: who has sent it, and the skills and tasks that are theirs."""

from __future__ import annotations

from typing import Any

from fastapi import Request

from reach_mq.client.broker import BrokerBackend
from reach_mq.directory.views import Capability
from reach_mq.fabric.connection import FabricConnection
from reach_mq.protocol.errors import ReachError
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

    def shows(self, record: Record) -> bool:
        return self.exposure.has(record.capability) and not record.parent_id

    async def record(self, task_id: str) -> Record:
        """A task that is not the visitor's, or not of a skill, is refused just as an unknown one is."""
        try:
            record = await self.backend.track(await self.visitor.own_task(task_id)).record()
            if self.shows(record):
                return record
        except ReachError as error:
            if error.code != "task_not_found":
                raise
        message = (
            f"No task `{task_id:.200}`. Check the id. A task is kept only for a while after it has ended."
        )
        raise ReachError("task_not_found", message)

    def url_of(self, file: dict[str, Any]) -> str:
        """With the size, the URL says all that a reference needs, so it can be sent back."""
        return f"{self.http.base_url}v1/files/{file['digest']}?size={file.get('size')}"

    async def is_over(self) -> bool:
        return bool(self.http.app.state.stopping.is_set()) or await self.http.is_disconnected()


def context_of(record: Record) -> str:
    """A task that came by another way is a context of its own."""
    return (record.meta or {}).get(CONTEXT) or record.task_id
