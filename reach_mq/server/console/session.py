"""Signing in with a token, and out."""

from __future__ import annotations

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from reach_mq.server import roles
from reach_mq.server.authenticator import SESSION_COOKIE, SESSION_SECONDS, Authenticator
from reach_mq.server.console.pages import HEADERS, Page, Text, ask_to_sign_in, own_page
from reach_mq.server.guard import SIGN_IN, SIGN_OUT

router = APIRouter(route_class=Page)


@router.post(SIGN_IN)
async def sign_in(request: Request, token: Text = "", back: Text = "/") -> Response:
    authenticator: Authenticator = request.app.state.authenticator
    if not (visitor := await authenticator.by_secret(token)):
        return ask_to_sign_in(request, own_page(back), "That is not this gateway's token.")
    if not roles.may(visitor, "GET /"):
        problem = f"That token's role is {visitor.role}. The console needs a viewer or an operator."
        return ask_to_sign_in(request, own_page(back), problem)
    response = RedirectResponse(own_page(back), 303, HEADERS)
    response.set_cookie(
        SESSION_COOKIE,
        authenticator.new_cookie(visitor.token),
        max_age=SESSION_SECONDS,
        httponly=True,
        samesite="lax",  # so that a link to a trace in a chat or a pager opens it
        secure=request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:"),
    )
    return response


@router.post(SIGN_OUT)
async def sign_out(request: Request) -> Response:
    if await request.app.state.authenticator.sign_out(request.cookies.get(SESSION_COOKIE, "")):
        response: Response = RedirectResponse("/", 303, HEADERS)
    else:
        problem = (
            "You are signed out here. The store is away, so other gateways learn of it when that is back."
        )
        response = ask_to_sign_in(request, "/", problem)
    response.delete_cookie(SESSION_COOKIE)
    return response


@router.get(SIGN_IN)
@router.get("/console")
@router.get("/console/")
async def home() -> Response:
    return RedirectResponse("/", 303, HEADERS)
