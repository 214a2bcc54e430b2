"""What all pages share: the sign-in check, the templates, and errors as HTML."""

from __future__ import annotations

import asyncio
import hmac
import time
from collections.abc import Awaitable, Callable, Coroutine
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote, unquote, urlencode

import jinja2
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute
from markupsafe import Markup, escape
from pydantic_core import to_json

from reach_mq.admin.traces import History
from reach_mq.admin.watch import Watch
from reach_mq.fabric.connection import FabricConnection
from reach_mq.history.traces import duration
from reach_mq.protocol.errors import ReachError
from reach_mq.server import guard
from reach_mq.server.errors import STATUSES
from reach_mq.settings import Settings

SESSION_COOKIE = "reach_session"
NOTE_COOKIE = "reach_note"
SIGN_IN = "/console/sign-in"
MAX_SHOWN = 50_000  # characters of one value
PATIENCE = 20
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Page(APIRoute):
    """A route for people. The gateway's guard has already refused what other sites send."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def page(request: Request) -> Response:
            if self.path == SIGN_IN or signed_in(request):
                response = await _explaining(request, handle)
            else:
                back = (
                    f"{request.url.path}?{request.url.query}".rstrip("?") if request.method == "GET" else "/"
                )
                response = render(request, "sign_in", status=401, back=back)
                response.headers["WWW-Authenticate"] = "Bearer"
            response.headers.update(HEADERS)
            return response

        return page


async def _explaining(request: Request, handle: Callable[[Request], Awaitable[Response]]) -> Response:
    try:
        # A change is never cut short: replaying many letters takes as long as it takes.
        async with asyncio.timeout(PATIENCE if request.method == "GET" else None):
            return await handle(request)
    except TimeoutError:
        status, message = 503, "The broker or the store does not answer. `reach doctor` may say why."
    except ReachError as error:
        status, message = STATUSES.get(error.code, 422), error.message
    except RequestValidationError as error:
        status, message = 422, " ".join(f"`{e['loc'][-1]}`: {e['msg']}." for e in error.errors())
    return render(request, "problem", status=status, message=message)


def session_for(settings: Settings, expires: str) -> str:
    """Signed with the token, so it holds on every gateway, and on none once the token is changed."""
    token = settings.api_token.get_secret_value() if settings.api_token else ""
    return f"{expires}.{hmac.new(token.encode(), f'console {expires}'.encode(), 'sha256').hexdigest()}"


def signed_in(request: Request) -> bool:
    settings: Settings = request.app.state.settings
    if not settings.api_token or guard.has_bearer(settings, request.headers):
        return True
    offered = request.cookies.get(SESSION_COOKIE, "")
    expires = offered.partition(".")[0]
    return (
        hmac.compare_digest(offered.encode(), session_for(settings, expires).encode())
        and int(expires) > time.time()
    )


def parts(request: Request) -> tuple[FabricConnection, History, Watch]:
    state = request.app.state
    return state.fabric, state.history, state.watch


def render(request: Request, template: str, *, status: int = 200, **values: Any) -> Response:
    fabric, history, watch = parts(request)
    note = None if "reach-refresh" in request.headers else request.cookies.get(NOTE_COOKIE)
    text = _templates.get_template(f"{template}.html").render(
        namespace=fabric.settings.namespace,
        has_token=bool(fabric.settings.api_token),
        connected=fabric.transport.connected,
        has_history=history.on,
        current=history.follower.current,
        watch=watch,
        refresh=request.method == "GET",
        note=note and unquote(note),
        **values,
    )
    response = HTMLResponse(text.encode(errors="replace"), status)
    if note:
        response.delete_cookie(NOTE_COOKIE)
    return response


def done(to: str, note: str) -> Response:
    """After a change: go on to a page that can be reloaded, and say there what happened."""
    response = RedirectResponse(to, 303)
    response.set_cookie(NOTE_COOKIE, quote(note[:400], safe=""), max_age=60, httponly=True, samesite="strict")
    return response


def url(page: str, **query: Any) -> str:
    """Ids go into the query, since a producer may put anything in one."""
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"/console/{page}?{urlencode(given)}".removesuffix("?")


def _ago(moment: datetime | float) -> Markup:
    moment = moment if isinstance(moment, datetime) else datetime.fromtimestamp(moment, UTC)
    seconds = max(0, time.time() - moment.timestamp())
    units = ((86400, "d"), (3600, "h"), (60, "min"))
    size, unit = next((each for each in units if seconds >= each[0]), (1, "s"))
    return Markup('<time title="{}">{:.0f} {} ago</time>').format(_stamp(moment), seconds // size, unit)


def _stamp(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def _pretty(value: Any) -> str:
    text = value if isinstance(value, str) else to_json(value, indent=2).decode()
    return (
        text
        if len(text) <= MAX_SHOWN
        else f"{text[:MAX_SHOWN]}\n… and {len(text) - MAX_SHOWN:,} more characters"
    )


def _prose(text: str) -> Markup:
    """Our messages put names between backticks."""
    pieces = [escape(piece) for piece in text.split("`")]
    if len(pieces) % 2 == 0:
        return escape(text)
    return Markup().join(Markup("<code>{}</code>").format(p) if i % 2 else p for i, p in enumerate(pieces))


def _percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}".replace(".0%", "%")


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals["url"] = url
_templates.filters.update(
    ago=_ago,
    stamp=_stamp,
    pretty=_pretty,
    prose=_prose,
    percent=_percent,
    duration=duration,
    number="{:,.0f}".format,
)
