"""What every request passes first: the token or else the Host and Origin checks, and the size limit."""

from __future__ import annotations

import asyncio
import hashlib
import hmac
import re
from contextlib import suppress
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from reach_mq.files.storage import check_file_size
from reach_mq.protocol.codec import ENVELOPE
from reach_mq.protocol.errors import ReachError
from reach_mq.server.errors import refusal
from reach_mq.settings import Settings

LINGER_SECONDS, LINGER_BYTES = 3, 16 * 2**20
BODY_SECONDS, FORM_BYTES = 120, 64 * 1024
_HOST = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[^:]+))(?::\d+)?")


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"


def is_token(settings: Settings, offered: str) -> bool:
    """Digests are compared, so that the time taken tells neither the token's text nor its length."""
    if settings.api_token is None:
        return False
    texts = offered.strip(), settings.api_token.get_secret_value().strip()
    return hmac.compare_digest(*(hashlib.sha256(text.encode(errors="replace")).digest() for text in texts))


def has_bearer(settings: Settings, headers: Headers) -> bool:
    scheme, _, offered = headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and is_token(settings, offered)


def is_console(path: str) -> bool:
    """The console's pages sign in by a cookie, and check it themselves."""
    return path in ("/", "/console") or path.startswith("/console/")


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings
        self._limit = settings.max_message_bytes + ENVELOPE

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        try:
            self._admit(scope["path"], headers)
            # These paths are read before anyone has signed in, so a stranger must not fill memory through them.
            is_open = scope["path"] == "/healthz" or is_console(scope["path"])
            if (scope.get("method"), scope["path"]) == ("POST", "/v1/files"):
                check_file_size(int(headers.get("content-length", 0)), self._settings.max_file_bytes)
                unread = []  # its route reads it piece by piece
            else:
                unread = [await _read_body(headers, receive, FORM_BYTES if is_open else self._limit)]
        except ReachError as error:
            await _turn_away(error, receive, send)
            return

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, receive_again, send)

    def _admit(self, path: str, headers: Headers) -> None:
        if path == "/healthz" or has_bearer(self._settings, headers):
            return
        if self._settings.api_token and not is_console(path):
            raise ReachError("unauthorized", "Send REACH_API_TOKEN as `Authorization: Bearer TOKEN`.")
        # A page whose own name resolves to 127.0.0.1 is of the same origin, and only its Host gives it away.
        host = _HOST.fullmatch(headers.get("host", "").lower())
        if not self._settings.api_token and not (host and is_loopback(host["v6"] or host["name"])):
            raise ReachError(
                "forbidden", "Without REACH_API_TOKEN, the gateway answers only as localhost or 127.0.0.1."
            )
        if _from_another_origin(headers):
            raise ReachError("forbidden", "The gateway takes no request from a page of another origin.")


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
        if limit == FORM_BYTES:
            advice = "Send larger params with `reach call`, or to /v1/tasks."
        raise ReachError("too_large", f"The body is over the limit of {limit:,} bytes. {advice}")


async def _turn_away(error: ReachError, receive: Receive, send: Send) -> None:
    """Answer at once, and close soon. Many clients read only when they have sent all, so some is discarded."""
    challenge = {"WWW-Authenticate": "Bearer"} if error.code == "unauthorized" else {}
    response = refusal(error, headers={"Connection": "close", **challenge})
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
