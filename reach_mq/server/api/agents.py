"""Listing agents, and the life of an HTTP agent's registration."""

from typing import Annotated, Any

from fastapi import Body, Depends, Request
from pydantic import Field

from reach_mq.admin import overview
from reach_mq.admin.traces import History
from reach_mq.history.figures import WINDOWS, WindowName
from reach_mq.protocol.messages import Model
from reach_mq.server.api.common import WITH_A_BODY, Fabric, new_router
from reach_mq.server.errors import documented
from reach_mq.server.registry import Registry, manifest_schema

router = new_router("agents")


class Registration(Model):
    id: str
    heartbeat_interval: float = Field(description="Seconds between two heartbeats.")
    expires_after: float = Field(description="Seconds of silence after which the agent is gone.")

    @classmethod
    def of(cls, agent_id: str, registry: Registry) -> "Registration":
        return cls(id=agent_id, heartbeat_interval=registry.silence / 3, expires_after=registry.silence)


async def _registry(request: Request) -> Registry:
    registry: Registry = request.app.state.registry
    return registry


Registrations = Annotated[Registry, Depends(_registry)]


@router.get("/agents")
async def list_agents(http: Request, fabric: Fabric, since: WindowName = "1h") -> list[overview.AgentInfo]:
    """The live instances, of workers and of HTTP agents. `since` is the period of their `outcomes`."""
    history: History = http.app.state.history
    return await overview.agents(fabric, await history.versions(WINDOWS[since]) if history.on else None)


@router.post(
    "/agents",
    status_code=201,
    responses=documented(*WITH_A_BODY, 429),
    openapi_extra={"requestBody": {"content": {"application/json": {"schema": manifest_schema()}}}},
)
async def register_agent(
    registry: Registrations, manifest: Annotated[dict[str, Any], Body()]
) -> Registration:
    """Register a manifest with an `endpoint`. The gateway then consumes for it, and posts it each task."""
    return Registration.of(await registry.register(manifest), registry)


@router.post("/agents/{id}/heartbeat", responses=documented(404))
async def send_heartbeat(registry: Registrations, id: str) -> Registration:
    """Keep a registration alive. After a 404, register again."""
    await registry.heartbeat(id)
    return Registration.of(id, registry)


@router.delete("/agents/{id}", status_code=204, responses=documented(404))
async def remove_agent(registry: Registrations, id: str) -> None:
    """End a registration. Tasks that are running may finish."""
    await registry.remove(id)
