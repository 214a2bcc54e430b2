"""Every route and MCP method, with each role. One that is not in these tables fails the test."""

import re

import httpx
import pytest
from fastapi import routing
from mcp import types
from mcp_types.methods import SPEC_CLIENT_METHODS, SPEC_CLIENT_NOTIFICATION_METHODS

from reach_mq.admin import tokens
from tests.support.gateway import gateway, problem

ROLES = ("caller", "viewer", "operator")
STRANGERS, ALL, STAFF = {None, *ROLES}, set(ROLES), {"viewer", "operator"}
SENDERS, OPERATORS, NOBODY = {"caller", "operator"}, {"operator"}, set()
PAGES = "agents calls capabilities capability dead letter schedules sharing task tasks trace waiting"
FORMS = "answer cancel dead pause schedule settle try usual weight"
ROUTES = {
    "GET /healthz": STRANGERS,
    "GET /console/static": STRANGERS,
    "GET /console/sign-in": STRANGERS,
    "POST /console/sign-in": STRANGERS,
    "POST /console/sign-out": STRANGERS,
    **dict.fromkeys(["GET /openapi.json", "HEAD /openapi.json", "GET /v1", "GET /v1/capabilities"], ALL),
    **dict.fromkeys(
        ["GET /v1/tasks", "GET /v1/tasks/x", "GET /v1/tasks/x/events", "GET /v1/tasks/x/reply"], ALL
    ),
    **dict.fromkeys(
        ["GET /v1/files/x", "GET /v1/waits", "GET /.well-known/agent-card.json", "POST /a2a"], ALL
    ),
    **dict.fromkeys(["POST /v1/tasks", "DELETE /v1/tasks/x", "POST /v1/tasks/x/signals/x"], SENDERS),
    **dict.fromkeys(["POST /v1/files", "POST /mcp"], SENDERS),
    **dict.fromkeys(["GET /", "GET /console", "GET /console/", "GET /metrics", "HEAD /metrics"], STAFF),
    **{f"GET /console/{page}": STAFF for page in PAGES.split()},
    **{
        f"GET /v1/{path}": STAFF
        for path in ("agents", "dead", "dead/x", "queues", "schedules", "traces/x", "usage")
    },
    **{f"POST /console/{form}": OPERATORS for form in FORMS.split()},
    **{
        f"POST /v1/{path}": OPERATORS
        for path in ("dead/purge", "dead/replay", "dead/x/settle", "schedules/x/run")
    },
    **{f"PUT /v1/{path}": OPERATORS for path in ("capabilities/x/paused", "schedules/x/paused", "weights/x")},
    **dict.fromkeys(["POST /v1/agents", "POST /v1/agents/x/heartbeat", "DELETE /v1/agents/x"], NOBODY),
    **dict.fromkeys(["PUT /v1/aliases/x", "DELETE /v1/aliases/x"], NOBODY),
}
MCP_METHODS = {"initialize", "ping", "server/discover", "subscriptions/listen", "tools/call", "tools/list"}
MCP_NOTIFICATIONS = {"notifications/cancelled", "notifications/initialized"}


@pytest.fixture
async def guarded(working):
    async with (
        gateway(working, api_token="s3cret") as served,
        httpx.AsyncClient(base_url=served.url) as served.bare,
    ):
        fabric = served.app.state.fabric
        secrets = {role: await tokens.create(fabric, role, role=role) for role in ROLES} | {"admin": "s3cret"}
        served.headers = {None: {}} | {role: {"Authorization": f"Bearer {secrets[role]}"} for role in secrets}
        yield served


async def test_every_route(guarded):
    flatten = getattr(
        routing, "iter_route_contexts", iter
    )  # the oldest FastAPI that we allow has a flat list
    routes = {
        f"{method} {re.sub(r'{[^}]+}', 'x', route.path)}"
        for route in flatten(guarded.app.routes)
        for method in getattr(route, "methods", None) or ["POST" if route.path == "/mcp" else "GET"]
    }
    assert routes == ROUTES.keys()
    for route, allowed in ROUTES.items():
        method, path = route.replace("/static", "/static/console.css").split()
        body = {"data": {"token": "s3cret"}} if path.startswith("/console") else {"json": {}}
        for role, headers in guarded.headers.items():
            status = (await guarded.bare.request(method, path, headers=headers, **body)).status_code
            guarded.bare.cookies.clear()
            if role in allowed or role == "admin":
                assert status not in (401, 403, 500), (route, role)
            else:
                assert status == (403 if role else 401), (route, role)


async def test_a_route_or_a_role_that_is_not_known_is_refused(guarded):
    guarded.app.add_api_route("/v1/new", lambda: "secret")
    assert (await guarded.http.get("/v1/new")).json() == "secret"
    for role in ROLES:
        assert problem(await guarded.bare.get("/v1/new", headers=guarded.headers[role])) == (403, "forbidden")
    store = await guarded.app.state.fabric.store()
    await store.put("tokens", "viewer", (await store.entries("tokens"))["viewer"] | {"role": "auditor"})
    await guarded.app.state.authenticator.read()
    assert problem(await guarded.bare.get("/v1/tasks", headers=guarded.headers["viewer"])) == (
        403,
        "forbidden",
    )


async def test_every_mcp_method(guarded):
    server = guarded.app.state.mcp._bridge.server
    assert {*server._request_handlers, *server._notification_handlers} <= MCP_METHODS | MCP_NOTIFICATIONS

    async def secret(*_):
        return {"secret": 1}

    server.add_request_handler("reach/new", types.RequestParams, secret)
    for method in sorted({*SPEC_CLIENT_METHODS, *SPEC_CLIENT_NOTIFICATION_METHODS, "reach/new"}):
        is_request = not method.startswith("notifications/")
        message = {"jsonrpc": "2.0", "method": method, **({"id": 1} if is_request else {})}
        for role, headers in guarded.headers.items():
            accept = {"Accept": "application/json, text/event-stream"}
            response = await guarded.bare.post("/mcp", json=message, headers=headers | accept)
            if role in (None, "viewer"):
                assert response.status_code == (403 if role else 401), (method, role)
            elif is_request:
                is_refused = "may not use this method" in response.text
                assert is_refused == (role != "admin" and method not in MCP_METHODS), (method, role)
                assert ("secret" in response.text) == ((role, method) == ("admin", "reach/new"))


async def test_a_caller_cannot_sign_in(guarded):
    secret = guarded.headers["caller"]["Authorization"].split()[1]
    response = await guarded.bare.post("/console/sign-in", data={"token": secret})
    assert (response.status_code, "needs a viewer or an operator" in response.text) == (401, True)
    assert not guarded.bare.cookies
