"""The one shape of the gateway's errors, and the HTTP status of each code."""

from __future__ import annotations

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, Protocol

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from reach_mq.client.rest import Problem
from reach_mq.protocol.errors import ConfigError, ReachError
from reach_mq.protocol.messages import ErrorInfo, TaskError

STATUSES = {
    "invalid_message": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "capability_not_found": 404,
    "task_not_found": 404,
    "agent_not_found": 404,
    "schedule_not_found": 404,
    "budget_not_found": 404,
    "not_found": 404,
    "name_taken": 409,
    "no_agent": 409,
    "circuit_open": 409,
    "unreadable_record": 409,
    "upgrade_needed": 409,
    "no_files": 409,
    "already_answered": 409,
    "wait_timeout": 409,
    "task_ended": 409,
    "not_durable": 409,
    "nothing_to_settle": 409,
    "overlap": 409,
    "file_gone": 410,
    "too_large": 413,
    "unsupported_media_type": 415,
    "too_many_agents": 429,
    "unavailable": 503,
    "unconfirmed": 503,
}
MEANINGS = {
    400: "The body is not JSON.",
    401: "The token is missing or wrong.",
    403: "The token's role or grants, the origin or the outbound address do not allow it.",
    404: "No such task, capability, agent, schedule or budget.",
    409: "The fabric's present state does not allow it.",
    410: "The file is not in the storage.",
    413: "The body is over the limit.",
    415: "The Content-Type is not application/json.",
    422: "A field or parameter is wrong.",
    429: "Too many agents are registered.",
    503: "The broker or the store is out of reach.",
}


class NoRoute(ReachError):
    """The web framework has refused the request, before any route of ours saw it."""


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """For a route's `responses`."""
    return {status: {"model": Problem, "description": MEANINGS[status]} for status in statuses}


class Refuse(Protocol):
    """Gives the answer for an error. Its status follows from the code, unless one is given."""

    def __call__(self, request: Request, error: ReachError, status: int | None = None) -> Response: ...


def status_of(error: ReachError) -> int:
    return STATUSES.get(error.code, 422)


def refusal(error: ReachError, status: int | None = None) -> Response:
    problem = Problem(
        error=ErrorInfo(code=error.code, message=error.message.encode(errors="replace").decode()),
        task_id=error.task_id,
        idempotency_key=error.idempotency_key,
        reply=error.reply if isinstance(error, TaskError) else None,
    )
    body, status = problem.model_dump_json(exclude_none=True), status or status_of(error)
    return Response(
        body, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None, "application/json"
    )


def install(app: FastAPI, refuse: Refuse) -> None:
    @app.exception_handler(ReachError)
    async def ours(request: Request, error: ReachError) -> Response:
        return refuse(request, error)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        return refuse(request, ConfigError(" ".join(map(_explain, error.errors()[:5]))))

    @app.exception_handler(HTTPException)
    async def starlettes(request: Request, error: HTTPException) -> Response:
        code = HTTPStatus(error.status_code).name.lower()
        message = f"{str(error.detail).rstrip('.')}. /openapi.json lists the routes."
        response = refuse(request, NoRoute(code, message), error.status_code)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    async def unexpected(request: Request, error: Exception) -> Response:
        return refuse(
            request, ReachError("internal_error", "The gateway failed. Its log has the cause."), 500
        )


def _explain(problem: Mapping[str, Any]) -> str:
    """Without the value, which may be secret."""
    place = ".".join(map(str, problem["loc"])).removeprefix("body.")
    message = problem["msg"].removeprefix("Value error, ")
    return f"`{place:.200}`: {message:.400}" + ("" if message.endswith((".", "?")) else ".")
