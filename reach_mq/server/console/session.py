"""Signing in with the gateway's token, and out."""

from __future__ import annotations

import time
from typing import Annotated

from fastapi import APIRouter, Form, Request, Response
from fastapi.responses import RedirectResponse

from reach_mq.server import guard
from reach_mq.server.console.pages import SESSION_COOKIE, SIGN_IN, Page, render, session_for

router = APIRouter(route_class=Page)
SESSION_SECONDS = 12 * 3600


@router.post(SIGN_IN)
async def sign_in(
    request: Request, token: Annotated[str, Form()] = "", back: Annotated[str, Form()] = "/"
) -> Response:
    settings = request.app.state.settings
    back = back if back.startswith("/console/") else "/"
    if not guard.is_token(settings, token):
        return render(request, "sign_in", status=401, back=back, wrong=True)
    response = RedirectResponse(back, 303)
    response.set_cookie(
        SESSION_COOKIE,
        session_for(settings, str(int(time.time() + SESSION_SECONDS))),
        max_age=SESSION_SECONDS,
        httponly=True,
        samesite="lax",  # so that a link to a trace in a chat or a pager opens it
        secure=request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:"),
    )
    return response


@router.post("/console/sign-out")
async def sign_out() -> Response:
    response = RedirectResponse("/", 303)
    response.delete_cookie(SESSION_COOKIE)
    return response


@router.get(SIGN_IN)
@router.get("/console")
@router.get("/console/")
async def home() -> Response:
    return RedirectResponse("/", 303)
