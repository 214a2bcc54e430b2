"""What all pages share: their route, their frame, and how they say what a form did or why it did not."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from typing import Annotated, Any
from urllib.parse import quote, unquote

from fastapi import Form, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse, RedirectResponse
from fastapi.routing import APIRoute

from reach_mq.admin.traces import History
from reach_mq.admin.watch import Watch
from reach_mq.fabric.connection import FabricConnection
from reach_mq.protocol.errors import ReachError, Unavailable
from reach_mq.server import roles
from reach_mq.server.console.templating import templates
from reach_mq.server.errors import NoRoute, status_of
from reach_mq.server.visitor import SCOPE_KEY, Visitor

NOTE_COOKIE = "reach_note"
PATIENCE = 20
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}

Text = Annotated[str, Form()]


class Page(APIRoute):
    """A route for people. The gateway's guard has already refused what other sites send."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def page(request: Request) -> Response:
            if request.method == "POST":
                # The guard has bounded the body. Without a script, a refusal shows what was typed.
                form = await request.form(max_part_size=2**62)
                request.state.typed = form.get("params") or form.get("result")
            try:
                # A change is never cut short: replaying many letters takes as long as it takes.
                async with asyncio.timeout(PATIENCE if request.method == "GET" else None):
                    return await handle(request)
            except TimeoutError:
                raise Unavailable(
                    "The broker or the store does not answer. `reach doctor` may say why."
                ) from None

        return page


def fabric_of(request: Request) -> FabricConnection:
    fabric: FabricConnection = request.app.state.fabric
    return fabric


def history_of(request: Request) -> History:
    history: History = request.app.state.history
    return history


def watch_of(request: Request) -> Watch:
    watch: Watch = request.app.state.watch
    return watch


def visitor_of(request: Request) -> Visitor:
    visitor: Visitor = request.scope[SCOPE_KEY]
    return visitor


def is_periodic(request: Request) -> bool:
    """The script asks for an open page again. It then keeps what it has of each element with `data-keep`."""
    return "reach-refresh" in request.headers


def render(request: Request, template: str, *, status: int = 200, **values: Any) -> Response:
    fabric, history, watch = fabric_of(request), history_of(request), watch_of(request)
    visitor: Visitor | None = request.scope.get(SCOPE_KEY)
    shows_note = request.method == "GET" and not is_periodic(request)
    note = request.cookies.get(NOTE_COOKIE) if shows_note else None
    text = templates.get_template(f"{template}.html").render(
        namespace=fabric.settings.namespace,
        has_token=bool(fabric.settings.api_token),
        visitor=visitor,
        is_inside=bool(visitor and roles.may(visitor, "GET /")),
        may_change=bool(visitor and roles.may(visitor, "POST /console/cancel")),
        connected=fabric.transport.connected,
        has_history=history.on,
        current=history.follower.current,
        watch=watch,
        here=_here(request),
        refresh=request.method == "GET",
        keep="data-keep" if is_periodic(request) else "",
        note=note and unquote(note),
        typed=getattr(request.state, "typed", None),
        **values,
    )
    response = HTMLResponse(text.encode(errors="replace"), status, HEADERS)
    if note:
        response.delete_cookie(NOTE_COOKIE)
    return response


def refusal(request: Request, error: ReachError, status: int | None = None) -> Response:
    status = status or status_of(error)
    if status != 401:
        is_no_page = status in (404, 405) and isinstance(error, NoRoute)
        return render(
            request,
            "problem",
            status=status,
            message="There is no such page." if is_no_page else error.message,
        )
    problem = None if request.method == "GET" else "You are signed out, so nothing was sent."
    return ask_to_sign_in(request, _here(request), problem)


def ask_to_sign_in(request: Request, back: str, problem: str | None) -> Response:
    response = render(request, "sign_in", status=401, back=back, problem=problem)
    response.headers["WWW-Authenticate"] = "Bearer"
    return response


def done(request: Request, to: str, note: str) -> Response:
    """After a change: go on to a page that can be reloaded, and say there what happened."""
    if "reach-form" in request.headers:  # a redirect would be followed unseen, and use up the note
        response: Response = PlainTextResponse(
            note, headers={**HEADERS, "Reach-Location": quote(to, safe="/?&=%+")}
        )
    else:
        response = RedirectResponse(to, 303, HEADERS)
    response.set_cookie(NOTE_COOKIE, quote(note[:400], safe=""), max_age=60, httponly=True, samesite="strict")
    return response


def saved(request: Request, what: str) -> str:
    """The note for a setting."""
    if fabric_of(request).transport.connected:
        return what
    return f"{what} It is saved, and holds when the broker is back."


def own_page(address: str, otherwise: str = "/") -> str:
    """A form says where to go back to, and that must not be another site."""
    return address if address.startswith(("/console/", "/?")) or address == "/" else otherwise


def _here(request: Request) -> str:
    return own_page(f"{request.url.path}?{request.url.query}".rstrip("?")) if request.method == "GET" else "/"
