"""What every request passes first: its token or cookie, the Host and Origin checks, and the size limit."""

from __future__ import annotations

import asyncio
import re
from contextlib import suppress
from dataclasses import replace
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from reach_mq.admin.tokens import Token, is_named_token
from reach_mq.files.storage import check_file_size
from reach_mq.protocol.codec import OVERHEAD_BYTES
from reach_mq.protocol.errors import ReachError
from reach_mq.server.authenticator import SESSION_COOKIE, Authenticator, Revoked
from reach_mq.server.errors import Refuse
from reach_mq.server.visitor import SCOPE_KEY, Visitor
from reach_mq.settings import Settings

LINGER_SECONDS, LINGER_BYTES = 3, 16 * 2**20
BODY_SECONDS, STRANGERS_BYTES = 120, 64 * 1024
SIGN_IN, SIGN_OUT = "/console/sign-in", "/console/sign-out"
_HOST = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[^:]+))(?::\d+)?")


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"


def is_console(path: str) -> bool:
    """The console's pages also take a cookie, and ask a stranger to sign in."""
    return path in ("/", "/console") or path.startswith("/console/")


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings, refuse: Refuse) -> None:
        self._app, self._settings, self._refuse = app, settings, refuse
        self._limit = settings.max_message_bytes + OVERHEAD_BYTES

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        request = Request(scope)
        try:
            visitor = scope[SCOPE_KEY] = await self._admit(request)
            unread = await self._body(request, receive, visitor)
        except ReachError as error:
            await _turn_away(self._refuse(request, error), receive, send)
            return

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        if visitor and visitor.token:
            await self._serve_until_revoked(request, visitor.token, receive_again, send)
        else:
            await self._app(scope, receive_again, send)

    async def _admit(self, request: Request) -> Visitor | None:
        """None is a stranger, on a path that asks for no token."""
        path, headers, state = request.scope["path"], request.headers, request.app.state
        authenticator: Authenticator = state.authenticator
        if path == "/healthz":
            return None
        scheme, _, secret = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            if visitor := await authenticator.by_secret(secret):
                return replace(visitor, in_console=is_console(path))
            if is_named_token(secret.strip()) or (self._settings.api_token and not is_console(path)):
                message = (
                    "This token is unknown, or has been revoked. A client takes it from REACH_API_TOKEN."
                )
                raise ReachError("unauthorized", message)
        if self._settings.api_token and not is_console(path):
            message = "Send REACH_API_TOKEN, or a token from `reach token create`, as `Authorization: Bearer TOKEN`."
            raise ReachError("unauthorized", message)
        self._check_host_and_origin(headers)
        if not self._settings.api_token:
            return Visitor(state.backend, in_console=is_console(path))
        if path.startswith("/console/static/") or path in (SIGN_IN, SIGN_OUT):
            return None
        cookie = request.cookies.get(SESSION_COOKIE, "")
        visitor = await authenticator.by_cookie(cookie, only_reads=request.method == "GET")
        return visitor and replace(visitor, in_console=True)

    def _check_host_and_origin(self, headers: Headers) -> None:
        # In DNS rebinding, another site's name resolves to 127.0.0.1. The browser then sees one origin, so only
        # the Host header shows it.
        host = _HOST.fullmatch(headers.get("host", "").lower())
        if not self._settings.api_token and not (host and is_loopback(host["v6"] or host["name"])):
            raise ReachError(
                "forbidden", "Without REACH_API_TOKEN, the gateway answers only as localhost or 127.0.0.1."
            )
        if _from_another_origin(headers):
            raise ReachError("forbidden", "The gateway takes no request from a page of another origin.")

    async def _body(self, request: Request, receive: Receive, visitor: Visitor | None) -> list[Message]:
        headers, path = request.headers, request.scope["path"]
        if (request.method, path) == ("POST", "/v1/files"):
            check_file_size(int(headers.get("content-length", 0)), self._settings.max_file_bytes)
            return []  # its route reads it piece by piece
        if visitor and path != SIGN_IN:
            # A form spells each byte of most scripts with three.
            return [await _read_body(headers, receive, self._limit * (3 if is_console(path) else 1))]
        # Nobody has signed in, and a stranger must not fill memory.
        if int(headers.get("content-length", 0)) > STRANGERS_BYTES and path not in ("/healthz", SIGN_IN):
            raise ReachError("unauthorized", "You are signed out, so nothing was sent.")
        return [await _read_body(headers, receive, STRANGERS_BYTES)]

    async def _serve_until_revoked(
        self, request: Request, token: Token, receive: Receive, send: Send
    ) -> None:
        authenticator: Authenticator = request.app.state.authenticator
        last: Message = {}
        status = 0

        async def send_and_note(message: Message) -> None:
            nonlocal last, status
            status = message.get("status", status)
            if status < 500:  # that the store is away may be said without it
                await authenticator.recheck_token(token)
            await send(last := message)

        try:
            async with authenticator.until_revoked(token):
                await self._app(request.scope, receive, send_and_note)
        except Revoked as error:
            if not last:
                await self._refuse(request, error)(request.scope, receive, send)
            elif last["type"] == "http.response.start" or last.get("more_body"):
                await send({"type": "http.response.body"})


async def _read_body(headers: Headers, receive: Receive, limit: int) -> Message:
    _check_size(int(headers.get("content-length", 0)), limit)
    body = bytearray()
    with suppress(TimeoutError):
        async with asyncio.timeout(BODY_SECONDS):
            while (message := await receive())["type"] == "http.request":
                body += message.get("body", b"")
                _check_size(len(body), limit)
                if not message.get("more_body"):
                    return {**message, "body": bytes(body)}
    raise ReachError("invalid_message", f"The body broke off, or took more than {BODY_SECONDS} s.")


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        advice = "Upload the data to /v1/files, or raise REACH_MAX_MESSAGE_BYTES."
        if limit == STRANGERS_BYTES:
            advice = "This address takes no more."
        raise ReachError("too_large", f"The body is over the limit of {limit:,} bytes. {advice}")


async def _turn_away(response: Response, receive: Receive, send: Send) -> None:
    """Answer at once, and close soon. Many clients read only when they have sent all, so some is discarded."""
    response.headers["Connection"] = "close"
    await send(
        {"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers}
    )
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    discarded = 0
    with suppress(TimeoutError):
        async with asyncio.timeout(LINGER_SECONDS):
            while discarded < LINGER_BYTES and (message := await receive()).get("more_body"):
                discarded += len(message["body"])
    await send({"type": "http.response.body"})


def _from_another_origin(headers: Headers) -> bool:
    site, origin = headers.get("sec-fetch-site"), headers.get("origin")
    if site == "same-origin":  # the browser's own word, which holds behind a proxy that rewrites Host
        return False
    if origin is not None:
        return origin.lower().partition("://")[2] != headers.get("host", "").lower()
    # An image or a script has no Origin. A link that a person follows is harmless.
    return site in ("cross-site", "same-site") and headers.get("sec-fetch-dest") != "document"
