"""The agent card, which lists the skills that the visitor may use."""

from __future__ import annotations

from a2a import types
from a2a.utils.constants import PROTOCOL_VERSION_1_0, TransportProtocol
from fastapi import Request, Response
from fastapi.responses import JSONResponse
from google.protobuf.json_format import MessageToDict
from pydantic_core import to_json

from reach_mq.client.tools import Listing
from reach_mq.directory.views import Capability
from reach_mq.protocol.a2a_parts import JSON
from reach_mq.protocol.files import mentions_files
from reach_mq.server.a2a.visit import Visit
from reach_mq.server.api.service import VERSION

MODES = ["text/plain", JSON]
DESCRIPTION = (
    "The capabilities of a reach-mq fabric. Name a skill's id as `skill` in the message's metadata, "
    "and send its params as text or as a data part."
)


async def serve(request: Request) -> Response:
    visit = Visit(request)
    interface = types.AgentInterface(
        url=f"{request.base_url}a2a",
        protocol_binding=TransportProtocol.JSONRPC.value,
        protocol_version=PROTOCOL_VERSION_1_0,
    )
    card = types.AgentCard(
        name=visit.fabric.settings.namespace,
        description=DESCRIPTION,
        version=VERSION,
        supported_interfaces=[interface],
        capabilities=types.AgentCapabilities(streaming=True, push_notifications=False),
        default_input_modes=MODES,
        default_output_modes=MODES,
        skills=map(_skill, (await visit.skills()).values()),
    )
    if visit.fabric.settings.api_token:
        card.security_schemes["token"].http_auth_security_scheme.scheme = "Bearer"
        card.security_requirements.add().schemes.get_or_create("token")
    # Each token has a card of its own, which changes as workers come and go.
    return JSONResponse({"skills": []} | MessageToDict(card), headers={"Cache-Control": "private, max-age=5"})


def _skill(capability: Capability) -> types.AgentSkill:
    """A skill has no field for a schema. Its description is what another agent's model reads, so it goes there."""
    schema = Listing.of(capability, capability.name).schema
    params = f"\n\nParams: {to_json(schema).decode()}" if schema["properties"] else ""
    return types.AgentSkill(
        id=capability.name,
        name=capability.name,
        description=(capability.description or capability.name) + params,
        tags=capability.name.split(".")[:1],
        examples=capability.examples,
        input_modes=[*MODES, "*/*"] if mentions_files(schema) else [],
        output_modes=[*MODES, "*/*"] if mentions_files(capability.output_schema) else [],
    )
