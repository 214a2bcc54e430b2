"""What each role may do. Whatever is not listed here is for REACH_API_TOKEN alone."""

from __future__ import annotations

from reach_mq.protocol.errors import ReachError
from reach_mq.server.visitor import Visitor

#: These need no token.
OPEN = {"GET /healthz", "GET /console/sign-in", "POST /console/sign-in", "POST /console/sign-out"}

# A caller gets only its own part of what these give. See `Visitor`.
_READING_TASKS = {
    "GET /v1",
    "GET /v1/capabilities",
    "GET /v1/files/{digest}",
    "GET /v1/tasks",
    "GET /v1/tasks/{id:path}",
    "GET /v1/tasks/{id:path}/events",
    "GET /v1/tasks/{id:path}/reply",
    "GET /v1/waits",
    "GET /.well-known/agent-card.json",
    "POST /a2a",
    "A2A GetTask",
    "A2A ListTasks",
    "A2A SubscribeToTask",
}
_SENDING_TASKS = {
    "POST /v1/files",
    "POST /v1/tasks",
    "POST /v1/tasks/{id:path}/signals/{name:path}",
    "DELETE /v1/tasks/{id:path}",
    "A2A CancelTask",
    "A2A SendMessage",
    "A2A SendStreamingMessage",
    "MCP",
    "MCP initialize",
    "MCP notifications/cancelled",
    "MCP notifications/initialized",
    "MCP ping",
    "MCP server/discover",
    "MCP subscriptions/listen",
    "MCP tools/call",
    "MCP tools/list",
}
_READING_THE_FABRIC = {
    "GET /",
    "GET /console",
    "GET /console/",
    "GET /console/agents",
    "GET /console/calls",
    "GET /console/capabilities",
    "GET /console/capability",
    "GET /console/dead",
    "GET /console/letter",
    "GET /console/schedules",
    "GET /console/sharing",
    "GET /console/task",
    "GET /console/tasks",
    "GET /console/trace",
    "GET /console/waiting",
    "GET /metrics",
    "HEAD /metrics",
    "GET /v1/agents",
    "GET /v1/dead",
    "GET /v1/dead/{id:path}",
    "GET /v1/queues",
    "GET /v1/schedules",
    "GET /v1/traces/{id:path}",
    "GET /v1/usage",
}
_OPERATING = {
    "POST /console/answer",
    "POST /console/cancel",
    "POST /console/dead",
    "POST /console/pause",
    "POST /console/schedule",
    "POST /console/settle",
    "POST /console/try",
    "POST /console/usual",
    "POST /console/weight",
    "POST /v1/dead/purge",
    "POST /v1/dead/replay",
    "POST /v1/dead/{id:path}/settle",
    "POST /v1/schedules/{name:path}/run",
    "PUT /v1/capabilities/{name}/paused",
    "PUT /v1/schedules/{name:path}/paused",
    "PUT /v1/weights/{pool}",
}
GRANTS = {
    "caller": _READING_TASKS | _SENDING_TASKS,
    "viewer": _READING_TASKS | _READING_THE_FABRIC,
    "operator": _READING_TASKS | _SENDING_TASKS | _READING_THE_FABRIC | _OPERATING,
}


def may(visitor: Visitor, action: str) -> bool:
    return not visitor.token or action in GRANTS.get(visitor.role, ())


def require(visitor: Visitor | None, action: str) -> None:
    """`action` is a method with its route's path, or `MCP` or `A2A` with one of its methods."""
    if action in OPEN:
        return
    if not visitor:
        raise ReachError("unauthorized", "Sign in, or send your token as `Authorization: Bearer TOKEN`.")
    if not may(visitor, action):
        needed = " or ".join(role for role, granted in GRANTS.items() if action in granted)
        advice = f"That needs the role {needed}." if needed else "That needs REACH_API_TOKEN."
        raise ReachError("forbidden", f"Your token's role is {visitor.role}, which may not do this. {advice}")
